"""Keeping the with-past half of a merged decoder."""

import onnx_graphsurgeon as gs

from stillshape.errors import StillshapeError
from stillshape.graph_tools.passes.editing import Change

SWITCH = "use_cache_branch"


def drop_cache_branch(graph: gs.Graph) -> Change:
    """Replace the `If` on `use_cache_branch` by its with-past branch, which also serves a prompt's first chunk."""
    switch = next((tensor for tensor in graph.inputs if tensor.name == SWITCH), None)
    if switch is None:
        return Change(0, "no cache branch to drop")
    choices = list(switch.outputs)
    if any(node.op != "If" for node in choices):
        raise StillshapeError(f"{SWITCH} feeds something other than an If. Give decoder_with_past_model.onnx instead.")
    for choice in choices:
        branch, outputs = choice.attrs["then_branch"], list(choice.outputs)
        choice.inputs.clear()
        choice.outputs.clear()
        inlined = list(branch.nodes)
        for inner, outer in zip(branch.outputs, outputs, strict=True):
            if inner.name == outer.name:
                inner.name += "/with_past"
            inlined.append(gs.Node("Identity", inputs=[inner], outputs=[outer]))
        at = next(index for index, node in enumerate(graph.nodes) if node is choice)
        graph.nodes[at : at + 1] = inlined
    graph.inputs = [tensor for tensor in graph.inputs if tensor is not switch]
    graph.cleanup()
    return Change(len(choices), f"kept the with-past branch and removed {SWITCH}")
