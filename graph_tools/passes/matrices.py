"""Finding the products with a constant weight matrix, for the passes that store weights another way."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from stillshape.arrays import Array, Floats
from stillshape.graph_tools.onnx_files.reading import map_values
from stillshape.graph_tools.passes.editing import Change, as_constant, plural, producer
from stillshape.graph_tools.passes.flow import Flow

_BAND_ROWS = 256


@dataclass(frozen=True)
class Product:
    """y = x @ matrix.T + bias"""

    node: gs.Node
    weights: gs.Constant
    stored_by_input: bool  # `weights` is [inputs, outputs]

    @property
    def x(self) -> gs.Tensor:
        return self.node.inputs[0]

    @property
    def bias(self) -> list[gs.Tensor]:
        return [tensor for tensor in self.node.inputs[2:] if not tensor.is_empty()]

    @property
    def shape(self) -> tuple[int, ...]:
        """[outputs, inputs]"""
        return tuple(self.weights.shape[::-1] if self.stored_by_input else self.weights.shape)

    def bands(self) -> Iterator[Floats]:
        values: Array = map_values(self.weights)
        matrix = values.T if self.stored_by_input else values
        for start in range(0, len(matrix), _BAND_ROWS):
            yield np.ascontiguousarray(matrix[start : start + _BAND_ROWS])


def find_products(graph: gs.Graph) -> tuple[list[Product], list[str]]:
    """The products that can be moved, and for each other one that has a constant operand, why it cannot."""
    varying = Flow(graph).after(graph.inputs)
    products, skipped = [], []
    for node in graph.nodes:
        if node.op in ("MatMul", "Gemm") and any(tensor.name not in varying for tensor in node.inputs[:2]):
            found = _read_product(node)
            if isinstance(found, str):
                skipped.append(f"{node.name or node.outputs[0].name} ({found})")
            else:
                products.append(found)
    return products, skipped


def describe_moves(count: int, where: str, skipped: list[str]) -> Change:
    listed = f"; skipped {len(skipped)}: {', '.join(skipped)}" if skipped else "; skipped none"
    return Change(count, f"moved {plural(count, 'weight')} to {where}{listed}")


def _read_product(node: gs.Node) -> Product | str:
    operand, by_input = node.inputs[1], not node.attrs.get("transB", 0)
    turn = producer(operand, through=["Identity"])
    if turn is not None and turn.op == "Transpose" and turn.attrs.get("perm", [1, 0]) == [1, 0]:  # a tied head
        operand, by_input = turn.inputs[0], not by_input
    weights = as_constant(operand)
    if weights is None:
        return "its second operand is not a stored weight"
    if len(weights.shape) != 2 or weights.dtype != np.float32:
        return "its weight is not a float32 matrix"
    if node.attrs.get("transA", 0) or (node.attrs.get("alpha", 1), node.attrs.get("beta", 1)) != (1, 1):
        return "it scales or transposes its input"
    return Product(node, weights, by_input)
