"""Which model this is, told from the content of its files. Names, paths and dates play no part."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from stillshape import cache, system
from stillshape.errors import StillshapeError
from stillshape.files import sha256_of
from stillshape.folder import TOKENIZER_FILES, ModelFolder, open_folder

_ALWAYS_HASHED_BYTES = 1 << 22
_FIELDS_THAT_CHANGE_ANSWERS = ("form", "precision", "vocabulary", "end_token_ids")


def folder_identity(folder: ModelFolder) -> str:
    """Equal for two model folders that give the same answers, however they came to be."""
    manifest = dataclasses.asdict(folder.manifest)
    fields = [*(manifest[name] for name in _FIELDS_THAT_CHANGE_ANSWERS), manifest["details"].get("architecture")]
    names = [*folder.manifest.weight_files, *(name for name in TOKENIZER_FILES if (folder.path / name).exists())]
    return _digest([fields, files_identity(folder.path, map(folder.require, names))])


def first_release_identity(folder: ModelFolder) -> str | None:
    """For a conversion in the cache: that of the one which release 0.1 made of its source, whose bytes may differ."""
    with contextlib.suppress(StillshapeError):  # a damaged one is as good as none
        if entry := cache.first_release_entry(folder.path):
            return folder_identity(open_folder(entry))
    return None


def files_identity(root: Path, files: Iterable[Path]) -> str:
    return _digest({path.relative_to(root).as_posix(): file_digest(path) for path in files})


def file_digest(path: Path) -> str:
    """A large file is hashed again only when it has been written to, or another has taken its name."""
    try:
        status, changed = path.stat(), system.change_time(path)
    except OSError as error:
        raise StillshapeError(f"Cannot read {path}: {error.strerror}.") from None
    if status.st_size <= _ALWAYS_HASHED_BYTES:
        return sha256_of(path)
    key = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, changed]
    if (digest := cache.recall(key)) is None:
        cache.remember(key, digest := sha256_of(path))
    return digest


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
