"""Pruning and quantizing a checkpoint against calibration text, a layer at a time as a writer asks for its matrices."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.allocation import allocate_bits
from stillshape.graph_tools.compression.columns import Columns, common_row
from stillshape.graph_tools.compression.curvature import DAMPING, Curvature, mean_product, token_weights
from stillshape.graph_tools.compression.forward import Forward, Group, flat, layer_groups
from stillshape.graph_tools.compression.options import CompressionOptions
from stillshape.graph_tools.compression.prune import prune
from stillshape.graph_tools.compression.recipe import Recipe
from stillshape.graph_tools.compression.rounding import balance_columns, round_columns
from stillshape.graph_tools.weights.quantize import CODE_BITS, Quantized, join_rows, quantize
from stillshape.patches.steps import Experts
from stillshape.patches.wiring import head_of

_HEAD_BAND_ROWS = 8192
_TIED_DAMPING = 0.3  # rows that are also looked up must stay close to their own values


class Compressed(NamedTuple):
    quantized: Quantized
    bits: int
    columns: Columns


class Compressor:
    def __init__(self, checkpoint: Checkpoint, windows: Array, options: CompressionOptions) -> None:
        """`windows` is [windows, tokens] of token ids."""
        self._checkpoint = checkpoint
        groups = [group for layer in layer_groups(checkpoint) for group in layer]
        run = options.sparsity.run if options.sparsity else 1
        for module, *_ in groups:
            if (width := checkpoint.shape(f"{module}.weight")[1]) % run:
                raise StillshapeError(f"2:4 sparsity needs widths that 4 divides, and {module} has {width} inputs.")
        self._bits = dict.fromkeys(groups, CODE_BITS[options.precision])
        if options.precision == "int4" and not options.sparsity:
            self._bits = allocate_bits(checkpoint, windows, options.bits_per_weight)
        # Pruning's errors are large enough to be worth a second, exact stream for later matrices to steer back to.
        self._exact = _Recording(checkpoint) if options.sparsity else None
        self._forward = _Compressing(checkpoint, self._bits, options, self._exact)
        self._x = self._forward.embed(windows)
        self._exact_x = self._exact.embed(windows) if self._exact else self._x
        self._layers_done = 0

    @property
    def sparsity(self) -> float:
        """The share of the finished layers' weights that were zero before rounding."""
        return self._forward.zeros / self._forward.weights

    def take(self, module: str) -> Compressed | None:
        """None for a matrix that is left to the writer. Each is given once, and waits in memory until then."""
        if module.startswith("layers."):
            self._advance(int(module.split(".")[1]) + 1)
            return self._forward.finished.pop(module, None)
        if (module,) not in self._bits:
            return None
        self._advance(self._checkpoint.architecture.layers)
        return self._compress_head()

    def _advance(self, layers: int) -> None:
        for index in range(self._layers_done, layers):
            if self._exact:
                self._exact.seen.clear()
                self._exact_x = self._exact.layer(index, self._exact_x)
            self._x = self._forward.layer(index, self._x)
            self._layers_done += 1

    def _compress_head(self) -> Compressed:
        checkpoint, module = self._checkpoint, head_of(self._checkpoint.architecture).matrix
        name, bits, x = f"{module}.weight", self._bits[module,], flat(self._forward.head_input(self._x))
        damping = _TIED_DAMPING if checkpoint.architecture.tied_head else DAMPING
        curvature = Curvature(_checked(mean_product(x, x, token_weights(x)), module), len(x), damping=damping)
        centred, scale, parts = Columns(offset=common_row(checkpoint.bands(name))), None, []
        for start in range(0, checkpoint.shape(name)[0], _HEAD_BAND_ROWS):
            columns = centred.to_stored(checkpoint.read(name, start, start + _HEAD_BAND_ROWS)).T[curvature.order]
            scale = balance_columns(columns, curvature, bits) if scale is None else scale
            parts.append(round_columns(columns, columns == 0, scale, curvature, bits))
        assert scale is not None
        quantized = join_rows(parts)
        return Compressed(quantized, bits, Columns(scale[curvature.restore], centred.offset))


class _Recording(Forward):
    """The float model. It keeps each group's input or, where the group adds to the residual stream, the sum."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.seen: dict[Group, Floats] = {}

    def project(self, group: Group, x: Floats, residual: Floats | None, then: Callable[[Floats], Floats]) -> Floats:
        y = super().project(group, x, residual, then)
        self.seen[group] = x if residual is None else y
        return y

    def experts(self, step: Experts, x: Floats, scores: Floats, residual: Floats | None = None) -> Floats:
        """Only their input is kept, since the compressed model may route its tokens otherwise."""
        self.seen[step.name,] = x
        return Forward(self.checkpoint).experts(step, x, scores, residual)


class _Compressing(Forward):
    """Compresses each group when its input is known, so every matrix is fitted to the errors of those before it."""

    def __init__(
        self, checkpoint: Checkpoint, bits: dict[Group, int], options: CompressionOptions, exact: _Recording | None
    ) -> None:
        super().__init__(checkpoint)
        self._bits, self._sparsity, self._exact = bits, options.sparsity, exact
        self._recipe = Recipe(checkpoint, options.precision)
        self.finished: dict[str, Compressed] = {}
        self.zeros = self.weights = 0

    def expert(self, step: Experts, index: int, x: Floats, rows: Array) -> Floats:
        if self._exact:
            self._exact.expert(step, index, self._exact.seen[step.name,], rows)
        return super().expert(step, index, x, rows)

    def matrix(self, group: Group, x: Floats, residual: Floats | None) -> Floats:
        matrix, x = super().matrix(group, x, residual), flat(x)
        if group not in self._bits:
            return matrix
        bits = self._bits[group]
        if not len(x):  # an expert that the text never reached
            plain = self._recipe.columns(group[-1], bits)
            assert plain.scale is not None
            return self._finish(group, quantize(plain.to_stored(matrix), bits), plain.scale, matrix == 0)
        weights = token_weights(x)
        together = self._sparsity.run if self._sparsity else 1
        curvature = Curvature(_checked(mean_product(x, x, weights), group[0]), len(x), together=together)
        columns = matrix.T[curvature.order]
        zeros = columns == 0
        if self._sparsity and self._exact:
            exact = flat(self._exact.seen.pop(group))
            if residual is None:
                wanted = mean_product(x, exact, weights) @ matrix.T
            else:
                wanted = mean_product(x, exact - flat(residual) - self.bias(group), weights)
            # The dense matrix that best gives the float model's outputs from the compressed model's inputs.
            target = curvature.solve(wanted[curvature.order] + curvature.ridge[:, None] * columns)
            columns = prune(target, zeros, curvature, self._sparsity)
            zeros = columns == 0
        scale = balance_columns(columns, curvature, bits)
        quantized = round_columns(columns, zeros, scale, curvature, bits)
        return self._finish(group, quantized, scale[curvature.restore], zeros)

    def _finish(self, group: Group, quantized: Quantized, scale: Floats, zeros: Array) -> Floats:
        shares = np.split(quantized.codes, len(group)), np.split(quantized.scales, len(group))
        for module, codes, scales in zip(group, *shares, strict=True):
            self.finished[module] = Compressed(Quantized(codes, scales), self._bits[group], Columns(scale))
        self.zeros, self.weights = self.zeros + int(zeros.sum()), self.weights + zeros.size
        return quantized.dequantize(len(scale)) * scale


def _checked(products: Floats, module: str) -> Floats:
    if not np.isfinite(products).all():
        raise StillshapeError(f"The inputs of {module} overflow float32: the checkpoint is damaged.")
    return products
