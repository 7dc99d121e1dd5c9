"""Compressing one group of matrices, given the input that it has in the model."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from stillshape import kernel_library
from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.columns import Columns, column_sums, common_row, mean_squares, row_sums
from stillshape.graph_tools.compression.factors import Factor, FullFactor, LowRankFactor
from stillshape.graph_tools.compression.forward import Product
from stillshape.graph_tools.compression.hessian import DAMPING, Hessian, mean_product, token_weights
from stillshape.graph_tools.compression.prune import Sparsity, prune
from stillshape.graph_tools.compression.rounding import SweepingRounder, sweep_order
from stillshape.graph_tools.compression.units import Plan
from stillshape.graph_tools.weights.encodings import PANEL, Encoding
from stillshape.graph_tools.weights.pack import PackedBand, pack_band
from stillshape.graph_tools.weights.quantize import quantize
from stillshape.graph_tools.weights.quantized import Quantized, join_rows
from stillshape.parallel import in_parallel, pieces

_SWEPT_ROWS = 256  # in one task. Each task reads all of H's factor
_PACKED_ROWS = 1024
_KERNEL_TOKENS = 132  # a band of rows, in kernels/kernels.h
_TIED_DAMPING = 0.3  # rows that are also looked up must stay close to their own values


class Compressed(NamedTuple):
    parts: list[Quantized]
    columns: Columns
    zeros: int = 0  # among its weights, before rounding

    def pack(self) -> list[list[PackedBand]]:
        """Each part's bands."""
        return [
            in_parallel(pack_band, map(part.rows, pieces(len(part.codes), _PACKED_ROWS, PANEL))) for part in self.parts
        ]


Fitted = dict[str, Compressed]  # by module. Below, a `group` is the plan of matrices that read one input


def kernel_product(parts: Iterable[list[PackedBand]], column_scale: Floats | None) -> Product:
    """Of these matrices, one above the other.

    The kernels are twice as fast as floats, and round the inputs as they will in the running model.
    """
    matrices = [
        (
            sum(band.rows for band in bands),
            np.concatenate([band.panels for band in bands]),
            bands[0].encoding.name.encode(),
        )
        for bands in parts
    ]
    ends = np.cumsum([rows for rows, *_ in matrices])

    def product(x: Floats) -> Floats:
        x, y = np.ascontiguousarray(x, np.float32), np.empty((len(x), ends[-1]), np.float32)
        scale = np.ones(x.shape[1], np.float32) if column_scale is None else column_scale

        def multiply(tokens: slice) -> None:
            for matrix, end in zip(matrices, ends, strict=True):
                first = y[tokens, end - matrix[0] :].ctypes.data
                if not kernel_library.functions().stillshape_multiply(
                    x[tokens], *x[tokens].shape, *matrix, scale, first, ends[-1]
                ):
                    raise MemoryError

        in_parallel(multiply, pieces(len(x), _KERNEL_TOKENS))
        return y

    return product


def product_of(fitted: Fitted) -> Product:
    scale = next(iter(fitted.values())).columns.scale
    return kernel_product((bands for compressed in fitted.values() for bands in compressed.pack()), scale)


def fit_to_guess(checkpoint: Checkpoint, group: Plan, columns: Columns) -> Fitted:
    return _round(checkpoint, group, quantize, columns, columns.to_stored)


def fit_to_inputs(
    checkpoint: Checkpoint, group: Plan, x: Floats, *, is_calibrated: bool, offset: Floats | None = None
) -> Fitted:
    """Without calibration, x is a few hundred tokens. `offset` is a row that is taken from all the others."""
    centred = Columns(offset=offset)
    squares = mean_squares(checkpoint.map_bands(lambda band: column_sums(centred.to_stored(band)), list(group)))
    if is_calibrated:
        factor: Factor = _full_factor(_products(x, group), len(x), group)
    else:
        factor = sample_factor(x, group)
    rounder = SweepingRounder(factor, squares, fewest_bits(group))
    return _round(checkpoint, group, rounder.round, centred._replace(scale=rounder.column_scale), centred.to_stored)


