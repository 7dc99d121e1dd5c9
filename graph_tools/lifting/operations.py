"""The operations of a decoder's graph that have weights, and its attention, however an exporter has spelled them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx_graphsurgeon as gs

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.lifting.constants import Stored, find_stored, find_vector, from_array
from stillshape.graph_tools.lifting.matrices import Matrix, dequantized_by, find_matrix, linear_codes, packed_codes
from stillshape.graph_tools.onnx_files.static_graph import INPUT_IDS
from stillshape.graph_tools.passes.editing import COPIES, operand, producer
from stillshape.graph_tools.passes.flow import SHAPE_READERS, Flow
from stillshape.graph_tools.passes.fused_attention import GROUPED_ATTENTION

_FLOAT_PRODUCTS = ("MatMul", "Gemm", "FusedMatMul")
_FUSED_ATTENTION = (GROUPED_ATTENTION, "MultiHeadAttention", "Attention")
_ROUNDING = ("QuantizeLinear", "DequantizeLinear")
# By operator: the operand that is the norm's weight, and the one that is its bias.
_FUSED_NORMS = {
    **{"LayerNormalization": (1, 2), "SimplifiedLayerNormalization": (1, None), "RMSNormalization": (1, None)},
    **{"SkipLayerNormalization": (2, 3), "SkipSimplifiedLayerNormalization": (2, None)},
}
# By operator: the operand in which it has taken over the bias of the product before it.
_TAKEN_BIASES = {"BiasGelu": 1, "FastGelu": 1, "SkipLayerNormalization": 4, "SkipSimplifiedLayerNormalization": 3}
# A table whose codes go straight into an integer product has no scale of its own. The product's makes up for this one.
_ANY_SCALE = 2.0**-7


@dataclass(frozen=True, eq=False)
class Operation:
    node: gs.Node
    y: gs.Tensor  # its result, after any scale and bias


@dataclass(frozen=True, eq=False)
class Table(Operation):
    matrix: Matrix
    by_token: bool


@dataclass(frozen=True, eq=False)
class Product(Operation):
    matrix: Matrix
    bias: Floats | None


@dataclass(frozen=True, eq=False)
class Norm(Operation):
    weight: Floats
    bias: Floats | None


@dataclass(frozen=True, eq=False)
class Attention(Operation):
    operands: tuple[gs.Tensor, ...]  # queries, keys and values


Kind = TypeVar("Kind", bound=Operation)


class Operations:
    """Found by data flow alone. Exporters rename weights, and give equal ones a single name."""

    def __init__(self, graph: gs.Graph, path: Path) -> None:
        self.path = path
        self._of_tokens = Flow(graph).after(tensor for tensor in graph.inputs if tensor.name == INPUT_IDS)
        self._by_result: dict[str, Operation] = {}
        for node in graph.nodes:
            if node.outputs and node.outputs[0].name not in self._by_result and (found := self._read(node)):
                self._by_result[found.y.name] = found

    def of_kind(self, kind: type[Kind]) -> list[Kind]:
        """In an order in which they can run."""
        return [operation for operation in self._by_result.values() if isinstance(operation, kind)]

    def sources(self, tensors: Iterable[gs.Tensor], kind: type[Kind], *others: type[Operation]) -> list[Kind]:
        """The operations of `kind` whose results reach the tensors, with none of it or of `others` on the way."""
        ends = (self._by_result.get(tensor.name) for tensor in self._upstream(tensors, (kind, *others)))
        return [operation for operation in ends if isinstance(operation, kind)]

    def nodes_before(self, tensor: gs.Tensor) -> list[gs.Node]:
        """Those between it and the nearest operations."""
        between = [each for each in self._upstream([tensor], (Operation,)) if each.name not in self._by_result]
        return [node for node in map(producer, between) if node is not None]

    def _upstream(self, tensors: Iterable[gs.Tensor], ends: tuple[type[Operation], ...]) -> Iterator[gs.Tensor]:
        def inputs(tensor: gs.Tensor) -> list[gs.Tensor]:
            node = None if isinstance(self._by_result.get(tensor.name), ends) else producer(tensor)
            return [] if node is None or node.op in SHAPE_READERS else list(node.inputs)

        return _nearest_first(tensors, inputs)

    def _read(self, node: gs.Node) -> Operation | None:
        if node.op in ("Gather", "GatherBlockQuantized"):
            return self._read_table(node)
        if node.outputs[0].name not in self._of_tokens:
            return None
        if node.op in (*_FLOAT_PRODUCTS, "MatMulInteger", "MatMulNBits"):
            return self._read_product(node)
        if node.op in _FUSED_ATTENTION:
            operands = tuple(operand(node, index) or node.inputs[0] for index in range(3))  # or packed in the first
            return Attention(node, node.outputs[0], operands)
        return self._read_softmax(node) if node.op == "Softmax" else _read_norm(node)

    def _read_table(self, node: gs.Node) -> Table | None:
        data, y = find_stored(node.inputs[0]), node.outputs[0]
        matrix: Matrix | None
        if node.attrs.get("axis", 0) or node.attrs.get("gather_axis", 0):
            return None
        if node.op == "GatherBlockQuantized":
            matrix = self._blocked_table(node, data) if data and len(data.shape) == 2 else None
        elif data and data.bits and (after := only_reader(y)) and after.op == "DequantizeLinear":
            matrix, y = dequantized_by(self.path, after, data, by_input=False), after.outputs[0]
        elif data and data.bits and len(data.shape) == 2 and (after := only_reader(y)) and after.op == "MatMulInteger":
            scale, zero = from_array(np.array([_ANY_SCALE], np.float32)), find_stored(operand(after, 2))
            matrix = linear_codes(self.path, data, scale, zero, axis=0, by_input=False)
        else:
            matrix = find_matrix(self.path, node.inputs[0], by_input=False)
        return Table(node, y, matrix, node.inputs[1].name in self._of_tokens) if matrix else None

    def _blocked_table(self, node: gs.Node, data: Stored) -> Matrix:
        scales, zeros = _required(node, 2), find_stored(operand(node, 3))
        if data.bits == 8:
            shape = data.shape[0], data.shape[1] * 8 // max(node.attrs.get("bits", 4), 1)
            return packed_codes(self.path, node, shape, data, scales, zeros)
        if data.bits != 4:
            raise StillshapeError(f"{node.name} looks up float codes, which cannot be lifted.")
        axis, block = node.attrs.get("quantize_axis", 1), node.attrs.get("block_size", 128)
        return linear_codes(self.path, data, scales, zeros, axis=axis, block=block, by_input=False)

    def _read_product(self, node: gs.Node) -> Product | None:
        matrix: Matrix | None
        if node.op == "MatMulInteger":
            return self._read_integer_product(node)
        if node.op == "MatMulNBits":
            if operand(node, 4):
                raise StillshapeError(f"{node.name} reorders its groups (g_idx). Give the GPTQ checkpoint itself.")
            shape, zeros = (node.attrs.get("N", 0), node.attrs.get("K", 0)), find_stored(operand(node, 3))
            matrix = packed_codes(self.path, node, shape, _required(node, 1), _required(node, 2), zeros)
        else:
            matrix = find_matrix(self.path, node.inputs[1], by_input=not node.attrs.get("transB", 0))
        if matrix is None:
            return None
        y, bias = node.outputs[0], find_vector(operand(node, 5 if node.op == "MatMulNBits" else 2))
        if bias is None:
            y, bias = _bias_after(y, matrix.shape[0])
        return Product(node, y, matrix, bias)

    def _read_integer_product(self, node: gs.Node) -> Product | None:
        """MatMulInteger, perhaps plus an integer bias, then times the product of its two operands' scales."""
        codes = find_stored(node.inputs[1])
        if codes is None or len(codes.shape) != 2:
            return None
        y, counts = _bias_after(node.outputs[0], codes.shape[1])
        rescaling, rounder = only_reader(y, through=COPIES), producer(node.inputs[0], through=["Reshape"])
        factors = list(rescaling.inputs) if rescaling is not None and rescaling.op == "Mul" else []
        if rounder is not None and rounder.op == "DynamicQuantizeLinear":  # its scale is multiplied in as it runs
            factors = [each for tensor in factors if (mul := producer(tensor)) for each in mul.inputs]
            input_scale: Floats | None = np.ones(1, np.float32)
        elif isinstance(self._by_result.get(node.inputs[0].name), Table):
            input_scale = np.array([_ANY_SCALE], np.float32)
        else:
            input_scale = find_vector(operand(rounder, 1)) if rounder and rounder.op == "QuantizeLinear" else None
        rescale = next((vector for vector in map(find_vector, factors) if vector is not None), None)
        if rescaling is None or rescale is None or input_scale is None or not (input_scale > 0).all():
            raise StillshapeError(f"The scales of {node.name} were not found, so its weights cannot be lifted.")
        scales, zeros = from_array(rescale / input_scale), find_stored(operand(node, 3))
        matrix = linear_codes(self.path, codes, scales, zeros, axis=1, by_input=True)
        y, bias = rescaling.outputs[0], None if counts is None else counts * rescale
        if bias is None:
            y, bias = _bias_after(y, codes.shape[1])
        return Product(node, y, matrix, bias)

    def _read_softmax(self, node: gs.Node) -> Attention | None:
        def results(tensor: gs.Tensor) -> list[gs.Tensor]:
            return [each for reader in tensor.outputs if reader.op not in SHAPE_READERS for each in reader.outputs]

        def first_product(tensors: Iterable[gs.Tensor]) -> gs.Node | None:
            makers = (producer(tensor) for tensor in tensors if tensor.name in self._of_tokens)
            return next((each for each in makers if each and each.op in (*_FLOAT_PRODUCTS, "MatMulInteger")), None)

        scores = first_product(self._upstream(node.inputs, (Operation,)))
        mix = first_product(_nearest_first(node.outputs, results))
        return Attention(node, mix.outputs[0], (*scores.inputs[:2], mix.inputs[1])) if scores and mix else None


