"""Spelling the rotary angles' outer product as a Mul, since DeepSparse exits on the MatMul."""

import onnx_graphsurgeon as gs

from stillshape.graph_tools.onnx_files.static_graph import POSITION_IDS
from stillshape.graph_tools.passes.editing import Change, axes_of, plural, producer


def multiply_outer_products(graph: gs.Graph) -> Change:
    """[batch, n, 1] @ [batch, 1, tokens] sums over one element, so it equals the broadcast product."""
    products = [node for node in graph.nodes if node.op == "MatMul" and _is_row_of_positions(node.inputs[1])]
    for node in products:
        node.op = "Mul"
    if not products:
        return Change(0, "no outer product with positions")
    return Change(len(products), f"wrote {plural(len(products), 'outer product')} with positions as Mul")


def _is_row_of_positions(tensor: gs.Tensor) -> bool:
    node = producer(tensor, through=["Cast"])
    if node is None or node.op != "Unsqueeze":
        return False
    return bool(node.inputs[0].name == POSITION_IDS and axes_of(node) in ([1], [-2]))
