"""The model folder format: a manifest beside the weights, the graph and the tokenizer. See docs/model-format.md."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from stillshape.errors import StillshapeError
from stillshape.files import read_json, refuse_lfs_pointer, sha256_of, write_json

FORMAT_VERSION = 6  # this one is written, and every earlier one is read
MANIFEST_FILE = "stillshape.json"
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
TOKENIZER_FILES = (TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, CHAT_TEMPLATE_FILE)
GENERATION_CONFIG_FILE = "generation_config.json"
FUSED_GRAPH_FILE = "model.onnx"
NARROW_PRECISIONS = ("int4", "int3", "int2")  # mixtures of encodings, which lose enough to be worth measuring
INTEGER_PRECISIONS = ("int8", *NARROW_PRECISIONS)
PRECISIONS = (*INTEGER_PRECISIONS, "float16", "float32")


@dataclass(frozen=True)
class Manifest:
    form: str
    precision: str
    source: str  # a hub id, or the source folder's name
    vocabulary: int  # logits a token
    max_positions: int  # the model's own limit on prompt plus new tokens
    sequence_length: int | None  # used when the user gives none
    end_token_ids: list[int]
    details: dict[str, Any]  # belongs to the form
    files: list[str] = dataclasses.field(default_factory=list)  # all that was written, so that nothing else is replaced
    checksums: dict[str, str] = dataclasses.field(default_factory=dict)  # SHA-256 of each weight file, if recorded
    # The same of the other files and of the manifest itself. A user may edit these, so a difference is not damage.
    editable_checksums: dict[str, str] = dataclasses.field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    @property
    def task(self) -> Any:
        """One of "generate", "embed" or "rerank", by what it gives."""
        return self.details.get("task", "generate")

    @property
    def weight_files(self) -> list[str]:
        """What an engine reads: the weights, and the graphs that cannot be derived again."""
        others = MANIFEST_FILE, *TOKENIZER_FILES, FUSED_GRAPH_FILE, "config.json", GENERATION_CONFIG_FILE
        return [name for name in self.files if name not in others]


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    manifest: Manifest

    def require(self, name: str) -> Path:
        """A file of this folder that must exist."""
        path = self.path / name
        if not path.exists():
            raise StillshapeError(f"{self.path} is incomplete: {name} is missing. Export the model again.")
        if path.is_file():
            refuse_lfs_pointer(path)
        return path

    def damaged_files(self) -> list[str] | None:
        """Reads all the weights, and names those that differ from what was exported. None if that was not recorded."""
        recorded = self.manifest.checksums
        return [name for name in recorded if sha256_of(self.require(name)) != recorded[name]] if recorded else None


def is_model_folder(path: Path) -> bool:
    return (path / MANIFEST_FILE).is_file()


def list_files(path: Path) -> list[str]:
    """A link counts as a file, whatever it points to."""
    files = (entry for entry in path.rglob("*") if entry.is_symlink() or not entry.is_dir())
    return sorted(entry.relative_to(path).as_posix() for entry in files)


def folder_bytes(path: Path) -> int:
    return sum((path / name).lstat().st_size for name in list_files(path))


def write_manifest(path: Path, manifest: Manifest) -> None:
    """The last step of writing a folder: it records the files that are there, and the checksums that are missing."""
    complete = dataclasses.replace(manifest, files=sorted({*list_files(path), MANIFEST_FILE}))
    checksums = {name: manifest.checksums.get(name) or sha256_of(path / name) for name in complete.weight_files}
    editable = {name: sha256_of(path / name) for name in complete.files if name not in (*checksums, MANIFEST_FILE)}
    complete = dataclasses.replace(complete, checksums=checksums, editable_checksums=editable)
    content: dict[str, Any] = dataclasses.asdict(complete) | {"format_version": FORMAT_VERSION}
    content["editable_checksums"][MANIFEST_FILE] = manifest_checksum(content)
    write_json(path / MANIFEST_FILE, {"format_version": FORMAT_VERSION} | content)  # the version comes first


def manifest_checksum(content: dict[str, Any]) -> str:
    """Of all but the field that holds it."""
    return hashlib.sha256(json.dumps(content | {"editable_checksums": None}, sort_keys=True).encode()).hexdigest()


def open_folder(path: Path) -> ModelFolder:
    file = path / MANIFEST_FILE
    content = read_json(file)
    for name in "checksums", "editable_checksums":  # older folders lack these
        content.setdefault(name, {})
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise StillshapeError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade Stillshape."
        )
    for name, is_valid in _FIELD_CHECKS.items():
        if name not in content or not is_valid(content[name]):
            raise StillshapeError(f"{file} is damaged: {name!r} is missing or invalid. Export the model again.")
    if content["details"].get("task", "embed") not in ("embed", "rerank"):
        raise StillshapeError(f"{file} is damaged: its 'task' is invalid. Export the model again.")
    if max(content["end_token_ids"], default=0) >= content["vocabulary"]:
        raise StillshapeError(f"{file} is damaged: 'end_token_ids' goes past the vocabulary.")
    return ModelFolder(path, Manifest(**{field.name: content[field.name] for field in dataclasses.fields(Manifest)}))


def _is_count(value: object, minimum: int = 1) -> bool:
    return type(value) is int and minimum <= value < 2**31


def _is_inside(name: object) -> bool:
    """By the rules of every system, since a folder may move between them."""
    parts = re.split(r"[/\\]", name) if isinstance(name, str) and name.isprintable() else [""]
    return not ({"", ".."} & set(parts) or PureWindowsPath(parts[0]).drive)


_FIELD_CHECKS: dict[str, Callable[[Any], bool]] = {
    "format_version": _is_count,
    "form": lambda value: isinstance(value, str),
    "precision": lambda value: value in PRECISIONS,
    "source": lambda value: isinstance(value, str),
    "vocabulary": _is_count,
    "max_positions": _is_count,
    "sequence_length": lambda value: value is None or _is_count(value),
    "end_token_ids": lambda value: isinstance(value, list) and all(_is_count(token, 0) for token in value),
    "details": lambda value: isinstance(value, dict),
    "files": lambda value: isinstance(value, list) and all(map(_is_inside, value)),
    "checksums": lambda value: isinstance(value, dict) and all(map(_is_inside, value)),
    "editable_checksums": lambda value: isinstance(value, dict) and all(map(_is_inside, value)),
}
