"""Spelling out ONNX Runtime's attention operators. They keep the cache in their own way, which padding would upset."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from stillshape.errors import StillshapeError
from stillshape.graph_tools.onnx_files.static_graph import ATTENTION_MASK, CACHE_AXIS, POSITION_IDS
from stillshape.graph_tools.passes.editing import Builder, Change, as_constant, operand, plural, slot_positions
from stillshape.graph_tools.passes.interface import read_interface
from stillshape.graph_tools.passes.position_offsets import add_position_input

GROUPED_ATTENTION = "GroupQueryAttention"
PAST_KEY, PAST_VALUE, COSINES, SINES, SINKS = 3, 4, 7, 8, 11  # its operands
_KNOWN_OPERANDS = {*range(10), SINKS}
_OPERAND_NAMES = {10: "an attention bias", 12: "a quantized cache", 14: "its own query and key norms"}
_KNOWN_ATTRIBUTES = {
    *("num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "sliding_window_cache"),
    *("do_rotary", "rotary_interleaved", "smooth_softmax"),
}
_HARMLESS_ATTRIBUTES = {"causal": 1, "qk_output": 0, "k_quant_type": "NONE", "v_quant_type": "NONE"}
_MULTI_HEAD_PAST = 6  # MultiHeadAttention's operand for the past keys. The values follow


def expand_fused_attention(graph: gs.Graph) -> Change:
    """Afterwards each cache is appended to by a Concat, and positions and windows count real tokens only."""
    grouped = [node for node in graph.nodes if node.op == GROUPED_ATTENTION]
    plain = [node for node in graph.nodes if node.op == "MultiHeadAttention" and operand(node, _MULTI_HEAD_PAST)]
    if not grouped and not plain:
        return Change(0, "no fused attention")
    ports, build = read_interface(graph), Builder(graph, "attention")
    if grouped:
        attention = _GroupedAttention(build, ports.attention_mask, ports.position_ids or add_position_input(graph))
        for node in grouped:
            attention.replace(node)
    for node in plain:
        _take_cache_out(build, node)
    graph.cleanup().toposort()
    count = len(grouped) + len(plain)
    return Change(count, f"put {ATTENTION_MASK} and {POSITION_IDS} in charge of {plural(count, 'fused attention')}")


def check_grouped_attention(node: gs.Node) -> None:
    """Refuse, by name, whatever would change its result and is not understood here."""
    extras = [index for index in range(len(node.inputs)) if operand(node, index) and index not in _KNOWN_OPERANDS]
    found = [_OPERAND_NAMES.get(index, f"an input number {index}") for index in extras]
    found += [
        f"{name} = {value!r}"
        for name, value in node.attrs.items()
        if name not in _KNOWN_ATTRIBUTES and _HARMLESS_ATTRIBUTES.get(name) != value
    ]
    if found:
        raise StillshapeError(
            f"The graph's {GROUPED_ATTENTION} has {found[0]}, which is not supported. "
            "Build the model for the CPU, with the default cache."
        )
    needed = [0, PAST_KEY, PAST_VALUE, *([COSINES, SINES] if node.attrs.get("do_rotary") else [])]
    counts = [node.attrs.get(name) for name in ("num_heads", "kv_num_heads")]
    counted = all(isinstance(count, int) and count > 0 for count in counts)
    if not counted or len(node.outputs) != 3 or not all(operand(node, index) for index in needed):
        raise StillshapeError(f"The graph is damaged: {node.name} lacks its heads, its cache or its rotary tables.")


class _GroupedAttention:
    """Its layers share their masks."""

    def __init__(self, build: Builder, mask: gs.Variable, positions: gs.Variable) -> None:
        self._build, self._mask, self._positions = build, mask, positions
        self._visible: dict[int, gs.Variable] = {}  # by window

    def replace(self, node: gs.Node) -> None:
        check_grouped_attention(node)
        build, heads, kv_heads = self._build, node.attrs["num_heads"], node.attrs["kv_num_heads"]
        past_keys, past_values = node.inputs[PAST_KEY], node.inputs[PAST_VALUE]
        if not (past_keys.shape and isinstance(size := past_keys.shape[-1], int)):
            raise StillshapeError(f"{node.name} does not read its cache straight from the graph's inputs.")
        dtype, (result, all_keys, all_values) = past_keys.dtype, node.outputs
        node.outputs.clear()

        queries, keys, values = self._projections(node, heads * size, kv_heads * size)
        queries, keys = self._rotated(node, queries, heads, size), self._rotated(node, keys, kv_heads, size)
        for past, new, joined in (past_keys, keys, all_keys), (past_values, values, all_values):
            build.define(joined, "Concat", past, _by_head(build, new, size), axis=CACHE_AXIS)

        # The heads of a group lie end to end as if they were more tokens, so the cache is never repeated.
        stacked = build("Reshape", _by_head(build, queries, size), [0, kv_heads, -1, size])
        scores = build("MatMul", stacked, build("Transpose", all_keys, perm=[0, 1, 3, 2]))
        slots = build.size(self._mask, [1])
        scores = build("Reshape", scores, build("Concat", [0, heads, -1], slots, axis=0))
        shares = self._shares(node, scores, size, dtype)
        mixed = build("MatMul", build("Reshape", shares, build("Concat", [0, kv_heads, -1], slots, axis=0)), all_values)
        by_token = build("Transpose", build("Reshape", mixed, [0, heads, -1, size]), perm=[0, 2, 1, 3])
        build.define(result, "Reshape", by_token, [0, 0, heads * size])

    def _projections(self, node: gs.Node, query_width: int, key_width: int) -> list[gs.Tensor]:
        if operand(node, 1):
            return list(node.inputs[:3])
        ends = [0, query_width, query_width + key_width, query_width + 2 * key_width]
        return [self._build("Slice", node.inputs[0], [ends[i]], [ends[i + 1]], [2]) for i in range(3)]

    def _rotated(self, node: gs.Node, x: gs.Tensor, heads: int, size: int) -> gs.Tensor:
        if not node.attrs.get("do_rotary"):
            return x
        return self._build(
            "RotaryEmbedding",
            *(x, self._positions, node.inputs[COSINES], node.inputs[SINES]),
            domain=node.domain,
            num_heads=heads,
            interleaved=node.attrs.get("rotary_interleaved", 0),
            rotary_embedding_dim=2 * rotary_table_shape(node.inputs[COSINES])[1],
        )

    def _shares(self, node: gs.Node, scores: gs.Tensor, size: int, dtype: Any) -> gs.Variable:
        """[batch, heads, tokens, slots]"""
        build = self._build
        scores = build("Mul", scores, np.array(node.attrs.get("scale") or size**-0.5, dtype))
        if cap := node.attrs.get("softcap"):
            scores = build("Mul", build("Tanh", build("Div", scores, np.array(cap, dtype))), np.array(cap, dtype))
        visible = self._visible_within(max(node.attrs.get("local_window_size", -1), 0))
        scores = build("Where", visible, scores, np.array(np.finfo(dtype).min, dtype))
        sinks = operand(node, SINKS)
        if sinks is None and node.attrs.get("smooth_softmax") != 1:
            return build("Softmax", scores, axis=-1)
        # A sink is one more score, whose value is zero.
        sink = build("Reshape", sinks, [-1, 1, 1]) if sinks else np.zeros(1, dtype)
        column = build("Expand", sink, build("Concat", build.size(scores, [0, 1, 2]), [1], axis=0))
        return build("Slice", build("Softmax", build("Concat", scores, column, axis=-1), axis=-1), [0], [-1], [3])

    def _visible_within(self, window: int) -> gs.Variable:
        """[batch, 1, tokens, slots]."""
        if window not in self._visible:
            build, positions = self._build, self._positions
            of_slots = build("Reshape", slot_positions(build, self._mask, positions), [0, 1, 1, -1])
            ages = build("Sub", build("Reshape", positions, [0, 1, -1, 1]), of_slots)
            in_use = build.cast(build("Reshape", self._mask, [0, 1, 1, -1]), bool)
            visible = build("And", in_use, build("Greater", ages, -1))
            self._visible[window] = build("And", visible, build("Less", ages, window)) if window else visible
        return self._visible[window]


def rotary_table_shape(table: gs.Tensor) -> tuple[int, int]:
    """Positions and frequencies."""
    constant = as_constant(table)
    if constant is None or len(constant.shape) != 2:
        raise StillshapeError(f"The rotary table {table.name} is not a stored matrix.")
    return int(constant.shape[0]), int(constant.shape[1])


def _take_cache_out(build: Builder, node: gs.Node) -> None:
    """MultiHeadAttention also takes whole keys and values, and its mask is an operand already."""
    pasts, (result, *presents) = node.inputs[_MULTI_HEAD_PAST : _MULTI_HEAD_PAST + 2], node.outputs
    if node.attrs.get("unidirectional") or operand(node, 3) or not operand(node, 2) or len(presents) != len(pasts):
        raise StillshapeError(f"{node.name} has a mask or a bias of its own, which cannot be padded.")
    node.outputs = [result]
    for index, (past, present) in enumerate(zip(pasts, presents, strict=True), 1):
        new = _by_head(build, node.inputs[index], past.shape[-1])
        node.inputs[index] = build.define(present, "Concat", past, new, axis=CACHE_AXIS)
    node.inputs = list(node.inputs[:_MULTI_HEAD_PAST])


def _by_head(build: Builder, x: gs.Tensor, size: int) -> gs.Variable:
    """[batch, tokens, heads * size] -> [batch, heads, tokens, size]"""
    return build("Transpose", build("Reshape", x, [0, 0, -1, size]), perm=[0, 2, 1, 3])
