"""What the user's MODEL argument points to, with an identity that changes when it does."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Protocol

from stillshape.errors import StillshapeError
from stillshape.files import read_json
from stillshape.folder import is_model_folder
from stillshape.graph_tools import gguf_names
from stillshape.graph_tools.quantization_config import read_quantization
from stillshape.graph_tools.sentence_files import module_files
from stillshape.graph_tools.source_files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    ONNX_FOLDERS,
    SMALL_FILES,
    WEIGHT_FILES,
    Outline,
    checkpoint_files,
    has_checkpoint,
    has_onnx,
    holds_only_gguf,
)
from stillshape.identity import file_digest, files_identity

ModelPath = str | os.PathLike[str]

_HUB_ID = re.compile(
    r"(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>\w[\w./-]*))?(?::(?P<tag>\w[\w./-]*))?", re.ASCII
)
_BITSANDBYTES_ENDING = re.compile(r"(-unsloth)?-bnb-[48]bit$")
_AS_ADAPTER = "and this as its adapter, with --adapter or adapter=."
_SMALL_FILE_SUFFIXES = (".json", ".txt", ".jinja", ".model")


class Source(Protocol):
    @property
    def name(self) -> str:
        """The hub id, or the folder's name."""

    def identity(self) -> str:
        """The revision, or a hash of the content. Cheap and offline once the source has been seen."""

    def file_names(self) -> list[str]: ...

    def local_paths(self) -> list[Path]:
        """The user's files and folders that it is read from. Their permissions say how private it is."""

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
        return files_identity(*self._files())

    def local_paths(self) -> list[Path]:
        files = self._files()[1]
        return [self.folder, *{file.parent for file in files}, *files]

    def _files(self) -> tuple[Path, list[Path]]:
        """A folder, and the files under it that a conversion may read."""
        folder = self.folder
        if has_checkpoint(folder) or (folder / ADAPTER_CONFIG).exists():
            files = [path for path in folder.glob("*") if path.suffix in _SMALL_FILE_SUFFIXES]
            files += [*(folder / name for name in ADAPTER_FILES), *folder.glob("additional_chat_templates/*")]
            files += map(folder.joinpath, module_files(folder))
            files += checkpoint_files(folder) if has_checkpoint(folder) else []
        else:  # an ONNX graph may keep its weights in files of any name, and its config above its own folder
            files = [path for place in ONNX_FOLDERS for path in (folder / place).glob("*")]
            if folder.name in ONNX_FOLDERS:
                folder = folder.parent
                files += [path for path in folder.glob("*") if path.suffix in _SMALL_FILE_SUFFIXES]
        return folder, [file for file in files if file.is_file()]

    def file_names(self) -> list[str]:
        return [path.name for path in self.folder.glob("*")]

    def outline(self) -> Outline:
        for path in map(self.folder.joinpath, SMALL_FILES):
            if path.is_symlink() and not path.exists():  # it would pass for a file that the model does not have
                raise StillshapeError(f"{path} is a link to a file that is missing. Download the model again.")
        return Outline(self.folder, has_checkpoint(self.folder), has_onnx(self.folder))

    def fetch(self, *, onnx: bool = False) -> Path:
        return self.folder


@dataclass(frozen=True)
class GgufSource:
    """The file stands where the other sources have a folder."""

    file: Path

    @property
    def name(self) -> str:
        return gguf_names.stem(self.file.name)

    def identity(self) -> str:
        return "-".join(file_digest(self.file.with_name(name)) for name in self.file_names())

    def file_names(self) -> list[str]:
        head = gguf_names.head_file(self.file)
        return gguf_names.part_names(self.file.name) + ([head.name] if head else [])

    def local_paths(self) -> list[Path]:
        return [self.file.parent, *map(self.file.with_name, self.file_names())]

    def outline(self) -> Outline:
        return Outline(self.file, True, False)

    def fetch(self, *, onnx: bool = False) -> Path:
        return self.file


