"""Qwen3.5 with a mixture of experts, and a shared MLP, in each layer."""

from stillshape.patches import qwen2_moe, qwen3_5_text
from stillshape.patches.config import Config
from stillshape.patches.description import Description

_DEFAULTS = {
    **{"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8},
    **{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
}


def describe(config: Config) -> Description:
    config = config.with_defaults(**_DEFAULTS)
    mixture = qwen2_moe.read_mixture(config, config.count("shared_expert_intermediate_size"), renormalized=True)
    plain = qwen3_5_text.read_architecture(config.replace(intermediate_size=mixture.shared_width))
    return qwen3_5_text.name_weights(config, plain.with_feeds(lambda _: mixture))
