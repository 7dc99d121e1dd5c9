"""How evenly a step's work can be shared among many threads: python -m benchmarks.scaling

Nothing is timed. The kernels' own rules cut a layer into tasks. A stage ends with its busiest thread, so the critical
path is the sum of those threads' work. Work is counted in multiplications.
"""

import ctypes
import re
from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

from benchmarks import report
from benchmarks.cache import CHECKOUT
from stillshape import kernel_library
from stillshape.graph_tools.weights.encodings import PANEL


def _kernel_sizes(header: str, *names: str) -> list[int]:
    text = (CHECKOUT / "kernels" / header).read_text(encoding="utf-8")
    return [int(re.findall(rf"\b{name} = (\d+)", text)[0]) for name in names]


SPAN, TILE_QUERIES = _kernel_sizes("kernels.h", "SPAN", "TILE_QUERIES")
ROW_PANELS, TILE_PANELS = _kernel_sizes("isa/x86_512.h", "ROW_PANELS", "TILE_PANELS")
THREADS = (8, 32, 64)
STEPS = {"decode at 2,048": (1, 2048), "prefill of 256": (256, 256)}  # rows, and positions once they are added


class Shape(NamedTuple):
    hidden: int
    inner: int
    heads: int
    kv_heads: int


MODELS = {"SmolLM2-360M": Shape(960, 2560, 15, 5), "Llama 3 8B": Shape(4096, 14336, 32, 8)}


class LinearSplit(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("strips", "strip_panels", "bands", "band_rows")]


class Stage(NamedTuple):
    tasks: int
    largest_task: int
    work: int


def stages(shape: Shape, rows: int, context: int, threads: int) -> Iterator[Stage]:
    """One layer's, as cut for so many threads."""
    library = ctypes.CDLL(kernel_library.library_path())
    split_linear, splits_context = library.stillshape_split_linear, library.stillshape_splits_context
    split_linear.argtypes, split_linear.restype = [ctypes.c_size_t] * 4, LinearSplit
    splits_context.argtypes, splits_context.restype = [ctypes.c_size_t] * 3, ctypes.c_bool

    hidden, inner, heads, kv_heads = shape
    head_size, group = hidden // heads, heads // kv_heads
    matrices = (hidden, hidden + 2 * kv_heads * head_size), (hidden, hidden), (2 * hidden, inner), (inner, hidden)
    for depth, outputs in matrices:  # a gate doubles its matrix's depth
        split = split_linear(rows, outputs, ROW_PANELS if rows == 1 else TILE_PANELS, threads)
        yield Stage(
            split.strips * split.bands, split.strip_panels * PANEL * split.band_rows * depth, rows * outputs * depth
        )

    tiles, spans = kv_heads * ceil(rows * group / TILE_QUERIES), ceil(context / SPAN)
    each_position = 2 * head_size * min(rows * group, TILE_QUERIES)
    work = 2 * hidden * rows * (context - (rows - 1) // 2)
    if tiles == kv_heads and splits_context(tiles, tiles * spans, threads):
        yield Stage(tiles * spans, each_position * SPAN, work)
        yield Stage(rows * heads, head_size * spans, 0)  # merging
    else:
        yield Stage(tiles, each_position * context, work)


def speed_up(layer: list[Stage], threads: int) -> float:
    """All the work over the critical path."""
    critical = sum(ceil(stage.tasks / threads) * stage.largest_task for stage in layer)
    return sum(stage.work for stage in layer) / critical


def table() -> str:
    cells = []
    for model, shape in MODELS.items():
        for step, (rows, context) in STEPS.items():
            row = [f"{model}, {step}"]
            for threads in THREADS:
                layer = list(stages(shape, rows, context, threads))
                tasks = sum(stage.tasks for stage in layer)
                row.append(f"{tasks:,} tasks, {speed_up(layer, threads):.1f} x")
            cells.append(row)
    return report.table(["One layer", *(f"{threads} threads" for threads in THREADS)], cells)


if __name__ == "__main__":
    print(table())
