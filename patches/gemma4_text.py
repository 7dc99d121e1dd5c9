"""Gemma 4: Gemma 3 with normed values, larger heads where there is no window, and an embedding for each layer.

Its last layers may read earlier ones' keys and values, and experts may stand beside each MLP.
"""

import dataclasses
from typing import Any

from stillshape.patches import experts, gemma2, llama
from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description, Part
from stillshape.patches.layers import Attention, Layer, Mixture, Mlp
from stillshape.patches.rotary import read_rotary, rope_of_kind
from stillshape.patches.windows import FULL, SLIDING, every_nth_is_full, read_layer_types

_DEFAULTS = {
    **gemma2.DEFAULTS,
    **{"vocab_size": 262144, "num_hidden_layers": 30, "max_position_embeddings": 131072, "sliding_window": 512},
    **{"vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256, "global_head_dim": 512},
}
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_MIXTURE_NORMS = {
    "shared_output_norm": "post_feedforward_layernorm_1",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_output_norm": "post_feedforward_layernorm_2",
}


def describe(config: Config) -> Description:
    return name_weights(config, read_architecture(config))


def read_architecture(config: Config) -> Architecture:
    config = config.with_defaults(**_DEFAULTS)
    if config.get("use_bidirectional_attention") == "vision":  # among the tokens of an image
        config = config.replace(use_bidirectional_attention=False)
    kinds = [*read_layer_types(config, (FULL, SLIDING), every_nth_is_full(config, 6))[:-1], FULL]
    ropes = config.get("rope_parameters", _ROPES)
    config = config.replace(layer_types=kinds, rope_parameters=ropes, rope_scaling=None, query_pre_attn_scalar=1)
    plain = gemma2.read_architecture(rope_of_kind(config, SLIDING, 1e4), 6)
    plain = dataclasses.replace(
        plain.with_attention(qk_norm="each_head"), logit_cap=config.soft_cap("final_logit_softcapping")
    )
    return plain.with_layers(lambda index: _read_layer(config, plain, index))


def name_weights(config: Config, architecture: Architecture) -> Description:
    config, model = config.with_defaults(**_DEFAULTS), llama.name_norms_and_head(architecture, gemma2.NORMS)
    for index, (layer, source) in enumerate(llama.layer_names(model)):
        _name_attention(config, model, layer, source)
        llama.name_mlp(model, layer, f"{source}.mlp")
        model.vector(f"{layer}.scale.weight", f"{source}.layer_scalar", 1)
        if isinstance(feed := architecture.layers[index].feed, Mixture):
            _name_mixture(model, layer, source, feed)
        if architecture.layers[index].own_input:
            _name_own_input(config, model, index, source)
    return model


def _read_layer(config: Config, plain: Architecture, index: int) -> Layer:
    attention = _read_attention(config, plain, index)
    doubled = attention.keys_of is not None and config.flag("use_double_wide_mlp", False)
    feed: Mlp | Mixture = Mlp(plain.intermediate * (2 if doubled else 1))
    if config.flag("enable_moe_block", False):
        fields = "num_experts", "moe_intermediate_size", "top_k_experts"
        feed = experts.read_mixture(config, *fields, shared_width=feed.width, sharing="normed")
    return Layer(attention, feed, config.count("hidden_size_per_layer_input", 0, minimum=0), scaled=True)


def _read_attention(config: Config, plain: Architecture, index: int) -> Attention:
    kinds, own = config.get("layer_types"), config.replace(**_own_fields(config, index))
    size, kv_heads = own.count("head_dim"), own.kv_heads(plain.attention(index).heads)
    rotary, limit = read_rotary(rope_of_kind(config, kinds[index], 1e4), size, plain.max_positions, partial=False)
    if limit < plain.max_positions:
        config.refuse("rope_parameters", "its rotation must hold for every position")
    attention = plain.attention(index, head_size=size, kv_heads=kv_heads, rotary=rotary, v_norm=True)
    with_keys = len(plain.layers) - config.count("num_kv_shared_layers", 0, minimum=0)
    if index < with_keys:
        return attention
    source = max((earlier for earlier in range(with_keys) if kinds[earlier] == kinds[index]), default=None)
    if source is None or _read_attention(config, plain, source) != attention:
        config.refuse("num_kv_shared_layers", f"no earlier layer has keys and values that fit layer {index}")
    return dataclasses.replace(attention, keys_of=source)


def _own_fields(config: Config, index: int) -> dict[str, Any]:
    """Published configs have fields for the layers without a window. Later transformers lists them by layer."""
    if "per_layer_config" in config.values:
        given, known = config.get("per_layer_config", {}), {"head_dim", "num_key_value_heads"}
        if not isinstance(given, dict) or any(
            not isinstance(own, dict) or own.keys() - known for own in given.values()
        ):
            config.refuse("per_layer_config", "layers may differ in head_dim and num_key_value_heads only")
        return next((own for number, own in given.items() if str(number).lstrip("0") == str(index).lstrip("0")), {})
    if config.get("layer_types")[index] != FULL:
        return {}
    kv_heads = config.get("num_global_key_value_heads") if config.flag("attention_k_eq_v", False) else None
    return {"head_dim": config.count("global_head_dim"), **({"num_key_value_heads": kv_heads} if kv_heads else {})}


def _name_attention(config: Config, model: Description, layer: str, source: str) -> None:
    attention, bias = model.attention_of(layer), config.flag("attention_bias", False)
    llama.name_attention(model, layer, source, qkv_bias=bias, out_bias=bias)
    if attention.keys_of is not None:
        return
    model.norm(f"{layer}.v_norm", f"{source}.self_attn.v_norm", width=attention.head_size, learned=False)
    if config.flag("attention_k_eq_v", False) and not attention.window:
        for name in ("weight", "bias") if bias else ("weight",):
            queries, keys, _ = model.tensors[f"{layer}.qkv.{name}"]
            model.tensors[f"{layer}.qkv.{name}"] = [queries, keys, keys]


def _name_mixture(model: Description, layer: str, source: str, mixture: Mixture) -> None:
    hidden = model.architecture.hidden
    for name, stored in _MIXTURE_NORMS.items():
        model.norm(f"{layer}.{name}", f"{source}.{stored}")
    model.tensors[f"{layer}.router_norm.weight"] = [Part(f"{source}.router.scale", (hidden,), times=hidden**-0.5)]
    experts.name_router(model, layer, mixture, f"{source}.router.proj")
    model.vector(f"{layer}.experts.expert_scale", f"{source}.router.per_expert_scale", mixture.experts)
    experts.name_experts(model, layer, mixture, **experts.usual_names(f"{source}.experts", llama.MLP_NAMES))


def _name_own_input(config: Config, model: Description, index: int, source: str) -> None:
    """One table and one projection hold those of all the layers, side by side."""
    architecture, layer = model.architecture, f"layers.{index}"
    hidden, vocabulary, width = architecture.hidden, architecture.vocabulary, architecture.layers[index].own_input
    if (entries := config.count("vocab_size_per_layer_input")) < vocabulary:
        config.refuse("vocab_size_per_layer_input", f"it must cover the vocabulary of {vocabulary}")
    total, own = len(architecture.layers) * width, slice(index * width, (index + 1) * width)
    model.tensors[f"{layer}.table.weight"] = [
        Part(
            "model.embed_tokens_per_layer.weight",
            (vocabulary, width),
            whole_shape=(entries, total),
            key=(slice(vocabulary), own),
        )
    ]
    model.stack(f"{layer}.projection", "model.per_layer_model_projection", (total, hidden), rows=range(total)[own])
    model.alter(f"{layer}.projection.weight", times=hidden**-0.5)
    model.norm(f"{layer}.projection_norm", "model.per_layer_projection_norm", width=width)
    model.alter(f"{layer}.projection_norm.weight", times=0.5**0.5)
    model.stack(f"{layer}.own_gate", f"{source}.per_layer_input_gate", (width, hidden))
    model.stack(f"{layer}.own_out", f"{source}.per_layer_projection", (hidden, width))
    model.norm(f"{layer}.own_output_norm", f"{source}.post_per_layer_input_norm")
