"""Ministral 3: Mistral whose attention grows sharper with each original context length that a token lies beyond."""

from stillshape.patches import llama
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.rotary import take_rope_fields
from stillshape.patches.windows import read_windows

_DEFAULTS = {"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
_ROPE = {
    **{"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384},
    **{"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
}


def describe(config: Config) -> Description:
    config = config.with_defaults(**_DEFAULTS).replace(rope_parameters=config.get("rope_parameters", _ROPE))
    config, rope = take_rope_fields(config, "llama_4_scaling_beta")
    plain = llama.read_architecture(config)
    plain = plain.with_windows(read_windows(config.replace(layer_types=None)))
    if growth := rope.number("llama_4_scaling_beta", 0):
        plain = plain.with_attention(growth=growth, growth_period=rope.count("original_max_position_embeddings"))
    return llama.name_weights(plain)
