"""Choosing each matrix's bits, so that a size budget is spent where rounding hurts most."""

import heapq
import itertools
import math

import numpy as np

from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.forward import Group, layer_groups
from stillshape.graph_tools.compression.options import CompressionOptions
from stillshape.graph_tools.compression.recipe import Recipe
from stillshape.graph_tools.compression.rounding import Coding
from stillshape.graph_tools.weights.pack import ALIGNMENT, PANEL, dense_bytes
from stillshape.graph_tools.weights.quantize import CODE_BITS
from stillshape.patches.steps import stack_name
from stillshape.patches.wiring import head_of

_LADDER = [Coding(4, compact=True), Coding(5, compact=True), Coding(6, compact=True), Coding(8)]
_MORE_BITS = dict(itertools.pairwise(_LADDER))
_PRUNED = 0.3  # a matrix with more zeros stays plain int4, which can be stored sparse

_Unit = tuple[Group, ...]  # groups that have one coding: a single one, or the same one of a layer's experts


def choose_codings(checkpoint: Checkpoint, options: CompressionOptions | None) -> dict[Group, Coding]:
    """With no options, for plain int4. It is quick, and refuses options that this model cannot meet."""
    if options is None:
        return _allocate_bits(checkpoint, None, calibrated=False)
    if options.precision == "int4" and not options.sparsity:
        return _allocate_bits(checkpoint, options.bits_per_weight, calibrated=True)
    groups = [group for layer in layer_groups(checkpoint) for group in layer]
    for module, *_ in groups:
        if (width := checkpoint.shape(f"{module}.weight")[1]) % (options.sparsity.run if options.sparsity else 1):
            raise StillshapeError(f"2:4 sparsity needs widths that 4 divides, and {module} has {width} inputs.")
    return dict.fromkeys(groups, Coding(CODE_BITS[options.precision]))


def _allocate_bits(checkpoint: Checkpoint, bits_per_weight: float | None, *, calibrated: bool) -> dict[Group, Coding]:
    """For every group and, if calibrated, the head. The budget is for the whole weights file.

    By default it is that of 4-bit layers with float16 scales. The head then counts with 6 bits or, if calibrated, with
    8, as in llama.cpp's Q4_0.
    """
    head: _Unit = (head_of(checkpoint.architecture).group,)
    layers = [_units(groups) for groups in layer_groups(checkpoint)]
    harm = {
        unit: _sensitivity(checkpoint, unit, index, len(layers))
        for index, units in enumerate(layers)
        for unit in units
        if not any(_is_pruned(checkpoint, module) for group in unit for module in group)
    }
    plain = {unit: Coding(4) for units in layers for unit in units}
    codings = {**plain, **dict.fromkeys(harm, _LADDER[0]), head: Coding(6, compact=True)}
    parameters = sum(math.prod(checkpoint.shape(name)) for name in checkpoint.names)
    least = _file_bytes(checkpoint, codings)
    if bits_per_weight is None:
        budget = _file_bytes(checkpoint, {**plain, head: Coding(8 if calibrated else 6)}, column_scales=not calibrated)
    elif (budget := int(bits_per_weight * parameters / 8)) < least:
        raise StillshapeError(
            f"This model needs at least {math.ceil(800 * least / parameters) / 100} bits a weight, "
            f"scales and embedding included, so bits cannot be {bits_per_weight:g}."
        )
    if calibrated:
        harm[head] = _weights(checkpoint, head)

    def upgrade(unit: _Unit) -> tuple[float, int, _Unit]:
        now, then = codings[unit], _MORE_BITS[codings[unit]]
        price = sum(_matrix_bytes(checkpoint, group, then) - _matrix_bytes(checkpoint, group, now) for group in unit)
        return -harm[unit] * (4.0**-now.bits - 4.0**-then.bits) / price, price, unit  # a bit quarters the squared error

    offers, spare = sorted(map(upgrade, harm)), budget - least
    while offers:
        _, price, unit = heapq.heappop(offers)
        if price <= spare:
            codings[unit], spare = _MORE_BITS[codings[unit]], spare - price
            if codings[unit] in _MORE_BITS:
                heapq.heappush(offers, upgrade(unit))
    return {group: coding for unit, coding in codings.items() if calibrated or unit != head for group in unit}


def _sensitivity(checkpoint: Checkpoint, unit: _Unit, index: int, layers: int) -> float:
    """A guess at what rounding it costs, in weights of a middle layer's feed-forward matrices.

    The shape follows the Fisher information of SmolLM2's matrices. docs/compression.md has what it gives for others.
    """
    is_feed, from_end = unit[0][-1].endswith((".up", ".down")), layers - 1 - index
    first_layers, last_layers = 1 / (1 + index) ** 2, 4 / (1 + from_end) ** 3 if is_feed else 0
    place = 1 + first_layers + last_layers + 0.1 * index / layers
    kind = 1.6 if not is_feed else 0.5 if len(unit) > 1 else 1  # an expert serves only some of the tokens
    return _weights(checkpoint, unit) * place * kind


def _weights(checkpoint: Checkpoint, unit: _Unit) -> int:
    return sum(math.prod(checkpoint.shape(f"{module}.weight")) for group in unit for module in group)


def _is_pruned(checkpoint: Checkpoint, module: str) -> bool:
    middle = checkpoint.shape(f"{module}.weight")[0] // 2
    return bool(np.mean(checkpoint.read(f"{module}.weight", middle, middle + PANEL) == 0) >= _PRUNED)


def _units(groups: list[Group]) -> list[_Unit]:
    units: dict[str, list[Group]] = {}
    for group in groups:
        units.setdefault(stack_name(group[0]), []).append(group)
    return [tuple(unit) for unit in units.values()]


def _matrix_bytes(checkpoint: Checkpoint, group: Group, coding: Coding) -> int:
    shapes = [checkpoint.shape(f"{module}.weight") for module in group]
    return sum(dense_bytes(rows, width, coding.bits, compact=coding.compact) for rows, width in shapes)


def _file_bytes(checkpoint: Checkpoint, unit_codings: dict[_Unit, Coding], *, column_scales: bool = True) -> int:
    codings = {group: coding for unit, coding in unit_codings.items() for group in unit}
    chosen = {module: coding for group, coding in codings.items() for module in group}
    total, plain = 0, Recipe(checkpoint, "int4")
    for name in checkpoint.names:
        module, shape = name.removesuffix(".weight"), checkpoint.shape(name)
        if len(shape) == 1:
            total += 4 * math.prod(shape)
        elif coding := chosen.get(module, plain.coding(module)):
            total += _matrix_bytes(checkpoint, (module,), coding)
        else:
            total += 4 * -(-shape[0] // PANEL) * PANEL * shape[1]
    if column_scales:  # and perhaps the head's offsets
        vectors = [*(group[0] for group in codings), head_of(checkpoint.architecture).matrix]
        total += sum(4 * checkpoint.shape(f"{module}.weight")[1] + ALIGNMENT for module in vectors)
        total += ALIGNMENT * len(checkpoint.names)
    return total
