"""What the passes share: their result, and small tools for reading and adding nodes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stillshape.arrays import Array
from stillshape.graph_tools.onnx_files.reading import external_tensor

COPIES = ("Identity", "Cast")


@dataclass(frozen=True)
class Change:
    count: int  # places edited; 0 if the graph needed nothing
    summary: str

    def __str__(self) -> str:
        return self.summary


class Builder:
    """Appends nodes to a graph, under path-like names that it does not use yet."""

    def __init__(self, graph: gs.Graph, scope: str) -> None:
        self.graph, self.scope = graph, scope
        self._taken = {*graph.tensors(), *(node.name for node in graph.nodes)}

    def name(self, stem: str) -> str:
        name, count = f"{self.scope}/{stem}", 1
        while name in self._taken:
            name, count = f"{self.scope}/{stem}_{count}", count + 1
        self._taken.add(name)
        return name

    def __call__(self, op: str, /, *operands: Any, domain: str | None = None, **attributes: Any) -> gs.Variable:
        """An operand may also be an array, a float (float32), or an integer or list of them (int64)."""
        name = self.name(op)
        output = gs.Variable(name)
        tensors = [self._tensor(value) for value in operands]
        self.graph.nodes.append(gs.Node(op, name, attributes, tensors, [output], domain))
        return output

    def define(self, tensor: gs.Variable, op: str, /, *operands: Any, **attributes: Any) -> gs.Variable:
        """Compute a tensor that others read already, and that has no producer now."""
        self(op, *operands, **attributes).inputs[0].outputs[0] = tensor
        return tensor

    def size(self, tensor: gs.Tensor, axis: int | list[int]) -> gs.Variable:
        """A scalar for one axis, a vector for a list."""
        return self("Gather", self("Shape", tensor), axis, axis=0)

    def cast(self, tensor: gs.Tensor, dtype: Any) -> gs.Variable:
        return self("Cast", tensor, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def _tensor(self, value: Any) -> gs.Tensor:
        if isinstance(value, gs.Tensor):
            return value
        dtype = value.dtype if isinstance(value, np.ndarray) else np.float32 if isinstance(value, float) else np.int64
        return gs.Constant(self.name("constant"), np.asarray(value, dtype))


def slot_positions(build: Builder, mask: gs.Tensor, positions: gs.Tensor) -> gs.Variable:
    """[batch, slots]. A cache row's position is its number, and the new tokens' slots follow those."""
    past = build("Range", 0, build("Sub", build.size(mask, 1), build.size(positions, 1)), 1)
    rows = build("Expand", past, build("Concat", build.size(positions, [0]), [1], axis=0))
    return build("Concat", rows, positions, axis=1)


def producer(tensor: gs.Tensor, through: Iterable[str] = ()) -> gs.Node | None:
    """The node that computes a tensor, looking back past the operators in `through`."""
    node = tensor.inputs[0] if tensor.inputs else None
    return producer(node.inputs[0], through) if node is not None and node.op in through else node


def operand(node: gs.Node, index: int) -> gs.Tensor | None:
    """An optional input."""
    return node.inputs[index] if index < len(node.inputs) and not node.inputs[index].is_empty() else None


def as_constant(tensor: gs.Tensor) -> gs.Constant | None:
    """The initializer or Constant node behind a tensor."""
    node = producer(tensor)
    if node is None:
        return tensor if isinstance(tensor, gs.Constant) else None
    if node.op == "Identity":
        return as_constant(node.inputs[0])
    return node.attrs.get("value") if node.op == "Constant" else None


def small_values(tensor: gs.Tensor) -> Array | None:
    constant = as_constant(tensor)
    return None if constant is None or external_tensor(constant) is not None else np.asarray(constant.values)


def axes_of(node: gs.Node) -> list[int] | None:
    """The axes of an Unsqueeze, which are an attribute before opset 13 and an input since."""
    axes = node.attrs["axes"] if "axes" in node.attrs else small_values(node.inputs[1])
    return None if axes is None else [int(axis) for axis in np.ravel(axes)]


def redirect(old: gs.Tensor, new: gs.Tensor, readers: Iterable[gs.Node] | None = None) -> None:
    """Have `readers`, or else all that read `old`, read `new`."""
    for node in list(old.outputs if readers is None else readers):
        for index, tensor in enumerate(node.inputs):
            if tensor is old:
                node.inputs[index] = new


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
