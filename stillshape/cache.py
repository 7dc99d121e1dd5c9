"""The cache of converted models: where it is, how entries are named, and how it is emptied."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from stillshape.errors import StillshapeError
from stillshape.folder import FORMAT_VERSION, PRECISIONS
from stillshape.publishing import publish_once

# Raise this when a converter's output is corrected or improved, so that old conversions are not served.
CONVERTER_REVISION = 4

_ENTRY_NAME = re.compile(r"\.?(?P<label>.+)-[0-9a-f]{20}(\.partial)?")
_LABEL_ENDINGS = (*PRECISIONS, "kept", "static", "graph", "compiled", "copy")  # after the model's name
_NOTE_NAME = re.compile(r"[0-9a-f]{20}")


def cache_root() -> Path:
    if chosen := os.environ.get("STILLSHAPE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "stillshape"


def entry_path(label: str, key: object) -> Path:
    """The folder for a JSON-like `key`. The label only makes its name readable."""
    return cache_root() / "models" / f"{_readable(label)}-{_digest([FORMAT_VERSION, CONVERTER_REVISION, key])}"


def cached(label: str, key: object, write: Callable[[Path], None]) -> Path:
    """The entry for `key`, which `write` makes if nobody has yet."""
    path = entry_path(label, key)
    if not path.exists():
        publish_once(path, write, remedy=" STILLSHAPE_CACHE moves this cache.")
    return path


def recall(key: object) -> str | None:
    """A small note, such as a large file's hash. Losing one costs only time."""
    with contextlib.suppress(OSError, ValueError):
        return (cache_root() / "notes" / _digest(key)).read_text(encoding="ascii") or None
    return None


def remember(key: object, value: str) -> None:
    notes = cache_root() / "notes"
    with contextlib.suppress(OSError):
        notes.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=notes, delete=False, encoding="ascii") as file:
            file.write(value)
        os.replace(file.name, notes / _digest(key))


def entries() -> list[Path]:
    """Every entry, and what killed conversions left. Files of others are never listed, wherever the cache is."""
    found = (cache_root() / "models").glob("*")
    return sorted(path for path in found if path.is_dir() and _ENTRY_NAME.fullmatch(path.name))


def entries_of(name: str) -> list[Path]:
    """The entry that is listed under this name, or all that were made from the model of this name."""
    labels = {_readable(f"{name}-{ending}") for ending in _LABEL_ENDINGS}
    return [path for path in entries() if path.name == name or _ENTRY_NAME.sub(r"\g<label>", path.name) in labels]


def remove(paths: Iterable[Path]) -> None:
    with _explained():
        for path in paths:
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


def _readable(label: str) -> str:
    return re.sub(r"[^\w.]+", "-", label, flags=re.ASCII).strip("-.")[-80:] or "model"


def _digest(key: object) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:20]
