"""The text model of Qwen3-VL: Qwen3, since the three axes of an image's positions are all the same for text."""

from stillshape.patches import qwen3
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.rotary import take_rope_fields


def describe(config: Config) -> Description:
    return qwen3.describe(as_qwen3(config))


def as_qwen3(config: Config) -> Config:
    config = config.with_defaults(max_position_embeddings=128000, rope_theta=5e5)
    return take_rope_fields(config.replace(use_sliding_window=False, layer_types=None), "mrope_section")[0]
