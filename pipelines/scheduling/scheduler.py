"""Deciding what each step runs. Requests join and leave between steps. No tensor is touched here."""

import itertools
from dataclasses import dataclass

from stillshape.pipelines.engines.protocol import Engine, Segment
from stillshape.pipelines.scheduling.prefix_cache import WORTH_KEEPING, PrefixCache, shared_length
from stillshape.pipelines.scheduling.requests import Request
from stillshape.pipelines.scheduling.waiting import WaitingLine

_CHUNK_BESIDE_DECODING = 66  # prompt tokens in a step that others are waiting on


@dataclass
class Slot:
    index: int
    request: Request | None = None
    last_used: int = 0


class Scheduler:
    def __init__(self, engine: Engine) -> None:
        self._capacity = engine.capacity
        self.cache = PrefixCache(engine)
        self._clock = itertools.count(1)
        self.slots = [Slot(index) for index in range(engine.capacity.slots)]
        self.waiting = WaitingLine()

    def schedule(self) -> list[tuple[Request, Segment]]:
        """One step: a token for each sequence that is decoding, then chunks of the prompts with least left to read.

        Half of the prompts' rows are kept for the oldest, so that a flow of short prompts cannot starve a long one.
        """
        self.release_finished()
        self._admit()
        running = [(slot, slot.request) for slot in self.slots if slot.request and not slot.request.paused]
        for slot, request in running:
            self.cache.cut_back(slot.index, request.next_logits)  # rejected drafts, or a step that was interrupted
        running.sort(key=lambda pair: (self._missing(*pair), pair[0].last_used))
        decoding = sum(self._missing(*pair) == 1 for pair in running)
        rows, logit_rows = self._capacity.rows, self._capacity.logit_rows
        if decoding:
            rows = min(rows, decoding + _CHUNK_BESIDE_DECODING)
        oldest = min((slot for slot, _ in running[decoding:]), key=lambda slot: slot.last_used, default=None)
        kept_rows, kept_logit_rows = (max(count - decoding, 0) // 2 if oldest else 0 for count in (rows, logit_rows))

        step = []
        for slot, request in running:
            if slot is oldest:
                kept_rows = kept_logit_rows = 0
            start = len(self.cache.held[slot.index])
            end = min(start + rows - kept_rows, request.next_logits + logit_rows - kept_logit_rows)
            if (end := min(end, len(request.token_ids))) > start:
                segment = self.cache.segment(slot.index, request.token_ids, end, request.next_logits)
                step.append((request, segment))
                rows, logit_rows = rows - len(segment.token_ids), logit_rows - segment.logit_rows
        return step

    def release_finished(self) -> None:
        for slot in self.slots:
            if slot.request and slot.request.finished:
                if not slot.request.reuse_prefix:
                    self.cache.cut_back(slot.index, 0)
                slot.request, slot.last_used = None, next(self._clock)

    def release_engine(self) -> None:
        """Nothing more is scheduled, and nothing here keeps the engine's memory."""
        self.slots, self.waiting = [], WaitingLine()
        vars(self).pop("cache", None)

    def _admit(self) -> None:
        while True:
            candidates = self.waiting.candidates(slot.request for slot in self.slots if slot.request)
            free = self._free_slots()
            request = next(itertools.filterfalse(self._should_wait, candidates), None) if free else None
            if request is None:
                return
            self._place(request, free)
            self.waiting.take(request)

    def _free_slots(self) -> list[Slot]:
        """Empty slots, or failing that those of paused requests."""
        free = [slot for slot in self.slots if slot.request is None]
        return free or [slot for slot in self.slots if slot.request and slot.request.paused]

    def _should_wait(self, request: Request) -> bool:
        """Another request is about to compute a long prefix that this one can then copy."""
        return request.reuse_prefix and any(
            shared_length(slot.request.token_ids, request.token_ids, request.next_logits)
            >= len(self.cache.held[slot.index]) + WORTH_KEEPING
            for slot in self.slots
            if slot.request and slot.request.reuse_prefix and not (slot.request.paused or slot.request.finished)
            if slot.request.cache_salt == request.cache_salt
        )

    def _place(self, request: Request, free: list[Slot]) -> None:
        limit = request.next_logits if request.reuse_prefix else 0
        shared = self.cache.shared(request.token_ids, limit, request.cache_salt)
        reusable = self.cache.reusable(shared)

        def cost(slot: Slot) -> tuple[int, int, int]:
            # Overwrite little where possible, and then copy little. Otherwise the oldest content goes.
            if len(self.cache.held[slot.index]) - reusable[slot.index] < WORTH_KEEPING:
                return 0, -reusable[slot.index], slot.index
            return 1, slot.last_used, slot.index

        target = min(free, key=cost)
        if target.request:
            self.waiting.append(target.request)
        target.request = None
        cached = self.cache.start(target.index, reusable, request.cache_salt)
        if request.sets_landmarks:
            self.cache.plan_landmarks(target.index, len(request.token_ids), max(shared))
        target.request, target.last_used = request, next(self._clock)
        request.admitted(cached)

    def _missing(self, slot: Slot, request: Request) -> int:
        return len(request.token_ids) - len(self.cache.held[slot.index])
