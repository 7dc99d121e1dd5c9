"""What the user's MODEL argument points to: a folder or a hub id, with an identity that changes when it does."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from stillshape import cache
from stillshape.errors import StillshapeError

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
_CHECKPOINT_FILE = re.compile(r".*\.(json|txt|jinja|model)|model.*\.safetensors|pytorch_model.*\.bin")
_ALWAYS_HASHED_BYTES = 1 << 22


class Source(Protocol):
    @property
    def name(self) -> str:
        """The hub id, or the folder's name."""

    def identity(self) -> str:
        """The revision, or a hash of the content. Cheap and offline once the source has been seen."""

    def fetch(self, *, onnx: bool = False) -> Path:
        """The folder, downloaded if need be. Of a hub repository with both, the checkpoint or else the ONNX decoder."""


@dataclass(frozen=True)
class LocalSource:
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    def identity(self) -> str:
        found = [path for place in ONNX_FOLDERS for path in (self.folder / place).glob("*") if path.is_file()]
        # An ONNX graph may keep its weights in files of any name.
        is_export = not has_checkpoint(self.folder) and has_onnx(self.folder)
        files = sorted(path for path in found if is_export or _is_checkpoint_file(path, self.folder))
        listing = "\n".join(f"{path.relative_to(self.folder)} {file_digest(path)}" for path in files)
        return hashlib.sha256(os.fsencode(listing)).hexdigest()

    def fetch(self, *, onnx: bool = False) -> Path:
        return self.folder


def find_source(model: ModelPath) -> Source:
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


def _is_checkpoint_file(path: Path, folder: Path) -> bool:
    return path.parent == folder and bool(_CHECKPOINT_FILE.fullmatch(path.name))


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


def file_digest(path: Path) -> str:
    """A large file is hashed again only when its inode changes; ctime moves even if mtime is put back."""
    try:
        status = path.stat()
        key = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        large = status.st_size > _ALWAYS_HASHED_BYTES
        if large and (known := cache.recall(key)):
            return known
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise StillshapeError(f"Cannot read {path}: {error.strerror}.") from None
    if large:
        cache.remember(key, digest)
    return digest
