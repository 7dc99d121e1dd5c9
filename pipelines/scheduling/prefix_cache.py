"""Which tokens each slot of an engine holds, so that a new sequence can start from a prefix that is there already."""

from collections.abc import Container, Iterable, Sequence

from stillshape.pipelines.engines.cache_layout import PAGE
from stillshape.pipelines.engines.protocol import REWIND, Engine, Segment, StateCheckpoint

WORTH_KEEPING = 32  # tokens of a prefix
_COMPARED_AT_ONCE = 64


class PrefixCache:
    """A slot cannot always be cut back to any length, so the engine is asked where it can resume."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._pool = engine, engine.pool
        self.held: list[list[int]] = [[] for _ in range(engine.capacity.all_slots)]  # exactly what each holds
        self._checkpoints: list[dict[StateCheckpoint, int]] = [{} for _ in self.held]  # those that are still ahead
        self._salts: list[object] = [None for _ in self.held]  # of the request that wrote it
        self.by_age = dict.fromkeys(range(len(self.held)))  # the slot that was used longest ago comes first

    def segment(self, slot: int, token_ids: Sequence[int], end: int, first_logits: int) -> Segment:
        """The slot's next tokens, up to `end` or its next checkpoint. The few before one are left uncommitted."""
        checkpoint = min(self._checkpoints[slot].values(), default=None)
        start, end = len(self.held[slot]), end if checkpoint is None else min(end, checkpoint)
        uncommitted = 0 if checkpoint is None else max(end - checkpoint + REWIND, 0)
        return Segment(slot, start, token_ids[start:end], max(end - first_logits, 0), uncommitted)

    def record(self, segments: Sequence[Segment]) -> None:
        """The engine has run these."""
        for segment in segments:
            self.held[segment.slot] += segment.token_ids
            ahead = self._checkpoints[segment.slot]
            for checkpoint in [each for each, place in ahead.items() if place <= len(self.held[segment.slot])]:
                del ahead[checkpoint]
                self._engine.save_checkpoint(segment.slot, checkpoint)

    def cut_back(self, slot: int, length: int) -> None:
        """To `length`, or to the nearest place before it that the engine can resume from."""
        del self.held[slot][self._engine.resume_point(slot, min(length, len(self.held[slot]))) :]

    def shared(self, token_ids: Sequence[int], limit: int, salt: object = None) -> list[int]:
        """For each slot, how many of these tokens it holds, up to `limit`. Under another salt it holds none."""
        slots = zip(self.held, self._salts, strict=True)
        return [shared_length(held, token_ids, limit) if held and own == salt else 0 for held, own in slots]

    def reusable(self, shared: Sequence[int]) -> list[int]:
        """For each slot, how many of those it could resume after."""
        return [length and self._engine.resume_point(slot, length) for slot, length in enumerate(shared)]

    def start(self, slot: int, reusable: Sequence[int], salt: object = None) -> int:
        """Give the slot the longest of those prefixes, and return its length."""
        longest = max(reusable)
        if reusable[slot] < longest:
            source, self.held[slot] = reusable.index(longest), []
            self._engine.copy_prefix(source, slot, longest)
            self.held[slot] = self.held[source][:longest]
        del self.held[slot][longest:]
        self._checkpoints[slot], self._salts[slot] = {}, salt
        self.rest(slot)
        return longest

    def rest(self, slot: int) -> None:
        """The slot keeps what it holds, as the latest used, and gives back the room that it had for more."""
        self.by_age[slot] = self.by_age.pop(slot)
        if self._pool:
            self._pool.release(slot, len(self.held[slot]))

    def could_hold(self, busy: Iterable[int], reusable: Sequence[int], length: int) -> bool:
        """Whether a sequence with these prefixes would fit, if all but the busy slots gave way."""
        longest = max(reusable)
        return self._pool is None or self._pool.could_hold(busy, reusable.index(longest), longest, length)

    def make_room(self, slot: int, length: int, busy: Container[int]) -> bool:
        """Let the slot grow to `length`. Slots that are not busy give up pages, from the oldest one's end on."""
        pool, start = self._pool, len(self.held[slot])
        while pool and not pool.reserve(slot, start, length):
            oldest = next(
                (each for each in self.by_age if each != slot and each not in busy and pool.room_of(each)), None
            )
            if oldest is None:
                return False
            self.cut_back(oldest, max(pool.room_of(oldest) - PAGE * pool.shortfall(slot, start, length), 0))
            pool.release(oldest, len(self.held[oldest]))
        return True

    def plan_checkpoints(self, slot: int, prompt_length: int, shared: int) -> None:
        """A chat's next turn resumes near this prompt's end. A prefix that two sequences share may serve a third."""
        self._checkpoints[slot] = {StateCheckpoint.PROMPT_END: prompt_length}
        if shared >= len(self.held[slot]) + WORTH_KEEPING and shared < prompt_length - REWIND:
            self._checkpoints[slot][StateCheckpoint.BRANCH] = shared


def shared_length(first: Sequence[int], second: Sequence[int], limit: int, start: int = 0) -> int:
    """Of the common prefix, up to `limit`. They are known to agree before `start`."""
    limit = min(len(first), len(second), limit)
    while start < limit and first[start : start + _COMPARED_AT_ONCE] == second[start : start + _COMPARED_AT_ONCE]:
        start += _COMPARED_AT_ONCE
    return next((index for index in range(start, limit) if first[index] != second[index]), limit)
