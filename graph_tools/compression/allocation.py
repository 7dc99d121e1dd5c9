"""Choosing each matrix's bits, so that a size budget is spent where rounding hurts most."""

import heapq
import math

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.console import track
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.forward import Forward, Group, layer_groups
from stillshape.graph_tools.compression.recipe import Recipe
from stillshape.graph_tools.weights.pack import ALIGNMENT, PANEL, dense_bytes
from stillshape.graph_tools.weights.quantize import CODE_BITS
from stillshape.patches.steps import stack_name
from stillshape.patches.wiring import head_of

_MORE_BITS = {4: 5, 5: 6, 6: 8}
_HEAD_BITS = 6
_SURVEY_WINDOWS, _SURVEY_TOKENS = 3, 160
_PRUNED = 0.3  # a matrix with more zeros stays at 4 bits, where it can be stored sparse

_Unit = tuple[Group, ...]  # groups that have one number of bits: a single one, or the same one of a layer's experts


def allocate_bits(checkpoint: Checkpoint, windows: Array, bits_per_weight: float | None) -> dict[Group, int]:
    """Bits for the head and every group. The budget is for the whole weights file.

    By default it is that of 4-bit layers and an 8-bit head, as in llama.cpp's Q4_0.
    """
    head: _Unit = (head_of(checkpoint.architecture).group,)
    bits = {**{unit: 4 for groups in layer_groups(checkpoint) for unit in _units(groups)}, head: _HEAD_BITS}
    parameters = sum(math.prod(checkpoint.shape(name)) for name in checkpoint.names)
    least = _file_bytes(checkpoint, bits)
    if bits_per_weight is None:
        budget = _file_bytes(checkpoint, {**bits, head: 8}, column_scales=False)
    elif (budget := int(bits_per_weight * parameters / 8)) < least:
        raise StillshapeError(
            f"This model needs at least {math.ceil(800 * least / parameters) / 100} bits a weight, "
            f"scales and embedding included, so bits cannot be {bits_per_weight:g}."
        )
    harm = _survey(checkpoint, windows[:: -(-len(windows) // _SURVEY_WINDOWS), :_SURVEY_TOKENS])
    harm[head] = 0  # at 6 bits it costs little, so it gets what the layers leave

    def upgrade(unit: _Unit) -> tuple[float, int, _Unit]:
        now, then = bits[unit], _MORE_BITS[bits[unit]]
        price = sum(_matrix_bytes(checkpoint, group, then) - _matrix_bytes(checkpoint, group, now) for group in unit)
        return -harm[unit] * (4.0**-now - 4.0**-then) / price, price, unit  # a bit quarters the squared error

    offers, spare = sorted(map(upgrade, harm)), budget - least
    while offers:
        _, price, unit = heapq.heappop(offers)
        if price <= spare:
            bits[unit], spare = _MORE_BITS[bits[unit]], spare - price
            if bits[unit] in _MORE_BITS:
                heapq.heappush(offers, upgrade(unit))
    return {group: count for unit, count in bits.items() for group in unit}


def _units(groups: list[Group]) -> list[_Unit]:
    units: dict[str, list[Group]] = {}
    for group in groups:
        units.setdefault(stack_name(group[0]), []).append(group)
    return [tuple(unit) for unit in units.values()]


def _matrix_bytes(checkpoint: Checkpoint, group: Group, bits: int) -> int:
    shapes = [checkpoint.shape(f"{module}.weight") for module in group]
    return sum(dense_bytes(rows, width, bits) for rows, width in shapes)


def _file_bytes(checkpoint: Checkpoint, unit_bits: dict[_Unit, int], *, column_scales: bool = True) -> int:
    bits = {group: count for unit, count in unit_bits.items() for group in unit}
    chosen, plain = {module: count for group, count in bits.items() for module in group}, Recipe(checkpoint, "int4")
    total = 0
    for name in checkpoint.names:
        module, shape = name.removesuffix(".weight"), checkpoint.shape(name)
        if len(shape) == 1:
            total += 4 * math.prod(shape)
        elif count := chosen.get(module, CODE_BITS.get(plain.encoding(module))):
            total += _matrix_bytes(checkpoint, (module,), count)
        else:
            total += 4 * -(-shape[0] // PANEL) * PANEL * shape[1]
    if column_scales:  # and perhaps the head's offsets
        vectors = [*(group[0] for group in bits), head_of(checkpoint.architecture).matrix]
        total += sum(4 * checkpoint.shape(f"{module}.weight")[1] + ALIGNMENT for module in vectors)
        total += ALIGNMENT * len(checkpoint.names)
    return total


def _survey(checkpoint: Checkpoint, windows: Array) -> dict[_Unit, float]:
    """How far rounding each unit alone to 4 bits moves its layer's output, as a share of that output."""
    probe, harm = _Probe(checkpoint), {}
    x = probe.embed(windows)
    for index, groups in enumerate(track(layer_groups(checkpoint), "Finding the sensitive matrices")):
        probe.matrices.clear()
        probe.rounded = set()
        exact = probe.layer(index, x)
        sizes = np.square(exact).sum(-1) + 1e-20
        for unit in _units(groups):
            if np.mean([probe.zeros[group] for group in unit]) < _PRUNED:
                probe.rounded = set(unit)
                harm[unit] = float(np.mean(np.square(probe.layer(index, x) - exact).sum(-1) / sizes))
        x = exact
    return harm


class _Probe(Forward):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.matrices: dict[Group, Floats] = {}
        self.zeros: dict[Group, float] = {}
        self.rounded: set[Group] = set()

    def matrix(self, group: Group, x: Floats, residual: Floats | None) -> Floats:
        matrix = self.matrices[group] if group in self.matrices else super().matrix(group, x, residual)
        if stack_name(group[0]) == group[0]:  # all of a layer's experts would not fit in memory
            self.matrices[group] = matrix
        if not self.rounded:
            self.zeros[group] = float(np.mean(matrix == 0))
        if group not in self.rounded or not x.size:
            return matrix
        # Calibration cancels errors along the inputs' strongest directions. Evening out the inputs stands in for it.
        strength = np.sqrt(np.median(np.abs(x), axis=(0, 1)) + 1e-2 * np.abs(x).mean() + np.float32(1e-20))
        scaled = matrix * strength
        steps = np.sqrt(np.einsum("nk,nk->n", scaled, scaled) / scaled.shape[1])[:, None] / 3 + np.float32(1e-30)
        return np.asarray(np.rint(scaled / steps) * steps / strength)
