"""What a calibration has finished, kept on disk so that the same command takes it up after an interruption."""

import contextlib
import hashlib
import json
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stillshape.arrays import Array
from stillshape.cache import CONVERTER_REVISION
from stillshape.console import notice


class Progress:
    """Named sets of arrays. Each is whole or absent."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __contains__(self, name: str) -> bool:
        """False if it is damaged, as it may be after a power cut."""
        try:
            with zipfile.ZipFile(self.folder / f"{name}.npz") as file:
                return file.testzip() is None
        except (OSError, zipfile.BadZipFile, EOFError):
            return False

    def load(self, name: str) -> dict[str, Array]:
        with np.load(self.folder / f"{name}.npz") as file:
            return dict(file)

    def save(self, name: str, arrays: Mapping[str, Any]) -> None:
        """Those that are None are left out."""
        self.folder.mkdir(parents=True, exist_ok=True)
        np.savez(partial := self.folder / "partial.npz", **{key: a for key, a in arrays.items() if a is not None})
        partial.replace(self.folder / f"{name}.npz")


@contextlib.contextmanager
def keeping_progress(destination: Path, key: object) -> Iterator[Progress]:
    """Beside a folder that the caller has the turn to write. `key` is JSON-like: all that the result depends on."""
    home = destination.with_name(f".{destination.name}.progress")
    folder = home / hashlib.sha256(json.dumps([CONVERTER_REVISION, key]).encode()).hexdigest()[:20]
    if not folder.exists():
        shutil.rmtree(home, ignore_errors=True)
    try:
        yield Progress(folder)
    except BaseException:
        if any(folder.glob("*.npz")):
            notice(f"the work so far is kept in {home}, and the same command resumes it")
        else:
            shutil.rmtree(home, ignore_errors=True)
        raise
    shutil.rmtree(home, ignore_errors=True)
