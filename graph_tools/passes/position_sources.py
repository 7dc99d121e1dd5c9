"""Finding where a decoder takes its positions from, by data flow alone.

The cache's length serves two ends. It places the causal mask, which is about buffer slots and must stay. It also
numbers the new tokens, which goes wrong once the cache is padded. They differ in where they lead: a position is in the
queries and keys, while a mask reaches those only by way of an earlier layer's softmax.
"""

from dataclasses import dataclass

import onnx_graphsurgeon as gs

from stillshape.graph_tools.passes.editing import small_values
from stillshape.graph_tools.passes.flow import Flow
from stillshape.graph_tools.passes.interface import Interface

_PRODUCTS = ("MatMul", "MatMulInteger", "Einsum")
_ATTENTION = ("Softmax", "Attention", "MultiHeadAttention")


@dataclass(frozen=True)
class PositionSources:
    ranges: list[gs.Node]  # Range nodes that count on from the cache's length
    slices: list[gs.Node]  # Slice nodes that cut a table there
    mask_sums: list[gs.Node]  # DeepSparse's manual patch: the mask's sum stands in for the cache's length
    from_input: bool
    as_bias: bool  # position_ids go elsewhere than into queries and keys
    from_mask: bool  # a running count of the mask, which is right under padding as it is
    carriers: set[str]  # the tensors that may carry positions

    @property
    def kinds(self) -> list[str]:
        found = {
            "position_ids": self.from_input,
            "position_ids, as a bias on attention": self.as_bias,
            "the attention mask's sum (DeepSparse's manual patch)": self.mask_sums,
            "the cache's length": not self.mask_sums and (self.ranges or self.slices),
            "a running count of the attention mask": self.from_mask,
        }
        return [kind for kind, present in found.items() if present]


def find_position_sources(graph: gs.Graph, ports: Interface) -> PositionSources:
    flow = Flow(graph)
    cached = flow.after(ports.past, [*_PRODUCTS, *_ATTENTION])
    products = [node for node in graph.nodes if node.op in _PRODUCTS and node.inputs[-1].name in cached]
    carriers = flow.before([*ports.present, *(node.inputs[0] for node in products)], _ATTENTION)
    content = flow.after([ports.input_ids, *ports.past])
    masked = flow.after([ports.attention_mask]) - content
    nodes = [node for node in graph.nodes if node.outputs[0].name in carriers and node.outputs[0].name not in content]

    sums = [node for node in nodes if node.op == "ReduceSum" and node.inputs[0].name in masked and _is_total(node)]
    cache_sized = cached | masked
    shapes = [node for node in graph.nodes if node.op == "Shape" and node.inputs[0].name in cache_sized]
    lengths = flow.after(node.outputs[0] for node in (*shapes, *sums))
    per_token = flow.after([ports.attention_mask], ["ReduceSum"])

    ranges = [
        node for node in nodes if node.op == "Range" and node.inputs[0].name in lengths and _steps_by_one(node, 2)
    ]
    slices = [
        node
        for node in nodes
        if node.op == "Slice"
        and node.inputs[1].name in lengths
        and node.inputs[0].name not in per_token
        and sliced_axis(node) is not None
        and _steps_by_one(node, 4)
    ]
    return PositionSources(
        ranges,
        slices,
        sums,
        from_input=ports.position_ids is not None and ports.position_ids.name in carriers,
        as_bias=bool(ports.position_ids and ports.position_ids.outputs and ports.position_ids.name not in carriers),
        from_mask=any(node.op == "CumSum" and node.inputs[0].name in masked for node in nodes),
        carriers=carriers,
    )


def sliced_axis(node: gs.Node) -> int | None:
    """The axis of a Slice that cuts only one."""
    axes = small_values(node.inputs[3]) if len(node.inputs) > 3 else None
    return int(axes.item()) if axes is not None and axes.size == 1 else None


def _steps_by_one(node: gs.Node, index: int) -> bool:
    if len(node.inputs) <= index or node.inputs[index].is_empty():
        return True
    step = small_values(node.inputs[index])
    return step is not None and bool((step == 1).all())


def _is_total(node: gs.Node) -> bool:
    return len(node.inputs) == 1 and "axes" not in node.attrs and not node.attrs.get("keepdims", 1)
