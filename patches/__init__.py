"""A file an architecture, named after its `model_type`: how it departs from a plain decoder, and its weight names."""

import importlib
from collections.abc import Mapping
from typing import Any

from stillshape.errors import StillshapeError
from stillshape.patches.config import LAYER_FIELDS, Config
from stillshape.patches.description import Description
from stillshape.patches.wrappers import WRAPPERS, text_config

_DENSE = (
    *("codegen", "gemma2", "gemma3_text", "gemma4_text", "gpt2", "gpt_neox", "gptj", "granite", "llama", "ministral3"),
    *("mistral", "olmo2", "olmo3", "opt", "phi", "phi3", "qwen2", "qwen3", "smollm3"),
)
_MIXTURES = ("gpt_oss", "granitemoe", "mixtral", "qwen2_moe", "qwen3_moe")
_RECURRENT = ("granitemoehybrid", "lfm2", "lfm2_moe", "qwen3_5_moe_text", "qwen3_5_text")
MODEL_TYPES = tuple(sorted(_DENSE + _MIXTURES + _RECURRENT))


def has_patch(values: Mapping[str, Any]) -> bool:
    return values.get("model_type") in (*MODEL_TYPES, *WRAPPERS)


def describe(values: Mapping[str, Any]) -> Description:
    """The description of the model whose config.json holds `values`."""
    config = Config(values)
    if not has_patch(values):
        raise StillshapeError(
            f"The architecture {config.get('model_type')!r} is not supported{_kind_of_model(config)}. "
            f"Supported: {', '.join(MODEL_TYPES)}."
        )
    generators = ("ForCausalLM", *(["ForConditionalGeneration"] if config.get("model_type") in WRAPPERS else []))
    if any("For" in name and not name.endswith(generators) for name in _class_names(config)):
        config.refuse("architectures", "this checkpoint was not trained to generate text")
    config = text_config(values)
    for name in filter(config.get, LAYER_FIELDS):
        config.layers(name)
    if config.get("per_layer_config") and config.get("model_type") != "gemma4_text":
        config.refuse("per_layer_config", "all layers must be alike")
    if config.get("is_causal") is False:
        config.refuse("is_causal", "attention must be causal to generate text")
    description: Description = importlib.import_module(f"{__name__}.{config.get('model_type')}").describe(config)
    return description


def _class_names(config: Config) -> list[str]:
    names = config.get("architectures", [])
    return [str(name) for name in names] if isinstance(names, list) else []


def _kind_of_model(config: Config) -> str:
    if config.get("model_type") is None:
        return ": config.json has no model_type"
    if config.get("is_encoder_decoder"):
        return ": it is an encoder-decoder, and Stillshape runs decoder-only models"
    if config.get("auto_map"):
        return ": it needs remote code, which Stillshape never runs"
    if any(name.endswith("ForMaskedLM") for name in _class_names(config)) or "bert" in str(config.get("model_type")):
        return ": it is an encoder, which does not generate text"
    return ""
