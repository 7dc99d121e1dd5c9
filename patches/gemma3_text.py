"""Gemma 3: Gemma 2 with a norm over each query and key head in place of soft caps, and a rotation for the windows."""

import dataclasses

from stillshape.patches import gemma2
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.rotary import read_rotary, rope_of_kind
from stillshape.patches.windows import FULL, SLIDING

_DEFAULTS = {**gemma2.DEFAULTS, "vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6}


def describe(config: Config) -> Description:
    config = config.with_defaults(**_DEFAULTS)
    for name in "attn_logit_softcapping", "final_logit_softcapping":
        if config.get(name) is not None:
            config.refuse(name, "no Gemma 3 has one, and transformers' classes differ on what it does")
    full = rope_of_kind(config, FULL, config.get("rope_theta", 1e6))
    plain = gemma2.read_architecture(full, config.count("sliding_window_pattern"))
    sliding = rope_of_kind(config, SLIDING, config.get("rope_local_base_freq", 1e4))
    local, limit = read_rotary(sliding, plain.attention(0).head_size, plain.max_positions, partial=False)
    architecture = plain.with_attention(qk_norm="each_head").with_window_rotary(local)
    return gemma2.name_weights(config, dataclasses.replace(architecture, max_positions=limit))
