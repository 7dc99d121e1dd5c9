"""Carrying a quantized source's codes into our encodings unchanged, and choosing bits for those that none can hold."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from stillshape.arrays import Array
from stillshape.graph_tools.checkpoint.coded_tensor import Blocks, CodedTensor, Codes, Rows, as_floats
from stillshape.graph_tools.checkpoint.reader import Checkpoint, CodedPart
from stillshape.graph_tools.compression.units import Parts, join_parts
from stillshape.graph_tools.weights.encodings import BLOCK, EVEN, SHIFTED, TWO_OF_FOUR, Encoding
from stillshape.graph_tools.weights.quantize import quantize
from stillshape.graph_tools.weights.quantized import Quantized, has_two_of_four, join_rows, to_float16
from stillshape.graph_tools.weights.weights_file import MOST_PARTS
from stillshape.patches import steps, wiring

_SPARE_BITS = 2  # a second rounding with so many more adds a sixteenth to the squared error of the first
_SCAN_WEIGHTS = 1 << 19
_WIDENING = *EVEN.values(), *SHIFTED.values(), TWO_OF_FOUR  # whose codes fit in any wider ones


class _Need(NamedTuple):
    """What one tensor, or several that must share an encoding, can be stored as."""

    encoding: Encoding
    keeps_codes: bool = False
    order: Array | None = None  # of the columns


class Target(NamedTuple):
    """How a matrix is stored."""

    parts: Parts
    # The rest is the same for all the matrices that share their columns' scales and order.
    keeps_codes: bool  # of any of them, so that they can have no such scales
    fewest_bits: int
    order: Array | None


class CodeKeeper:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        stages = wiring.stages(checkpoint.architecture) + wiring.predictor_stages(checkpoint.architecture)
        products = [step for stage in stages for step in steps.products(stage)]
        self._gates = {steps.stack_name(step.gate): steps.stack_name(step.matrix) for step in products if step.gate}
        self._tables = {step.name for step in wiring.steps_of(checkpoint.architecture, steps.Lookup)}
        self._families: dict[str, dict[str, list[CodedPart]]] = {}  # each module's parts
        weights_by_bits: Counter[int] = Counter()
        for name in (name for name in checkpoint.names if len(checkpoint.shape(name)) == 2):
            module, parts = name.removesuffix(".weight"), checkpoint.coded_parts(name)
            self._families.setdefault(self._family(module), {})[module] = parts
            for part in parts:
                if part.tensor:
                    weights_by_bits[part.tensor.bits] += part.rows * checkpoint.shape(name)[1]
        self.has_codes = bool(weights_by_bits)
        self.usual_bits = max(weights_by_bits, key=weights_by_bits.__getitem__, default=8)
        # The nearest of the manifest's names.
        self.precision = "int8" if self.usual_bits > 5 else f"int{min(max(self.usual_bits, 2), 4)}"
        self._targets: dict[str, Target | None] = {}
        self._outcomes: Counter[tuple[str, str, bool]] = Counter()  # weights, by source type, encoding and whether kept

    def target(self, module: str) -> Target | None:
        """None where the source has floats."""
        if module not in self._targets:
            family = self._families[self._family(module)]
            is_coded = any(part.tensor for parts in family.values() for part in parts)
            self._targets |= self._choose(self._family(module)) if is_coded else dict.fromkeys(family)
        return self._targets[module]

    def encode(self, module: str, rows: slice, encoding: Encoding, order: Array | None) -> Quantized:
        """Rows of one of the target's parts."""
        pieces = self._checkpoint.read_codes(f"{module}.weight", rows.start, rows.stop)
        encoded = [_encode(piece, encoding, order) for piece in pieces]
        return encoded[0] if len(encoded) == 1 else join_rows(encoded)

    @property
    def record(self) -> list[dict[str, Any]]:
        """What became of each type, for the manifest. The commonest comes first."""
        return [
            {"source": source, "encoding": encoding, "kept": kept, "weights": count}
            for (source, encoding, kept), count in self._outcomes.most_common()
        ]

    def _family(self, module: str) -> str:
        """A gate shares its columns' order and scales with its matrix, and an expert with the others of its stack."""
        return self._gates.get(steps.stack_name(module), steps.stack_name(module))

    def _choose(self, family: str) -> dict[str, Target]:
        modules = self._families[family]
        needs = {(module, index): self._need(part) for module in modules for index, part in enumerate(modules[module])}
        order, is_stack = next(iter(needs.values())).order, ".experts." in family
        if is_stack or family in self._tables or not all(_same_order(need.order, order) for need in needs.values()):
            needs = {key: need if need.order is None else self._second_rounding(need) for key, need in needs.items()}
            order = None
        # Only a plain Linear step's matrix can have parts.
        in_parts = len(modules) == 1 and not is_stack and family not in self._tables and len(needs) <= MOST_PARTS
        sharing: dict[object, list[tuple[str, int]]] = {}
        for key in needs:
            sharing.setdefault(key if in_parts else steps.stack_name(key[0]), []).append(key)
        for keys in sharing.values():
            needs |= zip(keys, self._shared([needs[key] for key in keys]), strict=True)
        for (module, index), need in needs.items():
            tensor, rows, _ = modules[module][index]
            outcome = tensor.dtype if tensor else "floats", need.encoding.name, need.keeps_codes
            self._outcomes[outcome] += rows * self._checkpoint.shape(f"{module}.weight")[1]
        keeps_codes = any(need.keeps_codes for need in needs.values())
        fewest_bits = min(need.encoding.bits for need in needs.values())
        return {
            module: Target(
                join_parts([(needs[module, index].encoding, part.rows) for index, part in enumerate(parts)]),
                keeps_codes,
                fewest_bits,
                order,
            )
            for module, parts in modules.items()
        }

    def _need(self, part: CodedPart) -> _Need:
        """The narrowest encoding that holds its codes, if there is one."""
        if (tensor := part.tensor) is None:
            return _Need(EVEN[8])
        first, bits = part.read_first(), _rounded_up(tensor.bits)
        if isinstance(first, Blocks):
            return _Need(first.quantized.encoding, True, first.order)
        if not (isinstance(first, Codes) and _fits(first, EVEN[bits])):
            return self._second_rounding(_Need(EVEN[bits]))
        shifted = tensor.has_zero_points
        if shifted or (shifted is None and not _all_fit(tensor, EVEN[bits])):
            return (
                _Need(SHIFTED[bits], True, first.order) if bits in SHIFTED else self._second_rounding(_Need(EVEN[bits]))
            )
        is_pruned = bits == TWO_OF_FOUR.bits and _as_blocks(first, TWO_OF_FOUR) and _all_fit(tensor, TWO_OF_FOUR)
        return _Need(TWO_OF_FOUR if is_pruned else EVEN[bits], True, first.order)

    def _shared(self, needs: list[_Need]) -> list[_Need]:
        """With one encoding."""
        if len({need.encoding for need in needs}) == 1:
            return needs
        needs = [need if need.encoding in _WIDENING else self._second_rounding(need) for need in needs]
        if max(need.encoding.bits for need in needs) not in SHIFTED:
            needs = [self._second_rounding(need) if need.encoding.has_minima else need for need in needs]
        kind = SHIFTED if any(need.encoding.has_minima for need in needs) else EVEN
        encoding = kind[max(need.encoding.bits for need in needs)]
        return [need._replace(encoding=encoding) for need in needs]

    def _second_rounding(self, need: _Need) -> _Need:
        """Its error must be small beside that of the whole model, which the commonest type sets."""
        return _Need(EVEN[_rounded_up(max(need.encoding.bits, self.usual_bits + _SPARE_BITS))])


