"""The decoder's steps in numpy, for many windows of text, one matrix in memory at a time."""

from collections.abc import Callable

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression import mixers
from stillshape.graph_tools.compression.activations import activate, activate_gated, sigmoid
from stillshape.patches import steps, wiring

Group = tuple[str, ...]  # modules that read the same input; their matrices are stacked


class Forward:
    """Activations are [windows, tokens, width]. A subclass sees or replaces matrices in `matrix` and `project`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.model = checkpoint, checkpoint.architecture
        self._embedding, *self._layers, (*self._before_head, _) = wiring.stages(self.model)
        self._head = wiring.head_of(self.model)
        self._shared_layers = {step.attention.keys_of for step in wiring.steps_of(self.model, steps.Attend)}
        self._shared_keys: dict[int, tuple[Floats, Floats]] = {}  # and values, of the layers that later ones read

    def embed(self, windows: Array) -> Floats:
        self._windows = windows
        embedded = np.asarray(steps.run(self._embedding, self, None))
        self._embedded = embedded if any(layer.own_input for layer in self.model.own_layers) else None
        return embedded

    def layer(self, index: int, x: Floats) -> Floats:
        return np.asarray(steps.run(self._layers[index], self, x, self._embedded))

    def head_input(self, x: Floats) -> Floats:
        return self._normed(self._head.norm, steps.run(self._before_head, self, x))

    def logits(self, head_input: Floats) -> Floats:
        bands = self.checkpoint.bands(f"{self._head.matrix}.weight")
        y = np.concatenate([head_input @ band.T for band in bands], axis=-1) + self.bias((self._head.name,))
        return activate(self._head.activation, y, self._head.limit)

    def lookup(self, step: steps.Lookup, residual: Floats | None = None) -> Floats:
        indices = self._windows if step.by == "token" else np.arange(self._windows.shape[1])
        rows, places = np.unique(indices, return_inverse=True)
        y = self.checkpoint.rows(f"{step.name}.weight", rows)[places.reshape(indices.shape)] * np.float32(step.scale)
        return y if residual is None else residual + y

    def norm(self, step: steps.Norm, x: Floats, residual: Floats | None = None) -> Floats:
        y = self._normed(step.name, x)
        y = y if residual is None else residual + y
        return y * self.checkpoint.read(f"{step.scale}.weight") if step.scale else y

    def linear(
        self, step: steps.Linear, x: Floats, residual: Floats | None = None, times: Floats | None = None
    ) -> Floats:
        def activated(y: Floats) -> Floats:
            if not step.gate:
                return activate(step.activation, y, step.limit)
            gate, gated = np.split(y, 2, axis=-1)
            return activate_gated(step.activation, gate, gated, step.limit)

        if times is None:
            return self.project(step.group, self._normed(step.norm, x), residual, activated)
        y = self.project(step.group, self._normed(step.norm, x), None, activated) * times
        return y if residual is None else residual + y

    def experts(self, step: steps.Experts, x: Floats, scores: Floats, residual: Floats | None = None) -> Floats:
        chosen, shares = self._route(step, flat(scores))
        y = np.zeros_like(flat(x))
        for index in range(step.mixture.experts):
            rows, ranks = np.nonzero(chosen == index)
            y[rows] += shares[rows, ranks, None] * self.expert(step, index, x, rows)
        return y.reshape(x.shape) if residual is None else residual + y.reshape(x.shape)

    def expert(self, step: steps.Experts, index: int, x: Floats, rows: Array) -> Floats:
        """[rows, width], for these of all the windows' tokens. There may be none."""
        up, down = step.expert(index)
        return flat(self.linear(down, self.linear(up, flat(x)[None, rows])))

    def attend(self, step: steps.Attend, x: Floats) -> Floats:
        attention, y = step.attention, np.empty((*x.shape[:2], step.attention.widths[0]), np.float32)

        def heads(part: Floats, norm: str | None) -> Floats:
            shape = *part.shape[:2], -1, attention.head_size
            if attention.qk_norm == "all_heads":
                return self._normed(norm, part).reshape(shape)
            return self._normed(norm, part.reshape(shape))

        queries, *own = np.split(x, np.cumsum(attention.widths[:-1], dtype=int), axis=-1)
        keys, values = (
            (heads(own[0], step.k_norm), heads(own[1], step.v_norm)) if own else self._shared_keys[step.cache]
        )
        if step.cache in self._shared_layers:
            self._shared_keys[step.cache] = keys, values
        sinks = self._vectors(step.name, "sinks").get("sinks")
        for index, window in enumerate(heads(queries, step.q_norm)):
            y[index] = mixers.attend(attention, window, keys[index], values[index], sinks)
        return y

    def short_conv(self, step: steps.ShortConv, x: Floats) -> Floats:
        weights, bias = self.checkpoint.read(f"{step.name}.weight").reshape(step.taps, -1), self.bias((step.name,))
        return np.stack([activate(step.activation, mixers.convolve(window, weights) + bias) for window in x])

    def scan(self, step: steps.Scan, x: Floats, gates: Floats, rates: Floats) -> Floats:
        weights = self._vectors(step.name, "step_bias", "log_rate", "gains", "skip")
        windows = zip(x, gates, rates, strict=True)
        return np.stack([mixers.scan(step.recurrence, *window, weights) for window in windows])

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

    def _vectors(self, module: str, *parts: str) -> dict[str, Floats]:
        """Those that the model has."""
        return {part: self.checkpoint.read(name) for part in parts if (name := f"{module}.{part}") in self.checkpoint}

    def _route(self, step: steps.Experts, scores: Floats) -> tuple[Array, Floats]:
        """[tokens, chosen]: the experts, and their shares. Ties go to the lower index."""
        mixture, vectors = step.mixture, self._vectors(step.name, "choice_bias", "expert_scale")
        if mixture.scoring == "softmax":
            merits, shares = scores, np.exp(scores - scores.max(-1, keepdims=True))
            shares /= shares.sum(-1, keepdims=True)
        else:
            merits = shares = sigmoid(scores)
        chosen = np.argsort(-merits - vectors.get("choice_bias", 0), axis=-1, kind="stable")[:, : mixture.chosen]
        shares = np.take_along_axis(shares, chosen, axis=-1)
        if mixture.renormalized:
            shares /= shares.sum(-1, keepdims=True) + (1e-6 if mixture.scoring == "sigmoid" else 0)
        return chosen, shares * mixture.scale * (vectors["expert_scale"][chosen] if "expert_scale" in vectors else 1)


def layer_groups(checkpoint: Checkpoint) -> list[list[Group]]:
    """Each layer's that may be compressed, in order of use."""
    layers = wiring.stages(checkpoint.architecture)[1:-1]
    return [[step.group for step in steps.products(stage) if not step.exact] for stage in layers]


def flat(x: Floats) -> Floats:
    return x.reshape(-1, x.shape[-1])
