"""Measuring what it costs a model to round each of its units, on a few hundred tokens.

Each unit in turn is rounded coarsely, and its layer is run. That gives the change that it makes to the residual stream.
The changes from a stretch of layers are carried to the logits together, and share the KL that they cause by their
sizes. So the measurement costs one rounding of the model and about seven runs, however many layers there are.
"""

import copy
from dataclasses import dataclass, field

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.console import track
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression import fitting
from stillshape.graph_tools.compression.columns import Columns, column_sums, mean_squares
from stillshape.graph_tools.compression.forward import Forward, Group, Product, flat
from stillshape.graph_tools.compression.recipe import Recipe
from stillshape.graph_tools.compression.rounding import SweepingRounder
from stillshape.graph_tools.compression.units import Unit, plan_of, whole_unit
from stillshape.graph_tools.weights.encodings import EVEN, TABLES
from stillshape.graph_tools.weights.pack import round_and_pack
from stillshape.graph_tools.weights.quantize import quantize
from stillshape.patches import steps, wiring

_PROBE = TABLES[3]
_WINDOWS, _WINDOW_TOKENS = 2, 128
# In real models a change of a given size does about the same harm from any layer but the last, so few stretches do.
_STRETCHES = 2  # and the last layer, which costs nothing to carry, is one more
_CONTEXT_SHARE = 16  # of a window, which is only read: its first tokens are unlike all others
_HEAD_ROWS = 2048  # only those of the likeliest tokens sway the KL


class _Matrices:
    """Those of the layer in hand, on the kernels: finely and coarsely rounded."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self.recipe = checkpoint, Recipe(checkpoint, "int8")
        self._fine: dict[Group, tuple[Product, Floats, Floats]] = {}  # with its first input and result
        self._coarse: dict[Group, Product] = {}

    def clear(self) -> None:
        self._fine.clear()
        self._coarse.clear()

    def fine(self, group: Group, x: Floats) -> Floats:
        """In int8, which is quicker than floats. Before the probed unit, the results are those of the first run."""
        if group not in self._fine:
            scale = self.recipe.columns(group[-1], 8).scale
            parts = (
                self._checkpoint.map_bands(lambda band: round_and_pack(band, scale, EVEN[8])[0], [each])
                for each in group
            )
            product = fitting.kernel_product(parts, scale)
            self._fine[group] = product, x, product(x)
        product, first, result = self._fine[group]
        return result.copy() if np.array_equal(x, first) else product(x)

    def coarse(self, group: Group, x: Floats) -> Floats:
        if group not in self._coarse:
            plan = plan_of({whole_unit(self._checkpoint, module): _PROBE for module in group})
            self._coarse[group] = fitting.product_of(
                fitting.fit_to_inputs(self._checkpoint, plan, x, is_calibrated=False)
            )
        return self._coarse[group](x)


class _Model(Forward):
    """With at most one unit rounded."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.matrices = _Matrices(checkpoint)
        self._rounded: Unit | None = None

    def branch(self, rounded: Unit | None = None) -> "_Model":
        other = copy.copy(self)
        other.shared_keys, other._rounded = dict(self.shared_keys), rounded
        return other

    def lookup(self, step: steps.Lookup, residual: Floats | None = None) -> Floats:
        y = super().lookup(step)
        if self._rounded and step.name in self._rounded.modules:
            y = quantize(flat(y), _PROBE).dequantize(y.shape[-1]).reshape(y.shape)
        return y if residual is None else residual + y

    def product(self, group: Group, x: Floats, residual: Floats | None) -> Product:
        if not self.matrices.recipe.is_compressed(group[-1]):
            return super().product(group, x, residual)

        def product(x: Floats) -> Floats:
            y = self.matrices.fine(group, x)
            for place, module in enumerate(group):
                if self._rounded and module in self._rounded.modules:
                    start = place * y.shape[1] // len(group)
                    outputs = slice(start + self._rounded.rows.start, start + self._rounded.rows.stop)
                    y[:, outputs] = self.matrices.coarse(group, x)[:, outputs]
            return y

        return product


@dataclass
class _Stream:
    """The residual stream with some units' changes in it, and the size of each."""

    model: _Model
    x: Floats
    sizes: dict[Unit, float] = field(default_factory=dict)

    def share(self, harm: float) -> dict[Unit, float]:
        return {unit: harm * size / (sum(self.sizes.values()) or 1) for unit, size in self.sizes.items()}


def measure_harm(checkpoint: Checkpoint, windows: Array, layers: list[list[Unit]]) -> dict[Unit, float]:
    """The KL from rounding each of these units, the embedding and the head to three bits."""
    windows = windows[:: max(len(windows) // _WINDOWS, 1)][:_WINDOWS, :_WINDOW_TOKENS]
    scored = slice(windows.shape[1] // _CONTEXT_SHARE, None)
    model, embedding = _Model(checkpoint), whole_unit(checkpoint, "embedding")
    x, looked_up = model.embed(windows), model.branch(embedding)
    streams = {-1: _Stream(looked_up, looked_up.embed(windows), {embedding: 1})}
    for index in track(range(len(layers)), "Measuring each matrix"):
        model.matrices.clear()
        probes = {unit: model.branch(unit) for unit in layers[index]}
        y = model.layer(index, x)
        for stream in streams.values():
            stream.x = stream.model.layer(index, stream.x)
        stretch = _STRETCHES if index == len(layers) - 1 else index * _STRETCHES // len(layers)
        stream, squares = streams.setdefault(stretch, _Stream(model.branch(), y)), np.square(y).sum(-1) + 1e-30
        for unit, probe in probes.items():
            change = probe.layer(index, x) - y
            stream.x, stream.sizes[unit] = (
                stream.x + change,
                float((np.square(change).sum(-1) / squares)[:, scored].mean()),
            )
        x = y
    harm: dict[Unit, float] = {}
    if checkpoint.architecture.output == "hidden":  # with no logits, the harm is the error of its hidden states
        exact = model.head_input(x)
        for stream in streams.values():
            harm |= stream.share(
                float(np.square(stream.model.head_input(stream.x) - exact).sum() / np.square(exact).sum())
            )
        return harm
    inputs = flat(model.head_input(x)[:, scored])
    logits = model.logits(inputs)
    for stream in streams.values():
        harm |= stream.share(_divergence(logits, model.logits(flat(stream.model.head_input(stream.x)[:, scored]))))
    head = whole_unit(checkpoint, wiring.head_of(checkpoint.architecture).matrix)
    return harm | {head: harm.get(head, 0) + _head_harm(checkpoint, head, inputs, logits)}


def _head_harm(checkpoint: Checkpoint, head: Unit, x: Floats, logits: Floats) -> float:
    (module,), rows = head.modules, np.sort(np.argsort(-np.exp(_log_softmax(logits)).sum(0))[:_HEAD_ROWS])
    weights = Columns(offset=fitting.head_offset(checkpoint, module)).to_stored(
        checkpoint.rows(f"{module}.weight", rows)
    )
    factor = fitting.sample_factor(x, plan_of({head: _PROBE}))
    rounder = SweepingRounder(factor, mean_squares([column_sums(weights)]), _PROBE.bits)
    errors = rounder.round(weights, _PROBE).dequantize(head.width) * rounder.column_scale - weights
    return _divergence(logits[:, rows], logits[:, rows] + x @ errors.T)


def _divergence(logits: Floats, changed: Floats) -> float:
    reference = _log_softmax(logits)
    return max(float((np.exp(reference) * (reference - _log_softmax(changed))).sum(-1).mean()), 0)


def _log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))
