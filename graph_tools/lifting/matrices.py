"""A graph's weight matrices as a checkpoint's tensors: [outputs, inputs], in floats or in codes."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.coded_tensor import CodedTensor, Codes
from stillshape.graph_tools.lifting.constants import Stored, find_stored, from_array, unpack_codes
from stillshape.graph_tools.passes.editing import COPIES, operand, producer


@dataclass(frozen=True)
class FloatTensor:
    path: Path
    shape: tuple[int, ...]
    read_rows: Callable[[Array], Array]  # of outputs
    flipped: bool = False  # `shape` is [inputs, outputs], as transformers has GPT-2's matrices
    dtype: str = "float32"
    is_float: bool = True

    def select(self, key: tuple[int | slice, ...]) -> "FloatTensor":
        """Some of its outputs."""
        (kept,) = key
        rows = np.arange(self.shape[0])[kept]
        return FloatTensor(self.path, (len(rows), *self.shape[1:]), lambda wanted: self.read_rows(rows[wanted]))

    def read(self, rows: Array, *, transposed: bool = False) -> Floats:
        if transposed == self.flipped:
            return np.ascontiguousarray(self.read_rows(rows), np.float32)
        outputs = np.arange(self.shape[-1 if self.flipped else 0])
        return np.ascontiguousarray(self.read_rows(outputs).T[rows], np.float32)


Matrix = FloatTensor | CodedTensor


def in_memory(path: Path, values: Array) -> FloatTensor:
    return FloatTensor(path, values.shape, lambda rows: values[rows])


def find_matrix(path: Path, tensor: gs.Tensor, *, by_input: bool) -> Matrix | None:
    """The operand of a float product or lookup. `by_input`: it is [inputs, outputs] there."""
    if stored := find_stored(tensor):
        if stored.bits or len(stored.shape) != 2:
            return None
        oriented = stored.transposed() if by_input else stored
        return FloatTensor(path, oriented.shape, lambda rows: _take(oriented, rows))
    node = producer(tensor, through=COPIES)
    if node is not None and node.op == "Transpose" and node.attrs.get("perm", [1, 0]) == [1, 0]:
        return find_matrix(path, node.inputs[0], by_input=not by_input)
    if node is not None and node.op == "DequantizeLinear":
        return dequantized_by(path, node, find_stored(node.inputs[0]) or _quantized(node.inputs[0]), by_input=by_input)
    return None


def dequantized_by(path: Path, node: gs.Node, codes: Stored | None, *, by_input: bool) -> CodedTensor | None:
    scales, zeros = find_stored(node.inputs[1]), find_stored(operand(node, 2))
    if codes is None or scales is None or not codes.bits or len(codes.shape) != 2:
        return None
    axis, block = node.attrs.get("axis", 1), node.attrs.get("block_size", 0)
    return linear_codes(path, codes, scales, zeros, axis=axis, block=block, by_input=by_input)


def linear_codes(
    path: Path, codes: Stored, scales: Stored, zeros: Stored | None, *, axis: int, block: int = 0, by_input: bool
) -> CodedTensor:
    """ONNX's own scheme: a scale for all, for each index of `axis`, or for each block along `axis`."""
    oriented = codes.transposed() if by_input else codes
    (outputs, inputs), along_inputs = oriented.shape, axis % 2 == (0 if by_input else 1)
    # One scale covers so many outputs by so many inputs.
    if np.prod(scales.shape) == 1:
        rows_a_scale, group = outputs, inputs
    elif block:
        rows_a_scale, group = (1, block) if along_inputs else (block, 1)
    else:
        rows_a_scale, group = (outputs, 1) if along_inputs else (1, inputs)
    groups = -(-inputs // group)

    def arranged(part: Stored) -> Callable[[Array], Floats]:
        if int(np.prod(part.shape)) == 1:
            return lambda rows: np.full((len(rows), groups), part.load().item(), np.float32)
        table = (part.transposed() if by_input and block else part).reshaped(-(-outputs // rows_a_scale), groups)
        return lambda rows: np.asarray(table.load()[rows // rows_a_scale], np.float32)

    scales_of, zeros_of = arranged(scales), arranged(zeros or from_array(np.zeros(1, np.float32)))

    def read(rows: Array) -> Codes:
        return Codes(_take(oriented, rows), scales_of(rows), zeros_of(rows), group)

    return CodedTensor(path, f"int{codes.bits}", (outputs, inputs), codes.bits or 8, read)


def packed_codes(
    path: Path, node: gs.Node, shape: tuple[int, int], codes: Stored, scales: Stored, zeros: Stored | None
) -> CodedTensor:
    """ONNX Runtime's scheme, of MatMulNBits and GatherBlockQuantized: each row's codes are packed into bytes."""
    (outputs, inputs), bits, block = shape, node.attrs.get("bits", 4), node.attrs.get("block_size", 128)
    if bits not in (2, 4, 8) or min(outputs, inputs, block) < 1 or codes.bits != 8:
        raise StillshapeError(f"The graph is damaged: {node.name} has sizes or codes that its operator does not allow.")
    groups = -(-inputs // block)
    packed = codes.reshaped(outputs, int(np.prod(codes.shape)) // outputs)
    if packed.shape[1] * 8 < inputs * bits:
        raise StillshapeError(f"The graph is damaged: {node.name} has too few codes for its {inputs} inputs.")
    scales = scales.reshaped(outputs, groups)
    zeros = zeros and zeros.reshaped(outputs, -(-groups * bits // 8) if zeros.bits else groups)

    def read(rows: Array) -> Codes:
        if zeros is None:
            points = np.full((len(rows), groups), 1 << bits - 1)
        else:
            points = unpack_codes(_take(zeros, rows), bits)[:, :groups] if zeros.bits else _take(zeros, rows)
        values = unpack_codes(_take(packed, rows), bits)[:, :inputs]
        return Codes(values, _take(scales, rows).astype(np.float32), points.astype(np.float32), block)

    return CodedTensor(path, f"int{bits}", shape, bits, read)


def flipped(matrix: Matrix) -> Matrix:
    return dataclasses.replace(matrix, shape=matrix.shape[::-1], flipped=True)


def stacked(pieces: Sequence[Matrix]) -> Matrix:
    """One above the other. Codes stay codes if they are all of one kind."""
    if len(pieces) == 1:
        return pieces[0]
    first, ends = pieces[0], np.cumsum([piece.shape[0] for piece in pieces])
    if any(piece.shape[1:] != first.shape[1:] for piece in pieces):
        raise StillshapeError(f"{first.path} has matrices that should read one input, but differ in width.")
    shape = (int(ends[-1]), *first.shape[1:])

    def shares(rows: Array) -> tuple[list[tuple[int, Array]], Array]:
        """Each piece's rows, and the order that puts those back as they were asked for."""
        owners = np.searchsorted(ends, rows, "right")
        own = [(int(i), rows[owners == i] - (ends[i] - pieces[i].shape[0])) for i in np.unique(owners)]
        return own, np.argsort(np.argsort(owners, kind="stable"))

    def read_floats(rows: Array) -> Array:
        own, order = shares(rows)
        return np.asarray(np.concatenate([pieces[index].read(part) for index, part in own])[order])

    coded = [piece for piece in pieces if isinstance(piece, CodedTensor)]
    if len(coded) < len(pieces) or len({(piece.bits, _codes(piece, np.arange(1)).group) for piece in coded}) > 1:
        return FloatTensor(first.path, shape, read_floats)

    def read_codes(rows: Array) -> Codes:
        own, order = shares(rows)
        parts = [_codes(coded[index], part) for index, part in own]
        codes, scales, zeros = (np.concatenate([part[field] for part in parts])[order] for field in range(3))
        return Codes(codes, scales, zeros, parts[0].group)

    return CodedTensor(first.path, first.dtype, shape, coded[0].bits, read_codes)


def _codes(tensor: CodedTensor, rows: Array) -> Codes:
    codes = tensor.codes(rows)
    assert isinstance(codes, Codes)  # ONNX's are all evenly spaced
    return codes


def _take(stored: Stored, rows: Array) -> Array:
    """A run of rows is cut, not gathered: in a transposed matrix that is many times quicker."""
    if len(rows) and np.array_equal(rows, np.arange(rows[0], rows[0] + len(rows))):
        return np.ascontiguousarray(stored.load()[rows[0] : rows[0] + len(rows)].copy(order="K"))
    return np.asarray(stored.load()[rows])


def _quantized(tensor: gs.Tensor) -> Stored | None:
    """Training with quantization leaves float weights that the graph rounds each time it runs."""
    node = producer(tensor)
    if node is None or node.op != "QuantizeLinear" or node.attrs.get("block_size"):
        return None
    weights, scales, zeros = (find_stored(operand(node, index)) for index in range(3))
    if weights is None or scales is None or zeros is None or zeros.bits != 8 or len(weights.shape) != 2:
        return None
    along = (-1, 1) if node.attrs.get("axis", 1) % 2 == 0 else (1, -1)

    def load() -> Array:
        zero = zeros.load().reshape(along)
        codes = np.rint(weights.load() / scales.load().reshape(along)) + zero
        return np.asarray(codes.clip(np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max), zero.dtype)

    return Stored(weights.shape, 8, load)
