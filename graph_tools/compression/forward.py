"""The decoder's steps in numpy, for many windows of text, one matrix in memory at a time."""

import math
from collections.abc import Callable

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.patches import steps
from stillshape.patches.description import Activation, Rotary

Group = tuple[str, ...]  # modules that read the same input; their matrices are stacked

_QUERY_ROWS = 128  # scored together, against only the keys that they may see
# erfc(x) = t * polynomial(t) * exp(-x^2) to 1.5e-7, with t = 1 / (1 + 0.3275911 x): Abramowitz and Stegun, 7.1.26.
_ERFC = np.array([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], np.float32)


class Forward:
    """Activations are [windows, tokens, width]. A subclass sees or replaces matrices in `matrix` and `project`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.model = checkpoint, checkpoint.architecture
        self._embedding, *self._layers, (*self._before_head, _) = steps.stages(self.model)
        self._head = steps.head_of(self.model)

    def embed(self, windows: Array) -> Floats:
        self._windows = windows
        return np.asarray(steps.run(self._embedding, self, None))

    def layer(self, index: int, x: Floats) -> Floats:
        return np.asarray(steps.run(self._layers[index], self, x))

    def head_input(self, x: Floats) -> Floats:
        return self._normed(self._head.norm, steps.run(self._before_head, self, x))

    def logits(self, head_input: Floats) -> Floats:
        bands = self.checkpoint.bands(f"{self._head.matrix}.weight")
        return np.concatenate([head_input @ band.T for band in bands], axis=-1) + self.bias((self._head.name,))

    def lookup(self, step: steps.Lookup, residual: Floats | None = None) -> Floats:
        indices = self._windows if step.by == "token" else np.arange(self._windows.shape[1])
        rows, places = np.unique(indices, return_inverse=True)
        y = self.checkpoint.rows(f"{step.name}.weight", rows)[places.reshape(indices.shape)] * np.float32(step.scale)
        return y if residual is None else residual + y

    def norm(self, step: steps.Norm, x: Floats, residual: Floats | None = None) -> Floats:
        y = self._normed(step.name, x)
        return y if residual is None else residual + y

    def linear(self, step: steps.Linear, x: Floats, residual: Floats | None = None) -> Floats:
        def activate(y: Floats) -> Floats:
            gate, *gated = np.split(y, len(step.group), axis=-1)
            y = _activate(step.activation, gate) if step.activation else gate
            return y * gated[0] if gated else y

        return self.project(step.group, self._normed(step.norm, x), residual, activate)

    def attend(self, step: steps.Attend, x: Floats) -> Floats:
        y = np.empty((*x.shape[:2], self.model.qkv_widths[0]), np.float32)
        for index, window in enumerate(x):
            y[index] = self._attend_window(step, window)
        return y

    def project(self, group: Group, x: Floats, residual: Floats | None, then: Callable[[Floats], Floats]) -> Floats:
        """`then` takes one window's product, so that the widest activations never exist for all windows."""
        matrix, bias = self.matrix(group, x, residual), self.bias(group)
        results = np.empty(0, np.float32)
        for index, window in enumerate(x):
            y = window @ matrix.T
            y += bias if residual is None else residual[index] + bias
            y = then(y)
            if index == 0:
                results = np.empty((len(x), *y.shape), np.float32)
            results[index] = y
        return results

    def matrix(self, group: Group, x: Floats, residual: Floats | None) -> Floats:
        return np.concatenate([self.checkpoint.read(f"{module}.weight") for module in group])

    def bias(self, group: Group) -> Floats:
        if f"{group[0]}.bias" not in self.checkpoint:
            return np.zeros((), np.float32)
        return np.concatenate([self.checkpoint.read(f"{module}.bias") for module in group])

    def _normed(self, module: str | None, x: Floats) -> Floats:
        if module is None:
            return x
        x = np.asarray(x - x.mean(-1, keepdims=True)) if self.model.norm == "layer" else x.copy()
        x /= np.sqrt(np.einsum("...k,...k->...", x, x) / x.shape[-1] + self.model.norm_epsilon)[..., None]
        x *= self.checkpoint.read(f"{module}.weight")
        x += self.bias((module,))
        return x

    def _attend_window(self, step: steps.Attend, qkv: Floats) -> Floats:
        model, tokens = self.model, len(qkv)
        heads = qkv.reshape(tokens, -1, model.head_size).transpose(1, 0, 2)
        queries, keys, values = np.split(heads, [model.heads, model.heads + model.kv_heads])
        queries = _rotate(step.rotary, self._normed(step.q_norm, queries)) * np.float32(step.scale)
        queries = queries.reshape(model.kv_heads, -1, tokens, model.head_size)
        keys, values = _rotate(step.rotary, self._normed(step.k_norm, keys))[:, None], values[:, None]
        mixed = np.empty_like(queries)
        for start in range(0, tokens, _QUERY_ROWS):
            stop = min(start + _QUERY_ROWS, tokens)
            ages = np.arange(start, stop)[:, None] - np.arange(stop)
            scores = queries[:, :, start:stop] @ keys[:, :, :stop].swapaxes(2, 3)
            scores += np.where((ages < 0) | (ages >= (step.window or tokens)), -np.inf, 0).astype(np.float32)
            scores -= scores.max(-1, keepdims=True)
            np.exp(np.maximum(scores, -60, out=scores), out=scores)  # lower gives denormal numbers, which are slow
            mixed[:, :, start:stop] = scores @ values[:, :, :stop] / scores.sum(-1, keepdims=True)
        return mixed.transpose(2, 0, 1, 3).reshape(tokens, -1)


def layer_groups(checkpoint: Checkpoint) -> list[list[Group]]:
    """Each layer's, in order of use."""
    layers = steps.stages(checkpoint.architecture)[1:-1]
    return [[step.group for step in stage if isinstance(step, steps.Linear)] for stage in layers]


def _rotate(rotary: Rotary | None, x: Floats) -> Floats:
    """[heads, tokens, head size]"""
    if rotary is None:
        return x
    angles = np.arange(x.shape[1], dtype=np.float32)[:, None] * np.array(rotary.frequencies, np.float32)
    cos, sin = (wave(angles) * np.float32(rotary.scale) for wave in (np.cos, np.sin))
    low, high, rest = np.split(x, [angles.shape[1], 2 * angles.shape[1]], axis=-1)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)


def _activate(activation: Activation, x: Floats) -> Floats:
    match activation:
        case "relu":
            share = (x > 0).astype(np.float32)
        case "relu2":
            share = np.maximum(x, 0)
        case "silu":
            share = _sigmoid(x)
        case "quick_gelu":
            share = _sigmoid(1.702 * x)
        case "gelu_tanh":
            share = _sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
        case "gelu":
            t = 1 / (1 + 0.3275911 / math.sqrt(2) * np.abs(x))
            share = 0.5 + np.copysign(0.5 - 0.5 * np.polyval(_ERFC, t) * np.exp(-0.5 * x * x), x)
    share *= x
    return share


def _sigmoid(x: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x))
