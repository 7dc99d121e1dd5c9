"""A file an architecture, named after its `model_type`: how it departs from a plain decoder, and its weight names."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

from stillshape.errors import StillshapeError
from stillshape.patches import gemma4_assistant, predictors
from stillshape.patches.config import LAYER_FIELDS, Config
from stillshape.patches.description import Description
from stillshape.patches.pooled import Task
from stillshape.patches.wrappers import WRAPPERS, text_config

_DENSE = (
    *("codegen", "gemma2", "gemma3_text", "gemma4_text", "gpt2", "gpt_neox", "gptj", "granite", "llama", "ministral3"),
    *("mistral", "olmo2", "olmo3", "opt", "phi", "phi3", "qwen2", "qwen3", "smollm3"),
    *("gemma4_unified_text", "muse_glimmer_text", "qwen3_vl_text"),
)
_MIXTURES = (
    *("deepseek_v3", "glm4_moe", "glm4_moe_lite", "gpt_oss", "granitemoe", "mixtral"),
    *("qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text"),
)
_RECURRENT = (
    *("granitemoehybrid", "lfm2", "lfm2_moe", "lfm3", "nemotron_h"),
    *("qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"),
)
MODEL_TYPES = tuple(sorted(_DENSE + _MIXTURES + _RECURRENT))
ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
ENCODER_TYPES = ("bert", "modernbert", "mpnet", "nomic_bert", "roberta", "xlm-roberta")
_EMBEDDING_DECODERS = ("gemma3_text", "llama", "mistral", "qwen2", "qwen3")
_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice", "ForCausalLM", "LMHeadModel")


def has_patch(values: Mapping[str, Any]) -> bool:
    return values.get("model_type") in (*MODEL_TYPES, *WRAPPERS, *ASSISTANT_TYPES)


def describe(values: Mapping[str, Any], task: Task = "generate") -> Description:
    """The description of the model whose config.json holds `values`."""
    if task != "generate":
        return _describe_headless(Config(values), task)
    config = Config(values)
    if not has_patch(values):
        raise StillshapeError(
            f"The architecture {config.get('model_type')!r} is not supported{_kind_of_model(config)}. "
            f"Supported: {', '.join(MODEL_TYPES)}."
        )
    if config.get("model_type") in ASSISTANT_TYPES:
        return gemma4_assistant.describe(config)
    generators = ("ForCausalLM", *(["ForConditionalGeneration"] if config.get("model_type") in WRAPPERS else []))
    if any("For" in name and not name.endswith(generators) for name in _class_names(config)):
        config.refuse("architectures", "this checkpoint was not trained to generate text")
    config = text_config(values)
    for name in filter(config.get, LAYER_FIELDS):
        config.layers(name)
    if config.get("per_layer_config") and not config.get("model_type").startswith("gemma4"):
        config.refuse("per_layer_config", "all layers must be alike")
    if config.get("is_causal") is False:
        config.refuse("is_causal", "attention must be causal to generate text")
    return _run_patch(config)


def describe_predictor(values: Mapping[str, Any]) -> predictors.Predictor | None:
    """The prediction head that such a model may have."""
    return predictors.describe(text_config(values), _run_patch)


def _describe_headless(config: Config, task: Task) -> Description:
    """An encoder, or a decoder whose hidden states are pooled."""
    kind, remote = config.get("model_type"), config.get("auto_map", {})
    if kind not in (*ENCODER_TYPES, *_EMBEDDING_DECODERS):
        raise StillshapeError(
            f"The architecture {kind!r} is not supported as an embedder or a reranker. "
            f"Supported: {', '.join([*ENCODER_TYPES, *_EMBEDDING_DECODERS])}."
        )
    if "AutoModel" in remote and kind != "nomic_bert":
        config.refuse("auto_map", "the model needs remote code, which Stillshape never runs")
    for name in filter(config.get, LAYER_FIELDS):
        config.layers(name)
    if kind in ENCODER_TYPES:
        if any(name.endswith(_OTHER_HEADS) for name in _class_names(config)):
            config.refuse("architectures", "this checkpoint was trained neither to embed nor to rerank")
        labels = len(config.get("id2label", "")) or config.get("num_labels", 2)
        if task == "rerank" and "ForSequenceClassification" in str(_class_names(config)) and labels != 1:
            config.refuse("id2label", f"this classifier has {labels} labels, and a reranker has one")
        return _run_patch(config)
    both_ways = kind == "gemma3_text" and config.flag("use_bidirectional_attention", False)
    model = describe({**config.values, "architectures": None, "use_bidirectional_attention": None})
    architecture = dataclasses.replace(model.architecture, output="hidden", tied_head=False)
    if both_ways:  # Gemma's window then spans both sides together
        windows = [architecture.attention(index).window for index in range(len(architecture.layers))]
        architecture = architecture.with_attention(both_ways=True).with_windows(
            [each and each // 2 + 1 for each in windows]
        )
    return Description(architecture, {name: parts for name, parts in model.tensors.items() if name != "head.weight"})


def _run_patch(config: Config) -> Description:
    module = importlib.import_module(f"{__name__}.{config.get('model_type').replace('-', '_')}")
    description: Description = module.describe(config)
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
        return f": it is an encoder, which does not generate text. EmbeddingPipeline runs {', '.join(ENCODER_TYPES)}"
    return ""
