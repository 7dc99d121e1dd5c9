"""Qwen3: Qwen2 with a norm over each query and key head, and no bias unless asked."""

from stillshape.patches import llama, qwen2
from stillshape.patches.config import Config
from stillshape.patches.description import Description


def describe(config: Config) -> Description:
    architecture = qwen2.read_architecture(config.with_defaults(head_dim=128)).with_attention(qk_norm="each_head")
    bias = config.flag("attention_bias", False)
    return llama.name_weights(architecture, qkv_bias=bias, out_bias=bias)
