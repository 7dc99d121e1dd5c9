"""The config.json that an ONNX Runtime GenAI folder lacks, worked out from its graph."""

from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from stillshape import patches
from stillshape.errors import StillshapeError
from stillshape.graph_tools.foreign.liftable import GENAI_TYPES
from stillshape.graph_tools.lifting.constants import find_stored
from stillshape.graph_tools.lifting.operations import Norm, Operations, only_reader, vector_operand
from stillshape.graph_tools.lifting.rotary_tables import read_rope_parameters
from stillshape.graph_tools.lifting.skeleton import GraphLayer, Skeleton, activation_nodes
from stillshape.graph_tools.passes.editing import COPIES
from stillshape.graph_tools.passes.fused_attention import COSINES, GROUPED_ATTENTION, check_grouped_attention
from stillshape.patches.layers import Attention
from stillshape.patches.windows import FULL, SLIDING

_ACTIVATIONS = {"Sigmoid": "silu", "Relu": "relu", "Gelu": "gelu", "FastGelu": "gelu_new", "QuickGelu": "quick_gelu"}


class _Settings(NamedTuple):
    """Of one layer's attention."""

    scale: float
    window: int
    soft_cap: float
    rope: dict[str, Any] | None
    positions: int | None  # that its rotary tables have


def infer_config(operations: Operations, skeleton: Skeleton, given: dict[str, Any]) -> dict[str, Any]:
    """`given` is what genai_config.json says. A patch takes the fields that it knows, and ignores the others."""
    first, head_size = skeleton.layers[0], given["head_dim"]
    layers = [_read_settings(operations, layer, head_size) for layer in skeleton.layers]
    heads, limit = first.out.matrix.shape[1] // head_size, given["max_position_embeddings"]
    limit = min(filter(None, [limit, *(layer.positions for layer in layers)]))
    norms, activation = operations.of_kind(Norm), _read_activation(operations, first)
    epsilon = _as_written(norms[0].node.attrs.get("epsilon", 1e-5) if norms else 0)
    window = max(layer.window for layer in layers)
    config = {
        "model_type": GENAI_TYPES[given["model_type"]],
        "vocab_size": skeleton.embedding.matrix.shape[0],
        "hidden_size": skeleton.embedding.matrix.shape[1],
        "intermediate_size": first.down.matrix.shape[1],
        "num_hidden_layers": len(layers),
        "num_attention_heads": heads,
        "num_key_value_heads": (sum(each.matrix.shape[0] for each in first.qkv) // head_size - heads) // 2,
        "head_dim": head_size,
        "eos_token_id": given["eos_token_id"],
        "tie_word_embeddings": True,  # two copies that differ are untied again when they are read
        **dict.fromkeys(("max_position_embeddings", "original_max_position_embeddings"), limit),
        **dict.fromkeys(("rms_norm_eps", "layer_norm_eps"), epsilon),
        **dict.fromkeys(("hidden_act", "hidden_activation"), activation),
        "attention_bias": any(each.bias is not None for layer in skeleton.layers for each in (*layer.qkv, layer.out)),
        "mlp_bias": any(each.bias is not None for layer in skeleton.layers for each in (*layer.widening, layer.down)),
        "sliding_window": window or None,
        "use_sliding_window": bool(window),
        "layer_types": [SLIDING if layer.window else FULL for layer in layers],
        "rope_parameters": next((layer.rope for layer in layers if layer.rope), None),
    }
    config |= _own_fields(config["model_type"], skeleton, layers)
    _check_described(config, layers)
    return config


def _own_fields(model_type: str, skeleton: Skeleton, layers: list[_Settings]) -> dict[str, Any]:
    first = layers[0]
    if model_type == "granite":
        return {
            "embedding_multiplier": _scalar_after(skeleton.embedding.y, "Mul") or 1.0,
            "residual_multiplier": _scalar_after(skeleton.layers[0].out.y, "Mul") or 1.0,
            "logits_scaling": 1 / (_scalar_after(skeleton.head.y, "Mul") or 1.0),
            "attention_multiplier": first.scale,
        }
    if not model_type.startswith("gemma"):
        return {}
    fields: dict[str, Any] = {
        "query_pre_attn_scalar": float(f"{first.scale**-2:.6g}"),
        "attn_logit_softcapping": first.soft_cap or None,
        "final_logit_softcapping": _scalar_after(skeleton.head.y, "Div"),
    }
    by_kind = {SLIDING if layer.window else FULL: layer.rope for layer in layers}
    return fields | ({"rope_parameters": by_kind} if model_type == "gemma3_text" else {})


def _read_settings(operations: Operations, layer: GraphLayer, head_size: int) -> _Settings:
    node = layer.attention.node
    if node.op == GROUPED_ATTENTION:
        check_grouped_attention(node)
    if node.attrs.get("do_rotary"):
        rotation, first_table = node, COSINES
    else:
        before = operations.nodes_before(layer.attention.operands[0])
        rotation, first_table = next((each for each in before if each.op == "RotaryEmbedding"), None), 2
    rope = positions = None
    if rotation is not None:
        tables = [stored.load() for stored in map(find_stored, rotation.inputs[first_table:][:2]) if stored]
        if len(tables) != 2 or rotation.attrs.get("rotary_interleaved") or rotation.attrs.get("interleaved"):
            raise StillshapeError(f"{rotation.name} does not rotate half of a head with the other by stored tables.")
        rope, positions = read_rope_parameters(tables[0], tables[1], head_size), len(tables[0])
    scale, cap = _as_written(node.attrs.get("scale") or head_size**-0.5), _as_written(node.attrs.get("softcap", 0))
    if not scale > 0:
        raise StillshapeError(f"{node.name} is damaged: its scale is {scale}.")
    return _Settings(scale, max(node.attrs.get("local_window_size", -1), 0), cap, rope, positions)


def _read_activation(operations: Operations, layer: GraphLayer) -> str:
    nodes = activation_nodes(operations, layer.down)
    if len(nodes) != 1 or nodes[0].op not in _ACTIVATIONS:
        raise StillshapeError(f"Its MLP's activation is not one of {', '.join(_ACTIVATIONS)}.")
    if nodes[0].attrs.get("approximate") == "tanh":
        return "gelu_new"
    after = only_reader(nodes[0].outputs[0])
    return "relu2" if nodes[0].op == "Relu" and after and after.op == "Pow" else _ACTIVATIONS[nodes[0].op]


def _check_described(config: dict[str, Any], layers: list[_Settings]) -> None:
    """A short run shows neither a window nor the slow rotations, so the settings themselves must have come through."""
    model = patches.describe(config).architecture
    ropes: dict[object, dict[str, Any] | None] = {}
    for index, layer in enumerate(layers):
        ours = model.layers[index].mixer
        assert isinstance(ours, Attention)
        rotates_alike = ropes.setdefault(ours.rotary, layer.rope) == layer.rope
        same = {
            "attention scale": np.isclose(ours.scale, layer.scale, rtol=1e-5),
            "window": ours.window == layer.window or (not ours.window and layer.window >= model.max_positions),
            "soft cap": ours.soft_cap == layer.soft_cap,
            "rotation": rotates_alike and bool(ours.rotary) == bool(layer.rope),
        }
        if differing := [name for name, equal in same.items() if not equal]:
            raise StillshapeError(f"The {differing[0]} of its layer {index} is not one that {model.name} can have.")


def _scalar_after(y: gs.Tensor, op: str) -> float | None:
    reader = only_reader(y, through=COPIES)
    scalar = vector_operand(reader) if reader is not None and reader.op == op else None
    return _as_written(scalar[0]) if scalar is not None and len(scalar) == 1 else None


def _as_written(value: float) -> float:
    """The shortest decimal that gives this float32, which is what the checkpoint's config had."""
    return float(str(np.float32(value)))
