"""Qwen2 and Qwen2.5: Llama with a bias on qkv, and an optional window on the later layers."""

from stillshape.patches import llama
from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.windows import read_windows


def describe(config: Config) -> Description:
    return llama.name_weights(read_architecture(config), qkv_bias=True)


def read_architecture(config: Config) -> Architecture:
    config = config.with_defaults(max_position_embeddings=32768, num_key_value_heads=32, sliding_window=4096)
    if config.get("dual_chunk_attention_config"):
        config.refuse("dual_chunk_attention_config", "dual chunk attention is not implemented")
    architecture = llama.read_architecture(config)
    windows = read_windows(
        config,
        enabled=config.flag("use_sliding_window", False),
        first_sliding=config.count("max_window_layers", 28, minimum=0),
    )
    return architecture.with_windows(windows)
