"""The plain decoder of `patches.description` in numpy, for many windows of text, one matrix in memory at a time."""

import functools
import math
from collections.abc import Callable

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.graph_tools.checkpoint.reader import Checkpoint

Group = tuple[str, ...]  # modules that read the same input; their matrices are stacked

_QUERY_ROWS = 128  # scored together, against only the keys that they may see
# erfc(x) = t * polynomial(t) * exp(-x^2) to 1.5e-7, with t = 1 / (1 + 0.3275911 x): Abramowitz and Stegun, 7.1.26.
_ERFC = np.array([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], np.float32)


class Forward:
    """Activations are [windows, tokens, width]. A subclass sees or replaces matrices in `matrix` and `project`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.model = checkpoint, checkpoint.architecture

    def embed(self, windows: Array) -> Floats:
        tokens, places = np.unique(windows, return_inverse=True)
        x = self.checkpoint.rows("embedding.weight", tokens)[places.reshape(windows.shape)]
        if self.model.projected_embedding:
            x = x @ self.checkpoint.read("project_in.weight").T
        if self.model.learned_positions:
            x += self.checkpoint.read("positions.weight", 0, windows.shape[1])
        return x

    def layer(self, index: int, x: Floats) -> Floats:
        name, block = f"layers.{index}", self.model.block
        qkv, out, expand, down = layer_groups(self.checkpoint, index)
        normed = x if block == "post_norm" else self._norm(f"{name}.attention_norm", x)
        attended = self.project(out, self.project(qkv, normed, then=functools.partial(self._attend, index)), x)
        if block == "post_norm":
            normed = attended = self._norm(f"{name}.attention_norm", attended)
        elif block != "shared_norm":
            normed = self._norm(f"{name}.mlp_norm", attended if block == "sequential" else x)
        x = self.project(down, self.project(expand, normed, then=self._activate), attended)
        return self._norm(f"{name}.mlp_norm", x) if block == "post_norm" else x

    def head_input(self, x: Floats) -> Floats:
        if self.model.final_norm:
            x = self._norm("final_norm", x)
        return x @ self.checkpoint.read("project_out.weight").T if self.model.projected_embedding else x

    def logits(self, head_input: Floats) -> Floats:
        bands = self.checkpoint.bands(f"{head_module(self.checkpoint)}.weight")
        return np.concatenate([head_input @ band.T for band in bands], axis=-1) + self.bias(("head",))

    def project(
        self, group: Group, x: Floats, residual: Floats | None = None, then: Callable[[Floats], Floats] | None = None
    ) -> Floats:
        """`then` takes one window's product, so that the widest activations never exist for all windows."""
        matrix, bias = self.matrix(group, x, residual), self.bias(group)
        results = np.empty(0, np.float32)
        for index, window in enumerate(x):
            y = window @ matrix.T
            y += bias if residual is None else residual[index] + bias
            y = then(y) if then else y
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

    def _norm(self, module: str, x: Floats) -> Floats:
        x = np.asarray(x - x.mean(-1, keepdims=True)) if self.model.norm == "layer" else x.copy()
        x /= np.sqrt(np.einsum("...k,...k->...", x, x) / x.shape[-1] + self.model.norm_epsilon)[..., None]
        x *= self.checkpoint.read(f"{module}.weight")
        x += self.bias((module,))
        return x

    def _attend(self, index: int, qkv: Floats) -> Floats:
        model, tokens = self.model, len(qkv)
        heads = qkv.reshape(tokens, -1, model.head_size).transpose(1, 0, 2)
        queries, keys, values = np.split(heads, [model.heads, model.heads + model.kv_heads])
        if model.qk_norm:
            queries, keys = self._norm(f"layers.{index}.q_norm", queries), self._norm(f"layers.{index}.k_norm", keys)
        queries = self._rotate(queries) * np.float32(model.attention_scale(index))
        queries = queries.reshape(model.kv_heads, -1, tokens, model.head_size)
        keys, values = self._rotate(keys)[:, None], values[:, None]
        mixed = np.empty_like(queries)
        for start in range(0, tokens, _QUERY_ROWS):
            stop = min(start + _QUERY_ROWS, tokens)
            ages = np.arange(start, stop)[:, None] - np.arange(stop)
            scores = queries[:, :, start:stop] @ keys[:, :, :stop].swapaxes(2, 3)
            scores += np.where((ages < 0) | (ages >= (model.window(index) or tokens)), -np.inf, 0).astype(np.float32)
            scores -= scores.max(-1, keepdims=True)
            np.exp(np.maximum(scores, -60, out=scores), out=scores)  # lower gives denormal numbers, which are slow
            mixed[:, :, start:stop] = scores @ values[:, :, :stop] / scores.sum(-1, keepdims=True)
        return mixed.transpose(2, 0, 1, 3).reshape(tokens, -1)

    def _rotate(self, x: Floats) -> Floats:
        """[heads, tokens, head size]"""
        if (rotary := self.model.rotary) is None:
            return x
        angles = np.arange(x.shape[1], dtype=np.float32)[:, None] * np.array(rotary.frequencies, np.float32)
        cos, sin = (wave(angles) * np.float32(rotary.scale) for wave in (np.cos, np.sin))
        low, high, rest = np.split(x, [angles.shape[1], 2 * angles.shape[1]], axis=-1)
        return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)

    def _activate(self, y: Floats) -> Floats:
        x = y[:, : self.model.intermediate]
        match self.model.activation:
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
        return share * y[:, self.model.intermediate :] if self.model.gated else share


def layer_groups(checkpoint: Checkpoint, index: int) -> list[Group]:
    """In order of use."""
    groups = ("qkv",), ("out",), ("gate", "up") if checkpoint.architecture.gated else ("up",), ("down",)
    return [tuple(f"layers.{index}.{module}" for module in group) for group in groups]


def head_module(checkpoint: Checkpoint) -> str:
    return "embedding" if checkpoint.architecture.tied_head else "head"


def _sigmoid(x: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x))
