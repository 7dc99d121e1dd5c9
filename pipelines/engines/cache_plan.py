"""Dividing a fused model's cache between its pool of pages and the slots' own places."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stillshape.console import format_bytes
from stillshape.errors import StillshapeError
from stillshape.graph_tools.fused.layout import CACHE_BLOCK_BYTES, FusedLayout
from stillshape.pipelines.engines.cache_layout import COPIES, PAGE, Place, count_pages
from stillshape.pipelines.engines.memory import MOST_DEFAULT_SLOTS, require_fit, spare_memory
from stillshape.pipelines.engines.protocol import EngineSettings

_USUAL_POSITIONS = 2048  # of a slot, by which the default pool is sized
_KEPT_FOR_EACH_SLOT = 32  # sequences, where memory allows
_MOST_SPARE_SLOTS = 256
_MOST_BLOCKS = 1 << 24  # as in kernels/operators/operator.h


@dataclass(frozen=True)
class CachePlan:
    places: list[Place]
    slots: int
    all_slots: int
    pages: int
    sequence_pages: int  # of the longest sequence

    def blocks_of(self, place: Place) -> int:
        return place.blocks * (self.all_slots if place.per_slot else 1)

    @property
    def blocks(self) -> int:
        return sum(map(self.blocks_of, self.places))

    @property
    def bytes(self) -> int:
        return self.blocks * CACHE_BLOCK_BYTES + self.all_slots * COPIES * copy_bytes(self.places)


def copy_bytes(places: Sequence[Place]) -> int:
    return sum(math.prod(place.copy_shape) for place in places if place.per_slot)


def plan_cache(places: Sequence[Place], settings: EngineSettings, layout: FusedLayout, asked: int | None) -> CachePlan:
    """The pool always holds one whole sequence. By default the cache takes at most half of the memory that is left."""
    page_bytes = sum(PAGE * place.position_bytes for place in places if not place.per_slot)
    slot_bytes = sum(place.blocks for place in places if place.per_slot) * CACHE_BLOCK_BYTES + COPIES * copy_bytes(
        places
    )
    whole = count_pages(settings.sequence_length)
    rounding = len(places) * CACHE_BLOCK_BYTES  # each place begins a block
    allowed = min(asked or spare_memory(settings, layout.weights_bytes) // 2, _MOST_BLOCKS * CACHE_BLOCK_BYTES)
    room = allowed - rounding - whole * page_bytes
    slots = settings.slots or max(1, min(MOST_DEFAULT_SLOTS, room // max(slot_bytes, 1)))
    room -= slots * slot_bytes
    if asked and room < 0:
        raise StillshapeError(
            f"A cache of {format_bytes(asked)} is too small: {slots} slots and one sequence of "
            f"{settings.sequence_length} tokens need {allowed - room:,} bytes. Raise it, or lower sequence_length."
        )
    room, usual = max(room, 0), min(slots * whole, max(2 * whole, slots * count_pages(_USUAL_POSITIONS)))
    most_spare = min(_KEPT_FOR_EACH_SLOT * slots, _MOST_SPARE_SLOTS)
    # Where each slot has places of its own, the spare ones and the pool get half of the room each.
    for_spare = (room if asked else min(room, usual * page_bytes or slots * slot_bytes)) // (2 if page_bytes else 1)
    spare = min(most_spare, for_spare // slot_bytes) if slot_bytes else most_spare
    wanted = (slots + spare) * whole if asked else usual
    room = max(room - spare * slot_bytes, 0)
    pages = max(min(wanted, whole + room // page_bytes), whole) if page_bytes else 0
    plan = CachePlan([place.with_pool_of(pages) for place in places], slots, slots + spare, pages, whole)
    beside = 4 * (slots * layout.architecture.vocabulary + plan.all_slots * whole)  # logits, and the page table
    require_fit(settings, slots, plan.bytes + beside, layout.weights_bytes)
    return plan
