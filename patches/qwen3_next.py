"""Qwen3-Next: Qwen3.5 with experts, whose delta rule has its inputs in two matrices, grouped by key head."""

import numpy as np

from stillshape.patches import qwen2_moe, qwen3_5_text
from stillshape.patches.config import Config
from stillshape.patches.description import Description, Part
from stillshape.patches.layers import Recurrence

_DEFAULTS = {
    **{"num_key_value_heads": 2, "intermediate_size": 5632, "num_experts": 512, "num_experts_per_tok": 10},
    **{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "norm_topk_prob": True},
}


def describe(config: Config) -> Description:
    config = config.with_defaults(**_DEFAULTS)
    shared = config.count("shared_expert_intermediate_size")
    architecture = qwen2_moe.with_mixtures(config, qwen3_5_text.read_architecture(config), shared)
    model = qwen3_5_text.name_weights(config, architecture)
    for index, layer in enumerate(architecture.layers):
        if isinstance(layer.mixer, Recurrence):
            _name_inputs(model, f"layers.{index}", f"model.layers.{index}.linear_attn", layer.mixer)
    return model


def _name_inputs(model: Description, layer: str, source: str, mixer: Recurrence) -> None:
    """llama.cpp's converter takes the first matrix apart, into Qwen3.5's two."""
    hidden, each = model.architecture.hidden, mixer.heads // mixer.key_heads

    def rows_of(*sizes: int) -> list[list[int]]:
        grouped = np.arange(mixer.key_heads * sum(sizes)).reshape(mixer.key_heads, -1)
        return [part.ravel().tolist() for part in np.split(grouped, np.cumsum(sizes[:-1]), axis=1)]

    queries, keys, values, gates = rows_of(*[mixer.key_size] * 2, *[each * mixer.value_size] * 2)
    shape = sum(mixer.widths) + len(gates), hidden
    for role, rows in ("qkv", queries + keys + values), ("output_gate", gates):
        model.alter(f"{layer}.{role}.weight", otherwise=Part(f"{source}.in_proj_qkvz.weight", shape, rows=rows))
    learning, forgetting = rows_of(each, each)
    rates = Part(f"{source}.in_proj_ba.weight", (2 * mixer.heads, hidden), rows=forgetting + learning)
    model.tensors[f"{layer}.rates.weight"] = [rates]