def sample_factor(x: Floats, group: Plan) -> Factor:
    x = x * token_weights(x)
    return LowRankFactor(x, _order(_checked(np.square(x).mean(0), group), group))


def _full_factor(products: Floats, tokens: int, group: Plan) -> Factor:
    damping = _TIED_DAMPING if "embedding" in group else DAMPING
    return FullFactor(products, tokens, _order(products.diagonal(), group), damping)


def _order(energy: Floats, group: Plan) -> Array:
    return sweep_order(energy, max(encoding.step_inputs for encoding in _encodings(group)))


def head_offset(checkpoint: Checkpoint, head: str) -> Floats | None:
    return common_row(checkpoint.map_bands(row_sums, [head]))


def fit_pruned(checkpoint: Checkpoint, group: Plan, x: Floats, wanted: Floats, sparsity: Sparsity) -> Fitted:
    """`wanted` is [inputs, outputs]: the mean product of x with what the float model gives here.

    The matrices have one encoding, and one size.
    """
    products, (encoding,) = _products(x, group, pruning=True), _encodings(group)
    hessian = Hessian(products, len(x), together=sparsity.run)
    matrix = np.concatenate([checkpoint.read(f"{module}.weight") for module in group])
    bands = pieces(len(matrix), _SWEPT_ROWS)

    def prune_band(rows: slice) -> Floats:
        columns = matrix[rows].T[hessian.order]
        # The dense matrix that best gives the float model's outputs from the compressed model's inputs.
        target = hessian.solve(wanted[hessian.order, rows] + hessian.ridge[:, None] * columns)
        matrix[rows] = prune(target, columns == 0, hessian, sparsity)[hessian.restore].T
        return column_sums(matrix[rows])

    squares = mean_squares(in_parallel(prune_band, bands))
    rounder = SweepingRounder(_full_factor(products, len(x), group), squares, encoding.bits)
    quantized = join_rows(in_parallel(lambda rows: rounder.round(matrix[rows], encoding), bands))
    height, columns = len(matrix) // len(group), Columns(rounder.column_scale)
    shares = {module: slice(place * height, (place + 1) * height) for place, module in enumerate(group)}
    return {
        module: Compressed([quantized.rows(rows)], columns, int(np.count_nonzero(matrix[rows] == 0)))
        for module, rows in shares.items()
    }


def fewest_bits(group: Plan) -> int:
    return min(encoding.bits for encoding in _encodings(group))


def _encodings(group: Plan) -> set[Encoding]:
    return {encoding for parts in group.values() for encoding, _ in parts}


def _round(
    checkpoint: Checkpoint,
    group: Plan,
    rounding: Callable[[Floats, Encoding], Quantized],
    columns: Columns,
    prepare: Callable[[Floats], Floats],
) -> Fitted:
    def round_part(name: str, encoding: Encoding, rows: range) -> tuple[Quantized, int]:
        def round_band(band: slice) -> tuple[Quantized, int]:
            weights = checkpoint.read(name, band.start, band.stop)
            return rounding(prepare(weights), encoding), int(np.count_nonzero(weights == 0))

        bands, zeros = zip(*in_parallel(round_band, checkpoint.cut(name, rows, _SWEPT_ROWS)), strict=True)
        return join_rows(bands), sum(zeros)

    fitted = {}
    for module, parts in group.items():
        rounded, zeros = zip(*(round_part(f"{module}.weight", *part) for part in parts), strict=True)
        fitted[module] = Compressed(list(rounded), columns, sum(zeros))
    return fitted


def _products(x: Floats, group: Plan, *, pruning: bool = False) -> Floats:
    products = mean_product(x, x, token_weights(x, pruning=pruning))
    _checked(products.diagonal(), group)
    return products


def _checked(squares: Floats, group: Plan) -> Floats:
    if not np.isfinite(squares).all():
        raise StillshapeError(f"The inputs of {next(iter(group))} overflow float32: the checkpoint is damaged.")
    return squares
