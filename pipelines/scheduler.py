"""Deciding what each step runs. Requests join and leave between steps. No tensor is touched here."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from stillshape.pipelines.engines.protocol import Capacity, Segment
from stillshape.pipelines.requests import Request
from stillshape.pipelines.waiting import WaitingLine

_CHUNK_BESIDE_DECODING = 66  # prompt tokens in a step that others are waiting on
_PREFIX_WORTH_KEEPING = 32


@dataclass
class Slot:
    index: int
    token_ids: list[int] = field(default_factory=list)  # exactly what its cache holds
    request: Request | None = None
    last_used: int = 0


class Scheduler:
    def __init__(self, capacity: Capacity, copy_prefix: Callable[[int, int, int], None]) -> None:
        self._capacity = capacity
        self._copy_prefix = copy_prefix
        self._clock = itertools.count(1)
        self.slots = [Slot(index) for index in range(capacity.slots)]
        self.waiting = WaitingLine()

    def schedule(self) -> list[tuple[Request, Segment]]:
        """One step: a token for each sequence that is decoding, then chunks of the prompts with least left to read.

        Half of the prompts' rows are kept for the oldest, so that a flow of short prompts cannot starve a long one.
        """
        self.release_finished()
        self._admit()
        running = [(slot, slot.request) for slot in self.slots if slot.request and not slot.request.paused]
        for slot, request in running:
            del slot.token_ids[request.next_logits :]  # rejected drafts, or a step that was interrupted
        running.sort(key=lambda pair: (_missing(*pair), pair[0].last_used))
        decoding = sum(_missing(*pair) == 1 for pair in running)
        rows, logit_rows = self._capacity.rows, self._capacity.logit_rows
        if decoding:
            rows = min(rows, decoding + _CHUNK_BESIDE_DECODING)
        oldest = min((slot for slot, _ in running[decoding:]), key=lambda slot: slot.last_used, default=None)
        kept_rows, kept_logit_rows = (max(count - decoding, 0) // 2 if oldest else 0 for count in (rows, logit_rows))

        step = []
        for slot, request in running:
            if slot is oldest:
                kept_rows = kept_logit_rows = 0
            start = len(slot.token_ids)
            end = min(start + rows - kept_rows, request.next_logits + logit_rows - kept_logit_rows)
            if (end := min(end, len(request.token_ids))) > start:
                wanted = max(end - request.next_logits, 0)
                step.append((request, Segment(slot.index, start, request.token_ids[start:end], wanted)))
                rows, logit_rows = rows - (end - start), logit_rows - wanted
        return step

    def record(self, segments: Sequence[Segment]) -> None:
        """The engine has run these."""
        for segment in segments:
            self.slots[segment.slot].token_ids += segment.token_ids

    def release_finished(self) -> None:
        for slot in self.slots:
            if slot.request and slot.request.finished:
                if not slot.request.reuse_prefix:
                    slot.token_ids.clear()
                slot.request, slot.last_used = None, next(self._clock)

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
            _shared_length(slot.request.token_ids, request) >= len(slot.token_ids) + _PREFIX_WORTH_KEEPING
            for slot in self.slots
            if slot.request and slot.request.reuse_prefix and not (slot.request.paused or slot.request.finished)
        )

    def _place(self, request: Request, free: list[Slot]) -> None:
        shared = [_shared_length(slot.token_ids, request) if request.reuse_prefix else 0 for slot in self.slots]
        cached = max(shared)

        def cost(slot: Slot) -> tuple[int, int, int]:
            # Overwrite little where possible, and then copy little. Otherwise the oldest content goes.
            if len(slot.token_ids) - shared[slot.index] < _PREFIX_WORTH_KEEPING:
                return 0, -shared[slot.index], slot.index
            return 1, slot.last_used, slot.index

        target, source = min(free, key=cost), shared.index(cached)
        if target.request:
            self.waiting.append(target.request)
        target.request = None
        del target.token_ids[shared[target.index] :]
        if len(target.token_ids) < cached:
            target.token_ids.clear()
            self._copy_prefix(source, target.index, cached)
            target.token_ids = request.token_ids[:cached]
        target.request, target.last_used = request, next(self._clock)
        request.admitted(cached)


def _missing(slot: Slot, request: Request) -> int:
    return len(request.token_ids) - len(slot.token_ids)


def _shared_length(token_ids: list[int], request: Request) -> int:
    """The common prefix, up to where the request needs logits."""
    limit = min(len(token_ids), request.next_logits)
    return next((index for index in range(limit) if token_ids[index] != request.token_ids[index]), limit)
