"""int8 weights in standard operators: a scale for each output, and float32 activations, so nothing is calibrated."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from stillshape.arrays import Array
from stillshape.graph_tools.onnx_files.saving import ExternalDataFile
from stillshape.graph_tools.passes.editing import Builder


class Int8Matrix(NamedTuple):
    """Stored [inputs, outputs], the one order in which ONNX Runtime multiplies by it without expanding it."""

    weights: ExternalDataFile
    name: str
    shape: tuple[int, ...]
    place: tuple[int, int]  # offset and length
    scales: Array  # [outputs]

    def whole(self, build: Builder) -> gs.Variable:
        return build("DequantizeLinear", self._values(self.name), self.scales, axis=1)

    def rows(self, build: Builder, indices: gs.Tensor) -> gs.Variable:
        """[len(indices), inputs]. The table is a second name for these bytes: runtimes fuse only unshared weights."""
        codes = build.cast(build("Gather", self._values(f"{self.name}.table"), indices, axis=1), np.float32)
        return build("Transpose", build("Mul", codes, build("Gather", self.scales, indices)), perm=[1, 0])

    def _values(self, name: str) -> gs.Constant:
        return self.weights.refer(name, "int8", self.shape, *self.place)


def store_int8(weights: ExternalDataFile, name: str, bands: Iterable[Array]) -> Int8Matrix:
    """`bands` make up a matrix of [outputs, inputs]."""
    codes, scales = [], []
    for band in bands:
        scales.append(np.maximum(np.abs(band).max(axis=1) / 127, np.finfo(np.float32).tiny))
        codes.append(np.rint(band / scales[-1][:, None]).astype(np.int8).T)
    matrix = np.concatenate(codes, axis=1)
    place = weights.append(row.tobytes() for row in matrix)
    return Int8Matrix(weights, name, matrix.shape, place, np.concatenate(scales).astype(np.float32))
