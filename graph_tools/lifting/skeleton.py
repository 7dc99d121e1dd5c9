"""Which product of a graph is which. All the architectures that can be lifted share this much."""

from dataclasses import dataclass

import onnx_graphsurgeon as gs

from stillshape.errors import StillshapeError
from stillshape.graph_tools.lifting.operations import Attention, Kind, Operations, Product, Table

ACTIVATIONS = ("BiasGelu", "Erf", "FastGelu", "Gelu", "QuickGelu", "Relu", "Sigmoid", "Tanh")


@dataclass(frozen=True)
class GraphLayer:
    attention: Attention
    qkv: list[Product]  # three, or one that holds them all
    out: Product
    widening: list[Product]  # the gate and up, or one that is up or holds both
    down: Product


@dataclass(frozen=True)
class Skeleton:
    embedding: Table
    layers: list[GraphLayer]
    head: Product
    projections: list[Product]  # into the layers' width and out of it, where the embedding has another


def find_skeleton(operations: Operations) -> Skeleton:
    products, attentions = operations.of_kind(Product), operations.of_kind(Attention)
    embedding = exactly_one([table for table in operations.of_kind(Table) if table.by_token], "tables of tokens")
    if not attentions:
        raise StillshapeError("No attention was found in it.")
    readers: dict[Attention, list[Product]] = {attention: [] for attention in attentions}
    for product in products:
        for attention in operations.sources(product.node.inputs[:1], Attention, Product, Table):
            readers[attention].append(product)
    outs = [exactly_one(readers[each], f"matrices after attention {index}") for index, each in enumerate(attentions)]
    qkvs = [_find_qkv(operations, attention, index) for index, attention in enumerate(attentions)]

    taken = {*outs, *(product for qkv in qkvs for product in qkv)}
    rest = [product for product in products if product not in taken]
    projected = bool(operations.sources(qkvs[0][0].node.inputs[:1], Product))
    feeds = rest[1:-2] if projected else rest[:-1]
    size, extra = divmod(len(feeds), len(attentions))
    if extra or size not in (2, 3):
        raise StillshapeError(
            f"Its {len(attentions)} layers have {len(feeds)} matrices besides attention's, and an MLP has two or three."
        )
    layers = []
    for index, attention in enumerate(attentions):
        *widening, down = feeds[index * size : (index + 1) * size]
        layers.append(GraphLayer(attention, qkvs[index], outs[index], _gate_first(operations, widening, down), down))
    return Skeleton(embedding, layers, rest[-1], [rest[0], rest[-2]] if projected else [])


def activation_nodes(operations: Operations, down: Product) -> list[gs.Node]:
    return [node for node in operations.nodes_before(down.node.inputs[0]) if node.op in ACTIVATIONS]


def exactly_one(found: list[Kind], what: str) -> Kind:
    if len(found) != 1:
        raise StillshapeError(f"It has {len(found) or 'no'} {what}, where one was expected.")
    return found[0]


def _find_qkv(operations: Operations, attention: Attention, index: int) -> list[Product]:
    found = [
        exactly_one(operations.sources([tensor], Product), f"matrices for the {name} of layer {index}")
        for tensor, name in zip(attention.operands, ("queries", "keys", "values"), strict=True)
    ]
    return list(dict.fromkeys(found))


def _gate_first(operations: Operations, widening: list[Product], down: Product) -> list[Product]:
    activated = operations.sources([node.inputs[0] for node in activation_nodes(operations, down)], Product)
    return sorted(widening, key=lambda product: product not in activated)
