"""Fixing every dimension."""

import onnx_graphsurgeon as gs

from stillshape.errors import StillshapeError, check_integer
from stillshape.graph_tools.onnx_files.static_graph import Lengths
from stillshape.graph_tools.passes.cache_outputs import appends_to_cache
from stillshape.graph_tools.passes.editing import Change, plural
from stillshape.graph_tools.passes.interface import read_interface


def fix_shapes(graph: gs.Graph, sequence_length: int, *, chunk_length: int = 1, batch_size: int = 1) -> Change:
    """Take `chunk_length` tokens a step, after a cache that fills the rest of `sequence_length`.

    Alone, this makes a graph that runs and may be wrong: its positions must not count padding.
    """
    lengths = Lengths(
        check_integer("sequence_length", sequence_length),
        check_integer("chunk_length", chunk_length),
        check_integer("batch_size", batch_size),
    )
    ports = read_interface(graph)
    if not ports.logits.shape or not isinstance(ports.logits.shape[-1], int):
        raise StillshapeError("The graph does not declare its vocabulary. Set the last dimension of `logits` first.")
    fixed = {tensor.name: lengths.shape(tensor.name, tensor.shape) for tensor in (*graph.inputs, ports.logits)}
    for past, present in zip(ports.past, ports.present, strict=True):
        batch, heads, rows, head_size = lengths.shape(present.name, past.shape)
        fixed[present.name] = batch, heads, sequence_length if appends_to_cache(past, present) else rows, head_size

    count = 0
    for tensor in _variables(graph):
        if tensor.name in fixed:
            declared = tensor.shape or [None] * len(fixed[tensor.name])
            count += sum(old != new for old, new in zip(declared, fixed[tensor.name], strict=False))
        # An exporter's notes on inner shapes hold its symbols, and lengths that were true only of its example.
        tensor.shape = fixed.get(tensor.name)
        if tensor.shape is None and not any(tensor is output for output in graph.outputs):
            tensor.dtype = None
    return Change(count, f"fixed {plural(count, 'dimension')} for a sequence length of {sequence_length}")


def _variables(graph: gs.Graph) -> list[gs.Variable]:
    return [tensor for tensor in graph.tensors().values() if isinstance(tensor, gs.Variable)]
