"""Making ALiBi's bias count real tokens, in SparseML's deployments of MPT.

DeepSparse pads on the left, so there a slot's distance is its token's. Our padding lies between the cache and the new
tokens.
"""

import math

import onnx_graphsurgeon as gs

from stillshape.graph_tools.passes.editing import Builder, as_constant, producer, redirect, slot_positions
from stillshape.graph_tools.passes.interface import read_interface
from stillshape.graph_tools.passes.position_offsets import add_position_input
from stillshape.graph_tools.passes.position_sources import sliced_axis


def look_up_biases_by_position(graph: gs.Graph) -> int:
    """The graph cuts the end off a table of [heads, 1, distances]. Returns how many such cuts were replaced."""
    cuts = [(node, shape) for node in graph.nodes if (shape := _table_that_is_cut(node))]
    if not cuts:
        return 0
    build, mask, positions = Builder(graph, "alibi"), read_interface(graph).attention_mask, add_position_input(graph)
    # Counted back from a step's last token, which is at the table's end. Masked slots may get any entry.
    after_step = build("Add", build("Slice", positions, [0], [1], [1]), build.size(positions, 1))
    offsets = build("Sub", slot_positions(build, mask, positions), after_step)
    for node, (heads, length) in cuts:
        entries = build("Mod", offsets, length)
        biases = build("Gather", build("Reshape", node.inputs[0], [heads, length]), entries, axis=1)
        redirect(node.outputs[0], build("Reshape", build("Transpose", biases, perm=[1, 0, 2]), [0, 0, 1, -1]))
    graph.cleanup().toposort()
    return len(cuts)


def _table_that_is_cut(node: gs.Node) -> tuple[int, int] | None:
    """Its heads and its length."""
    if node.op != "Slice" or len(node.inputs) < 4 or as_constant(node.inputs[1]):
        return None
    cast = producer(node.inputs[0])
    table = as_constant(cast.inputs[0] if cast is not None and cast.op == "Cast" else node.inputs[0])
    shape = list(table.shape) if table else []
    if len(shape) < 3 or shape[-2] != 1 or sliced_axis(node) not in (-1, len(shape) - 1):
        return None
    return math.prod(shape[:-1]), shape[-1]
