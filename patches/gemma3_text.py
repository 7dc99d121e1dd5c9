"""Gemma 3: a scaled embedding, a norm on each side of each branch, and windowed layers with their own rotation."""

import dataclasses

from stillshape.patches import llama
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.rotary import read_rotary
from stillshape.patches.windows import read_windows

_DEFAULTS = {
    **{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "head_dim": 256},
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131072, "sliding_window": 4096},
    **{"query_pre_attn_scalar": 256, "sliding_window_pattern": 6, "tie_word_embeddings": True},
}
_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}


def describe(config: Config) -> Description:
    config = config.with_defaults(**_DEFAULTS)
    for name in "attn_logit_softcapping", "final_logit_softcapping":
        if config.get(name) is not None:
            config.refuse(name, "soft caps are not implemented")
    if config.flag("use_bidirectional_attention", False):
        config.refuse("use_bidirectional_attention", "attention must be causal to generate text")
    layers, period = config.count("num_hidden_layers"), config.count("sliding_window_pattern")
    kinds = ["sliding_attention" if (index + 1) % period else "full_attention" for index in range(layers)]
    config = Config({**config.values, "layer_types": config.get("layer_types", kinds)})
    architecture = llama.read_architecture(_rope_of(config, "full_attention", "rope_theta", 1e6))
    local = _rope_of(config, "sliding_attention", "rope_local_base_freq", 1e4)
    window_rotary, limit = read_rotary(local, architecture.head_size, architecture.max_positions, partial=False)
    architecture = dataclasses.replace(
        architecture,
        max_positions=limit,
        activation=config.activation("hidden_activation", "gelu_pytorch_tanh"),
        block="sandwich",
        qk_norm=True,
        attention_scales=(config.count("query_pre_attn_scalar") ** -0.5,) * layers,
        windows=read_windows(config, layers),
        window_rotary=window_rotary,
        embedding_scale=architecture.hidden**0.5,
    )
    bias = config.flag("attention_bias", False)
    model = llama.name_weights(architecture, qkv_bias=bias, out_bias=bias)
    for index in range(layers):
        layer, source = f"layers.{index}", f"model.layers.{index}"
        for name, stored in _NORMS.items():
            model.norm(f"{layer}.{name}", f"{source}.{stored}")
        for name in "q_norm", "k_norm":
            model.norm(f"{layer}.{name}", f"{source}.self_attn.{name}", width=architecture.head_size)
    for name, (part, *_) in model.tensors.items():
        if name.endswith("norm.weight"):  # each is stored less 1
            model.tensors[name] = [dataclasses.replace(part, added=1.0)]
    return model


def _rope_of(config: Config, kind: str, old_field: str, theta: float) -> Config:
    """The config as one kind of layer sees it. transformers 4 has a field for each base, and scales the full layers."""
    by_kind, scaling = config.get("rope_parameters", {}), config.get("rope_scaling", {})
    if not (isinstance(by_kind, dict) and all(isinstance(each, dict | None) for each in by_kind.values())):
        config.refuse("rope_parameters", "it must have a set of parameters for each kind of layer")
    if not isinstance(scaling, dict):
        config.refuse("rope_scaling", "it must be a set of parameters")
    own = {**(by_kind.get(kind) or {}), **(scaling if kind == "full_attention" else {})}
    changes = {"rope_parameters": own, "rope_scaling": None, "rope_theta": config.get(old_field, theta)}
    return Config({**config.values, **changes, "hidden_act": None})