def only_reader(tensor: gs.Tensor, through: Iterable[str] = ()) -> gs.Node | None:
    """The one node that reads a tensor's values, looking on past the operators in `through`."""
    readers = [node for node in tensor.outputs if node.op not in SHAPE_READERS]
    if len(readers) != 1:
        return None
    return only_reader(readers[0].outputs[0], through) if readers[0].op in through else readers[0]


def vector_operand(node: gs.Node) -> Floats | None:
    return next((vector for vector in map(find_vector, node.inputs) if vector is not None), None)


def _bias_after(y: gs.Tensor, width: int) -> tuple[gs.Tensor, Floats | None]:
    """And the tensor that has it added."""
    reader = only_reader(y, through=(*COPIES, *_ROUNDING))
    if reader is None:
        return y, None
    if reader.op == "Add" and (bias := vector_operand(reader)) is not None and len(bias) == width:
        return reader.outputs[0], bias
    return y, find_vector(operand(reader, _TAKEN_BIASES[reader.op])) if reader.op in _TAKEN_BIASES else None


def _read_norm(node: gs.Node) -> Norm | None:
    """Where a norm is spelled out, its weight is the only vector that multiplies anything but a product's sums."""
    if node.op in _FUSED_NORMS:
        weight, bias = (find_vector(operand(node, index)) if index else None for index in _FUSED_NORMS[node.op])
        return None if weight is None else Norm(node, node.outputs[0], weight, bias)
    if node.op != "Mul" or (weight := vector_operand(node)) is None or len(weight) == 1:
        return None
    makers = [producer(tensor, through=(*COPIES, *_ROUNDING)) for tensor in node.inputs]
    if not any(maker is not None and maker.op in ("Mul", "Div") for maker in makers):
        return None
    y, bias = _bias_after(node.outputs[0], len(weight))
    return Norm(node, y, weight, bias)


def _required(node: gs.Node, index: int) -> Stored:
    if (stored := find_stored(operand(node, index))) is None:
        raise StillshapeError(f"Input {index} of {node.name} is not a stored tensor, so it cannot be lifted.")
    return stored


def _nearest_first(
    starts: Iterable[gs.Tensor], neighbours: Callable[[gs.Tensor], list[gs.Tensor]]
) -> Iterator[gs.Tensor]:
    queue, seen = deque(starts), {""}
    while queue:
        if (tensor := queue.popleft()).name not in seen:
            seen.add(tensor.name)
            yield tensor
            queue.extend(neighbours(tensor))
