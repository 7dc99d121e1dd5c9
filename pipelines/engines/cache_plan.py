"""Dividing a fused model's cache between its pool of pages and the slots' own places."""

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stillshape.console import format_bytes
from stillshape.errors import StillshapeError, check_choice, check_integer
from stillshape.folder import ModelFolder
from stillshape.graph_tools.fused.layout import CACHE_BLOCK_BYTES, FusedLayout
from stillshape.pipelines.engines.cache_layout import CACHE_PRECISIONS, COPIES, Place, plan_places
from stillshape.pipelines.engines.memory import MOST_DEFAULT_SLOTS, require_fit, spare_memory
from stillshape.pipelines.engines.page_pool import PAGE, count_pages
from stillshape.pipelines.engines.protocol import EngineSettings

PROVIDERS = ["CPUExecutionProvider"]
_OPTIONS = ("cache_memory", "cache_precision", "chunk_length", "providers")
_DEFAULT_CHUNK = 264  # two of the kernels' bands of rows
_LONGEST_CHUNK = 4096
_USUAL_POSITIONS = 2048  # of a slot, by which the default pool is sized
_FEWEST_POSITIONS = 128  # that a default length is cut down to
_KEPT_FOR_EACH_SLOT = 32  # sequences, where memory allows
_MOST_SPARE_SLOTS = 256
_TEXTS_IN_A_STEP = 64
_MOST_BLOCKS = 1 << 24  # as in kernels/operators/operator.h


class FusedOptions(NamedTuple):
    cache_precision: str
    chunk: int  # rows in a step
    cache_memory: int | None  # bytes

    @classmethod
    def read(cls, folder: ModelFolder, options: Mapping[str, Any]) -> "FusedOptions":
        for name in options:
            check_choice("engine option", name, _OPTIONS)
        if options.get("providers", PROVIDERS) not in (PROVIDERS, tuple(PROVIDERS)):
            raise StillshapeError("A fused model runs on CPUExecutionProvider only. Export the portable form instead.")
        usual = "int16" if folder.manifest.precision.startswith("int") else "float32"
        precision = check_choice("cache_precision", options.get("cache_precision", usual), CACHE_PRECISIONS)
        usual_chunk = _DEFAULT_CHUNK * (1 if folder.manifest.task == "generate" else 2)  # whole texts fill a step less
        chunk = check_integer("chunk_length", options.get("chunk_length", usual_chunk))
        if chunk > _LONGEST_CHUNK:
            raise StillshapeError(f"chunk_length {chunk} is past the limit of {_LONGEST_CHUNK}.")
        memory = options.get("cache_memory")
        return cls(precision, chunk, None if memory is None else check_integer("cache_memory", memory))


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


def longest_sequence(layout: FusedLayout, settings: EngineSettings, options: FusedOptions) -> int:
    """`settings.sequence_length`, or as much of it as the cache's memory holds beside the slots' own places."""
    allowed = _allowed_bytes(layout, settings, options)

    def is_too_long(length: int) -> bool:
        places = plan_places(layout.architecture, length, options.chunk, options.cache_precision)
        page_bytes, slot_bytes, rounding = _unit_bytes(places)
        slots = settings.slots or max(1, min(MOST_DEFAULT_SLOTS, allowed // 2 // max(slot_bytes, 1)))
        return rounding + count_pages(length) * page_bytes + slots * slot_bytes > allowed

    # Rather than fall below the usual length, the default takes more than its half of the memory.
    shortest = min(_FEWEST_POSITIONS if options.cache_memory else _USUAL_POSITIONS, settings.sequence_length)
    if not is_too_long(settings.sequence_length):
        return settings.sequence_length
    lengths = range(shortest, settings.sequence_length + 1, PAGE)
    return lengths[max(bisect.bisect(lengths, False, key=is_too_long) - 1, 0)]


def _allowed_bytes(layout: FusedLayout, settings: EngineSettings, options: FusedOptions) -> int:
    """By default, half of the memory that the weights leave."""
    wanted = options.cache_memory or spare_memory(settings, layout.weights_bytes) // 2
    return min(wanted, _MOST_BLOCKS * CACHE_BLOCK_BYTES)


def _unit_bytes(places: Sequence[Place]) -> tuple[int, int, int]:
    """Of a page of the pool, of a slot's own places with their copies, and of starting each place on a block."""
    page_bytes = sum(PAGE * place.position_bytes for place in places if not place.per_slot)
    own_bytes = sum(place.blocks for place in places if place.per_slot) * CACHE_BLOCK_BYTES
    return page_bytes, own_bytes + COPIES * copy_bytes(places), len(places) * CACHE_BLOCK_BYTES


def plan_whole_texts(layout: FusedLayout, rows: int, options: FusedOptions) -> CachePlan:
    """Nothing is kept between steps, so the layers use one pool in turn. Each text starts on a page."""
    place = plan_places(layout.architecture.with_attention(window=0), rows, rows, options.cache_precision)[0]
    pages = count_pages(rows) + _TEXTS_IN_A_STEP
    return CachePlan([place.with_pool_of(pages)], _TEXTS_IN_A_STEP, _TEXTS_IN_A_STEP, pages, count_pages(rows))


def plan_cache(layout: FusedLayout, settings: EngineSettings, options: FusedOptions) -> CachePlan:
    """The pool always holds one whole sequence."""
    places = plan_places(layout.architecture, settings.sequence_length, options.chunk, options.cache_precision)
    page_bytes, slot_bytes, rounding = _unit_bytes(places)
    whole, asked = count_pages(settings.sequence_length), options.cache_memory
    allowed = _allowed_bytes(layout, settings, options)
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
