"""Returning only the cache rows that a step adds."""

import onnx_graphsurgeon as gs

from stillshape.errors import StillshapeError
from stillshape.graph_tools.onnx_files.static_graph import CACHE_AXIS, present_name
from stillshape.graph_tools.passes.editing import COPIES, Builder, Change, producer
from stillshape.graph_tools.passes.interface import read_interface

_SCOPE = "cache"
_LAYOUTS = ("Transpose", "Reshape")
_TO_THE_END = 2**31 - 1


def trim_cache_outputs(graph: gs.Graph) -> Change:
    """Make each `present` the new tokens' rows, not the whole cache again, and drop outputs that nothing needs."""
    ports = read_interface(graph)
    build = Builder(graph, _SCOPE)
    outputs, count = [ports.logits], 0
    for past, present in zip(ports.past, ports.present, strict=True):
        if join := appends_to_cache(past, present):
            is_plain = join is producer(present, through=COPIES)
            rows = new_rows(build, past, join.outputs[0] if is_plain else present)
            present.name = build.name(present.name)
            shape = [*past.shape[:CACHE_AXIS], (ports.input_ids.shape or [None])[-1], past.shape[-1]]
            present = build.cast(rows, past.dtype) if present.inputs[0].op == "Cast" else build("Identity", rows)
            present.name, present.dtype, present.shape = present_name(past.name), past.dtype, shape
            count += 1
        elif not _is_trimmed(past, present):
            node = producer(present, through=COPIES)
            raise StillshapeError(
                f"{present.name} comes from {node.op if node else 'an input'}, not from appending to {past.name}. "
                "A graph that manages its own cache, by a sliding window or a fused operator, cannot be padded."
            )
        outputs.append(present)
    graph.outputs = outputs
    graph.cleanup().toposort()
    return Change(count, f"{count} cache outputs now hold the new rows only" if count else "no cache output to trim")


def new_rows(build: Builder, past: gs.Variable, joined: gs.Variable) -> gs.Variable:
    """Cut from the joined cache: given the rows from before the join, DeepSparse may return them untransposed."""
    return build("Slice", joined, build.size(past, [CACHE_AXIS]), [_TO_THE_END], [CACHE_AXIS])


def appends_to_cache(past: gs.Variable, present: gs.Variable) -> gs.Node | None:
    """The Concat by which `present` is the whole of `past` and then new rows."""
    node = producer(present, through=COPIES)
    if node is not None and node.op in _LAYOUTS:
        return _join_in_another_layout(past, node)
    return next((join for join in _joins(past) if join is node), None)


def _join_in_another_layout(past: gs.Variable, back: gs.Node) -> gs.Node | None:
    """SparseML appends with the heads after the positions, or merged with the batch, and then changes back."""
    join = producer(back.inputs[0])
    if join is None or join.op != "Concat" or len(join.inputs) != 2:
        return None
    there = producer(join.inputs[0])
    return join if there is not None and there.op == back.op and there.inputs[0] is past else None


def _is_trimmed(past: gs.Variable, present: gs.Variable) -> bool:
    """`present` is the rows that are appended, or our own cut. Another's cut would be a sliding window."""
    node = producer(present, through=COPIES)
    appended = [producer(join.inputs[1], through=COPIES) for join in _joins(past)]
    return node is not None and (node.name.startswith(f"{_SCOPE}/Slice") or any(node is rows for rows in appended))


def _joins(tensor: gs.Tensor) -> list[gs.Node]:
    """The Concat nodes that append to a cache input."""
    found = []
    for node in tensor.outputs:
        if node.op in COPIES:
            found += _joins(node.outputs[0])
        elif node.op == "Concat" and len(node.inputs) == 2 and node.inputs[0] is tensor:
            found += [node] if node.attrs["axis"] % 4 == CACHE_AXIS else []
    return found
