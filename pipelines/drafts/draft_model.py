"""A small model that follows the sequences of the large one, in slots of its own."""

import time
import weakref
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.pipelines.drafts.estimates import StepCost
from stillshape.pipelines.engines.protocol import Engine, Segment
from stillshape.pipelines.scheduling.prefix_cache import PrefixCache, shared_length
from stillshape.pipelines.scheduling.requests import Request

_TRIAL_ROWS = 32


class DraftModel:
    def __init__(
        self, engine: Engine, own_width: int, width: int, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        """The widths are those of its own logits and the large model's: one vocabulary may be padded further."""
        self.engine, self.engines, self.longest = engine, [engine], engine.capacity.sequence_length
        self.cost = StepCost()
        self._own_width, self._width = own_width, width
        self._clock = clock
        slots = range(engine.capacity.all_slots)
        self._cache = PrefixCache(engine)
        self._own_slots: dict[int, int] = {}  # by the large model's, of which there may be more
        self._owners: list[weakref.ref[Request] | None] = [None for _ in slots]
        self._shareable = [False for _ in slots]
        self._committed = [0 for _ in slots]  # how many of the cached tokens are known to be the owner's
        self._known = [0 for _ in slots]  # how many tokens the owner has; any after those are guesses
        rows = min(_TRIAL_ROWS, engine.capacity.rows, engine.capacity.sequence_length)
        for count in 1, rows, 1:  # so that the first decision knows what reading a prompt would cost
            self._step([Segment(0, 0, [0] * count, 1)], None)

    def hidden_rows(self, segment: Segment) -> int:
        return 0

    def follow(self, request: Request, segment: Segment, hidden: Floats) -> None:
        """It has hidden states of its own."""

    def unread(self, slot: int, request: Request) -> list[int]:
        """Cuts its own slot back to what that shares with the request. Returns the tokens after that: at least one."""
        own = self._own_slots.get(slot)
        if own is None or self._owner(own) is not request:
            own = self._own_slots[slot] = self._hand_over(request)
        token_ids, held = request.token_ids, self._cache.held[own]
        self._cache.cut_back(own, shared_length(held, token_ids, len(token_ids) - 1, self._committed[own]))
        self._cache.rest(own)
        self._committed[own], self._known[own] = len(held), len(token_ids)
        return token_ids[len(held) :]

    def make_room(self, slot: int, length: int, busy: Iterable[int]) -> bool:
        kept = [self._own_slots[each] for each in busy if each in self._own_slots]
        return self._cache.make_room(self._own_slots[slot], min(length, self.engine.capacity.sequence_length), kept)

    def read(self, tokens: Mapping[int, list[int]], panels: Array | None) -> dict[int, Floats]:
        """Adds tokens to slots, in as few steps as hold them. Returns the logits after each slot's last."""
        left, logits = dict(tokens), {}
        while left:
            segments, room = {}, self.engine.capacity.rows
            for slot, token_ids in list(left.items()):
                if room:
                    chunk, left[slot], own = token_ids[:room], token_ids[room:], self._own_slots[slot]
                    start = len(self._cache.held[own])
                    guesses = max(start + len(chunk) - self._known[own], 0)
                    segments[slot] = Segment(own, start, chunk, 0 if left[slot] else 1, guesses)
                    room -= len(chunk)
            rows = iter(self._step([*segments.values()], panels))
            self._cache.record([*segments.values()])
            for slot, segment in segments.items():
                if segment.logit_rows:
                    logits[slot] = self._fitted(next(rows))
                    del left[slot]
        return logits

    def _fitted(self, logits: Floats) -> Floats:
        if self._own_width == self._width:
            return logits.copy()
        fitted = np.full(self._width, -np.inf, np.float32)
        fitted[: self._own_width] = logits[: self._width]
        return fitted

    def _owner(self, own: int) -> Request | None:
        owner = self._owners[own]
        return owner() if owner else None

    def _hand_over(self, request: Request) -> int:
        """The oldest slot, of an ended request if there is one, starts from the longest prefix that it may share."""
        own = min(self._cache.by_age, key=lambda each: (owner := self._owner(each)) is not None and not owner.finished)
        limit = len(request.token_ids) - 1 if request.reuse_prefix else 0
        lengths = self._cache.reusable(self._cache.shared(request.token_ids, limit, request.owner))
        reusable = [length if shareable else 0 for length, shareable in zip(lengths, self._shareable, strict=True)]
        self._committed[own] = self._cache.start(own, reusable, request.owner)
        self._shareable[own], self._owners[own] = request.reuse_prefix, weakref.ref(request)
        return own

    def _step(self, segments: list[Segment], panels: Array | None) -> Floats:
        known = [  # any token will do in place of one from the large model's padding
            segment._replace(token_ids=[min(token, self._own_width - 1) for token in segment.token_ids])
            for segment in segments
        ]
        began = self._clock()
        logits = self.engine.step_for(known, panels)
        self.cost.observe(sum(len(segment.token_ids) for segment in segments), self._clock() - began)
        return logits
