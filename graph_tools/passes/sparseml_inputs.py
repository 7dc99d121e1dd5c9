"""Giving a SparseML deployment the inputs of any other decoder."""

import numpy as np
import onnx_graphsurgeon as gs

from stillshape.graph_tools.onnx_files.static_graph import ATTENTION_MASK, INPUT_IDS, POSITION_IDS
from stillshape.graph_tools.passes.distance_biases import look_up_biases_by_position
from stillshape.graph_tools.passes.editing import Builder, Change, redirect

POSITIONS, CAUSAL_MASK = "positions", "causal_mask"


def adopt_sparseml_inputs(graph: gs.Graph) -> Change:
    """`positions` becomes `position_ids`, and the graph works out `causal_mask` from the attention mask."""
    inputs, done = {tensor.name: tensor for tensor in graph.inputs}, []
    if POSITIONS in inputs and POSITION_IDS not in inputs:
        inputs[POSITIONS].name = POSITION_IDS
        done.append(f"renamed {POSITIONS} to {POSITION_IDS}")
    if {CAUSAL_MASK, ATTENTION_MASK, INPUT_IDS} <= inputs.keys():
        given, build = inputs[CAUSAL_MASK], Builder(graph, "causal")
        redirect(given, _causal_mask(build, inputs[INPUT_IDS], inputs[ATTENTION_MASK], given.dtype))
        graph.inputs = [tensor for tensor in graph.inputs if tensor is not given]
        graph.cleanup().toposort()
        done.append(f"derived {CAUSAL_MASK} from {ATTENTION_MASK}")
        if not {POSITIONS, POSITION_IDS} & inputs.keys() and look_up_biases_by_position(graph):
            done.append(f"took ALiBi's distances from {POSITION_IDS}")
    return Change(len(done), " and ".join(done) or "no SparseML input")


def _causal_mask(build: Builder, ids: gs.Variable, mask: gs.Variable, dtype: np.dtype) -> gs.Variable:
    """[batch, 1, tokens, slots]: 1 where a slot is in use and lies no later than the token's own."""
    slots = build.size(mask, 1)
    own = build("Range", build("Sub", slots, build.size(ids, 1)), slots, 1)
    earlier = build("Less", build("Range", 0, slots, 1), build("Reshape", build("Add", own, 1), [-1, 1]))
    in_use = build("Reshape", mask, [0, 1, 1, -1])
    return build("Mul", build.cast(in_use, dtype), build.cast(earlier, dtype))
