"""A fused model's cache: its memory, and where each slot can resume.

Keys and values in a pool can be cut anywhere. Per-slot places (rings and scans) can be cut only among their last
few tokens, so each slot also has copies of them, made at its checkpoints.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stillshape import system
from stillshape.arrays import Array
from stillshape.errors import StillshapeError
from stillshape.graph_tools.fused.layout import CACHE_BLOCK_BYTES
from stillshape.pipelines.engines.cache_layout import COPIES, REWIND, Place
from stillshape.pipelines.engines.cache_plan import CachePlan, copy_bytes
from stillshape.pipelines.engines.page_pool import PagePool
from stillshape.pipelines.engines.protocol import Segment, StateCheckpoint

_LENGTH_BYTES = 4


@dataclass
class _State:
    """All the per-slot places of a slot, as the kernels use them or as a copy."""

    parts: list[Array]
    reach: range = range(0)  # the lengths that it can resume from; its scans have summed up the least of them

    def cut(self, length: int) -> None:
        self.reach = range(self.reach.start, min(self.reach.stop, length + 1))


class FusedCache:
    def __init__(self, plan: CachePlan, arithmetic: str) -> None:
        """`arithmetic` names all else in the engine that the cache's bits depend on."""
        places, slots = plan.places, plan.all_slots
        *firsts, blocks = itertools.accumulate((plan.blocks_of(place) for place in places), initial=0)
        located = list(zip(firsts, places, strict=True))
        # The graph's inputs.
        self.memory = _untouched_memory((blocks, CACHE_BLOCK_BYTES))
        rows = [(first, place.positions, place.position_bytes, slots * place.per_slot) for first, place in located]
        self.places = np.array(rows, np.int32)
        self.committed = np.zeros((slots, 2), np.int32)
        self.page_table = _untouched_memory((slots, 4 * plan.sequence_pages)).view(np.int32)

        def view(first: int, place: Place, slot: int = 0) -> Array:
            return _carve(self.memory[first + slot * place.blocks :], [place.shape])[0]

        pools = [view(first, place) for first, place in located if not place.per_slot]
        self.pool = PagePool(plan.pages, self.page_table, functools.partial(_copy_page, pools)) if pools else None
        self._per_slot = [place for place in places if place.per_slot]
        per_slot = [(first, place) for first, place in located if place.per_slot]
        self._live = [_State([view(first, place, slot) for first, place in per_slot]) for slot in range(slots)]
        self._copy_memory = _untouched_memory((slots, COPIES, max(copy_bytes(places), 1)))
        shapes = [place.copy_shape for place in self._per_slot]
        self._copies = [[_State(_carve(copy, shapes)) for copy in slot] for slot in self._copy_memory]
        self._pools, self._copy_shapes = pools, shapes
        self.layout = repr([arithmetic, [(place.per_slot, place.window, place.shape[::2]) for place in places]])
        self.page_bytes = sum(pool[:, 0].size for pool in pools)
        self.state_bytes = copy_bytes(places) and copy_bytes(places) + _LENGTH_BYTES

    def resume_point(self, slot: int, length: int) -> int:
        if not self._per_slot:
            return length
        reaches = [state.reach for state in (self._live[slot], *self._copies[slot])]
        return max((min(length, reach[-1]) for reach in reaches if reach and reach.start <= length), default=0)

    def begin(self, segments: Sequence[Segment]) -> None:
        """Take each slot to its segment's start. Until `finish`, it can resume only from its copies."""
        for slot, start, token_ids, *_ in segments:
            if self.pool and not self.pool.reserve(slot, start, start + len(token_ids)):
                raise StillshapeError(f"The cache has no room for position {start + len(token_ids)} of slot {slot}.")
        for slot, start, token_ids, _, uncommitted, _ in segments if self._per_slot else ():
            live, end = self._live[slot], start + len(token_ids)
            if start and start not in live.reach:
                self._copy(self._state_at(slot, start), live, start)
            before, live.reach = live.reach.start if start else 0, range(0)
            self.committed[slot] = before, max(before, end - min(uncommitted, REWIND))
            for copy in self._copies[slot]:
                copy.cut(start)

    def finish(self, segments: Sequence[Segment]) -> None:
        for segment in segments if self._per_slot else ():
            end = segment.start + len(segment.token_ids)
            self._live[segment.slot].reach = range(int(self.committed[segment.slot, 1]), end + 1)

    def save_checkpoint(self, slot: int, checkpoint: StateCheckpoint) -> None:
        if reach := self._live[slot].reach:
            self._copy(self._live[slot], self._copies[slot][checkpoint], reach[-1])

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        """The target also gets the checkpoints that lie in the prefix, so that they outlive the source."""
        for state in self._live[target], *self._copies[target]:
            state.reach = range(0)
        if self.pool:
            self.pool.share(source, target, length)
        if self._per_slot and length:
            self._copy(self._state_at(source, length), self._live[target], length)
            for kept, inherited in zip(self._copies[source], self._copies[target], strict=True):
                if kept.reach and kept.reach.start <= length:
                    self._copy(kept, inherited, min(length, kept.reach[-1]))

    def read_pages(self, slot: int, pages: range) -> bytes:
        assert self.pool
        return b"".join(pool[:, page].tobytes() for page in self.pool.pages_of(slot, pages) for pool in self._pools)

    def write_pages(self, slot: int, first: int, data: memoryview) -> None:
        assert self.pool
        rows = np.frombuffer(data, np.uint8).reshape(-1, self.page_bytes)
        for page, row in zip(self.pool.pages_of(slot, range(first, first + len(rows))), rows, strict=True):
            for pool, part in zip(self._pools, _carve(row, [pool.shape[::2] for pool in self._pools]), strict=True):
                pool[:, page] = part

    def read_state(self, slot: int, length: int) -> bytes:
        """A copy, and then the least length that it can resume from."""
        memory = np.zeros(self.state_bytes, np.uint8)
        self._copy(self._state_at(slot, length), copy := _State(_carve(memory, self._copy_shapes)), length)
        memory[-_LENGTH_BYTES:] = list(copy.reach.start.to_bytes(_LENGTH_BYTES))
        return memory.tobytes()

    def write_state(self, slot: int, length: int, data: memoryview, held: int) -> None:
        reach = range(int.from_bytes(data[-_LENGTH_BYTES:]), length + 1)
        for copy in self._copies[slot]:
            copy.cut(held)
        self._copy(_State(_carve(np.frombuffer(data, np.uint8), self._copy_shapes), reach), self._live[slot], length)

    def _state_at(self, slot: int, length: int) -> _State:
        for state in self._live[slot], *self._copies[slot]:
            if length in state.reach:
                return state
        raise StillshapeError(f"Slot {slot} cannot resume at position {length}.")

    def _copy(self, source: _State, target: _State, length: int) -> None:
        first, target.reach = source.reach.start, range(0)
        for place, held, given in zip(self._per_slot, source.parts, target.parts, strict=True):
            for page in place.pages_for(first, length):
                given[:, page % given.shape[1]] = held[:, page % held.shape[1]]
        target.reach = range(first, length + 1)


def _copy_page(pools: Sequence[Array], source: int, target: int) -> None:
    for pool in pools:
        pool[:, target] = pool[:, source]


def _carve(memory: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Views of these shapes, one after another."""
    ends = itertools.accumulate(map(math.prod, shapes))
    flat = memory.reshape(-1)
    return [flat[end - math.prod(shape) : end].reshape(shape) for shape, end in zip(shapes, ends, strict=True)]


def _untouched_memory(shape: tuple[int, ...]) -> Array:
    try:
        memory = system.untouched_memory(math.prod(shape))
    except OSError as error:
        raise StillshapeError(f"Cannot reserve {math.prod(shape)} bytes for the cache: {error.strerror}.") from None
    return np.frombuffer(memory, np.uint8).reshape(shape)
