"""Gemma 4 12B: Gemma 4 with neither experts nor an embedding for each layer."""

from stillshape.patches import gemma4_text
from stillshape.patches.config import Config
from stillshape.patches.description import Description


def describe(config: Config) -> Description:
    for name in "hidden_size_per_layer_input", "enable_moe_block":
        if config.get(name):
            config.refuse(name, "it belongs to gemma4_text")
    config = config.with_defaults(max_position_embeddings=262144, sliding_window=1024)
    return gemma4_text.describe(config.replace(hidden_size_per_layer_input=0))
