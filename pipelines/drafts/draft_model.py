"""A small model that follows the sequences of the large one, slot for slot."""

import time
import weakref
from collections.abc import Callable, Mapping

import numpy as np

from stillshape.arrays import Floats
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
        self.engine = engine
        self.cost = StepCost()
        self._own_width, self._width = own_width, width
        self._clock = clock
        slots = range(engine.capacity.slots)
        self._cache = PrefixCache(engine)
        self._owners: list[weakref.ref[Request] | None] = [None for _ in slots]
        self._shareable = [False for _ in slots]
        self._settled = [0 for _ in slots]  # how many of the cached tokens are known to be the owner's
        self._known = [0 for _ in slots]  # how many tokens the owner has; any after those are guesses
        rows = min(_TRIAL_ROWS, engine.capacity.rows, engine.capacity.sequence_length)
        for count in 1, rows, 1:  # so that the first decision knows what reading a prompt would cost
            self._step([Segment(0, 0, [0] * count, 1)])

    def unread(self, slot: int, request: Request) -> list[int]:
        """Cuts the slot back to what it shares with the request, and returns the tokens after that: at least one."""
        owner = self._owners[slot]
        if owner is None or owner() is not request:
            self._hand_over(slot, request)
        token_ids, held = request.token_ids, self._cache.held[slot]
        self._cache.cut_back(slot, shared_length(held, token_ids, len(token_ids) - 1, self._settled[slot]))
        self._settled[slot], self._known[slot] = len(held), len(token_ids)
        return token_ids[len(held) :]

    def read(self, tokens: Mapping[int, list[int]]) -> dict[int, Floats]:
        """Adds tokens to slots, in as few steps as hold them. Returns the logits after each slot's last."""
        left, logits = dict(tokens), {}
        while left:
            segments, room = [], self.engine.capacity.rows
            for slot, token_ids in list(left.items()):
                if room:
                    chunk, left[slot] = token_ids[:room], token_ids[room:]
                    start = len(self._cache.held[slot])
                    guesses = max(start + len(chunk) - self._known[slot], 0)
                    segments.append(Segment(slot, start, chunk, 0 if left[slot] else 1, guesses))
                    room -= len(chunk)
            rows = iter(self._step(segments))
            self._cache.record(segments)
            for segment in segments:
                if segment.logit_rows:
                    logits[segment.slot] = self._fitted(next(rows))
                    del left[segment.slot]
        return logits

    def _fitted(self, logits: Floats) -> Floats:
        fitted = np.full(self._width, -np.inf, np.float32)
        fitted[: self._own_width] = logits[: self._width]
        return fitted

    def _hand_over(self, slot: int, request: Request) -> None:
        """The slot starts from the longest prefix that any slot may share with it."""
        shared = self._cache.shared(request.token_ids, len(request.token_ids) - 1 if request.reuse_prefix else 0)
        lengths = self._cache.reusable(shared)
        reusable = [length if shareable else 0 for length, shareable in zip(lengths, self._shareable, strict=True)]
        self._settled[slot], self._shareable[slot] = self._cache.start(slot, reusable), request.reuse_prefix
        self._owners[slot] = weakref.ref(request)

    def _step(self, segments: list[Segment]) -> Floats:
        known = [  # any token will do in place of one from the large model's padding
            segment._replace(token_ids=[min(token, self._own_width - 1) for token in segment.token_ids])
            for segment in segments
        ]
        began = self._clock()
        logits = self.engine.step(known)
        self.cost.observe(sum(len(segment.token_ids) for segment in segments), self._clock() - began)
        return logits
