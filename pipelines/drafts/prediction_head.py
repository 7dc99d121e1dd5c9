"""Guessing with the model's own prediction head, or with its assistant. Both run in the model's engine.

A head's row p is the model's hidden state at p and the token at p + 1, and gives the token at p + 2.
Its keys lie in the model's pages, so a prefix that is reused brings them along. Where some are missing or stale,
guesses only miss more often.
"""

import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.pipelines.drafts.estimates import StepCost
from stillshape.pipelines.engines.protocol import DraftingEngine, Engine, Segment
from stillshape.pipelines.scheduling.requests import GenerationRequest, Request

_MOST_UNREAD = 64  # rows. While the head makes no guesses, it reads so many at once
_TRIAL_ROWS = 8


@dataclass
class _Unread:
    """Hidden states that the head has yet to read: the model's, or after those its own."""

    slot: int
    start: int  # the position of the first
    rows: list[Floats] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + sum(map(len, self.rows))


class PredictionHead:
    def __init__(self, engine: DraftingEngine, clock: Callable[[], float] = time.perf_counter) -> None:
        self.cost, self.longest = StepCost(), engine.capacity.sequence_length
        self.engines: list[Engine] = []
        self._engine, self._clock = engine, clock
        self._models: weakref.WeakKeyDictionary[Request, _Unread] = weakref.WeakKeyDictionary()
        self._going: dict[int, _Unread] = {}  # by slot, for the step that is being drafted
        rows = min(_TRIAL_ROWS, engine.capacity.rows, self.longest) if engine.draft_keeps_keys else 1
        for count in 1, rows, 1:  # so that the first decision knows what a guess costs
            self._going[0] = _Unread(0, 0, [np.zeros((count, engine.hidden_width), np.float32)])
            self.read({0: [0] * count}, np.arange(1))

    def hidden_rows(self, segment: Segment) -> int:
        return len(segment.token_ids) if self._engine.draft_keeps_keys else segment.logit_rows

    def follow(self, request: GenerationRequest, segment: Segment, hidden: Floats) -> None:
        start = segment.start + len(segment.token_ids) - len(hidden)
        hidden = hidden[: max(len(request.token_ids) - 1 - start, 0)]  # without those of rejected guesses
        if not self._engine.draft_keeps_keys:
            start, hidden = start + len(hidden) - 1, hidden[-1:]
        unread = self._models.get(request)
        if not (unread and self._engine.draft_keeps_keys and (unread.slot, unread.end) == (segment.slot, start)):
            unread = self._models[request] = _Unread(segment.slot, start)
        unread.rows.append(hidden.copy())
        kept = 0 if request.finished else 1  # a guess starts from the last
        if self._engine.draft_keeps_keys and (count := unread.end - unread.start - kept) >= kept * _MOST_UNREAD:
            self._run({segment.slot: (unread, request.token_ids[unread.start + 1 :][:count])}, 0, None)

    def unread(self, slot: int, request: GenerationRequest) -> list[int]:
        unread = self._models.get(request)
        if not unread or (unread.slot, unread.end) != (slot, len(request.token_ids) - 1):
            return []
        self._going[slot] = unread
        return request.token_ids[unread.start + 1 :]

    def make_room(self, slot: int, length: int, busy: Iterable[int]) -> bool:
        """The scheduler has made room for the model's own rows, at the same positions."""
        return True

    def read(self, tokens: Mapping[int, list[int]], panels: Array | None) -> dict[int, Floats]:
        began = self._clock()
        results = self._run({slot: (self._going[slot], token_ids) for slot, token_ids in tokens.items()}, 1, panels)
        self.cost.observe(sum(map(len, tokens.values())), self._clock() - began)
        for slot, (_, hidden) in results.items():
            # An assistant has no keys for its guesses, and stays where the model's end.
            start = self._going[slot].start - (not self._engine.draft_keeps_keys)
            self._going[slot] = _Unread(slot, start, [hidden[None]])
        return {slot: logits for slot, (logits, _) in results.items()}

    def _run(
        self, work: Mapping[int, tuple[_Unread, list[int]]], logit_rows: int, panels: Array | None
    ) -> dict[int, tuple[Floats, Floats]]:
        """Pairs these tokens with the first unread rows. Returns the logits and hidden state after each slot's last."""
        left, results = {slot: each for slot, each in work.items() if each[1]}, {}
        while left:
            segments, given, room = [], [], self._engine.capacity.rows
            for slot, (unread, token_ids) in list(left.items()):
                if count := min(room, len(token_ids)):
                    rows, is_last = np.concatenate(unread.rows), count == len(token_ids)
                    segments.append(Segment(slot, unread.start, token_ids[:count], logit_rows * is_last))
                    given.append(rows[:count])
                    unread.start, unread.rows, room = unread.start + count, [rows[count:]], room - count
                    left[slot] = unread, token_ids[count:]
            outputs = self._engine.draft(segments, np.concatenate(given), panels)
            wanted = (segment.slot for segment in segments if segment.logit_rows)
            for slot, logits, hidden in zip(wanted, outputs["logits"], outputs["hidden"], strict=True):
                # Keys that another sequence left may be NaN, which must not end this one.
                results[slot] = logits.copy() if np.isfinite(hidden).all() else np.zeros_like(logits), hidden.copy()
            left = {slot: each for slot, each in left.items() if each[1]}
        return results
