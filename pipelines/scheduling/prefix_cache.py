"""Which tokens each slot of an engine holds, so that a new sequence can start from a prefix that is there already."""

import bisect
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from stillshape.pipelines.engines.page_pool import PAGE
from stillshape.pipelines.engines.protocol import REWIND, Engine, Segment, StateCheckpoint
from stillshape.pipelines.scheduling.disk_tier import BLOCK, SHORTEST_PROMPT, Audience, DiskTier, SlotTransfer

WORTH_KEEPING = 32  # tokens of a prefix
_COMPARED_AT_ONCE = 64
_GUESSED_AT_ONCE = BLOCK  # tokens that a stranger must have right before the cache shows that any of them is


@dataclass
class Owner:
    """Whose a sequence is, and so how much of it another may reuse. Reuse shows, in counts and in time."""

    salt: object = None  # nothing is shared under another
    user: object = None  # another gets only the first `system_tokens`
    system_tokens: int = 0
    boundaries: list[int] | None = None  # rising: where its messages and its prompt end. None: any length may be reused
    caller: object = field(default_factory=object)  # equal for the sequences of one call, which share freely
    key: str | None = None  # stands for a server's API key. Nothing is shared with another

    def lends(self, own_ids: Sequence[int], other: "Owner", other_ids: Sequence[int]) -> int:
        """How much of their common prefix the other may reuse. Only the lender's boundaries count."""
        if (other.key, other.salt) != (self.key, self.salt):
            return 0
        length = shared_length(own_ids, other_ids, len(own_ids) if other.user == self.user else self.system_tokens)
        if self.boundaries is None or other.caller is self.caller:
            return length
        whole = bisect.bisect(self.boundaries, length)
        return max(self.boundaries[whole - 1] if whole else 0, length - length % _GUESSED_AT_ONCE)


class PrefixCache:
    """A slot cannot always be cut back to any length, so the engine is asked where it can resume."""

    def __init__(self, engine: Engine, disk: DiskTier | None = None) -> None:
        self._disk = disk
        self._transfers: dict[int, SlotTransfer] = {}  # of the running slots that have a long prompt
        self._engine, self.pool = engine, engine.pool
        self.held: list[list[int]] = [[] for _ in range(engine.capacity.all_slots)]  # exactly what each holds
        self._checkpoints: list[dict[StateCheckpoint, int]] = [{} for _ in self.held]  # those that are still ahead
        self._owners = [Owner() for _ in self.held]
        self.by_age = dict.fromkeys(range(len(self.held)))  # the slot that was used longest ago comes first
        self.ever_used: set[int] = set()

    def segment(self, slot: int, token_ids: Sequence[int], end: int, first_logits: int) -> Segment:
        """The slot's next tokens, up to `end` or its next checkpoint. The few before one are left uncommitted."""
        checkpoint = min(self._checkpoints[slot].values(), default=None)
        start, end = len(self.held[slot]), end if checkpoint is None else min(end, checkpoint)
        if (transfer := self._transfers.get(slot)) and transfer.next_state_end:
            end = min(end, transfer.next_state_end)
        uncommitted = 0 if checkpoint is None else max(end - checkpoint + REWIND, 0)
        return Segment(slot, start, token_ids[start:end], max(end - first_logits, 0), uncommitted)

    def record(self, segments: Sequence[Segment]) -> None:
        """The engine has run these."""
        for segment in segments:
            self.held[segment.slot] += segment.token_ids
            if transfer := self._transfers.get(segment.slot):
                transfer.write_new(segment.start, len(self.held[segment.slot]))
            ahead = self._checkpoints[segment.slot]
            for checkpoint in [each for each, place in ahead.items() if place <= len(self.held[segment.slot])]:
                del ahead[checkpoint]
                self._engine.save_checkpoint(segment.slot, checkpoint)

    def cut_back(self, slot: int, length: int) -> None:
        """To `length`, or to the nearest place before it that the engine can resume from."""
        del self.held[slot][self._engine.resume_point(slot, min(length, len(self.held[slot]))) :]

    def shared(self, token_ids: Sequence[int], limit: int, owner: Owner) -> list[int]:
        """For each slot, how many of these tokens it holds and may lend to this owner, up to `limit`."""
        slots = zip(self.held, self._owners, strict=True)
        return [min(lender.lends(held, owner, token_ids), limit) if held and limit else 0 for held, lender in slots]

    def reusable(self, shared: Sequence[int]) -> list[int]:
        """For each slot, how many of those it could resume after."""
        return [length and self._engine.resume_point(slot, length) for slot, length in enumerate(shared)]

    def start(self, slot: int, reusable: Sequence[int], owner: Owner) -> int:
        """Give the slot the longest of those prefixes, and return its length."""
        longest = max(reusable)
        if reusable[slot] < longest:
            source, self.held[slot] = reusable.index(longest), []
            self._engine.copy_prefix(source, slot, longest)
            self.held[slot] = self.held[source][:longest]
        del self.held[slot][longest:]
        self._checkpoints[slot], self._owners[slot] = {}, owner
        self.ever_used.add(slot)
        self.rest(slot)
        return longest

    def look_on_disk(self, slot: int, token_ids: Sequence[int], limit: int) -> None:
        """For a slot that has just started. Its sequence is also written there, as it is computed."""
        if self._disk and self._engine.contents and len(token_ids) >= SHORTEST_PROMPT:
            owner = self._owners[slot]
            audience = Audience([owner.key, owner.salt], owner.user, owner.system_tokens)
            self._transfers[slot] = transfer = SlotTransfer(
                self._disk, self._engine.contents, slot, token_ids, audience
            )
            transfer.plan(len(self.held[slot]), limit)

    def is_reading(self, slot: int) -> bool:
        return slot in self._transfers and self._transfers[slot].is_reading

    def read_from_disk(self, slot: int, token_ids: Sequence[int]) -> None:
        """Some more, into room that the slot has been given. What it holds changes only at the end."""
        if (length := self._transfers[slot].read_more()) > len(self.held[slot]):
            self.held[slot] = list(token_ids[:length])
            self._checkpoints[slot] = {kind: at for kind, at in self._checkpoints[slot].items() if at > length}

    def rest(self, slot: int) -> None:
        """The slot keeps what it holds, as the latest used, and gives back the room that it had for more."""
        self.by_age[slot] = self.by_age.pop(slot)
        self._transfers.pop(slot, None)
        if self.pool:
            self.pool.release(slot, len(self.held[slot]))

    def could_hold(self, busy: Iterable[int], reusable: Sequence[int], length: int) -> bool:
        """Whether a sequence with these prefixes would fit, if all but the busy slots gave way."""
        longest = max(reusable)
        return self.pool is None or self.pool.could_hold(busy, reusable.index(longest), longest, length)

    def make_room(self, slot: int, length: int, busy: Container[int]) -> bool:
        """Let the slot grow to `length`. Slots that are not busy give up pages, from the oldest one's end on."""
        pool, start = self.pool, len(self.held[slot])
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
