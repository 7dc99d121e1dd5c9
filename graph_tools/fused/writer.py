"""Streaming a checkpoint into a fused model's weights file."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from stillshape.arrays import Floats
from stillshape.console import track
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression import recipe
from stillshape.graph_tools.compression.columns import Columns
from stillshape.graph_tools.compression.compressor import Compressed, Compressor
from stillshape.graph_tools.fused.graph import build_graph
from stillshape.graph_tools.fused.layout import (
    GRAPH_FILE,
    OPERATOR_DOMAIN,
    WEIGHTS_FILE,
    FusedLayout,
    checksum,
)
from stillshape.graph_tools.weights.pack import PackedWeightsFile, pack
from stillshape.graph_tools.weights.quantize import CODE_BITS, quantize
from stillshape.patches import steps

DEFAULT_PRECISION = "int8"


def write(
    checkpoint: Checkpoint,
    folder: Path,
    precision: str,
    sequence_length: int | None,
    compressor: Compressor | None = None,
) -> dict[str, Any]:
    """Lengths are bound at load, so `sequence_length` changes nothing here."""
    zeros: dict[str, int] = {}
    with (folder / WEIGHTS_FILE).open("wb", buffering=1 << 22) as file:
        weights = PackedWeightsFile(file)
        for name in track(_in_order_of_use(checkpoint), f"Writing {precision} weights"):
            if len(checkpoint.shape(name)) == 1:
                weights.add_vector(name, checkpoint.read(name))
            elif compressor and (compressed := compressor.take(name.removesuffix(".weight"))):
                _add_compressed(weights, name, checkpoint.shape(name), compressed)
            else:
                zeros[name] = _add_matrix(weights, checkpoint, name, recipe.encoding_for(checkpoint, name, precision))
    layout = FusedLayout(checkpoint.architecture, weights.tensors)
    graph = build_graph(layout)
    (folder / GRAPH_FILE).write_bytes(graph)
    return {
        **layout.to_json(),
        "graph": {"operators": OPERATOR_DOMAIN, "checksum": checksum(graph)},
        "sparsity": compressor.sparsity if compressor else _share_of_layers(checkpoint, zeros),
    }


def _share_of_layers(checkpoint: Checkpoint, counts: dict[str, int]) -> float:
    names = [name for name in counts if name.startswith("layers.")]
    return sum(counts[name] for name in names) / sum(math.prod(checkpoint.shape(name)) for name in names)


def _in_order_of_use(checkpoint: Checkpoint) -> list[str]:
    """The layers' tensors and then the rest. A norm that stands alone lies before the steps whose result it takes."""
    modules: list[str | None] = []
    for stage in steps.stages(checkpoint.architecture)[1:-1]:
        start = len(modules)
        for step in stage:
            if isinstance(step, steps.Linear):
                modules += [step.norm, *step.group]
            elif isinstance(step, steps.Attend):
                modules += [step.q_norm, step.k_norm]
            else:
                modules.insert(start, step.name)
                start = len(modules)
    places = {module: place for place, module in enumerate(dict.fromkeys(modules))}
    return sorted(checkpoint.names, key=lambda name: places.get(name.rpartition(".")[0], len(places)))


def _add_columns(weights: PackedWeightsFile, module: str, columns: Columns) -> None:
    if not module.endswith(".gate"):  # it shares those of `up`
        weights.add_vector(f"{module}.column_scale", columns.scale)
        weights.add_vector(f"{module}.column_offset", columns.offset)


def _add_compressed(weights: PackedWeightsFile, name: str, shape: tuple[int, ...], matrix: Compressed) -> None:
    _add_columns(weights, name.removesuffix(".weight"), matrix.columns)
    weights.add_quantized(name, shape, [matrix.quantized], matrix.bits)


def _add_matrix(weights: PackedWeightsFile, checkpoint: Checkpoint, name: str, encoding: str) -> int:
    """Returns how many of its weights are zero."""
    module, zeros = name.removesuffix(".weight"), []
    bits = CODE_BITS.get(encoding)
    columns = recipe.columns_for(checkpoint, module, bits) if bits else Columns()
    _add_columns(weights, module, columns)

    def counted(band: Floats) -> Floats:
        zeros.append(int(np.count_nonzero(band == 0)))
        return columns.to_stored(band)

    shape, bands = checkpoint.shape(name), map(counted, checkpoint.bands(name))
    try:
        if bits:
            weights.add_quantized(name, shape, (quantize(band, bits) for band in bands), bits)
        else:
            weights.add(name, encoding, shape, (pack(band, encoding) for band in bands))
    except StillshapeError as error:
        raise StillshapeError(f"Cannot convert {name} to {encoding}: {error}") from None
    return sum(zeros)
