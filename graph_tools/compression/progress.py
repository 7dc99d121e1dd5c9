"""What a calibration has finished, kept on disk so that the same command takes it up after an interruption."""

import contextlib
import hashlib
import json
import re
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stillshape.arrays import Array
from stillshape.cache import CONVERTER_REVISION
from stillshape.console import notice
from stillshape.privacy import OWNER_ONLY

_FOLDER_NAME = re.compile(r"[0-9a-f]{20}")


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
        np.savez(partial := self.folder / "partial.npz", **{key: a for key, a in arrays.items() if a is not None})
        partial.replace(self.folder / f"{name}.npz")


@contextlib.contextmanager
def keeping_progress(destination: Path, key: object) -> Iterator[Progress]:
    """Beside a folder that the caller has the turn to write. `key` is JSON-like: all that the result depends on.

    The work for other keys stays until an export succeeds, so that a mistyped option does not cost it.
    """
    home = destination.with_name(f".{destination.name}.progress")
    folder = home / hashlib.sha256(json.dumps([CONVERTER_REVISION, key]).encode()).hexdigest()[:20]
    folder.mkdir(OWNER_ONLY, parents=True, exist_ok=True)  # it holds the model's weights
    try:
        yield Progress(folder)
    except BaseException:
        if any(folder.glob("*.npz")):
            notice(f"the work so far is kept in {home}, and the same command resumes it")
        else:
            _remove(home, [folder])
        raise
    _remove(home, [path for path in home.iterdir() if _FOLDER_NAME.fullmatch(path.name)])


def _remove(home: Path, folders: list[Path]) -> None:
    """`home` goes too, unless it holds anything else."""
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        home.rmdir()
