"""Making a model folder appear whole or not at all."""

import contextlib
import ctypes
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from stillshape.errors import StillshapeError
from stillshape.folder import is_model_folder, list_files, open_folder

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def publishing(destination: Path) -> Iterator[Path]:
    """An empty folder to fill, which then moves to `destination` in one step.

    An earlier export there is replaced, provided that the folder holds nothing else.
    """
    with _turn_to_write(destination := destination.resolve()), _staging(destination) as staging:
        yield staging


def publish_once(destination: Path, write: Callable[[Path], None], remedy: str) -> None:
    """A writer that finds the work done when its turn comes does nothing."""
    with _turn_to_write(destination := destination.resolve(), remedy):
        if not destination.exists():
            with _staging(destination) as staging:
                write(staging)


@contextlib.contextmanager
def _turn_to_write(destination: Path, remedy: str = "") -> Iterator[None]:
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with locked(destination.with_name(f".{destination.name}.lock")):
            yield
    except OSError as error:
        raise StillshapeError(f"Cannot write {destination}: {error.strerror or error}.{remedy}") from error


@contextlib.contextmanager
def _staging(destination: Path) -> Iterator[Path]:
    _check_replaceable(destination)
    staging = destination.with_name(f".{destination.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)  # left by a writer that was killed
    staging.mkdir()
    try:
        yield staging
        _flush(staging)
        _check_replaceable(destination)
        _move_into_place(staging, destination)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    while True:
        with path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.fstat(file.fileno()).st_nlink == 0:
                continue  # the last holder removed this file, so holding it excludes nobody
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if a forked child shares the descriptor
            return


def _check_replaceable(destination: Path) -> None:
    if not destination.exists():
        return
    if not destination.is_dir():
        raise StillshapeError(f"{destination} is a file. Give a new or empty folder.")
    ours = open_folder(destination).manifest.files if is_model_folder(destination) else []
    foreign = sorted(set(list_files(destination)) - set(ours))
    if foreign:
        raise StillshapeError(
            f"{destination} holds files that Stillshape did not write ({', '.join(foreign[:3])}). "
            "Nothing was changed. Give a new or empty folder."
        )


def _flush(folder: Path) -> None:
    """A power cut after the rename must not leave empty files under the final name."""
    for name in list_files(folder):
        with (folder / name).open("rb") as file:
            os.fsync(file.fileno())


def _move_into_place(staging: Path, destination: Path) -> None:
    """Afterwards `staging` is gone or holds the replaced export."""
    if not destination.exists():
        staging.rename(destination)
        return
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_AT_FDCWD, bytes(staging), _AT_FDCWD, bytes(destination), _RENAME_EXCHANGE) == 0:
        return
    # No atomic exchange here: for a moment the folder is absent, but it is never half-written.
    replaced = destination.with_name(f".{destination.name}.replaced")
    shutil.rmtree(replaced, ignore_errors=True)
    destination.rename(replaced)
    staging.rename(destination)
    replaced.rename(staging)
