"""A quantized graph's weights, with float activations. It is what such a graph is checked by.

Rounded activations make a graph chaotic: a sum taken in another order flips one code, and the flips multiply. Two
correct runs then differ by as much as a real fault would make them. Without the rounding they agree closely.
"""

import numpy as np
import onnx_graphsurgeon as gs

from stillshape.graph_tools.onnx_files.static_graph import PAST
from stillshape.graph_tools.passes.editing import (
    Builder,
    Change,
    as_constant,
    operand,
    plural,
    producer,
    small_values,
)
from stillshape.graph_tools.passes.flow import SHAPE_READERS, Flow

_ROUNDERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_READERS = ("MatMulInteger", "DequantizeLinear")
_MOVERS = ("Concat", "Expand", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def unround_activations(graph: gs.Graph) -> Change:
    """Codes become floats that are neither rounded nor clipped. Nothing changes if an unknown operator reads them."""
    flow = Flow(graph)
    varying = flow.after(graph.inputs)
    rounders = [node for node in graph.nodes if node.op in _ROUNDERS and node.inputs[0].name in varying]
    caches = [tensor for tensor in graph.inputs if PAST.fullmatch(tensor.name) and tensor.dtype in (np.uint8, np.int8)]
    codes = flow.after([*caches, *(node.outputs[0] for node in rounders)], _READERS)
    users = [node for node in graph.nodes if any(tensor.name in codes for tensor in node.inputs)]
    if any(node.op not in (*_READERS, *_MOVERS, *SHAPE_READERS) for node in users) or not all(map(_is_plain, rounders)):
        return Change(0, "the activations are rounded in a way that is not understood")

    build = Builder(graph, "unrounded")
    rectifiers = [_stands_for_relu(node) for node in rounders]
    for node, rectifies in zip(rounders, rectifiers, strict=True):
        _replace_rounder(build, node, rectifies)
    for node in users:
        if node.op in _READERS:
            _replace_reader(build, node)
    if rounders:
        ports = {tensor.name for tensor in (*graph.inputs, *graph.outputs)}
        for tensor in graph.tensors().values():
            if isinstance(tensor, gs.Variable) and tensor.name not in ports:
                tensor.dtype = tensor.shape = None
            elif tensor.name in codes:
                tensor.dtype = np.dtype(np.float32)
        graph.cleanup().toposort()
    # These round their own input if they are allowed a low accuracy.
    products = [node for node in graph.nodes if node.op == "MatMulNBits" and node.attrs.pop("accuracy_level", 0)]
    count = len(rounders) + len(products)
    return Change(count, f"{plural(count, 'activation')} no longer rounded")


def _is_plain(rounder: gs.Node) -> bool:
    """One float32 scale, and one zero point."""
    given = [small_values(tensor) for tensor in rounder.inputs[1:] if not tensor.is_empty()]
    single = [values for values in given if values is not None and values.size == 1]
    return len(single) == len(given) and all(scale.dtype == np.float32 for scale in single[:1])


def _stands_for_relu(rounder: gs.Node) -> bool:
    """Exporters drop a Relu that comes before codes with no room for negative numbers."""
    zero = small_values(given) if (given := operand(rounder, 2)) else np.zeros((), np.uint8)
    if rounder.op != "QuantizeLinear" or zero is None or zero.item() != np.iinfo(zero.dtype).min:
        return False
    node = producer(rounder.inputs[0])
    while node is not None and node.op in ("Add", "Cast", "Mul", "Reshape"):
        varying = [tensor for tensor in node.inputs[: 1 if node.op == "Reshape" else 2] if not as_constant(tensor)]
        node = producer(varying[0]) if len(varying) == 1 else None
    return node is not None and node.op in ("Gemm", "MatMul", "MatMulInteger")


def _replace_rounder(build: Builder, node: gs.Node, rectifies: bool) -> None:
    x, (codes, *scale_and_zero) = node.inputs[0], node.outputs
    node.outputs.clear()
    if node.op == "DynamicQuantizeLinear":
        build.define(codes, "Identity", x)
        for tensor, value in zip(scale_and_zero, (1.0, 0.0), strict=False):
            build.define(tensor, "Identity", value)
        return
    steps = build("Div", build("Relu", x) if rectifies else x, node.inputs[1])
    build.define(codes, "Add", steps, build.cast(zero, np.float32) if (zero := operand(node, 2)) else 0.0)


def _replace_reader(build: Builder, node: gs.Node) -> None:
    def centred(index: int, zero_index: int) -> gs.Variable:
        values, zero = build.cast(node.inputs[index], np.float32), operand(node, zero_index)
        return build("Sub", values, build.cast(zero, np.float32)) if zero else values

    result = node.outputs[0]
    node.outputs.clear()
    if node.op == "DequantizeLinear":
        build.define(result, "Mul", centred(0, 2), node.inputs[1])
        return
    build.define(result, "MatMul", centred(0, 2), centred(1, 3))
    for reader in list(result.outputs):
        if reader.op == "Add":  # of an int32 bias
            reader.inputs = [build.cast(tensor, np.float32) for tensor in list(reader.inputs)]
