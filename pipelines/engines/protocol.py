"""What the scheduler needs from a way of running a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from stillshape.arrays import Array, Floats
from stillshape.folder import ModelFolder
from stillshape.pipelines.engines.cache_layout import REWIND as REWIND
from stillshape.pipelines.engines.page_pool import PagePool


class Segment(NamedTuple):
    """Consecutive tokens of one sequence.

    Positions before `start` are in the slot's cache already. Whatever the slot holds from `start` on is stale: a
    segment that starts at 0 begins a new sequence, and one that starts early, at a resume point, takes tokens back.
    """

    slot: int
    start: int
    token_ids: Sequence[int]
    logit_rows: int  # logits are wanted after each of this many last tokens
    uncommitted: int = 0  # so many last tokens may be taken back; up to REWIND of them cost nothing to take back
    hidden_rows: int = 0  # hidden states are wanted after so many: none, or at least `logit_rows`


class StateCheckpoint(IntEnum):
    """A place in a slot's sequence that a later one is likely to resume from."""

    PROMPT_END = 0
    BRANCH = 1  # where it parted from another


@dataclass(frozen=True)
class EngineSettings:
    """What the user asked for, checked and with defaults filled in."""

    sequence_length: int
    threads: int
    slots: int | None = None  # None: the engine chooses
    options: Mapping[str, Any] = field(default_factory=dict)
    # For an engine that takes turns with another:
    spin_microseconds: int | None = None  # how long idle threads may hold their cores
    memory_taken: int = 0  # bytes, by the other
    assistant: ModelFolder | None = None  # it runs inside this engine


@dataclass(frozen=True)
class Capacity:
    """What one engine holds, and what one step may ask of it."""

    slots: int  # that may run at once
    sequence_length: int
    rows: int  # tokens in all the segments of a step
    logit_rows: int  # at least `slots`
    exact: bool  # a token's logits are bit-identical however its sequence was cut into steps
    cache_bytes: int  # when it is full
    spare_slots: int = 0  # so many more keep the sequences of requests that have ended
    pages: int = 0  # in the pool
    # Where memory is taken only as it is used: by a page, and by a slot's own state.
    page_bytes: int = 0
    slot_bytes: int = 0

    @property
    def all_slots(self) -> int:
        return self.slots + self.spare_slots


class CacheContents(Protocol):
    """A slot's cache as bytes, which give the same bits in any engine that has the same `layout`."""

    layout: str
    page_bytes: int  # 0 where there is no pool
    state_bytes: int  # 0 where keys and values are all

    def read_pages(self, slot: int, pages: range) -> bytes: ...

    def write_pages(self, slot: int, first: int, data: memoryview) -> None:
        """Into pages that the slot has reserved."""

    def read_state(self, slot: int, length: int) -> bytes:
        """`length` is one that the slot can resume from."""

    def write_state(self, slot: int, length: int, data: memoryview, held: int) -> None:
        """The slot can then resume from `length`. Of what it had, only the first `held` tokens are this sequence's."""


class Engine(Protocol):
    """Used by one thread at a time. A forked child opens its own, and neither closes nor frees the inherited one."""

    capacity: Capacity
    pool: PagePool | None = None  # None where each slot has room for a whole sequence
    contents: CacheContents | None = None  # None where it cannot be kept on disk
    outputs: Mapping[str, Floats] = MappingProxyType({})  # the last step's by name, if it gives more than logits

    def step(self, segments: Sequence[Segment]) -> Floats:
        """Run segments of different slots. Returns [wanted rows, vocabulary] in order, valid until the next step."""

    def step_for(self, segments: Sequence[Segment], panels: Array | None) -> Floats:
        """The same, where only the logits in these panels of 16 tokens are needed. Others may be minus infinity."""
        return self.step(segments)

    def resume_point(self, slot: int, length: int) -> int:
        """The longest prefix, of at most `length`, that a slot can be cut back to or copied from.

        Keys and values can be cut anywhere. State that sums up the tokens before it cannot.
        """
        return length

    def save_checkpoint(self, slot: int, checkpoint: StateCheckpoint) -> None:
        """Let the slot resume from where it can now, after it has moved on. A checkpoint holds one place."""
        return None

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        """Give slot `target` the first `length` positions of slot `source`."""

    def close(self) -> None: ...


class DraftingEngine(Engine, Protocol):
    """One that also holds a prediction head or an assistant."""

    hidden_width: int
    draft_keeps_keys: bool  # False where it reads the model's

    def draft(self, segments: Sequence[Segment], hidden: Floats, panels: Array | None) -> Mapping[str, Floats]:
        """Runs that, given a hidden state for each token. Returns `logits` and `hidden`, where logits are wanted."""
