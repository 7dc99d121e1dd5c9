"""How each matrix is quantized when there is no calibration text to measure on."""

import itertools
from collections.abc import Iterator

import numpy as np

from stillshape.arrays import Floats
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.columns import Columns, common_row, scale_for_gains
from stillshape.graph_tools.weights.quantize import CODE_BITS
from stillshape.patches import steps, wiring

_RELATIVE_RANGE = (1 / 8, 32)


class Recipe:
    def __init__(self, checkpoint: Checkpoint, precision: str) -> None:
        self._checkpoint, self._precision = checkpoint, precision
        stages = wiring.stages(checkpoint.architecture)[1:-1]
        products = [step for stage in stages for step in steps.products(stage)]
        self._products = {module: step for step in products for module in step.group}
        self._makers = {step.name: step for step in itertools.chain(*stages, products)}
        self._scales: dict[str, Floats] = {}  # of gates, until the matrices that share them are asked for

    def encoding(self, module: str) -> str:
        step = self._products.get(module)
        if step and step.exact:
            return "float32"
        if step or self._precision not in CODE_BITS:
            return self._precision
        if module == "positions":  # small, and only looked up
            return "float32"
        # In the vocabulary's matrices four bits cost more than they save, and six cost next to nothing.
        return "int6" if self._precision == "int4" and not module.startswith("project_") else "int8"

    def columns(self, module: str, bits: int) -> Columns:
        if step := self._products.get(module):
            scale = self._scales.pop(module) if module in self._scales else self._balance(step, bits)
            if module == step.gate:
                self._scales[step.matrix] = scale
            return Columns(scale)
        if module != (head := wiring.head_of(self._checkpoint.architecture)).matrix:
            return Columns()
        gains = scale_for_gains(self._checkpoint.read(f"{head.norm}.weight")) if head.norm else None
        return Columns(gains, common_row(self._bands(module)))

    def _balance(self, step: steps.Linear, bits: int) -> Floats:
        """Even out the columns, and give finer steps to those whose inputs are probably large."""
        energy, count = np.zeros(1), np.zeros(1)
        for band in (band for module in step.group for band in self._bands(module)):
            energy = energy + np.einsum("nk,nk->k", band, band)
            count = count + np.count_nonzero(band, axis=0)
        # What leaves the weights goes into the inputs. At 8 bits both are rounded alike, so they share it.
        columns = _relative(np.sqrt(energy / np.maximum(count, 1))) ** (0.5 if bits == 8 else 1)
        return np.asarray(columns / np.sqrt(_relative(self._input_sizes(step))), np.float32)

    def _input_sizes(self, step: steps.Linear) -> Floats:
        """A guess at each input's size, from the norm or the matrices that make it."""
        if step.norm:
            return np.abs(self._checkpoint.read(f"{step.norm}.weight"))
        match maker := self._makers.get(step.x):
            case steps.Linear(times=None, residual=None):
                return self._output_sizes(maker)
            case steps.Attend(attention=attention, v_norm=None) if attention.keys_of is None:
                values = self._output_sizes(self._products[maker.x])[-attention.widths[-1] :]
                return values.reshape(attention.kv_heads, -1).repeat(attention.heads // attention.kv_heads, 0).ravel()
            case steps.Scan():
                return np.abs(self._checkpoint.read(f"{maker.name}.gains"))
        return np.ones(self._checkpoint.shape(f"{step.matrix}.weight")[1], np.float32)

    def _output_sizes(self, step: steps.Linear) -> Floats:
        squares, sizes = self._input_sizes(step) ** 2, np.ones(1, np.float32)
        for module in step.group:
            sizes = sizes * np.concatenate([np.sqrt(band**2 @ squares) for band in self._bands(module)])
        return sizes

    def _bands(self, module: str) -> Iterator[Floats]:
        return self._checkpoint.bands(f"{module}.weight")


def _relative(sizes: Floats) -> Floats:
    typical = np.median(sizes)
    return np.asarray(np.clip(sizes / typical, *_RELATIVE_RANGE)) if 0 < typical < np.inf else np.ones_like(sizes)
