"""Compressing a checkpoint against text, a layer at a time as a writer asks for its matrices."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.console import notice
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression import fitting
from stillshape.graph_tools.compression.allocation import Allocation, Harm
from stillshape.graph_tools.compression.columns import Columns
from stillshape.graph_tools.compression.fitting import Compressed, Fitted
from stillshape.graph_tools.compression.forward import Forward, Group, Product, flat
from stillshape.graph_tools.compression.hessian import mean_product, token_weights
from stillshape.graph_tools.compression.options import CompressionOptions
from stillshape.graph_tools.compression.progress import Progress
from stillshape.graph_tools.compression.recipe import Recipe
from stillshape.graph_tools.compression.sensitivity import measure_harm
from stillshape.graph_tools.compression.units import Plan, Unit
from stillshape.graph_tools.weights.quantized import Quantized
from stillshape.patches.steps import Experts
from stillshape.patches.wiring import head_matrix

_STREAMS = "streams"  # in the progress: what enters the next layer
_HARM = "harm"


class Compressor:
    def __init__(
        self, checkpoint: Checkpoint, windows: Array, options: CompressionOptions, progress: Progress | None = None
    ) -> None:
        """`windows` is [windows, tokens] of token ids. Without calibration, a few will do."""
        self._checkpoint, self._options, self._progress, self._windows = checkpoint, options, progress, windows
        allocation = Allocation(checkpoint, options)
        self.plan = allocation.plan(self._measure)
        self._layers = [
            [*dict.fromkeys(module for unit in units for module in unit.modules)] for units in allocation.layers
        ]
        # Pruning's errors are large enough to be worth a second, exact stream for later matrices to steer back to.
        self._exact = _Recording(checkpoint) if options.sparsity else None
        self._forward = _Compressing(checkpoint, self.plan, options, self._exact)
        self._streams: list[Forward] = [self._exact, self._forward] if self._exact else [self._forward]
        self._inputs = [stream.embed(windows) for stream in self._streams]
        self._waiting: Fitted = {}
        self._layers_done = self._layers_given = self._zeros = self._weights = 0
        if progress and _STREAMS in progress:
            self._resume(progress)

    @property
    def sparsity(self) -> float:
        """The share of the finished layers' weights that were zero before rounding."""
        return self._zeros / self._weights

    def take(self, module: str) -> Compressed | None:
        """None for a matrix that is left to the writer. Each is given once, and waits in memory until then."""
        if module.startswith("layers."):
            self._advance(int(module.split(".")[1]) + 1)
            return self._waiting.pop(module, None)
        if module not in self.plan or module != head_matrix(self._checkpoint.architecture):
            return None
        self._advance(len(self._layers))
        x, offset = flat(self._forward.head_input(self._inputs[-1])), fitting.head_offset(self._checkpoint, module)
        group, is_calibrated = {module: self.plan[module]}, self._options.is_calibrated
        return fitting.fit_to_inputs(self._checkpoint, group, x, is_calibrated=is_calibrated, offset=offset)[module]

    def _measure(self, layers: list[list[Unit]], vocabulary: list[Unit]) -> Harm:
        """It is kept with the progress, so that a resumed calibration has the same plan on any processor."""
        units = [*(unit for layer in layers for unit in layer), *vocabulary]
        if self._progress and _HARM in self._progress:
            return dict(zip(units, self._progress.load(_HARM)[_HARM].tolist(), strict=True))
        harm = measure_harm(self._checkpoint, self._windows, layers)
        if self._progress:
            self._progress.save(_HARM, {_HARM: np.array([harm[unit] for unit in units])})
        return harm

    def _advance(self, layers: int) -> None:
        for index in range(self._layers_given, layers):
            finished = self._load_layer(index) if index < self._layers_done else self._compress_layer(index)
            self._waiting |= finished
            self._zeros += sum(compressed.zeros for compressed in finished.values())
            self._weights += sum(math.prod(self._checkpoint.shape(f"{module}.weight")) for module in finished)
            self._layers_given += 1

    def _compress_layer(self, index: int) -> Fitted:
        for place, stream in enumerate(self._streams):
            self._inputs[place] = stream.layer(index, self._inputs[place])
        finished, self._forward.finished = self._forward.finished, {}
        if self._exact:
            self._exact.seen.clear()
        self._layers_done += 1
        if self._progress:
            self._progress.save(f"layer-{index}", _layer_arrays(finished))
            self._progress.save(_STREAMS, self._stream_arrays())
        return finished

    def _load_layer(self, index: int) -> Fitted:
        assert self._progress
        arrays, finished = self._progress.load(f"layer-{index}"), {}
        for module in self._layers[index]:
            parts = [
                Quantized._make(
                    [encoding, *(arrays.get(f"{module}.{place}.{field}") for field in Quantized._fields[1:])]
                )
                for place, (encoding, _) in enumerate(self.plan[module])
            ]
            columns, zeros = Columns(arrays[f"{module}.column_scale"]), int(arrays[f"{module}.zeros"])
            finished[module] = Compressed(parts, columns, zeros)
        return finished

    def _stream_arrays(self) -> dict[str, Any]:
        arrays: dict[str, Any] = {"layers_done": self._layers_done}
        for place, stream in enumerate(self._streams):
            arrays[f"input.{place}"] = self._inputs[place]
            arrays |= {f"keys.{place}.{layer}": np.stack(pair) for layer, pair in stream.shared_keys.items()}
        return arrays

    def _resume(self, progress: Progress) -> None:
        arrays = progress.load(_STREAMS)
        done = int(arrays.pop("layers_done"))
        if not all(f"layer-{index}" in progress for index in range(done)):
            return notice("the interrupted calibration's files are damaged, so it starts again")
        for name, array in arrays.items():
            _, place, *layer = name.split(".")
            if layer:
                self._streams[int(place)].shared_keys[int(layer[0])] = array[0], array[1]
            else:
                self._inputs[int(place)] = array
        self._layers_done = done
        notice(f"resuming an interrupted calibration after layer {done} of {len(self._layers)}")


