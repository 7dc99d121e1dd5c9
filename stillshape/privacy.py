"""Who may read what Stillshape writes. A conversion holds the model, so it is no more open than its source."""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from stillshape import system

OWNER_ONLY = stat.S_IRWXU
_EVERYONE = stat.S_IRWXU | stat.S_IRWXG | stat.S_IRWXO


def shared_permissions(paths: Iterable[Path], group: int) -> int:
    """The permission bits that a copy of all these may have, if it belongs to this group."""
    allowed = _EVERYONE
    for status in (path.stat() for path in paths if path.exists()):
        needed = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
        if not status.st_mode & needed:
            group_reads = status.st_gid == group and status.st_mode & needed << 3
            allowed &= stat.S_IRWXU | stat.S_IRWXG if group_reads else OWNER_ONLY
    return allowed


def restrict(folder: Path, allowed: int) -> None:
    """Takes all other permissions from a folder and from what it holds. Links are not followed."""
    for path in folder, *folder.rglob("*"):
        restrict_one(path, allowed)


def restrict_one(path: Path, allowed: int) -> None:
    if system.IS_WINDOWS:  # a folder is private there from the moment that it is made
        return
    with contextlib.suppress(OSError):  # another user's, or on a file system that has no permissions
        mode = path.lstat().st_mode
        if mode & _EVERYONE & ~allowed and not stat.S_ISLNK(mode):
            os.chmod(path, stat.S_IMODE(mode) & ~(_EVERYONE & ~allowed))
