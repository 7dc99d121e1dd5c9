"""Making a model folder appear whole or not at all, at no loss of what was there."""

import contextlib
import itertools
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from stillshape import edits, system
from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.folder import ModelFolder, is_model_folder, list_files, open_folder
from stillshape.privacy import OWNER_ONLY, restrict, restrict_one, shared_permissions

_IN_USE = "is in use, and Windows cannot replace an open model."


@contextlib.contextmanager
def publishing(destination: Path, sources: Iterable[Path]) -> Iterator[Path]:
    """An empty folder to write a model into, which then moves to `destination` in one step.

    An earlier export there is replaced, provided that nothing in it was added or edited. The result is readable only
    by those who can read both `sources` and what it replaces.
    """
    sources = list(sources)
    with _turn_to_write(destination := destination.resolve()):
        if _replaceable_export(destination) and held_files(destination):
            raise StillshapeError(
                f"{destination} {_IN_USE} Nothing was changed. Stop that program, or give a new folder."
            )
        # Windows has no mode to widen afterwards. There a copy of a local model stays private.
        is_private = bool(sources) or not system.IS_WINDOWS
        with _staging(destination, is_private=is_private) as (staging, usual_mode):
            yield staging
            if earlier := _replaceable_export(destination):  # again, since the export took time
                _keep_what_may_be_edited(earlier, open_folder(staging))
            replaced = [destination, *(destination / name for name in list_files(destination))]
            allowed = shared_permissions([*sources, *replaced], staging.stat().st_gid)
            restrict(staging, allowed)
            with contextlib.suppress(OSError):  # a file system may have no permissions
                staging.chmod(usual_mode & (allowed | stat.S_ISGID))


def publish_once(destination: Path, write: Callable[[Path], None], remedy: str) -> None:
    """For its owner alone. A writer that finds the work done when its turn comes does nothing."""
    with _turn_to_write(destination := destination.resolve(), remedy):
        if not destination.exists():
            with _staging(destination, is_private=True) as (staging, _):
                write(staging)
                restrict(staging, OWNER_ONLY)


def locked(subject: Path, *, wait: bool = True) -> contextlib.AbstractContextManager[None]:
    """Waits until no other process holds the lock on this path, which need not exist."""
    return system.lock_file(_beside(subject, "lock"), wait=wait)


def held_files(folder: Path) -> list[str]:
    """On Windows, those that a running model has open. They keep the folder from being replaced or deleted."""
    return [name for name in list_files(folder) if system.is_held_open(folder / name)]


def _beside(destination: Path, role: str) -> Path:
    """What has this name is deleted unasked, so it must be one that no user or other tool would choose."""
    return destination.with_name(f".{destination.name}.stillshape-{role}")


@contextlib.contextmanager
def _turn_to_write(destination: Path, remedy: str = "") -> Iterator[None]:
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with locked(destination):
            yield
    except OSError as error:
        raise StillshapeError(f"Cannot write {destination}: {error.strerror or error}.{remedy}") from error


@contextlib.contextmanager
def _staging(destination: Path, *, is_private: bool) -> Iterator[tuple[Path, int]]:
    """A folder that only its owner can enter, and the mode that a new folder gets there."""
    staging = _beside(destination, "partial")
    shutil.rmtree(staging, ignore_errors=True)  # left by a writer that was killed
    if system.IS_WINDOWS and is_private:
        system.make_private_folder(staging)
    else:
        staging.mkdir()
    try:
        usual_mode = stat.S_IMODE(staging.stat().st_mode)
        restrict_one(staging, OWNER_ONLY)
        yield staging, usual_mode
        _flush(staging)
        _move_into_place(staging, destination)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _replaceable_export(destination: Path) -> ModelFolder | None:
    """None if there is nothing to replace. A folder that holds a user's work is refused."""
    if not destination.exists():
        return None
    if not destination.is_dir():
        raise StillshapeError(f"{destination} is a file. Give a new or empty folder.")
    try:
        earlier = open_folder(destination) if is_model_folder(destination) else None
    except StillshapeError as error:
        raise StillshapeError(
            f"{destination} cannot be replaced, since its manifest does not tell which files are Stillshape's. "
            f"Delete it, or give a new folder. ({error})"
        ) from None
    if added := edits.added_files(earlier) if earlier else list_files(destination):
        raise StillshapeError(
            f"{destination} holds files that Stillshape did not write ({', '.join(added[:3])}). "
            "Nothing was changed. Give a new or empty folder."
        )
    if earlier and (edited := edits.edited_files(earlier)):
        raise StillshapeError(
            f"{destination} holds files that were edited after the export ({', '.join(edited)}). Nothing was changed. "
            "Give a new folder, or copy out what you want to keep and delete this one."
        )
    return earlier


def _keep_what_may_be_edited(earlier: ModelFolder, new: ModelFolder) -> None:
    if names := edits.possibly_edited_files(earlier, new):
        kept = edits.set_aside(earlier.path, names, earlier.path.with_name(f"{earlier.path.name}.kept"))
        notice(f"the earlier export's {', '.join(names)} may have been edited, so a copy is in {kept}")


def _flush(folder: Path) -> None:
    """A power cut after the rename must not leave empty files under the final name."""
    for name in list_files(folder):
        system.flush_file(folder / name)


def _move_into_place(staging: Path, destination: Path) -> None:
    """Afterwards `staging` is gone or holds the replaced export."""
    if not destination.exists():
        system.rename(staging, destination)
        return
    if system.exchange(staging, destination):
        return
    # No atomic exchange here: for a moment the folder is absent, but it is never half-written.
    replaced = _beside(destination, "replaced")
    shutil.rmtree(replaced, ignore_errors=True)
    try:
        system.rename(destination, replaced)
    except PermissionError:  # it was opened while the export ran
        names = (f"{destination.name}.new{number or ''}" for number in itertools.count())
        system.rename(staging, kept := next(path for path in map(destination.with_name, names) if not path.exists()))
        raise StillshapeError(f"{destination} {_IN_USE} The new export is in {kept}.") from None
    try:
        system.rename(staging, destination)
    except OSError:
        system.rename(replaced, destination)
        raise
    system.rename(replaced, staging)
