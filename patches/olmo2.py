"""OLMo 2: a norm after each branch and none before it, and one norm over all query heads and one over all key heads."""

import dataclasses

from stillshape.patches import llama
from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description

DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
_NORMS = {"attention_output_norm": "post_attention_layernorm", "mlp_output_norm": "post_feedforward_layernorm"}


def describe(config: Config) -> Description:
    return describe_with(config, llama.read_architecture(config.with_defaults(**DEFAULTS)))


def describe_with(config: Config, plain: Architecture) -> Description:
    architecture = dataclasses.replace(plain, block="output_norm").with_attention(qk_norm="all_heads")
    bias = config.flag("attention_bias", False)
    return llama.name_weights(architecture, qkv_bias=bias, out_bias=bias, norms=_NORMS)
