"""Choosing each matrix's encoding, so that a size budget is spent where rounding hurts most."""

import heapq
import math
from collections.abc import Callable

import numpy as np

from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.options import CompressionOptions
from stillshape.graph_tools.compression.recipe import Recipe
from stillshape.graph_tools.compression.units import Plan, Unit, layer_units, plan_of, whole_unit
from stillshape.graph_tools.weights.encodings import COMPACT, ENCODINGS, EVEN, PANEL, TABLES, TWO_OF_FOUR, Encoding
from stillshape.graph_tools.weights.quantized import has_two_of_four
from stillshape.graph_tools.weights.weights_file import ALIGNMENT
from stillshape.patches import wiring

Harm = dict[Unit, float]  # what rounding each to one encoding costs, in any common unit

# Each with its squared error on real weights, relative to their own squares.
_LADDER = {
    TABLES[2]: 0.096,
    TABLES[3]: 0.0248,
    TABLES[4]: 0.0062,
    COMPACT[5]: 0.0017,
    COMPACT[6]: 0.00042,
    EVEN[8]: 3e-5,
}
_PRUNED = 0.3  # a matrix with more zeros keeps even codes, which can be stored sparse


class Allocation:
    """Making one is quick, and refuses options that this model cannot meet."""

    def __init__(self, checkpoint: Checkpoint, options: CompressionOptions) -> None:
        self._checkpoint, self._options, self.layers = checkpoint, options, layer_units(checkpoint)
        units = [unit for layer in self.layers for unit in layer]
        self._free: list[Unit] = []
        if options.sparsity or options.precision == "int8":
            self._fixed = dict.fromkeys(units, _uniform_encoding(units, options))
            return
        self._fixed = _encodings_for_zeros(checkpoint, units) if options.precision == "int4" else {}
        head = wiring.head_matrix(checkpoint.architecture) or "embedding"
        self._vocabulary = [whole_unit(checkpoint, module) for module in dict.fromkeys(["embedding", head])]
        self._free = [unit for unit in units if unit not in self._fixed] + self._vocabulary
        self._beside = self._bytes_beside([*units, *self._vocabulary])
        self._budget = self._choose_budget()

    def plan(self, measure: Callable[[list[list[Unit]], list[Unit]], Harm]) -> Plan:
        """`measure` takes each layer's units, and those of the embedding and the head."""
        chosen = self._spend(measure(self.layers, self._vocabulary)) if self._free else {}
        return plan_of(chosen | self._fixed)

    def _choose_budget(self) -> int:
        """For the free units. By default b bits means b + 1/2 for the layers, and 2 more for the vocabulary."""
        options, least = self._options, sum(unit.bytes_in(TABLES[2]) for unit in self._free)
        if options.bits_per_weight is None:
            bits = int(options.precision.removeprefix("int")) + 0.5
            # Calibrated int4 is the size of llama.cpp's Q4_0, whose head has 8 bits.
            more = {self._vocabulary[-1]: 4} if options.is_calibrated and options.precision == "int4" else {}
            more = dict.fromkeys(self._vocabulary, 2) | more
            return max(
                least, sum(int(unit.bytes_in(EVEN[8]) * (bits + more.get(unit, 0)) / 8.5) for unit in self._free)
            )
        parameters = sum(math.prod(self._checkpoint.shape(name)) for name in self._checkpoint.names)
        if (budget := int(options.bits_per_weight * parameters / 8) - self._beside) < least:
            needed = math.ceil(800 * (least + self._beside) / parameters) / 100
            raise StillshapeError(
                f"This model needs at least {needed} bits a weight, "
                f"scales and embedding included, so bits cannot be {options.bits_per_weight:g}."
            )
        return budget

    def _spend(self, harm: Harm) -> dict[Unit, Encoding]:
        """The step up that saves most harm for its bytes is taken first.

        Every unit starts one step below what all could have, since a short text may not show what a unit is for.
        """
        rungs, errors = list(_LADDER), list(_LADDER.values())
        totals = [sum(unit.bytes_in(rung) for unit in self._free) for rung in rungs]
        if totals[-1] <= self._budget:
            return dict.fromkeys(self._free, rungs[-1])
        lowest = max(sum(total <= self._budget for total in totals) - 2, 0)
        reached, spare = [lowest] * len(self._free), self._budget - totals[lowest]

        def offer(index: int) -> tuple[float, int, int]:
            unit, now = self._free[index], reached[index]
            price = max(unit.bytes_in(rungs[now + 1]) - unit.bytes_in(rungs[now]), 1)
            return -harm[unit] * (errors[now] - errors[now + 1]) / price, price, index

        offers = sorted(map(offer, range(len(reached))))
        while offers:
            _, price, index = heapq.heappop(offers)
            if price <= spare:
                reached[index], spare = reached[index] + 1, spare - price
                if reached[index] + 1 < len(rungs):
                    heapq.heappush(offers, offer(index))
        return {unit: rungs[rung] for unit, rung in zip(self._free, reached, strict=True)}

    def _bytes_beside(self, units: list[Unit]) -> int:
        """All of the weights file but the free units."""
        checkpoint, recipe = self._checkpoint, Recipe(self._checkpoint, self._options.precision)
        planned = {module for unit in units for module in unit.modules}
        total = sum(unit.bytes_in(encoding) for unit, encoding in self._fixed.items())
        for name in checkpoint.names:
            module, shape = name.removesuffix(".weight"), checkpoint.shape(name)
            if len(shape) == 1:
                total += 4 * shape[0]
            elif module not in planned:
                total += recipe.encoding(module).matrix_bytes(*shape)
            if len(shape) == 2 and not module.endswith(".gate"):  # its columns' scales
                total += 4 * shape[1] + ALIGNMENT
        offsets = 4 * self._vocabulary[-1].width  # that the head may have
        return total + offsets + ALIGNMENT * len(checkpoint.names)


def _uniform_encoding(units: list[Unit], options: CompressionOptions) -> Encoding:
    run = options.sparsity.run if options.sparsity else 1
    for unit in units:
        if unit.width % run:
            raise StillshapeError(
                f"2:4 sparsity needs widths that 4 divides, and {unit.modules[0]} has {unit.width} inputs."
            )
    return TWO_OF_FOUR if run > 1 and options.precision == "int4" else ENCODINGS[options.precision]


def _encodings_for_zeros(checkpoint: Checkpoint, units: list[Unit]) -> dict[Unit, Encoding]:
    """For the units of matrices that are pruned already. The parts of one matrix get the same."""

    def is_pruned(module: str) -> bool:
        middle = checkpoint.shape(f"{module}.weight")[0] // 2
        return bool(np.mean(checkpoint.read(f"{module}.weight", middle, middle + PANEL) == 0) >= _PRUNED)

    found: dict[tuple[str, ...], Encoding] = {}
    for modules, width in dict.fromkeys((unit.modules, unit.width) for unit in units):
        if any(map(is_pruned, modules)):
            is_two_of_four = width % 4 == 0 and all(checkpoint.map_bands(has_two_of_four, modules))
            found[modules] = TWO_OF_FOUR if is_two_of_four else EVEN[4]
    return {unit: found[unit.modules] for unit in units if unit.modules in found}
