"""Mistral: Llama with a sliding window."""

import dataclasses

from stillshape.patches import llama
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.windows import read_windows


def describe(config: Config) -> Description:
    config = config.with_defaults(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
    architecture = llama.read_architecture(config)
    return llama.name_weights(dataclasses.replace(architecture, windows=read_windows(config, architecture.layers)))
