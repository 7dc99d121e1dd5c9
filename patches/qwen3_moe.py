"""Qwen3 with mixtures of experts."""

from stillshape.patches import llama, qwen2, qwen2_moe
from stillshape.patches.config import Config
from stillshape.patches.description import Description

_DEFAULTS = {
    **{"num_key_value_heads": 4, "intermediate_size": 6144},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}


def describe(config: Config) -> Description:
    config = config.with_defaults(**_DEFAULTS).with_aliases(num_experts="num_local_experts")
    plain = qwen2.read_architecture(config.replace(layer_types=None, max_window_layers=0))  # a window is in all or none
    model = llama.name_norms_and_head(qwen2_moe.with_mixtures(config, plain.with_attention(qk_norm="each_head")))
    bias = config.flag("attention_bias", False)
    for index, (layer, source) in enumerate(llama.layer_names(model)):
        llama.name_attention(model, layer, source, qkv_bias=bias, out_bias=bias)
        qwen2_moe.name_feed(model, index)
    return model
