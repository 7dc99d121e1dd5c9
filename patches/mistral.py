"""Mistral: Llama with a sliding window."""

from stillshape.patches import llama
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.windows import read_windows


def describe(config: Config) -> Description:
    config = config.with_defaults(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
    return llama.name_weights(llama.read_architecture(config).with_windows(read_windows(config)))
