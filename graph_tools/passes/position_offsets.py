"""Making a decoder count real tokens, never padding."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from stillshape.errors import StillshapeError
from stillshape.graph_tools.onnx_files.static_graph import CACHE_AXIS, POSITION_IDS
from stillshape.graph_tools.passes.editing import Builder, Change, axes_of, plural, producer, redirect, small_values
from stillshape.graph_tools.passes.interface import read_interface
from stillshape.graph_tools.passes.position_sources import find_position_sources, sliced_axis


def inject_positions(graph: gs.Graph) -> Change:
    """Take positions from a `position_ids` input wherever they came from the cache's length. Masks stay as they are."""
    ports = read_interface(graph)
    sources = find_position_sources(graph, ports)
    if not sources.kinds:
        raise StillshapeError(
            "No position reaches this graph's queries and keys. It probably biases attention by distance, as ALiBi "
            "does, and padding would change those distances."
        )
    positions = ports.position_ids or add_position_input(graph)
    build = Builder(graph, "positions")
    cache_length = build.size(ports.past[0], CACHE_AXIS)

    def offset(start: gs.Tensor) -> gs.Tensor:
        """[batch, tokens], keeping whatever constant the graph adds to the cache's length."""
        if _is_cache_length(start, ports.past):
            return positions
        return build("Add", positions, build("Sub", build.cast(start, np.int64), cache_length))

    for node in sources.mask_sums:  # on the one unpadded token that the patch is right for, this is what it counts
        redirect(node.outputs[0], build("Add", cache_length, 1))
    for node in sources.ranges:
        step: Any = small_values(node.inputs[2])
        counted = offset(node.inputs[0])
        counted = counted if step.dtype == np.int64 else build.cast(counted, step.dtype)
        _replace_rows(node.outputs[0], build("Reshape", counted, [-1]), counted, sources.carriers)
    for node in sources.slices:
        table, axis, indices = node.inputs[0], sliced_axis(node) or 0, offset(node.inputs[1])
        rows = build("Gather", table, build("Reshape", indices, [-1]), axis=axis)
        if axis == 0:
            _replace_rows(node.outputs[0], rows, build("Gather", table, indices, axis=0), sources.carriers)
        else:
            batched = _batch_first(build, rows, indices, axis)
            redirect(node.outputs[0], batched, _readers(node.outputs[0], sources.carriers))
    graph.cleanup().toposort()

    edits = {"Range": sources.ranges, "table slice": sources.slices}
    done = " and ".join(plural(len(nodes), noun) for noun, nodes in edits.items() if nodes)
    origin = f"positions came from {' and '.join(sources.kinds)}"
    count = len(sources.ranges) + len(sources.slices)
    return Change(
        count, f"{origin}: put {POSITION_IDS} in place of {done}" if count else f"{origin}: nothing to inject"
    )


def add_position_input(graph: gs.Graph) -> gs.Variable:
    ids = read_interface(graph).input_ids
    positions = gs.Variable(POSITION_IDS, np.dtype(np.int64), ids.shape)
    graph.inputs.append(positions)
    return positions


def _is_cache_length(tensor: gs.Tensor, past: list[gs.Variable]) -> bool:
    pick = producer(tensor, through=["Cast", "Squeeze", "Unsqueeze"])
    if pick is None or pick.op not in ("Gather", "Slice") or (index := small_values(pick.inputs[1])) is None:
        return False
    shape = producer(pick.inputs[0])
    of_past = shape is not None and shape.op == "Shape" and not shape.attrs and shape.inputs[0] in past
    return of_past and index.size == 1 and index.item() % 4 == CACHE_AXIS


def _readers(tensor: gs.Tensor, carriers: set[str]) -> list[gs.Node]:
    return [node for node in tensor.outputs if node.op != "Shape" and node.outputs[0].name in carriers]


def _replace_rows(old: gs.Tensor, flat: gs.Tensor, batched: gs.Tensor, carriers: set[str]) -> None:
    """`old` is [tokens, ...]. Where the graph gives it a batch axis, each sequence gets rows of its own.

    Elsewhere the sequences are laid end to end, which is right for a batch of one and for a Reshape to [-1, tokens].
    """
    for node in _readers(old, carriers):
        if node.op == "Unsqueeze" and axes_of(node) == [0]:
            redirect(node.outputs[0], batched, _readers(node.outputs[0], carriers))
        else:
            redirect(old, batched if node.op == "Gather" and node.inputs[1] is old else flat, [node])


def _batch_first(build: Builder, rows: gs.Tensor, indices: gs.Tensor, axis: int) -> gs.Variable:
    """[1, ..., batch * tokens, ...] -> [batch, ..., tokens, ...]"""
    shape = build("Shape", rows)
    between = [build("Slice", shape, [1], [axis])] if axis != 1 else []
    after = [build("Slice", shape, [axis + 1], [np.iinfo(np.int64).max])] if axis != -1 else []
    sizes = build.size(indices, [0]), *between, build.size(indices, [1]), *after
    return build("Reshape", rows, build("Concat", *sizes, axis=0))