@dataclass(frozen=True)
class AdaptedSource:
    """Its folder is the base's. The adapter is merged as that is read."""

    base: Source
    adapter: Source
    adapter_named_base: bool = False

    @property
    def name(self) -> str:
        return self.adapter.name if self.adapter == self.base else f"{self.base.name}+{self.adapter.name}"

    def identity(self) -> str:
        return f"{self.base.identity()}+{self.adapter.identity()}"

    def file_names(self) -> list[str]:
        return self.base.file_names()

    def local_paths(self) -> list[Path]:
        return [*self.base.local_paths(), *self.adapter.local_paths()]

    def outline(self) -> Outline:
        outline = self.base.outline()
        if is_model_folder(outline.folder) or (outline.has_onnx and not outline.has_checkpoint):
            raise StillshapeError(f"An adapter is merged into a checkpoint, and {self.base.name} is not one.")
        if self.adapter_named_base and (outline.folder / "config.json").is_file():
            try:
                read_quantization(outline.folder)
            except StillshapeError as error:
                unquantized = _BITSANDBYTES_ENDING.sub("", self.base.name)
                raise StillshapeError(
                    f"{self.adapter.name} is an adapter for {self.base.name}. {error} Give "
                    f"{unquantized if unquantized != self.base.name else 'that'} as the model, {_AS_ADAPTER}"
                ) from None
        return outline

    def fetch(self, *, onnx: bool = False) -> Path:
        return self.base.fetch(onnx=onnx)


def find_source(model: ModelPath, adapter: ModelPath | None = None) -> Source:
    source = _with_base(_locate(model, "model"))
    if adapter is None:
        return source
    if ADAPTER_CONFIG not in (given := _locate(adapter, "adapter")).file_names():
        raise StillshapeError(f"{adapter} is not a PEFT adapter: it has no {ADAPTER_CONFIG}.")
    if isinstance(source, AdaptedSource) and source.adapter.identity() == given.identity():
        return source
    return AdaptedSource(source, given)


def _locate(model: ModelPath, role: str) -> Source:
    if not isinstance(model, str | os.PathLike) or not str(model):
        raise StillshapeError(f"The {role} must be a folder or a Hugging Face id, not {model!r}.")
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        names = (folder := LocalSource(path.absolute())).file_names()
        if holds_only_gguf(names):
            return GgufSource(folder.folder / gguf_names.choose_model(names, None, str(path), "/"))
        return folder
    if os.path.exists(path):
        if gguf_names.is_gguf(path):
            return GgufSource(path.absolute())
        raise StillshapeError(f"{path} is a file. Give the folder that holds the {role}, or a GGUF file.")
    if str(model).startswith("zoo:"):
        raise StillshapeError(
            f"{model} is a SparseZoo name, and SparseZoo has closed. Give the deployment folder that it downloaded, "
            "or a Hugging Face id such as org/repo."
        )
    may_be_id = isinstance(model, str) and not PureWindowsPath(model).drive  # D:model is a path, with no GGUF tag
    hub_id = _HUB_ID.fullmatch(str(model).removeprefix("hf:")) if may_be_id else None
    if hub_id is None or gguf_names.is_gguf(Path(hub_id["repository"])):
        kind = "file" if gguf_names.is_gguf(path) else "folder"
        raise StillshapeError(f"{role.capitalize()} not found: there is no {kind} {path}.")
    from stillshape.graph_tools.hub import HubSource  # only a hub id pays for importing its client

    return HubSource(hub_id["repository"], hub_id["revision"] or "main", hub_id["tag"])


def _with_base(source: Source) -> Source:
    """As in transformers, an adapter applies to the model in its own folder, or else to the one that it names."""
    names = source.file_names()
    if ADAPTER_CONFIG not in names:
        return source
    if any(name in names for name in WEIGHT_FILES):
        return AdaptedSource(source, source)
    folder = source.outline().folder
    config, remedy = read_json(folder / ADAPTER_CONFIG), f"Give the base as the model, {_AS_ADAPTER}"
    if not isinstance(base := config.get("base_model_name_or_path"), str) or not base:
        raise StillshapeError(f"{source.name} is an adapter that does not name its base model. {remedy}")
    revision = f"@{config['revision']}" if config.get("revision") and not os.path.exists(base) else ""
    try:
        found = _locate(folder / base if os.path.exists(folder / base) else base + revision, "model")
        if ADAPTER_CONFIG in (own := found.file_names()) and not any(name in own for name in WEIGHT_FILES):
            raise StillshapeError("That is an adapter too.")
    except StillshapeError as error:
        raise StillshapeError(f"{source.name} is an adapter for {base}. {error} {remedy}") from None
    return AdaptedSource(found, source, adapter_named_base=True)
