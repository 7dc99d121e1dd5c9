"""Streaming a checkpoint into a fused model's weights file."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stillshape.arrays import Array
from stillshape.console import track
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.columns import Columns
from stillshape.graph_tools.compression.compressor import Compressor
from stillshape.graph_tools.compression.input_sizes import measure_input_sizes
from stillshape.graph_tools.compression.kept_codes import CodeKeeper, Target
from stillshape.graph_tools.compression.recipe import Recipe
from stillshape.graph_tools.compression.units import Parts
from stillshape.graph_tools.fused.graph import build_graph
from stillshape.graph_tools.fused.layout import (
    GRAPH_FILE,
    GRAPH_VERSION,
    WEIGHTS_FILE,
    FusedLayout,
    checksum,
)
from stillshape.graph_tools.weights.encodings import PANEL, Encoding
from stillshape.graph_tools.weights.hashed_file import HashedFile
from stillshape.graph_tools.weights.pack import PackedBand, join_bands, pack, pack_band, round_and_pack
from stillshape.graph_tools.weights.weights_file import PackedPart, WeightsFile
from stillshape.parallel import in_parallel
from stillshape.patches import steps, wiring

DEFAULT_PRECISION = "int8"
_KEPT_BAND_CODES = 1 << 21  # they are a byte each and quick to move, so smaller bands would wait for the interpreter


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
    is_measured = checkpoint.architecture.output == "hidden" and precision == "int8" and not (compressor or keeper)
    recipe = Recipe(checkpoint, precision, measure_input_sizes(checkpoint, folder) if is_measured else None)
    with HashedFile(folder / WEIGHTS_FILE) as file:
        weights = WeightsFile(file)
        writer = _WeightsWriter(weights, checkpoint, recipe, compressor, keeper)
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
        weights: WeightsFile,
        checkpoint: Checkpoint,
        recipe: Recipe,
        compressor: Compressor | None,
        keeper: CodeKeeper | None,
    ) -> None:
        self._weights, self._checkpoint, self._recipe, self._compressor = weights, checkpoint, recipe, compressor
        self._keeper = keeper
        self._tables = {step.name for step in wiring.steps_of(checkpoint.architecture, steps.Lookup)}
        self._by_head = wiring.matrices_by_head(checkpoint.architecture)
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
                columns, parts = self._pack(module)
                self._add_columns(module, columns)
                self._weights.add_matrix(name, shape[1], parts)
            else:
                self._add_stack(module, (len(members), *shape), members)
        except StillshapeError as error:
            if len(shape) == 1 or self._compressor:
                raise
            encoding = self._recipe.encoding(members[0].removesuffix(".weight"))
            raise StillshapeError(f"Cannot convert {name} to {encoding.name}: {error}") from None

    def _add_stack(self, module: str, shape: tuple[int, ...], members: list[str]) -> None:
        scales = []

        def one_at_a_time() -> Iterator[PackedPart]:
            for member in members:
                columns, (matrix,) = self._pack(member.removesuffix(".weight"))
                if columns.scale is not None:
                    scales.append(columns.scale)
                yield matrix

        self._weights.add_stack(f"{module}.weight", shape, one_at_a_time())
        self._add_columns(module, Columns(np.concatenate(scales) if scales else None))

    def _add_columns(self, module: str, columns: Columns) -> None:
        if not module.endswith(".gate"):  # it shares those of `up`
            self._weights.add_vector(f"{module}.column_scale", columns.scale)
            self._weights.add_vector(f"{module}.column_offset", columns.offset)
            self._weights.add_vector(f"{module}.column_order", columns.order)

    def _pack(self, module: str) -> tuple[Columns, list[PackedPart]]:
        if self._compressor and (compressed := self._compressor.take(module)):
            return compressed.columns, self._join(module, compressed.pack())
        rows, encoding = range(self._checkpoint.shape(f"{module}.weight")[0]), self._recipe.encoding(module)
        self._zeros[module] = 0
        if not encoding.is_quantized:
            return Columns(), [PackedPart(encoding.name, len(rows), self._floats(module, encoding))]
        parts, bits = self._compressor.plan.get(module) if self._compressor else None, encoding.bits
        if self._keeper and (target := self._keeper.target(module)):
            if target.keeps_codes:
                return Columns(order=target.order), self._keep(module, self._keeper, target)
            parts, bits = target.parts, target.fewest_bits
        columns = self._recipe.columns(module, bits)

        def rounded(band: slice, encoding: Encoding) -> tuple[PackedBand, int]:
            weights = self._checkpoint.read(f"{module}.weight", band.start, band.stop)
            return round_and_pack(Columns(offset=columns.offset).to_stored(weights), columns.scale, encoding)

        return columns, self._pack_parts(module, parts or [(encoding, rows)], rounded)

    def _keep(self, module: str, keeper: CodeKeeper, target: Target) -> list[PackedPart]:
        width = self._checkpoint.shape(f"{module}.weight")[1]

        def kept(band: slice, encoding: Encoding) -> tuple[PackedBand, int]:
            quantized = keeper.encode(module, band, encoding, target.order)
            return pack_band(quantized), quantized.count_zeros(width)

        return self._pack_parts(module, target.parts, kept, _KEPT_BAND_CODES // width // PANEL * PANEL)

    def _pack_parts(
        self, module: str, parts: Parts, work: Callable[[slice, Encoding], tuple[PackedBand, int]], least_rows: int = 0
    ) -> list[PackedPart]:
        """`work` packs a band of rows, and counts its zeros."""
        packed = []
        for encoding, rows in parts:
            bands = self._checkpoint.cut(f"{module}.weight", rows, least_rows)
            done = in_parallel(lambda job: work(*job), [(band, encoding) for band in bands])
            packed.append([band for band, _ in done])
            self._zeros[module] += sum(zeros for _, zeros in done)
        return self._join(module, packed)

    def _join(self, module: str, parts: Sequence[Sequence[PackedBand]]) -> list[PackedPart]:
        """With a bitmask, a table could not give one row at a time, and a part or a head would have no known size."""
        sparse = False if module in self._tables | self._by_head or len(parts) > 1 else None
        return [join_bands(bands, sparse=sparse) for bands in parts]

    def _floats(self, module: str, encoding: Encoding) -> Iterator[Array]:
        for band in self._checkpoint.bands(f"{module}.weight"):
            self._zeros[module] += int(np.count_nonzero(band == 0))
            yield pack(band, encoding)