def _layer_arrays(finished: Fitted) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for module, (parts, columns, zeros) in finished.items():
        arrays |= {f"{module}.column_scale": columns.scale, f"{module}.zeros": zeros}
        for place, part in enumerate(parts):
            arrays |= {f"{module}.{place}.{field}": getattr(part, field) for field in Quantized._fields[1:]}
    return arrays


class _Recording(Forward):
    """The float model. It keeps each group's input or, where the group adds to the residual stream, the sum."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.seen: dict[Group, Floats] = {}

    def project(self, group: Group, x: Floats, residual: Floats | None, then: Callable[[Floats], Floats]) -> Floats:
        y = super().project(group, x, residual, then)
        self.seen[group] = x if residual is None else y
        return y

    def experts(self, step: Experts, x: Floats, scores: Floats, residual: Floats | None = None) -> Floats:
        """Only their input is kept, since the compressed model may route its tokens otherwise."""
        self.seen[step.name,] = x
        return Forward(self.checkpoint).experts(step, x, scores, residual)


class _Compressing(Forward):
    """Compresses each group when its input is known, so every matrix is fitted to the errors of those before it."""

    def __init__(
        self, checkpoint: Checkpoint, plan: Plan, options: CompressionOptions, exact: _Recording | None
    ) -> None:
        super().__init__(checkpoint)
        self._plan, self._options, self._exact = plan, options, exact
        self._recipe = Recipe(checkpoint, options.precision)
        self.finished: Fitted = {}

    def expert(self, step: Experts, index: int, x: Floats, rows: Array) -> Floats:
        if self._exact:
            self._exact.expert(step, index, self._exact.seen[step.name,], rows)
        return super().expert(step, index, x, rows)

    def product(self, group: Group, x: Floats, residual: Floats | None) -> Product:
        if not self._recipe.is_compressed(group[-1]):
            return super().product(group, x, residual)
        self.finished |= (fitted := self._fit(group, flat(x), residual))
        return fitting.product_of(fitted)

    def _fit(self, group: Group, x: Floats, residual: Floats | None) -> Fitted:
        checkpoint, plan = self.checkpoint, {module: self._plan[module] for module in group}
        if not len(x):  # an expert that the text never reached
            return fitting.fit_to_guess(checkpoint, plan, self._recipe.columns(group[-1], fitting.fewest_bits(plan)))
        if not (self._options.sparsity and self._exact):
            return fitting.fit_to_inputs(checkpoint, plan, x, is_calibrated=self._options.is_calibrated)
        exact, weights = flat(self._exact.seen.pop(group)), token_weights(x, pruning=True)
        if residual is None:
            crossed = mean_product(x, exact, weights)
            wanted = super().product(group, crossed, None)(crossed)
        else:
            wanted = mean_product(x, exact - flat(residual) - self.bias(group), weights)
        return fitting.fit_pruned(checkpoint, plan, x, wanted, self._options.sparsity)
