"""The decoder's steps in numpy, for many windows of text, a few bands of one matrix in memory at a time."""

from collections.abc import Callable
from functools import partial

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression import mixers
from stillshape.graph_tools.compression.activations import activate, activate_gated, sigmoid
from stillshape.parallel import in_parallel, pieces
from stillshape.patches import steps, wiring
from stillshape.patches.layers import Attention

Group = tuple[str, ...]  # modules that read the same input; their matrices are stacked
Product = Callable[[Floats], Floats]  # [tokens, inputs] -> [tokens, outputs]

_PRODUCT_TOKENS = 2048  # so that the widest activations never exist for all windows
_TASK_TOKENS = 96


class Forward:
    """Activations are [windows, tokens, width]. A subclass sees or replaces matrices in `product` and `project`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.model = checkpoint, checkpoint.architecture
        self._embedding, *self._layers, self._last = wiring.stages(self.model)
        self._shared_layers = {step.attention.keys_of for step in wiring.steps_of(self.model, steps.Attend)}
        self._heads = {step.group: step.heads for step in wiring.steps_of(self.model, steps.Linear)}
        self.shared_keys: dict[int, tuple[Floats, Floats]] = {}  # and values, of the layers that later ones read

    def embed(self, windows: Array) -> Floats:
        self._windows = windows
        embedded = np.asarray(steps.run(self._embedding, self, None))
        self._embedded = embedded if any(layer.own_input for layer in self.model.layers) else None
        return embedded

    def layer(self, index: int, x: Floats) -> Floats:
        return np.asarray(steps.run(self._layers[index], self, x, self._embedded))

    def head_input(self, x: Floats) -> Floats:
        """Or the hidden states, of a model that has no head."""
        if self.model.output == "hidden":
            return np.asarray(steps.run(self._last, self, x))
        return self._normed(wiring.head_of(self.model).norm, steps.run(self._last[:-1], self, x))

    def logits(self, head_input: Floats) -> Floats:
        head = wiring.head_of(self.model)
        y = self._float_product((head.matrix,), head_input) + self.bias((head.name,))
        return activate(head.activation, y, head.limit)

    def lookup(self, step: steps.Lookup, residual: Floats | None = None) -> Floats:
        counting = np.arange(self._windows.shape[1])
        indices = {"token": self._windows, "position": counting, "type": np.zeros_like(counting)}[step.by]
        rows, places = np.unique(indices, return_inverse=True)
        y = self.checkpoint.rows(f"{step.name}.weight", rows)[places.reshape(indices.shape)] * np.float32(step.scale)
        return y if residual is None else residual + y

    def norm(self, step: steps.Norm, x: Floats, residual: Floats | None = None) -> Floats:
        y = self._normed(step.name, x, step.epsilon)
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

        x = self._normed(step.norm, x, step.epsilon)
        if step.heads > 1:  # each head of each token is a row of its own
            rows = x.reshape(len(x), -1, x.shape[-1] // step.heads)
            return self.project(step.group, rows, None, activated).reshape(*x.shape[:-1], -1)
        if times is None:
            return self.project(step.group, x, residual, activated)
        y = self.project(step.group, x, None, activated) * times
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

    def attend(self, step: steps.Attend, x: Floats, gates: Floats | None = None) -> Floats:
        attention = step.attention

        def heads(part: Floats, norm: str | None) -> Floats:
            shape = *part.shape[:2], -1, attention.head_size
            if attention.qk_norm == "all_heads":
                return self._normed(norm, part).reshape(shape)
            return self._normed(norm, part.reshape(shape))

        queries, *own = np.split(x, np.cumsum(attention.widths[:-1], dtype=int), axis=-1)
        keys, values = (heads(own[0], step.k_norm), heads(own[1], step.v_norm)) if own else self.shared_keys[step.cache]
        if step.cache in self._shared_layers:
            self.shared_keys[step.cache] = keys, values
        vectors = self._vectors(step.name, "sinks", "distance_biases")
        windows = zip(heads(queries, step.q_norm), keys, values, strict=True)
        y = np.stack(in_parallel(lambda window: mixers.attend(attention, *window, **vectors), windows))
        return y if gates is None else y * gates.repeat(attention.head_size, -1)

    def attend_latent(self, step: steps.AttendLatent, x: Floats, turning: Floats, latents: Floats) -> Floats:
        own, by_head = step.attention, (*x.shape[:2], step.attention.heads, -1)
        size = own.turning + own.latent
        attention = Attention(heads=own.heads, kv_heads=1, head_size=size, scale=own.scale, rotary=own.rotary)
        queries = np.concatenate([turning.reshape(by_head), x.reshape(by_head)], axis=-1)
        values = self._normed(step.norm, latents[..., own.turning :], own.epsilon)
        keys = np.concatenate([latents[..., : own.turning], values], axis=-1)[:, :, None]
        windows = zip(queries, keys, keys, strict=True)
        y = np.stack(in_parallel(lambda window: mixers.attend(attention, *window), windows))
        return y.reshape(by_head)[..., own.turning :].reshape(x.shape)

    def short_conv(self, step: steps.ShortConv, x: Floats) -> Floats:
        weights, bias = self.checkpoint.read(f"{step.name}.weight").reshape(step.taps, -1), self.bias((step.name,))
        return np.stack(in_parallel(lambda each: activate(step.activation, mixers.convolve(each, weights) + bias), x))

    def scan(self, step: steps.Scan, x: Floats, gates: Floats, rates: Floats) -> Floats:
        weights = self._vectors(step.name, "step_bias", "log_rate", "gains", "skip")
        windows = zip(x, gates, rates, strict=True)
        return np.stack(in_parallel(lambda window: mixers.scan(step.recurrence, *window, weights), windows))

    def project(self, group: Group, x: Floats, residual: Floats | None, then: Callable[[Floats], Floats]) -> Floats:
        """then(residual + the product + its bias), where `then` takes a few tokens at a time."""
        product, bias, rows = self.product(group, x, residual), self.bias(group), flat(x)
        heads = self._heads.get(group, 1)
        outputs = sum(self.checkpoint.shape(f"{module}.weight")[0] for module in group) // heads
        results = np.empty((len(rows), then(np.zeros((0, outputs), np.float32)).shape[1]), np.float32)

        def finish(tokens: slice, y: Floats, part: slice) -> None:
            y[part] += bias if residual is None else flat(residual)[tokens][part] + bias
            results[tokens][part] = then(y[part])

        for tokens in pieces(len(rows), _PRODUCT_TOKENS):
            y = product(rows[tokens])
            if heads > 1:  # a row keeps its own head's outputs
                y = y.reshape(len(y), heads, outputs)[np.arange(len(y)), np.arange(len(rows))[tokens] % heads]
            in_parallel(partial(finish, tokens, y), pieces(len(y), _TASK_TOKENS))
        return results.reshape(*x.shape[:-1], results.shape[1])

    def product(self, group: Group, x: Floats, residual: Floats | None) -> Product:
        """Asked for once, with all of its input."""
        return partial(self._float_product, group)

    def bias(self, group: Group) -> Floats:
        if f"{group[0]}.bias" not in self.checkpoint:
            return np.zeros((), np.float32)
        return np.concatenate([self.checkpoint.read(f"{module}.bias") for module in group])

    def _float_product(self, group: Group, x: Floats) -> Floats:
        return np.concatenate(self.checkpoint.map_bands(lambda band: x @ band.T, group), axis=-1)

    def _normed(self, module: str | None, x: Floats, own_epsilon: float | None = None) -> Floats:
        if module is None:
            return x
        epsilon = self.model.norm_epsilon if own_epsilon is None else own_epsilon
        gains, bias, y = self.checkpoint.read(f"{module}.weight"), self.bias((module,)), np.empty(x.shape, np.float32)

        def normalize(index: int) -> None:
            rows = x[index] - x[index].mean(-1, keepdims=True) if self.model.norm == "layer" else x[index]
            sizes = np.sqrt(np.einsum("...k,...k->...", rows, rows) / rows.shape[-1] + epsilon)
            y[index] = rows / sizes[..., None] * gains + bias

        in_parallel(normalize, range(len(x)))
        return y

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
        merits = merits + vectors.get("choice_bias", 0)
        if mixture.chosen_groups < mixture.groups:
            grouped = merits.reshape(len(merits), mixture.groups, -1)
            ranks = np.argsort(-np.sort(grouped)[..., -2:].sum(-1), kind="stable").argsort()
            merits = np.where(ranks[..., None] < mixture.chosen_groups, grouped, -np.inf).reshape(merits.shape)
        chosen = np.argsort(-merits, axis=-1, kind="stable")[:, : mixture.chosen]
        shares = np.take_along_axis(shares, chosen, axis=-1)
        if mixture.renormalized:
            shares /= shares.sum(-1, keepdims=True) + (mixture.share_epsilon if mixture.scoring == "sigmoid" else 0)
        return chosen, shares * mixture.scale * (vectors["expert_scale"][chosen] if "expert_scale" in vectors else 1)


def flat(x: Floats) -> Floats:
    return x.reshape(-1, x.shape[-1])
