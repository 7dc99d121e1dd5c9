"""Undoing choices of ONNX Runtime GenAI's model builder that suit its own runtime only."""

import onnx_graphsurgeon as gs

from stillshape.graph_tools.onnx_files.static_graph import ATTENTION_MASK, LOGITS, PAST
from stillshape.graph_tools.passes.editing import Change, as_constant, axes_of, producer, redirect, small_values
from stillshape.graph_tools.passes.flow import Flow


def declare_head_size(graph: gs.Graph, head_size: int | None) -> None:
    """The builder leaves it as a symbol, and its config has the number."""
    for tensor in graph.inputs:
        if PAST.fullmatch(tensor.name) and tensor.shape and not isinstance(tensor.shape[-1], int):
            tensor.shape = [*tensor.shape[:-1], head_size or tensor.shape[-1]]


def keep_short_rotation(graph: gs.Graph) -> Change:
    """LongRoPE's graph changes tables once the mask is long, which a padded mask always is.

    The short tables end where the change would come, so they bound the sequence.
    """
    choices = [node for node in graph.nodes if node.op == "If" and _asks_if_mask_is_long(node.inputs[0])]
    count = 0
    for choice in choices:
        tables = [*filter(None, map(as_constant, choice.attrs["else_branch"].outputs))]
        if len(tables) == len(choice.outputs):
            for table, output in zip(tables, choice.outputs, strict=True):
                table.name = f"{output.name}/short"
                redirect(output, table)
            count += 1
    if not count:
        return Change(0, "one set of rotary tables")
    graph.cleanup()
    return Change(count, "kept LongRoPE's short tables")


def restore_all_logits(graph: gs.Graph) -> Change:
    """A pruned head sees a step's last token only, and in a padded chunk that is padding."""
    logits = [tensor for tensor in graph.outputs if tensor.name == LOGITS]
    picks = [node for node in graph.nodes if node.op == "Unsqueeze" and _picks_last_token(node)]
    if picks:
        earlier = Flow(graph).before(tensor for tensor in graph.outputs if tensor not in logits)
        picks = [node for node in picks if node.outputs[0].name not in earlier]
    for node in picks:
        redirect(node.outputs[0], node.inputs[0].inputs[0].inputs[0])
    if not picks:
        return Change(0, "every token has logits")
    graph.cleanup()
    return Change(len(picks), "the head now sees every token")


def _asks_if_mask_is_long(condition: gs.Tensor) -> bool:
    test = producer(condition)
    shape = producer(test.inputs[0], through=["Gather", "Cast"]) if test and test.op == "Greater" else None
    return shape is not None and shape.op == "Shape" and shape.inputs[0].name == ATTENTION_MASK


def _picks_last_token(unsqueeze: gs.Node) -> bool:
    pick = producer(unsqueeze.inputs[0])
    if pick is None or pick.op != "Gather" or pick.attrs.get("axis") != 1 or axes_of(unsqueeze) != [1]:
        return False
    index, readers = small_values(pick.inputs[1]), unsqueeze.outputs[0].outputs
    return index is not None and index.tolist() == -1 and all(node.op.startswith("MatMul") for node in readers)
