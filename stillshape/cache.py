"""The cache of converted models: where it is, how entries are named, and how it is emptied."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from stillshape.errors import StillshapeError
from stillshape.folder import FORMAT_VERSION
from stillshape.publishing import publish

# Raise this when a converter's output is corrected or improved, so that old conversions are not served.
CONVERTER_REVISION = 1

_ENTRY_NAME = re.compile(r"\.?.+-[0-9a-f]{20}(\.partial)?")
_NOTE_NAME = re.compile(r"[0-9a-f]{20}")


def cache_root() -> Path:
    if chosen := os.environ.get("STILLSHAPE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "stillshape"


def entry_path(label: str, key: object) -> Path:
    """The folder for a JSON-like `key`. The label only makes its name readable."""
    readable = re.sub(r"[^\w.]+", "-", label, flags=re.ASCII).strip("-.")[-80:] or "model"
    return cache_root() / "models" / f"{readable}-{_digest([FORMAT_VERSION, CONVERTER_REVISION, key])}"


def cached(label: str, key: object, write: Callable[[Path], None]) -> Path:
    """The entry for `key`, which `write` makes if nobody has yet."""
    path = entry_path(label, key)
    if not path.exists():
        publish(path, write, keep_existing=True, remedy=" STILLSHAPE_CACHE moves this cache.")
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


def clear() -> None:
    try:
        for path in entries():
            # Renamed first, so that an interrupted removal leaves nothing that looks like a model.
            doomed = path.with_name(f".removed{path.name}")
            shutil.rmtree(path.rename(doomed))
        for path in (cache_root() / "notes").glob("*"):
            if _NOTE_NAME.fullmatch(path.name):
                path.unlink()
    except OSError as error:
        raise StillshapeError(f"Cannot clear {cache_root()}: {error.strerror}.") from error


def _digest(key: object) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:20]
