"""Muse Glimmer: Gemma 2's norms, a normed embedding, a gate on attention, and no rotation where there is no window."""

import dataclasses

from stillshape.patches import gemma2, llama
from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.rotary import take_rope_fields
from stillshape.patches.windows import FULL, SLIDING, read_windows

_DEFAULTS = {
    **{"max_position_embeddings": 131072, "num_key_value_heads": 2, "head_dim": 128, "sliding_window": 2048},
    **{"rms_norm_eps": 1e-5, "post_norm_eps": 1e-8, "final_logit_softcapping": 20.0, "qk_scale_factor": 3.87},
    **{"output_multiplier": 26**-0.5},
}


def describe(config: Config) -> Description:
    config = config.with_defaults(**_DEFAULTS)
    architecture, bias = _read_architecture(config), config.flag("attention_bias", False)
    model = llama.name_weights(architecture, qkv_bias=bias, out_bias=bias, norms=gemma2.NORMS)
    model.add_one_to_norms()
    model.alter("final_norm.weight", added=0.0, times=config.positive("output_multiplier"))
    model.norm("embedding_norm", "model.embed_tokens.embed_norm", learned=False)
    for layer, source in llama.layer_names(model):
        model.alter(f"{layer}.q_norm.weight", added=0.0, fill=config.positive("qk_scale_factor"))
        model.alter(f"{layer}.k_norm.weight", added=0.0, fill=1.0)
        shape = model.attention_of(layer).widths[0], architecture.hidden
        model.stack(f"{layer}.output_gate", f"{source}.self_attn.gate_proj", shape)
    return model


def _read_architecture(config: Config) -> Architecture:
    plain = llama.read_architecture(config.replace(hidden_act=None)).with_attention(qk_norm="each_head", gated=True)
    count, theta = len(plain.layers), take_rope_fields(config)[1].get("rope_theta", config.get("rope_theta", 1e4))
    usual = [SLIDING if (count - 1 - index) % 4 else FULL for index in range(count)]
    thetas = config.get("layer_rope_theta", [theta if kind == SLIDING else 0 for kind in usual])
    if not isinstance(thetas, list) or len(thetas) != count or any(each not in (0, theta) for each in thetas):
        config.refuse("layer_rope_theta", f"each of the {count} layers must have rope_theta, or 0 for no rotation")
    rotated = plain.with_mixers(lambda index: plain.attention(index, **({} if thetas[index] else {"rotary": None})))
    return dataclasses.replace(
        rotated.with_windows(read_windows(config, default=usual)),
        activation=config.activation("hidden_activation", "silu"),
        block="sandwich",
        embedding_norm=True,
        output_norm_epsilon=config.number("post_norm_eps"),
        logit_cap=config.positive("final_logit_softcapping"),
    )
