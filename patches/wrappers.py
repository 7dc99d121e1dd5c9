"""Multimodal checkpoints, of which only the text model is run. Their other weights are never read."""

import re
from collections.abc import Mapping
from typing import Any

from stillshape.patches.config import Config

# By model type: the types that its text model may have, of which the first is the default.
WRAPPERS = {
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text",),
    "gemma4_unified": ("gemma4_unified_text",),
    "mistral3": ("mistral", "ministral3"),
    "muse_glimmer": ("muse_glimmer_text",),
    "qwen3_5": ("qwen3_5_text",),
    "qwen3_5_moe": ("qwen3_5_moe_text",),
    "qwen3_vl": ("qwen3_vl_text",),
    "qwen3_vl_moe": ("qwen3_vl_moe_text",),
}
_TIED_BY_DEFAULT = ("gemma3", "gemma4", "gemma4_unified", "mistral3")


def text_config(values: Mapping[str, Any]) -> Config:
    """The config itself, unless it is a wrapper's."""
    outer = Config(values)
    if (wrapper := outer.get("model_type")) not in list(WRAPPERS):
        return outer
    inner, types = outer.get("text_config"), WRAPPERS[wrapper]
    if not isinstance(inner, dict) or inner.get("model_type", types[0]) not in types:
        outer.refuse("text_config", f"it must be the config of a {' or '.join(types)} model")
    tied = outer.flag("tie_word_embeddings", wrapper in _TIED_BY_DEFAULT or bool(inner.get("tie_word_embeddings")))
    return Config({"model_type": types[0], **inner, "tie_word_embeddings": tied})


def text_name(stored: str) -> str:
    """A tensor's name as it is in a text model. Each version of transformers has put the wrapper's part elsewhere."""
    if stored.startswith("language_model.lm_head."):
        return stored.removeprefix("language_model.")
    return re.sub(r"^(model\.)?(language_model\.)+(model\.)?|^backbone\.", "model.", stored)