def _rounded_up(bits: int) -> int:
    return min((each for each in EVEN if each >= bits), default=8)


def _same_order(first: Array | None, second: Array | None) -> bool:
    return first is second if first is None or second is None else np.array_equal(first, second)


def _fits(piece: Codes, encoding: Encoding) -> bool:
    return piece.group % encoding.step_inputs == 0 or piece.group >= piece.codes.shape[1]


def _all_fit(tensor: CodedTensor, encoding: Encoding) -> bool:
    rows = np.arange(tensor.shape[-1 if tensor.flipped else -2])
    bands = np.array_split(rows, min(-(-math.prod(tensor.shape) // _SCAN_WEIGHTS), len(rows)))
    return all(isinstance(piece, Codes) and _as_blocks(piece, encoding) for piece in map(tensor.codes, bands))


def _encode(piece: Rows, encoding: Encoding, order: Array | None) -> Quantized:
    if isinstance(piece, Blocks) and _same_order(piece.order, order):
        own = piece.quantized
        if own.encoding == encoding:
            return own
        if own.encoding in EVEN.values():
            return own._replace(encoding=encoding, minima=np.zeros_like(own.scales) if encoding.has_minima else None)
    if isinstance(piece, Codes) and _same_order(piece.order, order) and (kept := _as_blocks(piece, encoding)):
        return kept
    assert encoding in _WIDENING, "any other is chosen only for rows that are in it"
    return quantize(as_floats(piece)[:, slice(None) if order is None else order], encoding)


def _as_blocks(piece: Codes, encoding: Encoding) -> Quantized | None:
    """The same weights in an encoding of even codes, or None if it cannot hold them."""
    if not _fits(piece, encoding):
        return None
    (rows, width), half = piece.codes.shape, 1 << encoding.bits - 1
    groups = np.arange(0, width, encoding.step_inputs) // piece.group
    codes, scales, zeros = piece.codes.astype(np.int16), piece.scales[:, groups], piece.zeros[:, groups]
    if encoding.has_minima:  # unsigned codes are made signed, and the zero points take the rest
        centre = np.full(zeros.shape, half if codes.max() >= half else 0, np.int16)
    elif not np.array_equal(zeros, centre := zeros.clip(-256, 256).astype(np.int16)):
        return None
    if centre.any():
        codes -= centre.repeat(encoding.step_inputs, 1)[:, :width]
    if codes.min() < -half or codes.max() >= half:
        return None
    blocks = np.pad(codes.astype(np.int8), ((0, 0), (0, -width % BLOCK))).reshape(rows, -1, BLOCK)
    if encoding.keeps_two_of_four and not has_two_of_four(blocks):
        return None
    return Quantized(encoding, blocks, to_float16(scales), to_float16(zeros - centre) if encoding.has_minima else None)
