"""Carrying a quantized source's codes into our encodings unchanged, and choosing bits for those that none can hold."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.graph_tools.checkpoint.coded_tensor import CodedTensor, Codes, as_floats
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.weights.quantize import BLOCK, CODE_BITS, Quantized, join_rows, quantize, to_float16
from stillshape.patches import steps, wiring

_MOST_SHIFTED_BITS = 5
_SPARE_BITS = 2  # a second rounding with so many more adds a sixteenth to the squared error of the first
_SCAN_WEIGHTS = 1 << 19


class Target(NamedTuple):
    """An encoding: for one tensor, or for all the matrices that must share one."""

    bits: int
    shifted: bool = False  # it has zero points
    keeps_codes: bool = False  # of at least one tensor
    order: Array | None = None  # of the columns


class CodeKeeper:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        products = [step for stage in wiring.stages(checkpoint.architecture) for step in steps.products(stage)]
        self._gates = {steps.stack_name(step.gate): steps.stack_name(step.matrix) for step in products if step.gate}
        self._tables = {step.name for step in wiring.steps_of(checkpoint.architecture, steps.Lookup)}
        self._families: dict[str, list[tuple[CodedTensor | None, int]]] = {}  # tensors, and the weights taken from each
        weights_by_bits: Counter[int] = Counter()
        for name in (name for name in checkpoint.names if len(checkpoint.shape(name)) == 2):
            for tensor, size in checkpoint.coded_parts(name):
                self._families.setdefault(self._family(name.removesuffix(".weight")), []).append((tensor, size))
                if tensor:
                    weights_by_bits[tensor.bits] += size
        self.has_codes = bool(weights_by_bits)
        self.usual_bits = max(weights_by_bits, key=weights_by_bits.__getitem__, default=8)
        self.precision = "int4" if self.usual_bits < 6 else "int8"  # the nearer of the manifest's names
        self._targets: dict[str, Target | None] = {}
        self._outcomes: Counter[tuple[str, str, bool]] = Counter()  # weights, by source type, encoding and whether kept

    def target(self, module: str) -> Target | None:
        """None where the source has floats."""
        if (family := self._family(module)) not in self._targets:
            is_coded = any(tensor for tensor, _ in self._families[family])
            self._targets[family] = self._choose(family) if is_coded else None
        return self._targets[family]

    def bands(self, module: str, target: Target) -> Iterator[Quantized]:
        for pieces in self._checkpoint.coded_bands(f"{module}.weight"):
            yield join_rows([_encode(piece, target) for piece in pieces])

    @property
    def record(self) -> list[dict[str, Any]]:
        """What became of each type, for the manifest. The commonest comes first."""
        return [
            {"source": source, "encoding": encoding, "kept": kept, "weights": count}
            for (source, encoding, kept), count in self._outcomes.most_common()
        ]

    def _family(self, module: str) -> str:
        """A gate shares its encoding with its matrix, and an expert with the others of its stack."""
        return self._gates.get(steps.stack_name(module), steps.stack_name(module))

    def _choose(self, family: str) -> Target:
        parts = self._families[family]
        needs = [self._need(tensor) for tensor, _ in parts]
        order, can_reorder = needs[0].order, ".experts." not in family and family not in self._tables
        if not (can_reorder and all(_same_order(need.order, order) for need in needs)):
            needs, order = [need if need.order is None else self._second_rounding(need.bits) for need in needs], None
        if max(need.bits for need in needs) > _MOST_SHIFTED_BITS:
            needs = [self._second_rounding(need.bits) if need.shifted else need for need in needs]
        bits, shifted = max(need.bits for need in needs), any(need.shifted for need in needs)
        for (tensor, size), need in zip(parts, needs, strict=True):
            encoding = f"int{bits}{' with zero points' if shifted else ''}"
            self._outcomes[tensor.dtype if tensor else "floats", encoding, need.keeps_codes] += size
        return Target(bits, shifted, any(need.keeps_codes for need in needs), order)

    def _need(self, tensor: CodedTensor | None) -> Target:
        """The narrowest encoding that holds its codes, if there is one."""
        if tensor is None:
            return Target(8)
        bits = _rounded_up(tensor.bits)
        if not (isinstance(first := tensor.codes(np.arange(1)), Codes) and _fits_blocks(first)):
            return self._second_rounding(bits)
        shifted = _has_zero_points(tensor, bits) if tensor.has_zero_points is None else tensor.has_zero_points
        return Target(bits, shifted, True, first.order)

    def _second_rounding(self, bits: int) -> Target:
        """Its error must be small beside that of the whole model, which the commonest type sets."""
        return Target(max(bits, _rounded_up(self.usual_bits + _SPARE_BITS)))


def _rounded_up(bits: int) -> int:
    return min((each for each in CODE_BITS.values() if each >= bits), default=8)


def _same_order(first: Array | None, second: Array | None) -> bool:
    return first is second if first is None or second is None else np.array_equal(first, second)


def _fits_blocks(piece: Codes) -> bool:
    return piece.group % BLOCK == 0 or piece.group >= piece.codes.shape[1]


def _has_zero_points(tensor: CodedTensor, bits: int) -> bool:
    rows = np.arange(tensor.shape[-1 if tensor.flipped else -2])
    bands = np.array_split(rows, min(-(-math.prod(tensor.shape) // _SCAN_WEIGHTS), len(rows)))
    pieces = map(tensor.codes, bands)
    return not all(isinstance(piece, Codes) and _as_blocks(piece, bits, shifted=False) for piece in pieces)


def _encode(piece: Codes | Floats, target: Target) -> Quantized:
    can_keep = isinstance(piece, Codes) and _fits_blocks(piece) and _same_order(piece.order, target.order)
    if isinstance(piece, Codes) and can_keep and (kept := _as_blocks(piece, target.bits, shifted=target.shifted)):
        return kept
    rounded = quantize(as_floats(piece)[:, slice(None) if target.order is None else target.order], target.bits)
    return rounded._replace(zero_points=np.zeros_like(rounded.scales)) if target.shifted else rounded


def _as_blocks(piece: Codes, bits: int, *, shifted: bool) -> Quantized | None:
    """The same weights in blocks of 32, or None if so many bits cannot hold them."""
    (rows, width), half = piece.codes.shape, 1 << bits - 1
    groups = np.arange(0, width, BLOCK) // piece.group
    codes, scales, zeros = piece.codes.astype(np.int16), piece.scales[:, groups], piece.zeros[:, groups]
    if shifted:  # unsigned codes are made signed, and the zero points take the rest
        centre = np.full(zeros.shape, half if codes.max() >= half else 0, np.int16)
    elif not np.array_equal(zeros, centre := zeros.clip(-256, 256).astype(np.int16)):
        return None
    if centre.any():
        codes -= centre.repeat(BLOCK, 1)[:, :width]
    if codes.min() < -half or codes.max() >= half:
        return None
    blocks = np.pad(codes.astype(np.int8), ((0, 0), (0, -width % BLOCK))).reshape(rows, -1, BLOCK)
    return Quantized(blocks, to_float16(scales), to_float16(zeros - centre) if shifted else None)
