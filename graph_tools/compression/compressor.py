"""Compressing a checkpoint against text, a layer at a time as a writer asks for its matrices."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.console import notice
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression import fitting
from stillshape.graph_tools.compression.allocation import choose_codings
from stillshape.graph_tools.compression.columns import Columns
from stillshape.graph_tools.compression.fitting import Compressed
from stillshape.graph_tools.compression.forward import Forward, Group, Product, flat, layer_groups
from stillshape.graph_tools.compression.hessian import mean_product, token_weights
from stillshape.graph_tools.compression.options import CompressionOptions
from stillshape.graph_tools.compression.progress import Progress
from stillshape.graph_tools.compression.recipe import Recipe
from stillshape.graph_tools.compression.rounding import Coding
from stillshape.graph_tools.weights.quantize import Quantized
from stillshape.patches.steps import Experts

_STREAMS = "streams"  # in the progress: what enters the next layer


class Compressor:
    def __init__(
        self,
        checkpoint: Checkpoint,
        windows: Array,
        options: CompressionOptions | None = None,
        progress: Progress | None = None,
    ) -> None:
        """`windows` is [windows, tokens] of token ids. With no options it makes plain int4, for which a few will do."""
        self._checkpoint, self._progress, self._groups = checkpoint, progress, layer_groups(checkpoint)
        self._codings = choose_codings(checkpoint, options)
        # Pruning's errors are large enough to be worth a second, exact stream for later matrices to steer back to.
        self._exact = _Recording(checkpoint) if options and options.sparsity else None
        self._forward = _Compressing(checkpoint, self._codings, options, self._exact)
        self._streams: list[Forward] = [self._exact, self._forward] if self._exact else [self._forward]
        self._inputs = [stream.embed(windows) for stream in self._streams]
        self._waiting: dict[str, Compressed] = {}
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
        if (module,) not in self._codings:
            return None
        self._advance(self._checkpoint.architecture.layers)
        x = flat(self._forward.head_input(self._inputs[-1]))
        return fitting.fit_head(self._checkpoint, (module,), x, self._codings[module,])

    def _advance(self, layers: int) -> None:
        for index in range(self._layers_given, layers):
            finished = self._load_layer(index) if index < self._layers_done else self._compress_layer(index)
            for group, compressed in finished.items():
                rows = len(compressed.quantized.codes) // len(group)
                for place, module in enumerate(group):
                    share = compressed.quantized.rows(slice(place * rows, (place + 1) * rows))
                    self._waiting[module] = Compressed(share, compressed.bits, compressed.columns)
                self._zeros += compressed.zeros
                self._weights += len(group) * rows * self._checkpoint.shape(f"{group[0]}.weight")[1]
            self._layers_given += 1

    def _compress_layer(self, index: int) -> dict[Group, Compressed]:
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

    def _load_layer(self, index: int) -> dict[Group, Compressed]:
        assert self._progress
        arrays, finished = self._progress.load(f"layer-{index}"), {}
        for group in self._groups[index]:
            quantized = Quantized._make(arrays.get(f"{group[0]}.{field}") for field in Quantized._fields)
            columns, zeros = Columns(arrays[f"{group[0]}.column_scale"]), int(arrays[f"{group[0]}.zeros"])
            finished[group] = Compressed(quantized, self._codings[group].bits, columns, zeros)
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
        notice(f"resuming an interrupted calibration after layer {done} of {len(self._groups)}")


def _layer_arrays(finished: Mapping[Group, Compressed]) -> dict[str, Any]:
    return {
        f"{group[0]}.{field}": value
        for group, (quantized, _, columns, zeros) in finished.items()
        for field, value in {**quantized._asdict(), "column_scale": columns.scale, "zeros": zeros}.items()
    }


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
        self,
        checkpoint: Checkpoint,
        codings: dict[Group, Coding],
        options: CompressionOptions | None,
        exact: _Recording | None,
    ) -> None:
        super().__init__(checkpoint)
        self._codings, self._options, self._exact = codings, options, exact
        self._recipe = Recipe(checkpoint, options.precision if options else "int4")
        self.finished: dict[Group, Compressed] = {}

    def expert(self, step: Experts, index: int, x: Floats, rows: Array) -> Floats:
        if self._exact:
            self._exact.expert(step, index, self._exact.seen[step.name,], rows)
        return super().expert(step, index, x, rows)

    def product(self, group: Group, x: Floats, residual: Floats | None) -> Product:
        if group not in self._codings:
            return super().product(group, x, residual)
        self.finished[group] = self._fit(group, flat(x), residual)
        return self.finished[group].product()

    def _fit(self, group: Group, x: Floats, residual: Floats | None) -> Compressed:
        checkpoint, coding = self.checkpoint, self._codings[group]
        if not len(x):  # an expert that the text never reached
            return fitting.fit_to_guess(checkpoint, group, self._recipe.columns(group[-1], coding.bits), coding)
        if not self._options:
            return fitting.fit_to_sizes(checkpoint, group, x, coding)
        if not (self._options.sparsity and self._exact):
            return fitting.fit_to_hessian(checkpoint, group, x, coding)
        exact, weights = flat(self._exact.seen.pop(group)), token_weights(x, pruning=True)
        if residual is None:
            crossed = mean_product(x, exact, weights)
            wanted = super().product(group, crossed, None)(crossed)
        else:
            wanted = mean_product(x, exact - flat(residual) - self.bias(group), weights)
        return fitting.fit_pruned(checkpoint, group, x, wanted, coding, self._options.sparsity)
