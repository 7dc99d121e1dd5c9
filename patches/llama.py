"""Llama and SmolLM2: RMS norms, rotary positions, grouped heads and a gated MLP. Other patches build on it."""

import dataclasses
from collections.abc import Mapping

from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.layers import plain_layers
from stillshape.patches.rotary import read_rotary

MLP_NAMES = "gate_proj", "up_proj", "down_proj"
_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}


def describe(config: Config) -> Description:
    architecture = read_architecture(config.with_defaults(max_position_embeddings=2048))
    if config.get("sliding_window") is not None:
        # transformers' Llama ignores a window in its mask but not in its cache. Within the window the two agree.
        limit = min(architecture.max_positions, config.count("sliding_window"))
        architecture = dataclasses.replace(architecture, max_positions=limit)
    bias = config.flag("attention_bias", False)
    return name_weights(architecture, qkv_bias=bias, out_bias=bias, mlp_bias=config.flag("mlp_bias", False))


def read_architecture(
    config: Config, *, partial_rotary: bool = False, rope_synonyms: dict[str, str] | None = None
) -> Architecture:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.count("head_dim", hidden // heads)
    rotary, max_positions = read_rotary(
        config, head_size, config.count("max_position_embeddings"), partial=partial_rotary, synonyms=rope_synonyms
    )
    return Architecture(
        name=config.get("model_type"),
        vocabulary=config.count("vocab_size"),
        max_positions=max_positions,
        hidden=hidden,
        layers=plain_layers(
            config.count("num_hidden_layers"),
            heads=heads,
            kv_heads=config.kv_heads(heads),
            head_size=head_size,
            width=config.count("intermediate_size"),
            rotary=rotary,
        ),
        activation=config.activation("hidden_act", "silu"),
        norm="rms",
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        tied_head=config.flag("tie_word_embeddings", False),
        gated=True,
    )


def layer_names(model: Description) -> list[tuple[str, str]]:
    """Each layer's name here, and in the checkpoint."""
    return [(f"layers.{index}", f"model.layers.{index}") for index in range(len(model.architecture.layers))]


def name_norms_and_head(architecture: Architecture, norms: Mapping[str, str] = _NORMS) -> Description:
    model = Description(architecture)
    model.embedding_and_head("model.embed_tokens", "lm_head")
    model.norm("final_norm", "model.norm")
    for layer, source in layer_names(model):
        for name, stored in norms.items():
            model.norm(f"{layer}.{name}", f"{source}.{stored}")
    return model


def name_attention(
    model: Description, layer: str, source: str, *, qkv_bias: bool = False, out_bias: bool = False
) -> None:
    attention = model.attention_of(layer)
    model.separate_qkv(layer, f"{source}.self_attn", bias=qkv_bias)
    model.linear(f"{layer}.out", f"{source}.self_attn.o_proj", bias=out_bias)
    for letter, all_heads in zip("qk" if attention.qk_norm else "", attention.widths, strict=False):
        width = all_heads if attention.qk_norm == "all_heads" else attention.head_size
        model.norm(f"{layer}.{letter}_norm", f"{source}.self_attn.{letter}_norm", width=width)


def name_mlp(
    model: Description, layer: str, source: str, *, bias: bool = False, names: tuple[str, ...] = MLP_NAMES
) -> None:
    for role, stored in zip(("gate", "up", "down"), names, strict=True):
        model.linear(f"{layer}.{role}", f"{source}.{stored}", bias=bias)


def name_weights(
    architecture: Architecture,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
    norms: Mapping[str, str] = _NORMS,
) -> Description:
    model = name_norms_and_head(architecture, norms)
    for layer, source in layer_names(model):
        name_attention(model, layer, source, qkv_bias=qkv_bias, out_bias=out_bias)
        name_mlp(model, layer, f"{source}.mlp", bias=mlp_bias)
    return model
