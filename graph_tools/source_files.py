"""The files that a source has, by their names: the same for a folder here and for a repository on the hub."""

from pathlib import Path
from typing import NamedTuple

from stillshape.errors import StillshapeError
from stillshape.files import read_json
from stillshape.folder import GENERATION_CONFIG_FILE, MANIFEST_FILE
from stillshape.graph_tools import gguf_names
from stillshape.graph_tools.sentence_files import SENTENCE_FILES

# In order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
DECODER_FILES = ("model.onnx", "decoder_with_past_model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx")
ONNX_FOLDERS = ("", "onnx", "deployment")
ADAPTER_CONFIG, ADAPTER_FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
TEKKEN_FILE = "tekken.json"
# All that is read besides the weights.
SMALL_FILES = (
    *("config.json", "genai_config.json", GENERATION_CONFIG_FILE, ADAPTER_CONFIG),
    *("quantize_config.json", "quant_config.json"),
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "vocab.txt", TEKKEN_FILE),
    *SENTENCE_FILES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
    *(name for name in WEIGHT_FILES if name.endswith(".json")),
)


class Outline(NamedTuple):
    """Enough to tell whether a model can run, without its weights."""

    folder: Path  # holds its config and its other small files. Of GGUF it is the file, perhaps not yet downloaded
    has_checkpoint: bool
    has_onnx: bool


def holds_only_gguf(names: list[str]) -> bool:
    others = {*WEIGHT_FILES, MANIFEST_FILE, ADAPTER_CONFIG}
    return bool(gguf_names.list_models(names)) and not any(name in others or name.endswith(".onnx") for name in names)


def has_checkpoint(folder: Path) -> bool:
    return any((folder / name).exists() for name in WEIGHT_FILES)


def has_onnx(folder: Path) -> bool:
    return any(any((folder / place).glob("*.onnx")) for place in ONNX_FOLDERS)


def checkpoint_files(folder: Path) -> list[Path]:
    """The files that hold the weights, in the first format that the folder has."""
    name = next((name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if name is None:
        raise StillshapeError(f"{folder} has a config.json but no weights: expected one of {', '.join(WEIGHT_FILES)}.")
    names = shard_names(folder / name) if name.endswith(".json") else [name]
    for shard in names:
        if not (folder / shard).exists():
            raise StillshapeError(f"The shard {shard} is missing from {folder}. Download the model again.")
    return [folder / shard for shard in names]


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise StillshapeError(f"{index} has no weight_map.")
    names = sorted({str(name) for name in weight_map.values()})
    for name in names:
        if Path(name).name != name:
            raise StillshapeError(f"{index} names the shard {name!r}, which is outside its folder.")
    return names


def require_config(folder: Path) -> None:
    """Say what a folder is, if it is no checkpoint."""
    if (folder / "config.json").exists():
        return
    if snapshots := sorted(folder.glob("snapshots/*/config.json")):
        raise StillshapeError(f"{folder} is a hub cache entry. Give the hub id, or {snapshots[-1].parent}.")
    raise StillshapeError(f"{folder} is not a model: it has no config.json.")
