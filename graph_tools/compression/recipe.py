"""Each matrix's encoding, and its columns' scales as guessed from the weights alone."""

import functools
import itertools

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.folder import INTEGER_PRECISIONS, NARROW_PRECISIONS
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.columns import (
    Columns,
    common_row,
    mean_squares,
    row_sums,
    scale_for_gains,
    sum_squares,
)
from stillshape.graph_tools.weights.encodings import COMPACT, ENCODINGS, EVEN, FLOAT32, TABLES, Encoding
from stillshape.patches import steps, wiring

_RELATIVE_RANGE = (1 / 8, 32)
# In the vocabulary's matrices the layers' bits cost more than they save, and two more cost next to nothing.
_FOR_TABLES = {"int8": EVEN[8], "int4": COMPACT[6], "int3": COMPACT[5], "int2": TABLES[4]}
# A prediction head's errors cost only speed, and so do its bytes.
_FOR_GUESSES = {"int8": EVEN[8], **dict.fromkeys(NARROW_PRECISIONS, COMPACT[4])}


class Recipe:
    def __init__(self, checkpoint: Checkpoint, precision: str, input_sizes: dict[str, Floats] | None = None) -> None:
        """`input_sizes` stands in for the guess, for the matrices that it names."""
        self._checkpoint, self._precision, self._measured = checkpoint, precision, input_sizes or {}
        stages = wiring.stages(checkpoint.architecture)[1:-1] + wiring.predictor_stages(checkpoint.architecture)[:-1]
        products = [step for stage in stages for step in steps.products(stage)]
        self._products = {module: step for step in products for module in step.group}
        self._makers = {step.name: step for step in itertools.chain(*stages, products)}
        self._sizes = functools.lru_cache(8)(self._measure)  # the next few matrices ask again

    def encoding(self, module: str) -> Encoding:
        """Where no plan says otherwise."""
        step = self._products.get(module)
        if step and step.exact:
            return FLOAT32
        if self._precision not in INTEGER_PRECISIONS:
            return ENCODINGS[self._precision]
        if step and module.startswith(steps.PREDICTOR):
            return _FOR_GUESSES[self._precision]
        if module in ("positions", "token_types"):  # small, and only looked up
            return FLOAT32
        return EVEN[8] if module.startswith("project_") else _FOR_TABLES[self._precision]

    def is_compressed(self, module: str) -> bool:
        """Whether it is one of the layers' matrices, and need not stay exact."""
        return module in self._products and not self._products[module].exact

    def columns(self, module: str, bits: int) -> Columns:
        if step := self._products.get(module):
            return Columns(self._balance(step, bits))
        if module != wiring.head_matrix(self._checkpoint.architecture):
            return Columns()
        head = wiring.head_of(self._checkpoint.architecture)
        gains = scale_for_gains(self._checkpoint.read(f"{head.norm}.weight")) if head.norm else None
        return Columns(gains, common_row(self._checkpoint.map_bands(row_sums, [module])))

    def _balance(self, step: steps.Linear, bits: int) -> Floats:
        """Even out the columns, and give finer steps to those whose inputs are probably large."""
        # What leaves the weights goes into the inputs. At 8 bits both are rounded alike, so they share it.
        columns = _relative(self._sizes(step)[0]) ** (0.5 if bits == 8 else 1)
        return np.asarray(columns / np.sqrt(_relative(self._input_sizes(step))), np.float32)

    def _input_sizes(self, step: steps.Linear) -> Floats:
        """A guess at each input's size, from the norm or the matrices that make it."""
        if step.matrix in self._measured:
            return self._measured[step.matrix]
        if step.norm:
            return np.abs(self._checkpoint.read(f"{step.norm}.weight"))
        match maker := self._makers.get(step.x):
            case steps.Linear(times=None, residual=None) if step.heads == 1:
                return self._sizes(maker)[1]
            case steps.Attend(attention=attention, v_norm=None) if attention.keys_of is None:
                values = self._sizes(self._products[maker.x])[1][-attention.widths[-1] :]
                return values.reshape(attention.kv_heads, -1).repeat(attention.heads // attention.kv_heads, 0).ravel()
            case steps.Scan():
                return np.abs(self._checkpoint.read(f"{maker.name}.gains"))
        return np.ones(self._checkpoint.shape(f"{step.matrix}.weight")[1], np.float32)

    def _measure(self, step: steps.Linear) -> tuple[Array, Floats]:
        """The size of each column's weights, and a guess at each output's."""
        squares = self._input_sizes(step) ** 2
        bands = self._checkpoint.map_bands(lambda band: sum_squares(band, squares), step.group)
        sums, outputs = zip(*bands, strict=True)
        return np.sqrt(mean_squares(sums)), np.sqrt(np.concatenate(outputs)).reshape(len(step.group), -1).prod(0)


def _relative(sizes: Array) -> Floats:
    typical = np.median(sizes)
    return np.asarray(np.clip(sizes / typical, *_RELATIVE_RANGE)) if 0 < typical < np.inf else np.ones_like(sizes)
