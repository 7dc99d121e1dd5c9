"""int8 weights in standard operators: a scale an output, and float32 activations, so no calibration is needed."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from stillshape.arrays import Array
from stillshape.graph_tools.passes.editing import Builder
from stillshape.graph_tools.portable.saving import WeightsFile


class Int8Matrix(NamedTuple):
    values: gs.Constant  # [outputs, inputs]
    scales: gs.Constant  # [outputs]

    def whole(self, build: Builder) -> gs.Variable:
        return build("DequantizeLinear", self.values, self.scales, axis=0)

    def rows(self, build: Builder, indices: gs.Tensor) -> gs.Variable:
        """`indices` is a vector."""
        scales = build("Reshape", build("Gather", self.scales, indices), [-1, 1])
        return build("Mul", build.cast(build("Gather", self.values, indices), np.float32), scales)


def store_int8(weights: WeightsFile, name: str, shape: tuple[int, ...], bands: Iterable[Array]) -> Int8Matrix:
    scales: list[Array] = []

    def quantized() -> Iterator[Array]:
        for band in bands:
            scales.append(np.maximum(np.abs(band).max(axis=1) / 127, np.finfo(np.float32).tiny))
            yield np.rint(band / scales[-1][:, None])

    values = weights.constant(name, "int8", shape, quantized())
    return Int8Matrix(values, gs.Constant(f"{name}.scales", np.concatenate(scales).astype(np.float32)))
