"""sentence-transformers' own files, and what they say that a checkpoint is for."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from stillshape import patches
from stillshape.errors import StillshapeError
from stillshape.files import read_json, read_text
from stillshape.patches.pooled import Task

MODULES_FILE, MODEL_SETTINGS_FILE = "modules.json", "config_sentence_transformers.json"
TEXT_SETTINGS_FILES = tuple(f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta"))
MODULE_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
SENTENCE_FILES = (MODULES_FILE, MODEL_SETTINGS_FILE, *TEXT_SETTINGS_FILES)
_FOLDER_NAME = re.compile(r"(\w[\w.-]*)?")


class Module(NamedTuple):
    kind: str  # its class's name. One of another package keeps its whole path
    folder: str


def read_modules(folder: Path) -> list[Module]:
    """Empty for a checkpoint that sentence-transformers did not save."""
    if not (path := folder / MODULES_FILE).is_file():
        return []
    try:
        entries = [(entry["type"], entry["path"]) for entry in json.loads(read_text(path))]
        modules = [Module(re.sub(r"^sentence_transformers\..*\.", "", kind), name) for kind, name in entries]
        outside = [module.folder for module in modules if not _FOLDER_NAME.fullmatch(module.folder)]
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise StillshapeError(f"{path} is truncated, or is no list of modules: {error!r}.") from None
    if outside:
        raise StillshapeError(f"{path} names {outside[0][:80]!r}, which is not a folder beside it.")
    return modules


def module_files(folder: Path) -> list[str]:
    """All that its modules may have, by their paths in the folder."""
    names = "config.json", *MODULE_WEIGHT_FILES
    return [f"{module.folder}/{name}" for module in read_modules(folder) if module.folder for name in names]


def read_task(folder: Path) -> Task:
    """A decoder embeds only if its files pool its hidden states. An encoder never generates."""
    if not folder.is_dir():
        return "generate"
    config, pools = read_json(folder / "config.json", optional=True), "Pooling" in dict(read_modules(folder))
    if pools:
        is_reranker = read_json(folder / MODEL_SETTINGS_FILE, optional=True).get("model_type") == "CrossEncoder"
        return "rerank" if is_reranker else "embed"
    if config.get("model_type") not in patches.ENCODER_TYPES:
        return "generate"
    return "rerank" if "ForSequenceClassification" in str(config.get("architectures")) else "embed"
