"""Streaming a checkpoint into a fused model's weights file."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.console import track
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.columns import Columns
from stillshape.graph_tools.compression.compressor import Compressor
from stillshape.graph_tools.compression.kept_codes import CodeKeeper
from stillshape.graph_tools.compression.recipe import Recipe
from stillshape.graph_tools.compression.rounding import Coding
from stillshape.graph_tools.fused.graph import build_graph
from stillshape.graph_tools.fused.layout import (
    GRAPH_FILE,
    GRAPH_VERSION,
    WEIGHTS_FILE,
    FusedLayout,
    checksum,
)
from stillshape.graph_tools.weights.hashed_file import HashedFile
from stillshape.graph_tools.weights.pack import (
    PackedBand,
    PackedWeightsFile,
    join_bands,
    pack,
    pack_matrix,
    round_and_pack,
)
from stillshape.graph_tools.weights.quantize import Quantized
from stillshape.patches import steps, wiring

DEFAULT_PRECISION = "int8"


def write(
    checkpoint: Checkpoint,
    folder: Path,
    precision: str,
    sequence_length: int | None,
    compressor: Compressor | None = None,
    keeper: CodeKeeper | None = None,
) -> dict[str, Any]:
    """Lengths are bound at load, so `sequence_length` changes nothing here.

    With a `keeper`, `precision` is only for the matrices that have no codes.
    """
    with HashedFile(folder / WEIGHTS_FILE) as file:
        weights = PackedWeightsFile(file)
        writer = _WeightsWriter(weights, checkpoint, Recipe(checkpoint, precision), compressor, keeper)
        for name, members in track(_in_order_of_use(checkpoint), f"Writing {'the' if keeper else precision} weights"):
            writer.add(name, members)
    layout = FusedLayout(checkpoint.architecture, weights.tensors, keeper is not None)
    graph = build_graph(layout)
    (folder / GRAPH_FILE).write_bytes(graph)
    return {
        **layout.to_json(),
        "graph": {"operators": GRAPH_VERSION, "checksum": checksum(graph)},
        "sparsity": compressor.sparsity if compressor else writer.sparsity,
        "checksums": {WEIGHTS_FILE: file.sha256},
        **({"codes": keeper.record} if keeper else {}),
    }


def _in_order_of_use(checkpoint: Checkpoint) -> list[tuple[str, list[str]]]:
    """Each stored tensor, with the checkpoint's that it holds: itself, or a stack's experts.

    The layers' come first. A norm that stands alone lies before the steps whose result it takes.
    """
    modules: list[str | None] = []
    for stage in wiring.stages(checkpoint.architecture)[1:-1]:
        start = len(modules)
        for step in stage:
            match step:
                case steps.Linear():
                    modules += [step.norm, *step.group]
                case steps.Attend():
                    modules += [step.q_norm, step.k_norm, step.v_norm, step.name]
                case steps.Experts():
                    modules += [step.norm, step.name, *(f"{step.name}.{role}" for role in steps.EXPERT_ROLES)]
                case steps.Norm():
                    modules.insert(start, step.name)
                    start = len(modules)
                case _:
                    modules.append(step.name)
    places = {module: place for place, module in enumerate(dict.fromkeys(modules))}
    stored: dict[str, list[str]] = {}
    for name in checkpoint.names:
        stored.setdefault(steps.stack_name(name), []).append(name)
    return sorted(stored.items(), key=lambda entry: places.get(entry[0].rpartition(".")[0], len(places)))


class _WeightsWriter:
    def __init__(
        self,
        weights: PackedWeightsFile,
        checkpoint: Checkpoint,
        recipe: Recipe,
        compressor: Compressor | None,
        keeper: CodeKeeper | None,
    ) -> None:
        self._weights, self._checkpoint, self._recipe, self._compressor = weights, checkpoint, recipe, compressor
        self._keeper = keeper
        self._tables = {step.name for step in wiring.steps_of(checkpoint.architecture, steps.Lookup)}
        self._zeros: dict[str, int] = {}

    @property
    def sparsity(self) -> float:
        """The share of zeros in the layers' plainly rounded matrices."""
        modules = [module for module in self._zeros if module.startswith("layers.") and module not in self._tables]
        sizes = [math.prod(self._checkpoint.shape(f"{module}.weight")) for module in modules]
        return sum(self._zeros[module] for module in modules) / sum(sizes)

    def add(self, name: str, members: list[str]) -> None:
        shape, module = self._checkpoint.shape(members[0]), name.removesuffix(".weight")
        try:
            if len(shape) == 1:
                self._weights.add_vector(name, np.concatenate([self._checkpoint.read(member) for member in members]))
            elif members == [name]:
                columns, encoding, pieces = self._pack(module)
                self._add_columns(module, columns)
                self._weights.add(name, encoding, shape, pieces)
            else:
                self._add_stack(module, (len(members), *shape), members)
        except StillshapeError as error:
            if len(shape) == 1 or self._compressor:
                raise
            encoding = self._recipe.encoding(members[0].removesuffix(".weight"))
            raise StillshapeError(f"Cannot convert {name} to {encoding}: {error}") from None

    def _add_stack(self, module: str, shape: tuple[int, ...], members: list[str]) -> None:
        scales = []

        def one_at_a_time() -> Iterator[tuple[str, Iterable[Array]]]:
            for member in members:
                columns, encoding, pieces = self._pack(member.removesuffix(".weight"))
                if columns.scale is not None:
                    scales.append(columns.scale)
                yield encoding, pieces

        self._weights.add_stack(f"{module}.weight", shape, one_at_a_time())
        self._add_columns(module, Columns(np.concatenate(scales) if scales else None))

    def _add_columns(self, module: str, columns: Columns) -> None:
        if not module.endswith(".gate"):  # it shares those of `up`
            self._weights.add_vector(f"{module}.column_scale", columns.scale)
            self._weights.add_vector(f"{module}.column_offset", columns.offset)
            self._weights.add_vector(f"{module}.column_order", columns.order)

    def _pack(self, module: str) -> tuple[Columns, str, Iterable[Array]]:
        sparse = False if module in self._tables else None  # a sparse layout cannot give one row at a time
        if self._compressor and (compressed := self._compressor.take(module)):
            return compressed.columns, *join_bands(compressed.pack(), sparse=sparse)
        coding, self._zeros[module] = self._recipe.coding(module), 0
        if self._keeper and coding and (target := self._keeper.target(module)):
            if target.keeps_codes:
                kept = self._counting_zeros(module, self._keeper.bands(module, target))
                return Columns(order=target.order), *pack_matrix(kept, target.bits, sparse=sparse)
            coding = Coding(target.bits)
        if coding is None:
            return Columns(), self._recipe.encoding(module), self._floats(module)
        columns, (bits, compact) = self._recipe.columns(module, coding.bits), coding

        def packed(band: Floats) -> tuple[PackedBand, int]:
            centred = Columns(offset=columns.offset).to_stored(band)
            return round_and_pack(centred, columns.scale, bits, compact=compact)

        bands, zeros = zip(*self._checkpoint.map_bands(packed, [module]), strict=True)
        self._zeros[module] = sum(zeros)
        return columns, *join_bands(bands, sparse=sparse)

    def _floats(self, module: str) -> Iterator[Array]:
        for band in self._checkpoint.bands(f"{module}.weight"):
            self._zeros[module] += int(np.count_nonzero(band == 0))
            yield pack(band, self._recipe.encoding(module))

    def _counting_zeros(self, module: str, bands: Iterable[Quantized]) -> Iterator[Quantized]:
        width = self._checkpoint.shape(f"{module}.weight")[1]
        for band in bands:
            zeros = band.codes == (0 if band.zero_points is None else band.zero_points[..., None])
            self._zeros[module] += int(np.count_nonzero(zeros.reshape(len(zeros), -1)[:, :width]))
            yield band
