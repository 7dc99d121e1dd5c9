"""Reading an embedder's or a reranker's pooling from its checkpoint. Each setting is honoured or refused by name."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import normalizers

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError
from stillshape.files import read_json
from stillshape.folder import TOKENIZER_FILE
from stillshape.graph_tools.checkpoint.hugging_face import list_tensors
from stillshape.graph_tools.checkpoint.protocol import Tensor
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.calibration import open_tokenizer
from stillshape.graph_tools.pooling import MODES, Pooling
from stillshape.graph_tools.sentence_files import (
    MODEL_SETTINGS_FILE,
    MODULE_WEIGHT_FILES,
    MODULES_FILE,
    TEXT_SETTINGS_FILES,
    Module,
    read_modules,
)
from stillshape.patches.config import Config
from stillshape.patches.pooled import PoolingMode, StoredStep, VectorStep

_ACTIVATIONS: dict[str, Any] = {
    **{"Identity": None, "Tanh": "tanh", "Sigmoid": "sigmoid"},
    **{"ReLU": "relu", "GELU": "gelu", "SiLU": "silu"},
}
_MODE_FLAGS: dict[str, PoolingMode] = {  # as older versions write them, in the order that they are joined
    **{"pooling_mode_cls_token": "cls", "pooling_mode_max_tokens": "max", "pooling_mode_mean_tokens": "mean"},
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    **{"pooling_mode_weightedmean_tokens": "weightedmean", "pooling_mode_lasttoken": "lasttoken"},
}
_VECTOR_NAMES = ("sentence_embedding", "scores")
_READ_TEXT_SETTINGS = ("max_seq_length", "do_lower_case", "modality_config", "transformer_task", "module_output_name")
_SPEED_HINTS = ("unpad_inputs",)


class TextSettings(NamedTuple):
    longest: int  # tokens that the model is meant to read
    lowercases: bool


def write_pooling(checkpoint: Checkpoint, folder: Path) -> None:
    """Into a folder that has its tokenizer, which the settings may change."""
    read_pooling(checkpoint).write(folder)
    if (tokenizer := open_tokenizer(folder)) is None:
        raise StillshapeError(f"{checkpoint.folder} has no tokenizer, which an embedder or a reranker needs.")
    if read_text_settings(checkpoint).lowercases:
        others = [tokenizer.normalizer] if tokenizer.normalizer else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
        (folder / TOKENIZER_FILE).write_text(tokenizer.to_str(), encoding="utf-8")


def read_pooling(checkpoint: Checkpoint) -> Pooling:
    folder, modules = checkpoint.folder, read_modules(checkpoint.folder)
    settings, tokenizer = _settings(folder / MODEL_SETTINGS_FILE), _settings(folder / "tokenizer_config.json")
    if settings.get("model_type", "CrossEncoder") not in ("SentenceTransformer", "CrossEncoder"):
        settings.refuse("model_type", "only models that give one vector or one score are run")
    if modules and modules[0] != Module("Transformer", ""):
        raise StillshapeError(
            f"{folder / MODULES_FILE} begins with {modules[0].kind[:80]} in {modules[0].folder or '.'!r}, which is not "
            "supported: the first module must be sentence-transformers' Transformer, in the model's own folder."
        )
    if modules[1:] or checkpoint.task == "embed":
        pooling = _read_modules(folder, modules[1:], checkpoint.architecture.hidden)
    else:
        pooling = _read_classifier(checkpoint)
    if checkpoint.task == "rerank":
        pooling = _as_score(pooling, settings, _settings(folder / "config.json"))
    prompts, default = settings.get("prompts", {}), settings.get("default_prompt_name")
    if not (isinstance(prompts, dict) and all(isinstance(text, str | None) for text in prompts.values())):
        settings.refuse("prompts", "it must give a text for each name")
    if default not in (None, *prompts):
        settings.refuse("default_prompt_name", "there is no such prompt")
    return dataclasses.replace(
        pooling,
        prompts={name: text or "" for name, text in prompts.items()},
        default_prompt=default,
        dimensions=min(settings.count("truncate_dim"), pooling.width) if settings.get("truncate_dim") else None,
        cuts_start=tokenizer.get("truncation_side") == "left",
        token_types="token_type_ids" in tokenizer.get("model_input_names", ["token_type_ids"]),
    )


def read_text_settings(checkpoint: Checkpoint) -> TextSettings:
    folder, limit = checkpoint.folder, checkpoint.architecture.max_positions
    paths = [folder / name for name in TEXT_SETTINGS_FILES]
    settings = _settings(next((path for path in paths if path.exists()), paths[0]))
    for name in settings.values.keys() - {*_READ_TEXT_SETTINGS, *_SPEED_HINTS}:
        if settings.get(name):
            settings.refuse(name, "texts are tokenized and run in the usual way only")
    if settings.get("transformer_task", "feature-extraction") not in ("feature-extraction", "sequence-classification"):
        settings.refuse("transformer_task", "it must be feature-extraction or sequence-classification")
    outputs = settings.get("modality_config", {})
    if not isinstance(outputs, dict) or {**outputs, "text": None} != {"text": None}:
        settings.refuse("modality_config", "only plain text is read, with no chat template")
    if outputs and outputs["text"] not in [
        {"method": "forward", "method_output_name": name} for name in ("last_hidden_state", "logits")
    ]:
        settings.refuse("modality_config", "the model's last hidden states or its logits must be what is used")
    longest = _settings(folder / "tokenizer_config.json").get("model_max_length", limit)
    longest = int(longest) if type(longest) in (int, float) and 0 < longest < limit else limit
    return TextSettings(min(settings.count("max_seq_length", longest), limit), settings.flag("do_lower_case", False))


def _settings(path: Path, *, optional: bool = True) -> Config:
    return Config(read_json(path, optional=optional), str(path))


def _read_modules(folder: Path, modules: list[Module], hidden: int) -> Pooling:
    """With none, the mean, as in sentence-transformers."""
    pooling = Pooling(["mean"], hidden)
    for place, module in enumerate(modules):
        home = folder / module.folder
        if place == 0 and module.kind == "Pooling":
            settings = _settings(home / "config.json", optional=False)
            modes = _read_modes(settings)
            pooling = Pooling(modes, len(modes) * hidden, includes_prompt=settings.flag("include_prompt", True))
        elif place == 0 or module.kind not in _STEP_READERS:
            raise StillshapeError(
                f"{folder / MODULES_FILE} has the module {module.kind[:80]}, which is not supported there. After the "
                f"Transformer must come Pooling, and then any of {', '.join(_STEP_READERS)}."
            )
        else:
            settings = _settings(home / "config.json", optional=module.kind in ("Normalize", "Dropout"))
            for name in "module_input_name", "module_output_name":
                if settings.get(name, _VECTOR_NAMES[0]) not in _VECTOR_NAMES:
                    settings.refuse(name, "it must work on the pooled vector")
            if stored := _STEP_READERS[module.kind](settings):
                pooling = _with_step(pooling, stored, _module_tensors(home) if stored.module else {}, home)
    return pooling


def _read_modes(settings: Config) -> list[PoolingMode]:
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if settings.flag(flag, False)]
    given = settings.get("pooling_mode", flagged or "mean")
    modes = given if isinstance(given, list) else [given]
    if not modes or any(mode not in list(MODES) for mode in modes):
        settings.refuse("pooling_mode", f"the modes are {', '.join(MODES)}")
    return modes


def _read_dense(settings: Config) -> StoredStep:
    if settings.flag("use_residual", False):
        settings.refuse("use_residual", "a dense layer's input is not added to its result")
    step = VectorStep("dense", _read_activation(settings, "activation_function", "torch.nn.Tanh"))
    return StoredStep(step, "linear", settings.count("out_features"), settings.flag("bias", True))


_STEP_READERS: dict[str, Callable[[Config], StoredStep | None]] = {
    "Dense": _read_dense,
    "LayerNorm": lambda settings: StoredStep(VectorStep("norm", epsilon=1e-5), "norm", settings.count("dimension")),
    "Normalize": lambda _: StoredStep(VectorStep("unit")),
    "Dropout": lambda _: None,
}


def _read_activation(settings: Config, name: str, default: str) -> Any:
    package, _, kind = str(settings.get(name, default)).rpartition(".")
    if not package.startswith("torch.nn") or kind not in _ACTIVATIONS:
        settings.refuse(name, f"the activations are torch.nn's {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[kind]


def _module_tensors(home: Path) -> Mapping[str, Tensor]:
    for name in MODULE_WEIGHT_FILES:
        if (home / name).exists():
            return list_tensors(home / name)
    raise StillshapeError(f"{home} has no weights: expected {' or '.join(MODULE_WEIGHT_FILES)}.")


def _read_classifier(checkpoint: Checkpoint) -> Pooling:
    assert checkpoint.classifier
    pooling, tensors = (
        Pooling([checkpoint.classifier.mode], checkpoint.architecture.hidden),
        checkpoint.reader.tensors(),
    )
    for stored in checkpoint.classifier.steps:
        pooling = _with_step(pooling, stored, tensors, checkpoint.folder)
    return pooling


def _with_step(pooling: Pooling, stored: StoredStep, tensors: Mapping[str, Tensor], home: Path) -> Pooling:
    def read(part: str, shape: tuple[int, ...]) -> Floats:
        if (tensor := tensors.get(name := f"{stored.module}.{part}")) is None:
            raise StillshapeError(f"{home} has no tensor {name}, which its config.json calls for.")
        if tensor.shape != shape or not tensor.is_float:
            raise StillshapeError(
                f"{name} in {home} is {tensor.dtype} {list(tensor.shape)}, not floats of {list(shape)}."
            )
        if not np.isfinite(values := tensor.read(np.arange(shape[0]))).all():
            raise StillshapeError(f"{name} in {home} holds NaN or infinity: the checkpoint is damaged.")
        return np.ascontiguousarray(values)

    is_dense, index, own = stored.step.kind == "dense", len(pooling.steps), {}
    width = stored.outputs if is_dense else pooling.width
    if stored.module:
        own[f"{index}.weight"] = read("weight", (width, pooling.width) if is_dense else (width,))
        own |= {f"{index}.bias": read("bias", (width,))} if stored.bias else {}
    return dataclasses.replace(pooling, width=width, steps=[*pooling.steps, stored.step], tensors=pooling.tensors | own)


def _as_score(pooling: Pooling, settings: Config, config: Config) -> Pooling:
    """Each version of sentence-transformers keeps the activation elsewhere."""
    if pooling.width != 1:
        raise StillshapeError(f"Its last module gives {pooling.width} numbers, and a reranker gives one score.")
    nested = config.get("sentence_transformers")
    places = [
        (settings, "activation_fn"),
        (Config(nested if isinstance(nested, dict) else {}), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ]
    home, name = next(((home, name) for home, name in places if home.get(name)), places[0])
    last = VectorStep("identity", _read_activation(home, name, "torch.nn.Sigmoid"))
    return dataclasses.replace(pooling, steps=[*pooling.steps, last])
