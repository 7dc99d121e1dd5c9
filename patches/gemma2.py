"""Gemma 2: a scaled embedding, a norm on each side of each branch, a window in every other layer, and soft caps."""

import dataclasses

from stillshape.patches import llama
from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.windows import every_nth_is_full, read_windows

DEFAULTS = {
    **{"vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "head_dim": 256},
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 8192, "sliding_window": 4096},
    **{"query_pre_attn_scalar": 256, "tie_word_embeddings": True},
}
NORMS = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "attention_output_norm": "post_attention_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}


def describe(config: Config) -> Description:
    config = config.with_defaults(**DEFAULTS, attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    plain = dataclasses.replace(read_architecture(config, 2), logit_cap=config.soft_cap("final_logit_softcapping"))
    return name_weights(config, plain.with_attention(soft_cap=config.soft_cap("attn_logit_softcapping")))


def read_architecture(config: Config, period: int) -> Architecture:
    """Unless `layer_types` says otherwise, one layer in `period` has no window."""
    if config.flag("use_bidirectional_attention", False):
        config.refuse("use_bidirectional_attention", "attention must be causal to generate text")
    plain = llama.read_architecture(config.replace(hidden_act=None))
    plain = plain.with_windows(read_windows(config, default=every_nth_is_full(config, period)))
    return dataclasses.replace(
        plain.with_attention(scale=config.positive("query_pre_attn_scalar") ** -0.5),
        activation=config.activation("hidden_activation", "gelu_pytorch_tanh"),
        block="sandwich",
        embedding_scale=plain.hidden**0.5,
    )


def name_weights(config: Config, architecture: Architecture) -> Description:
    bias = config.flag("attention_bias", False)
    model = llama.name_weights(architecture, qkv_bias=bias, out_bias=bias, norms=NORMS)
    model.add_one_to_norms()
    return model
