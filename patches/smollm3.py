"""SmolLM3: Llama in which every few layers have no rotation."""

from stillshape.patches import llama
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.windows import FULL, SLIDING, read_windows

_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}


def describe(config: Config) -> Description:
    config = config.with_defaults(**_DEFAULTS)
    plain, period = llama.read_architecture(config), config.count("no_rope_layer_interval", 4)
    rotates = config.get("no_rope_layers", [(index + 1) % period for index in range(len(plain.layers))])
    if not isinstance(rotates, list) or len(rotates) < len(plain.layers):
        config.refuse("no_rope_layers", f"it must have a number for each of the {len(plain.layers)} layers")
    enabled = config.flag("use_sliding_window", False) and config.get("sliding_window") is not None
    kinds = [SLIDING if enabled and not rotates[index] else FULL for index in range(len(plain.layers))]
    plain = plain.with_windows(read_windows(config, enabled=enabled, default=kinds))
    architecture = plain.with_mixers(
        lambda index: plain.attention(index, **({} if rotates[index] else {"rotary": None}))
    )
    bias = config.flag("attention_bias", False)
    return llama.name_weights(architecture, qkv_bias=bias, out_bias=bias, mlp_bias=config.flag("mlp_bias", False))
