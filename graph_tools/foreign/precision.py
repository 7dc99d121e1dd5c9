"""The precision of someone's graph, and how many weights it has. No weight is read."""

import math
import re
from collections import Counter

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stillshape.graph_tools.onnx_files.reading import element_type
from stillshape.graph_tools.passes.editing import as_constant

FOUR_BIT_TYPES = (onnx.TensorProto.INT4, onnx.TensorProto.UINT4)


def precision_of(graph: gs.Graph) -> str:
    """That of most of its quantized products, if it has any."""
    found = Counter(filter(None, map(_code_precision, graph.nodes)))
    if found:
        return found.most_common(1)[0][0]
    halves = [tensor.dtype == np.float16 for tensor in graph.inputs if "past" in tensor.name]
    return "float16" if any(halves) else "float32"


def count_parameters(graph: onnx.GraphProto) -> int:
    """MatMulNBits packs several weights into a byte, and its scales and zero points are not weights."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "MatMulNBits" and len(node.input) > 2:
            given = {attribute.name: attribute.i for attribute in node.attribute}
            sizes |= dict.fromkeys(node.input[2:4], 0) | {node.input[1]: given.get("K", 0) * given.get("N", 0)}
    return sum(sizes.values())


def _code_precision(node: gs.Node) -> str | None:
    if node.op in ("MatMulNBits", "MatMulBnb4"):
        return "int8" if node.attrs.get("bits") == 8 else "int4"
    if node.op == "DequantizeLinear" and (codes := as_constant(node.inputs[0])):
        return "int4" if element_type(codes) in FOUR_BIT_TYPES else "int8"
    return "int8" if re.fullmatch("DequantizeLinear|QLinearMatMul|MatMulInteger.*|DynamicQuantize.*", node.op) else None
