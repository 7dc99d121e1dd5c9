"""Choosing each matrix's bits, so that a size budget is spent where rounding hurts most."""

import heapq
import math

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.console import track
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.forward import Forward, Group, layer_groups
from stillshape.graph_tools.weights.pack import ALIGNMENT, dense_bytes
from stillshape.patches.steps import head_of

_MORE_BITS = {4: 5, 5: 6, 6: 8}
_HEAD_BITS = 6
_SURVEY_WINDOWS, _SURVEY_TOKENS = 3, 160
_PRUNED = 0.3  # a matrix with more zeros stays at 4 bits, where it can be stored sparse


def allocate_bits(checkpoint: Checkpoint, windows: Array, bits_per_weight: float | None) -> dict[Group, int]:
    """Bits for the head and every group. The budget is for the whole weights file.

    By default it is that of 4-bit layers and an 8-bit head, as in llama.cpp's Q4_0.
    """
    head = head_of(checkpoint.architecture).group
    groups = [group for layer in layer_groups(checkpoint) for group in layer]
    bits = {**dict.fromkeys(groups, 4), head: _HEAD_BITS}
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

    def upgrade(group: Group) -> tuple[float, int, Group]:
        now, then = bits[group], _MORE_BITS[bits[group]]
        price = _matrix_bytes(checkpoint, group, then) - _matrix_bytes(checkpoint, group, now)
        return -harm[group] * (4.0**-now - 4.0**-then) / price, price, group  # a bit quarters the squared error

    offers, spare = sorted(map(upgrade, harm)), budget - least
    while offers:
        _, price, group = heapq.heappop(offers)
        if price <= spare:
            bits[group], spare = _MORE_BITS[bits[group]], spare - price
            if bits[group] in _MORE_BITS:
                heapq.heappush(offers, upgrade(group))
    return bits


def _matrix_bytes(checkpoint: Checkpoint, group: Group, bits: int) -> int:
    shapes = [checkpoint.shape(f"{module}.weight") for module in group]
    return sum(dense_bytes(rows, width, bits) for rows, width in shapes)


def _file_bytes(checkpoint: Checkpoint, bits: dict[Group, int], *, column_scales: bool = True) -> int:
    chosen = {module: count for group, count in bits.items() for module in group}
    total = 0
    for name in checkpoint.names:
        module, shape = name.removesuffix(".weight"), checkpoint.shape(name)
        if len(shape) == 1 or module == "positions":
            total += 4 * math.prod(shape)
        else:
            total += _matrix_bytes(checkpoint, (module,), chosen.get(module, 8))
    if column_scales:  # and perhaps the head's offsets
        vectors = [*(group[0] for group in bits), head_of(checkpoint.architecture).matrix]
        total += sum(4 * checkpoint.shape(f"{module}.weight")[1] + ALIGNMENT for module in vectors)
        total += ALIGNMENT * len(checkpoint.names)
    return total


def _survey(checkpoint: Checkpoint, windows: Array) -> dict[Group, float]:
    """How far rounding each group alone to 4 bits moves its layer's output, as a share of that output."""
    probe, harm = _Probe(checkpoint), {}
    x = probe.embed(windows)
    for index, groups in enumerate(track(layer_groups(checkpoint), "Finding the sensitive matrices")):
        probe.matrices.clear()
        probe.rounded = None
        exact = probe.layer(index, x)
        sizes = np.square(exact).sum(-1) + 1e-20
        for group in groups:
            if np.mean(probe.matrices[group] == 0) < _PRUNED:
                probe.rounded = group
                harm[group] = float(np.mean(np.square(probe.layer(index, x) - exact).sum(-1) / sizes))
        x = exact
    return harm


class _Probe(Forward):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.matrices: dict[Group, Floats] = {}
        self.rounded: Group | None = None

    def matrix(self, group: Group, x: Floats, residual: Floats | None) -> Floats:
        if group not in self.matrices:
            self.matrices[group] = super().matrix(group, x, residual)
        matrix = self.matrices[group]
        if group != self.rounded:
            return matrix
        # Calibration cancels errors along the inputs' strongest directions. Evening out the inputs stands in for it.
        strength = np.sqrt(np.median(np.abs(x), axis=(0, 1)) + 1e-2 * np.abs(x).mean() + np.float32(1e-20))
        scaled = matrix * strength
        steps = np.sqrt(np.einsum("nk,nk->n", scaled, scaled) / scaled.shape[1])[:, None] / 3 + np.float32(1e-30)
        return np.asarray(np.rint(scaled / steps) * steps / strength)
