"""Streaming a checkpoint into a fused model's weights file."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.console import track
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression import recipe
from stillshape.graph_tools.compression.columns import Columns
from stillshape.graph_tools.compression.compressor import Compressed, Compressor
from stillshape.graph_tools.compression.pack import pack, pack_matrix
from stillshape.graph_tools.compression.quantize import BLOCK, CODE_BITS, Quantized, quantize
from stillshape.graph_tools.fused.graph import build_graph
from stillshape.graph_tools.fused.layout import (
    GRAPH_FILE,
    OPERATOR_DOMAIN,
    VECTOR,
    WEIGHTS_FILE,
    FusedLayout,
    StoredWeights,
    checksum,
)

DEFAULT_PRECISION = "int8"
_ALIGNMENT = 64


class WeightsFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.tensors: dict[str, StoredWeights] = {}

    def add(self, name: str, encoding: str, shape: tuple[int, ...], pieces: Iterable[Array]) -> None:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset = self._file.tell()
        for piece in pieces:
            self._file.write(piece.data)
        block_size = BLOCK if encoding.removeprefix("sparse_") in CODE_BITS else None
        self.tensors[name] = StoredWeights(encoding, list(shape), block_size, offset, self._file.tell() - offset)

    def add_quantized(self, name: str, shape: tuple[int, ...], bands: Iterable[Quantized], bits: int) -> None:
        # Rows of a table are looked up one at a time, which a sparse layout cannot do.
        encoding, pieces = pack_matrix(bands, bits, sparse=False if name == "embedding.weight" else None)
        self.add(name, encoding, shape, pieces)

    def add_vector(self, name: str, values: Floats | None) -> None:
        if values is not None:
            self.add(name, VECTOR, values.shape, [np.ascontiguousarray(values, np.float32)])

    def add_columns(self, module: str, columns: Columns) -> None:
        if not module.endswith(".gate"):  # it shares those of `up`
            self.add_vector(f"{module}.column_scale", columns.scale)
            self.add_vector(f"{module}.column_offset", columns.offset)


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
        weights = WeightsFile(file)
        for name in track(_in_order_of_use(checkpoint.names), f"Writing {precision} weights"):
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


def _in_order_of_use(names: list[str]) -> list[str]:
    modules = ["attention_norm", "qkv", "q_norm", "k_norm", "out", "mlp_norm", "gate", "up", "down"]

    def place(name: str) -> tuple[int, int, int]:
        parts = name.split(".")
        return (0, int(parts[1]), modules.index(parts[2])) if parts[0] == "layers" else (1, 0, 0)

    return sorted(names, key=place)


def _add_compressed(weights: WeightsFile, name: str, shape: tuple[int, ...], matrix: Compressed) -> None:
    weights.add_columns(name.removesuffix(".weight"), matrix.columns)
    weights.add_quantized(name, shape, [matrix.quantized], matrix.bits)


def _add_matrix(weights: WeightsFile, checkpoint: Checkpoint, name: str, encoding: str) -> int:
    """Returns how many of its weights are zero."""
    module, zeros = name.removesuffix(".weight"), []
    bits = CODE_BITS.get(encoding)
    columns = recipe.columns_for(checkpoint, module, bits) if bits else Columns()
    weights.add_columns(module, columns)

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
