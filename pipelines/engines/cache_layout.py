"""What the steps of a fused model keep between tokens, and how much room it takes. See kernels/operators/cache.h."""

import math
from dataclasses import dataclass

from stillshape.graph_tools.fused.layout import CACHE_BLOCK_BYTES
from stillshape.patches import wiring
from stillshape.patches.architecture import Architecture
from stillshape.patches.steps import Attend, AttendLatent, ShortConv
from stillshape.pipelines.engines.page_pool import PAGE, count_pages

REWIND = 16  # the most tokens that a ring or a scan can take back
COPIES = 2  # of each slot's per-slot places, from which it can resume further back
# The bytes of a feature, the multiple that a key is padded to, and the bytes of a scale. See kernels/kernels.h.
CACHE_PRECISIONS = {"int8": (1, 32, 4), "int16": (2, 16, 4), "float32": (4, 16, 0)}
_SPAN = 128  # positions; a ring of keys holds whole spans
_STATE_COLUMNS = 32


@dataclass(frozen=True)
class Place:
    """One step's part of the cache. It is [lanes, pages, bytes], with a lane for each cached head.

    A per-slot place holds only the latest tokens, or a sum of all. A convolution's or a scan's
    is a single page. Any other place is a pool, which the slots share.
    """

    positions: int
    position_bytes: int
    shape: tuple[int, int, int]
    per_slot: bool
    window: int = 0

    @property
    def blocks(self) -> int:
        return _divide_up(math.prod(self.shape), CACHE_BLOCK_BYTES)

    @property
    def copy_shape(self) -> tuple[int, int, int]:
        lanes, _, size = self.shape
        return lanes, _pages_in_copy(self.window) if self.window else 1, size

    def with_pool_of(self, pages: int) -> "Place":
        lanes, _, size = self.shape
        return self if self.per_slot else Place(pages * PAGE, self.position_bytes, (lanes, pages, size), False)

    def pages_for(self, first: int, last: int) -> range:
        """What a per-slot place needs to resume anywhere from `first` to `last`. Numbers wrap around a ring."""
        return range(max(first - self.window + 1, 0) // PAGE, count_pages(last)) if self.window else range(1)


def plan_places(model: Architecture, length: int, rows: int, cache_precision: str) -> list[Place]:
    """For sequences of up to `length` tokens, in steps of up to `rows`. Each pool has room for one."""
    places = []
    for step in wiring.cached_steps(model):
        if isinstance(step, Attend):
            places.append(_attention_place(step, length, rows, cache_precision))
        elif isinstance(step, AttendLatent):
            places.append(_latent_place(step, length, cache_precision))
        elif isinstance(step, ShortConv):
            places.append(_single_page(step.taps - 1 + REWIND, step.width))
        else:
            scan = step.recurrence
            state = scan.heads * scan.key_size * _divide_up(scan.value_size, _STATE_COLUMNS) * _STATE_COLUMNS
            places.append(_single_page(REWIND, sum(scan.widths) + 2 * scan.heads, state))
    return places


def position_bytes(head_size: int, cache_precision: str) -> int:
    """One position of one cached head: its key and value, each padded. In integers each has a scale too."""
    feature_bytes, key_multiple, scale_bytes = CACHE_PRECISIONS[cache_precision]
    features = _divide_up(head_size, key_multiple) * key_multiple + _divide_up(head_size, 16) * 16
    return features * feature_bytes + 2 * scale_bytes


def _attention_place(step: Attend, length: int, rows: int, cache_precision: str) -> Place:
    attention = step.attention
    window, size = attention.window, position_bytes(attention.head_size, cache_precision)
    ring = _divide_up(window + max(rows, REWIND) + PAGE, _SPAN) * _SPAN
    # A ring can be cut back only a little, so it is used only where it saves memory, its copies included.
    is_ring = window > 0 and ring + COPIES * _pages_in_copy(window) * PAGE < length
    pages = count_pages(ring if is_ring else length)
    return Place(pages * PAGE, attention.kv_heads * size, (attention.kv_heads, pages, PAGE * size), is_ring, window)


def _latent_place(step: AttendLatent, length: int, cache_precision: str) -> Place:
    """Keys alone. Every head reads them, as its values too, so they are never int8."""
    feature_bytes, multiple, scale_bytes = CACHE_PRECISIONS["float32" if cache_precision == "float32" else "int16"]
    features, pages = step.attention.turning + step.attention.latent, count_pages(length)
    size = _divide_up(features, multiple) * multiple * feature_bytes + 2 * scale_bytes
    return Place(pages * PAGE, size, (1, pages, PAGE * size), per_slot=False)


def _single_page(positions: int, floats_each: int, state_floats: int = 0) -> Place:
    return Place(positions, 4 * floats_each, (1, 1, 4 * (state_floats + positions * floats_each)), per_slot=True)


def _pages_in_copy(window: int) -> int:
    return _divide_up(window + REWIND, PAGE) + 1


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)
