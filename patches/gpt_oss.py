"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped gate."""

import dataclasses

from stillshape.patches import experts, llama
from stillshape.patches.config import Config
from stillshape.patches.description import Description, Part
from stillshape.patches.layers import Mixture
from stillshape.patches.windows import every_nth_is_full, read_windows

_DEFAULTS = {
    **{"max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128},
    **{"rms_norm_eps": 1e-5, "rope_theta": 150000.0, "num_local_experts": 128, "num_experts_per_tok": 4},
}
_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def describe(config: Config) -> Description:
    config = config.with_defaults(**_DEFAULTS).with_aliases(num_local_experts="num_experts")
    if config.number("swiglu_alpha", 1.702) != 1.702:
        config.refuse("swiglu_alpha", "it must be 1.702")
    plain = llama.read_architecture(config.replace(rope_parameters=config.get("rope_parameters", _ROPE)))
    plain = plain.with_windows(read_windows(config, default=every_nth_is_full(config, 2)))
    limit = config.positive("swiglu_limit", 7.0)
    mixture = experts.read_mixture(config, "num_local_experts", "intermediate_size", swiglu_limit=limit)
    model = llama.name_norms_and_head(plain.with_attention(sinks=True).with_feeds(lambda _: mixture))
    bias = config.flag("attention_bias", True)
    for layer, source in llama.layer_names(model):
        llama.name_attention(model, layer, source, qkv_bias=bias, out_bias=bias)
        model.vector(f"{layer}.attention.sinks", f"{source}.self_attn.sinks", plain.attention(0).heads)
        model.stack(f"{layer}.router", f"{source}.mlp.router", (mixture.experts, plain.hidden), bias=True)
        _name_experts(model, layer, f"{source}.mlp.experts", mixture)
    return model


def _name_experts(model: Description, layer: str, source: str, mixture: Mixture) -> None:
    """They are stacked as [experts, inputs, outputs], and the gate's outputs alternate with the up matrix's."""
    count, width, hidden = mixture.experts, mixture.width, model.architecture.hidden
    for role, stored, inputs, outputs, rows in (
        ("gate", "gate_up_proj", hidden, 2 * width, range(0, 2 * width, 2)),
        ("up", "gate_up_proj", hidden, 2 * width, range(1, 2 * width, 2)),
        ("down", "down_proj", width, hidden, None),
    ):
        matrix = Part(f"{source}.{stored}", (outputs, inputs), True, rows, whole_shape=(count, inputs, outputs))
        bias = Part(f"{source}.{stored}_bias", (outputs,), rows=rows, whole_shape=(count, outputs))
        for expert in range(count):
            for name, part in ("weight", matrix), ("bias", bias):
                model.tensors[f"{layer}.experts.{expert}.{role}.{name}"] = [dataclasses.replace(part, key=(expert,))]
