"""The activations in numpy. kernels/kernels.h defines those with a limit."""

import math

import numpy as np

from stillshape.arrays import Floats
from stillshape.patches.layers import Activation

# erfc(x) = t * polynomial(t) * exp(-x^2) to 1.5e-7, with t = 1 / (1 + 0.3275911 x): Abramowitz and Stegun, 7.1.26.
_ERFC = np.array([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], np.float32)


def activate(activation: Activation | None, x: Floats, limit: float = 0.0) -> Floats:
    match activation:
        case None:
            return x
        case "sigmoid":
            return sigmoid(x)
        case "soft_cap":
            return np.asarray(limit * np.tanh(x / limit))
        case "clamped_swiglu":
            return activate("quick_gelu", np.minimum(x, limit))
        case "relu":
            share = (x > 0).astype(np.float32)
        case "relu2":
            share = np.maximum(x, 0)
        case "silu":
            share = sigmoid(x)
        case "quick_gelu":
            share = sigmoid(1.702 * x)
        case "gelu_tanh":
            share = sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
        case "gelu":
            t = 1 / (1 + 0.3275911 / math.sqrt(2) * np.abs(x))
            share = 0.5 + np.copysign(0.5 - 0.5 * np.polyval(_ERFC, t) * np.exp(-0.5 * x * x), x)
    share *= x
    return share


def activate_gated(activation: Activation | None, gate: Floats, x: Floats, limit: float) -> Floats:
    return activate(activation, gate, limit) * (1 + x.clip(-limit, limit) if activation == "clamped_swiglu" else x)


def sigmoid(x: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x))
