"""The MIL operators that the decoder uses, in numpy and in float32. Parameters have their MIL names."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stillshape.arrays import Array


def _dequantize(data: Array, scale: Array) -> Array:
    blocks = data.reshape(*scale.shape, -1)  # a block lies within one row
    return np.asarray(blocks * scale[..., None]).reshape(data.shape)


def _concat(values: Sequence[Array], axis: int, interleave: bool = False) -> Array:
    if interleave:
        raise ValueError("an interleaved concat is not supported")
    return np.concatenate(values, axis)


def _gather(x: Array, indices: Array, axis: int, batch_dims: int = 0, validate_indices: bool = False) -> Array:
    if batch_dims or indices.min() < 0:  # numpy would wrap a negative index, which Core ML leaves undefined
        raise ValueError("gather takes plain indices from 0")
    return np.take(x, indices, axis)


def _slice_by_size(x: Array, begin: Sequence[int], size: Sequence[int]) -> Array:
    return x[tuple(slice(first, first + count) for first, count in zip(begin, size, strict=True))]


def _matmul(x: Array, y: Array, transpose_x: bool = False, transpose_y: bool = False) -> Array:
    return np.asarray((x.swapaxes(-1, -2) if transpose_x else x) @ (y.swapaxes(-1, -2) if transpose_y else y))


def _layer_norm(x: Array, axes: Sequence[int], gamma: Array, beta: Array, epsilon: float) -> Array:
    centred = x - x.mean(tuple(axes), keepdims=True)
    return np.asarray(centred / np.sqrt(np.square(centred).mean(tuple(axes), keepdims=True) + epsilon) * gamma + beta)


def _softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _normal_cdf(x: Array) -> Array:
    """Abramowitz and Stegun's 7.1.26 for erf, within 2e-7. numpy has none."""
    t = 1 / (1 + 0.3275911 * math.sqrt(0.5) * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    tail = 0.5 * series * np.exp(-0.5 * x * x)
    return np.where(x < 0, tail, 1 - tail)


_GELU_GATES: dict[str, Callable[[Array], Array]] = {
    "EXACT": _normal_cdf,
    "TANH_APPROXIMATION": lambda x: 0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)),
    "SIGMOID_APPROXIMATION": lambda x: _sigmoid(1.702 * x),
}

# These only pick and move values, so they need no more precision than their inputs have.
MOVES: dict[str, Callable[..., Any]] = {
    "concat": _concat,
    "gather": _gather,
    "identity": lambda x: x,
    "reshape": lambda x, shape: x.reshape(shape),
    "select": lambda cond, a, b: np.where(cond, a, b),
    "slice_by_size": _slice_by_size,
    "transpose": lambda x, perm: x.transpose(perm),
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **MOVES,
    "add": lambda x, y: x + y,
    "cast": lambda x, dtype: x,  # whoever runs an operator rounds its result
    "constexpr_blockwise_shift_scale": _dequantize,
    "gelu": lambda x, mode: x * _GELU_GATES[mode](x),
    "greater_equal": lambda x, y: x >= y,
    "layer_norm": _layer_norm,
    "less": lambda x, y: x < y,
    "linear": lambda x, weight, bias: x @ weight.T + bias,
    "logical_and": lambda x, y: x & y,
    "matmul": _matmul,
    "maximum": lambda x, y: np.maximum(x, y),
    "minimum": lambda x, y: np.minimum(x, y),
    "mul": lambda x, y: x * y,
    "reduce_mean": lambda x, axes, keep_dims: x.mean(tuple(axes), keepdims=bool(keep_dims)),
    "reduce_min": lambda x, axes, keep_dims: x.min(tuple(axes), keepdims=bool(keep_dims)),
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x, epsilon: 1 / np.sqrt(x + epsilon),
    "silu": lambda x: x * _sigmoid(x),
    "softmax": _softmax,
    "sub": lambda x, y: x - y,
}
