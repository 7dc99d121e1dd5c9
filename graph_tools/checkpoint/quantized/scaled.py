"""Weights with a tensor of scales beside them: compressed-tensors' layouts, and plain FP8.

Scales are a grid over [outputs, inputs]: one in all, one for each row, for each group of a row, or for each block.
"""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.graph_tools.checkpoint.coded_tensor import CodedTensor, Codes
from stillshape.graph_tools.checkpoint.protocol import Tensor
from stillshape.graph_tools.checkpoint.quantized.parts import (
    WORDS,
    Parts,
    group_size,
    read_order,
    unpack_bits,
    word_count,
)
from stillshape.graph_tools.checkpoint.stored_tensor import StoredTensor

_LARGEST_FP8 = 448


class _Grid:
    def __init__(self, parts: Parts, shape: tuple[int, ...], settings: dict[str, Any]) -> None:
        self._parts, (*stack, self._outputs, inputs) = parts, shape
        self._scales = parts.get("_scale_inv" if "_scale_inv" in parts else "_scale")  # both multiply, despite the name
        self._matrices, sizes = math.prod(stack), self._scales.shape[len(stack) :]
        if len(sizes) > 2 or self._scales.shape[: len(stack)] != tuple(stack):
            parts.refuse(f"the scales of {parts.stem} do not fit {list(shape)}")
        self._down, self._across = (*sizes, 1, 1)[:2]
        stated = [*(each.get("block_structure") for each in _schemes(settings)), settings.get("weight_block_size")]
        height, width = next((size for size in stated if isinstance(size, list) and len(size) == 2), (None, None))
        width = width or next(filter(None, (each.get("group_size") for each in _schemes(settings))), None)
        self._height = group_size(parts, self._outputs, self._down, height)
        self.group = group_size(parts, inputs, self._across, width)

    def scales(self, rows: Array) -> Floats:
        scales = self._of_rows(self._scales, rows)
        return np.exp2(scales - 127) if self._scales.dtype == "U8" else scales  # a byte is an exponent

    def zeros(self, rows: Array, bits: int) -> Floats:
        if "_zero_point" not in self._parts:
            return np.zeros((len(rows), self._across), np.float32)
        if (stored := self._parts.get("_zero_point")).shape == self._scales.shape:
            return self._of_rows(stored, rows)
        words = self._parts.get("_zero_point", word_count(self._outputs, bits), self._across, dtypes=WORDS)
        return unpack_bits(words.view().T, bits, self._outputs).T[rows].astype(np.float32) - (1 << bits - 1)

    def _of_rows(self, grid: StoredTensor, rows: Array) -> Floats:
        cells = rows // self._outputs * self._down + rows % self._outputs // self._height
        return grid.reshaped(self._matrices * self._down, self._across).read(cells)


def open_packed(parts: Parts, settings: dict[str, Any]) -> CodedTensor:
    """`weight_packed` has each row's codes, made unsigned, in 32-bit words."""
    outputs, inputs = map(int, parts.get("_shape", 2).view())
    words, stated = (
        parts.get("_packed", outputs, None, dtypes=WORDS),
        [each.get("num_bits", 8) for each in _schemes(settings)],
    )
    bits = next((each for each in stated if word_count(inputs, each) == words.shape[1]), 0)
    if not bits:
        parts.refuse(f"{parts.stem}_packed does not hold {inputs} codes a row")

    def read(rows: Array) -> Array:
        return unpack_bits(words.view()[rows], bits, inputs).astype(np.int16) - (1 << bits - 1)

    return _integers(parts, words, (outputs, inputs), bits, read, _Grid(parts, (outputs, inputs), settings))


def open_unpacked(parts: Parts, weights: Tensor, settings: dict[str, Any]) -> CodedTensor:
    """`weight` has a code in each element, or is still floats, which are rounded when the model is loaded."""
    if len(weights.shape) < 2 or 0 in weights.shape:
        parts.refuse(f"{parts.stem} has scales, and is no matrix")
    grid, inputs = _Grid(parts, weights.shape, settings), weights.shape[-1]
    values = weights.reshaped(math.prod(weights.shape[:-1]), inputs) if isinstance(weights, StoredTensor) else weights
    kinds = {(each.get("type", "int"), each.get("num_bits", 8)) for each in _schemes(settings)}
    if weights.is_float and len(kinds) != 1:
        parts.refuse(f"{parts.stem} has scales, and config.json does not say to what it is rounded")

    def scales_by_input(rows: Array) -> Floats:
        return grid.scales(rows).repeat(grid.group, 1)[:, :inputs]

    def read_fp8(rows: Array) -> Floats:
        codes, scales = values.read(rows), scales_by_input(rows)
        if weights.is_float:
            codes = (codes / scales).clip(-_LARGEST_FP8, _LARGEST_FP8).astype(ml_dtypes.float8_e4m3fn)
        return np.asarray(codes.astype(np.float32) * scales)

    if weights.dtype.startswith("F8") or (weights.is_float and kinds == {("float", 8)}):
        return CodedTensor(weights.path, "FP8", weights.shape, 8, read_fp8)
    bits = max((bits for kind, bits in kinds if kind == "int"), default=8)
    order = read_order(parts, "_g_idx", inputs, grid.group)

    def read_integers(rows: Array) -> Array:
        codes, half = values.read(rows), 1 << bits - 1
        if weights.is_float:
            groups = (np.arange(inputs) if order is None else np.argsort(order)) // grid.group
            codes = (codes / grid.scales(rows)[:, groups] + grid.zeros(rows, bits)[:, groups]).clip(-half, half - 1)
        return np.rint(codes).astype(np.int16)

    if not weights.is_float and weights.dtype not in ("I8", "int8"):
        parts.refuse(f"{parts.stem} is {weights.dtype}")
    return _integers(parts, weights, weights.shape, bits, read_integers, grid)


def _integers(
    parts: Parts, stored: Tensor, shape: tuple[int, ...], bits: int, signed: Callable[[Array], Array], grid: _Grid
) -> CodedTensor:
    order = read_order(parts, "_g_idx", shape[-1], grid.group)

    def read(rows: Array) -> Codes:
        codes = signed(rows) if order is None else signed(rows)[:, order]
        return Codes(codes, grid.scales(rows), grid.zeros(rows, bits), grid.group, order)

    shifted = "_zero_point" in parts and bool(grid.zeros(np.arange(math.prod(shape[:-1])), bits).any())
    return CodedTensor(stored.path, f"int{bits}", shape, bits, read, has_zero_points=shifted)


def _schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """How the weights of each group of layers are quantized."""
    return [group["weights"] for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
