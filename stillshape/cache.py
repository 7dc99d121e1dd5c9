"""The cache of converted models: where it is, how entries are named, and how it is emptied.

Each entry and note is for its owner alone, since a source may be private.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from stillshape import edits, system
from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.folder import FORMAT_VERSION, PRECISIONS, is_model_folder, open_folder
from stillshape.privacy import OWNER_ONLY, restrict, restrict_one
from stillshape.publishing import held_files, publish_once

# Raise this when a converter's output is corrected or improved, so that old conversions are not served.
CONVERTER_REVISION = 6
_FIRST_VERSIONS = 5, 4  # of the format and the converter, in release 0.1

_ENTRY_NAME = re.compile(r"\.?(?P<label>.+)-[0-9a-f]{20}(\.(stillshape-)?partial)?")
_LABEL_ENDINGS = (*PRECISIONS, "kept", "static", "graph", "compiled", "copy")  # after the model's name
_NOTE_NAME = re.compile(r"[0-9a-f]{20}")
_REMEDY = " STILLSHAPE_CACHE moves this cache."


def cache_root() -> Path:
    if chosen := os.environ.get("STILLSHAPE_CACHE"):
        return Path(chosen).expanduser()
    return system.default_cache()


def cached(label: str, key: object, write: Callable[[Path], None]) -> Path:
    """The entry for a JSON-like `key`, which `write` makes if nobody has yet. The label makes its name readable."""
    path = _entry_path(label, key)
    if not os.path.exists(path):
        publish_once(path, write, _REMEDY)
        _report_edits_left_behind(path)
    elif not os.access(path, os.R_OK | os.X_OK):
        raise StillshapeError(f"{path} is another user's, and a cache is not shared between users.{_REMEDY}")
    if os.path.exists(first := path.with_name(_entry_name(label, key, _FIRST_VERSIONS))):
        remember(["first release", path.name], first.name)
    return path


def first_release_entry(entry: Path) -> Path | None:
    """What release 0.1 made of the same source with the same options, if this is an entry and that is still there."""
    name = recall(["first release", entry.name])
    return entry.with_name(name) if name and is_model_folder(entry.with_name(name)) else None


def open_entry(label: str, key: object) -> Path:
    """An entry that another library fills as it goes."""
    (path := _entry_path(label, key)).mkdir(OWNER_ONLY, exist_ok=True)
    return path


def _entry_path(label: str, key: object) -> Path:
    with contextlib.suppress(OSError):  # a writer reports it
        _make_folder("models")
    _close_to_others()
    return cache_root() / "models" / _entry_name(label, key, (FORMAT_VERSION, CONVERTER_REVISION))


def _entry_name(label: str, key: object, versions: tuple[int, int]) -> str:
    return f"{_readable(label)}-{_digest([*versions, key])}"


def _make_folder(name: str) -> Path:
    """Folders that exist keep their mode, since STILLSHAPE_CACHE may name one of the user's own."""
    system.make_private_folder(cache_root())
    system.make_private_folder(folder := cache_root() / name)
    return folder


def _close_to_others() -> None:
    """Release 0.1 left its entries open to everyone."""
    if system.IS_WINDOWS:
        return
    if not os.environ.get("STILLSHAPE_CACHE"):
        restrict_one(cache_root(), OWNER_ONLY)
    for entry in entries():
        with contextlib.suppress(OSError):  # another process may be moving it
            if not entry.is_symlink() and entry.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
                restrict(entry, OWNER_ONLY)


def recall(key: object) -> str | None:
    """A small note, such as a large file's hash. Losing one costs only time."""
    with contextlib.suppress(OSError, ValueError):
        return (cache_root() / "notes" / _digest(key)).read_text(encoding="ascii") or None
    return None


def remember(key: object, value: str) -> None:
    with contextlib.suppress(OSError):
        notes = _make_folder("notes")
        with tempfile.NamedTemporaryFile("w", dir=notes, delete=False, encoding="ascii") as file:
            file.write(value)
        os.replace(file.name, notes / _digest(key))


def entries() -> list[Path]:
    """Every entry, and what killed conversions left. Files of others are never listed, wherever the cache is."""
    with contextlib.suppress(OSError):
        found = (cache_root() / "models").iterdir()
        return sorted(path for path in found if _ENTRY_NAME.fullmatch(path.name) and path.is_dir())
    return []


def entries_of(name: str) -> list[Path]:
    """The entry that is listed under this name, or all that were made from the model of this name."""
    labels = {_readable(f"{name}-{ending}") for ending in _LABEL_ENDINGS}
    return [path for path in entries() if path.name == name or _label(path) in labels]


def remove(paths: Iterable[Path]) -> None:
    """What a user has edited or added in an entry cannot be made again, so it is kept."""
    with _explained():
        for path in paths:
            if held_files(path):
                notice(f"{path.name} is in use, so it stays")
                continue
            if names := _edited_files(path):
                kept = edits.set_aside(path, names, _make_folder("kept") / path.name)
                notice(f"{', '.join(names)} changed after the conversion, so a copy is in {kept}")
            # Renamed first, so that an interrupted removal leaves nothing that looks like a model.
            shutil.rmtree(path.rename(path.with_name(f".removed{path.name}")))


def clear() -> None:
    remove(entries())
    with _explained():
        for path in (cache_root() / "notes").glob("*"):
            if _NOTE_NAME.fullmatch(path.name):
                path.unlink()


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StillshapeError(f"Cannot clear {cache_root()}: {error.strerror}.") from error


def _report_edits_left_behind(new: Path) -> None:
    """A changed source or a new release makes a new entry, and the one that the user edited is no longer used."""
    for other in entries():
        with contextlib.suppress(OSError):  # another process may be removing it
            if other != new and _label(other) == _label(new) and (names := _edited_files(other)):
                notice(f"your changes to {', '.join(names)} in {other} are not in the new conversion, {new}")


def _edited_files(entry: Path) -> list[str]:
    if entry.name.startswith(".") or not os.access(entry, os.R_OK | os.X_OK) or not is_model_folder(entry):
        return []
    try:
        return edits.files_changed_in_place(open_folder(entry))
    except StillshapeError:  # an edit may have broken the manifest, and then only the weights are surely ours
        return edits.files_besides_weights(entry)


def _label(entry: Path) -> str:
    return _ENTRY_NAME.sub(r"\g<label>", entry.name)


def _readable(label: str) -> str:
    return re.sub(r"[^\w.]+", "-", label, flags=re.ASCII).strip("-.")[-80:] or "model"


def _digest(key: object) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:20]
