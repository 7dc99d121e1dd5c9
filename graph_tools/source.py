"""What the user's MODEL argument points to: a folder or a hub id, with an identity that changes when it does."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from stillshape.errors import StillshapeError
from stillshape.files import read_json
from stillshape.identity import files_identity

# In order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
DECODER_FILES = ("model.onnx", "decoder_with_past_model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx")
ONNX_FOLDERS = ("", "onnx")
ModelPath = str | os.PathLike[str]

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>\w[\w./-]*))?", re.ASCII)
_SMALL_FILE_SUFFIXES = (".json", ".txt", ".jinja", ".model")


class Outline(NamedTuple):
    """Enough to tell whether a model can run, without its weights."""

    folder: Path  # holds its config and its other small files
    has_checkpoint: bool
    has_onnx: bool


class Source(Protocol):
    @property
    def name(self) -> str:
        """The hub id, or the folder's name."""

    def identity(self) -> str:
        """The revision, or a hash of the content. Cheap and offline once the source has been seen."""

    def outline(self) -> Outline: ...

    def fetch(self, *, onnx: bool = False) -> Path:
        """The folder, downloaded if need be. Of a hub repository with both, the checkpoint or else the ONNX decoder."""


@dataclass(frozen=True)
class LocalSource:
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    def identity(self) -> str:
        folder = self.folder
        if has_checkpoint(folder):
            files = [path for path in folder.glob("*") if path.suffix in _SMALL_FILE_SUFFIXES]
            files += checkpoint_files(folder)
        else:  # an ONNX graph may keep its weights in files of any name, and its config above its own folder
            files = [path for place in ONNX_FOLDERS for path in (folder / place).glob("*")]
            if folder.name in ONNX_FOLDERS:
                folder = folder.parent
                files += [path for path in folder.glob("*") if path.suffix in _SMALL_FILE_SUFFIXES]
        return files_identity(folder, filter(Path.is_file, files))

    def outline(self) -> Outline:
        return Outline(self.folder, has_checkpoint(self.folder), has_onnx(self.folder))

    def fetch(self, *, onnx: bool = False) -> Path:
        return self.folder


def find_source(model: ModelPath, adapter: ModelPath | None = None) -> Source:
    if adapter is not None:
        raise StillshapeError("Adapters are not supported. Merge the adapter into the model first.")
    if not isinstance(model, str | os.PathLike) or not str(model):
        raise StillshapeError(f"The model must be a folder or a Hugging Face id, not {model!r}.")
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return LocalSource(path.absolute())
    if path.suffix == ".gguf":
        raise StillshapeError(f"{path} is a GGUF file, which is not supported. Give the original checkpoint.")
    if os.path.exists(path):
        raise StillshapeError(f"{path} is a file. Give the folder that holds the model.")
    hub_id = _HUB_ID.fullmatch(model) if isinstance(model, str) else None
    if hub_id is None:
        raise StillshapeError(f"Model not found: there is no folder {path}.")
    from stillshape.graph_tools.hub import HubSource

    return HubSource(hub_id["repository"], hub_id["revision"] or "main")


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
    if any(folder.glob("*.gguf")):
        raise StillshapeError(f"{folder} holds a GGUF file, which is not supported. Give the original checkpoint.")
    if (folder / "adapter_config.json").exists():
        raise StillshapeError(f"{folder} holds an adapter, not a whole model. Merge it into its base model first.")
    if snapshots := sorted(folder.glob("snapshots/*/config.json")):
        raise StillshapeError(f"{folder} is a hub cache entry. Give the hub id, or {snapshots[-1].parent}.")
    raise StillshapeError(f"{folder} is not a model: it has no config.json.")
