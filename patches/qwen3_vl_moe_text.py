"""The text model of Qwen3-VL with experts. Its published checkpoints stack them as [experts, inputs, outputs]."""

import dataclasses

from stillshape.patches import qwen3_moe, qwen3_vl_text
from stillshape.patches.config import Config
from stillshape.patches.description import Description, Part

_DEFAULTS = {
    **{"num_key_value_heads": 16, "intermediate_size": 5632},
    **{"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408},
}


def describe(config: Config) -> Description:
    config = qwen3_vl_text.as_qwen3(config.with_defaults(**_DEFAULTS))
    width = config.count("moe_intermediate_size")
    if config.count("hidden_size") in (width, 2 * width):
        config.refuse("moe_intermediate_size", "the experts' matrices are square, and may be stored either way round")
    model = qwen3_moe.describe(config.replace(norm_topk_prob=True))
    for name, (part, *_) in model.tensors.items():
        if ".experts." in name:
            model.tensors[name] = [dataclasses.replace(part, otherwise=_transposed(part))]
    return model


def _transposed(part: Part) -> Part:
    (expert, outputs), (count, height, width) = part.key, part.stored_shape
    assert isinstance(outputs, slice)
    rows, whole = range(height)[outputs], (count, width, height)
    return Part(part.name, (height, width), True, rows, whole_shape=whole, key=(expert,), otherwise=part.otherwise)
