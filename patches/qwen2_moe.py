"""Qwen2 with mixtures of experts, beside each of which stands a shared MLP with a gate of its own."""

import dataclasses

from stillshape.patches import experts, llama
from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.layers import Mixture, Mlp
from stillshape.patches.windows import FULL, SLIDING, read_windows

_DEFAULTS = {
    **{"max_position_embeddings": 32768, "num_key_value_heads": 16, "sliding_window": 4096, "num_experts": 60},
    **{"num_experts_per_tok": 4, "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
}


def describe(config: Config) -> Description:
    config = config.with_defaults(**_DEFAULTS)
    plain, enabled = llama.read_architecture(config), config.flag("use_sliding_window", False)
    windowed = config.count("max_window_layers", 28, minimum=0) if enabled else 0
    kinds = [SLIDING if index % 2 == 0 and index < windowed else FULL for index in range(len(plain.layers))]
    plain = plain.with_windows(read_windows(config, enabled=enabled, default=kinds))
    model = llama.name_norms_and_head(with_mixtures(config, plain, config.count("shared_expert_intermediate_size")))
    for index, (layer, source) in enumerate(llama.layer_names(model)):
        llama.name_attention(model, layer, source, qkv_bias=config.flag("qkv_bias", True))
        name_feed(model, index)
    return model


def with_mixtures(config: Config, plain: Architecture, shared_width: int = 0) -> Architecture:
    """Some layers may keep a plain MLP."""
    dense, period = config.get("mlp_only_layers", []), config.count("decoder_sparse_step", 1)
    if not isinstance(dense, list):
        config.refuse("mlp_only_layers", "it must be a list of layers")
    if not config.count("num_experts", minimum=0):
        return plain
    mixture = read_mixture(config, shared_width, renormalized=config.flag("norm_topk_prob", False))
    return plain.with_feeds(
        lambda index: Mlp(plain.intermediate) if index in dense or (index + 1) % period else mixture
    )


def read_mixture(config: Config, shared_width: int, *, renormalized: bool) -> Mixture:
    mixture = experts.read_mixture(config, "num_experts", "moe_intermediate_size", renormalized=renormalized)
    return dataclasses.replace(mixture, shared_width=shared_width, sharing="gated")


def name_feed(model: Description, index: int) -> None:
    layer, source, feed = f"layers.{index}", f"model.layers.{index}.mlp", model.architecture.layers[index].feed
    if not isinstance(feed, Mixture):
        return llama.name_mlp(model, layer, source)
    experts.name_router(model, layer, feed, f"{source}.gate")
    experts.name_experts(model, layer, feed, **experts.usual_names(f"{source}.experts", llama.MLP_NAMES))
    if feed.shared_width:
        llama.name_mlp(model, layer, f"{source}.shared_expert")
        model.stack(f"{layer}.shared_share", f"{source}.shared_expert_gate", (1, model.architecture.hidden))
