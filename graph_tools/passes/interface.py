"""The inputs and outputs of a with-past decoder, and why a graph is not one."""

import re
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from stillshape.errors import StillshapeError
from stillshape.graph_tools.onnx_files.static_graph import (
    ATTENTION_MASK,
    INPUT_IDS,
    LOGITS,
    PAST,
    POSITION_IDS,
    present_name,
)

_OLDEST_OPSET = 11
_EXPORT_AGAIN = "Export it with `optimum-cli export onnx --task text-generation-with-past`."


@dataclass(frozen=True)
class Interface:
    input_ids: gs.Variable
    attention_mask: gs.Variable
    position_ids: gs.Variable | None
    logits: gs.Variable
    past: list[gs.Variable]
    present: list[gs.Variable]  # in the order of `past`


def read_interface(graph: gs.Graph) -> Interface:
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    outputs = {tensor.name: tensor for tensor in graph.outputs}
    past = [tensor for name, tensor in inputs.items() if PAST.fullmatch(name)]
    others = [name for name in inputs if name not in (INPUT_IDS, ATTENTION_MASK, POSITION_IDS) and not PAST.match(name)]
    if any("encoder" in name for name in others):
        raise StillshapeError("The graph attends to an encoder, and Stillshape runs decoder-only models.")
    if state := next((name for name in inputs if re.search("conv|recurrent|ssm", name)), None):
        raise StillshapeError(
            f"The graph keeps a recurrent state ({state}), which padding would enter. Give the original checkpoint."
        )
    if not any("past" in name for name in inputs):
        raise StillshapeError(f"The graph has no cache inputs (past_key_values.N.key and .value). {_EXPORT_AGAIN}")
    if others := others or [name for name in inputs if PAST.match(name) and not PAST.fullmatch(name)]:
        raise StillshapeError(f"The graph has an input that Stillshape cannot fill: {others[0]}. {_EXPORT_AGAIN}")
    needed = [INPUT_IDS, ATTENTION_MASK, LOGITS, *(present_name(tensor.name) for tensor in past)]
    if missing := [name for name in needed if name not in inputs | outputs]:
        raise StillshapeError(f"The graph has no {missing[0]}, which a padded decoder needs. {_EXPORT_AGAIN}")
    if graph.opset < _OLDEST_OPSET:
        raise StillshapeError(f"The graph has opset {graph.opset}; {_OLDEST_OPSET} is the oldest. {_EXPORT_AGAIN}")
    for tensor in past:
        _check_cache(tensor)
    present = [outputs[present_name(tensor.name)] for tensor in past]
    return Interface(
        inputs[INPUT_IDS], inputs[ATTENTION_MASK], inputs.get(POSITION_IDS), outputs[LOGITS], past, present
    )


def _check_cache(tensor: gs.Variable) -> None:
    shape = tensor.shape or []
    if len(shape) != 4 or not all(isinstance(size, int) and size > 0 for size in (shape[1], shape[3])):
        raise StillshapeError(
            f"The cache input {tensor.name} has shape {list(shape)}, not [batch, heads, positions, head size] with "
            f"known heads and head size. {_EXPORT_AGAIN}"
        )
    if tensor.dtype not in (np.float32, np.float16, np.uint8, np.int8):
        raise StillshapeError(f"The cache input {tensor.name} is not float32, float16 or 8-bit codes. {_EXPORT_AGAIN}")
