"""Granite: Llama with multipliers on the embedding, the attention scores, each branch and the logits."""

import dataclasses

from stillshape.patches import llama
from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description


def describe(config: Config) -> Description:
    bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    model = llama.name_weights(read_architecture(config), qkv_bias=bias, out_bias=bias, mlp_bias=mlp_bias)
    return scale_logits(config, model)


def read_architecture(config: Config) -> Architecture:
    """Only RMS norms read the residual stream. So it is kept divided by the branches' multiplier, which then is 1."""
    architecture = llama.read_architecture(config.with_defaults(max_position_embeddings=2048))
    multiplier = config.positive("residual_multiplier", 1.0)
    return dataclasses.replace(
        architecture.with_attention(scale=config.number("attention_multiplier", 1.0)),
        embedding_scale=config.number("embedding_multiplier", 1.0) / multiplier,
        norm_epsilon=architecture.norm_epsilon / multiplier / multiplier,
    )


def scale_logits(config: Config, model: Description) -> Description:
    model.alter("final_norm.weight", times=1 / config.positive("logits_scaling", 1.0))
    return model
