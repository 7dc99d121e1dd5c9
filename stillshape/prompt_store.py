"""The files of the cache on disk: private, checksummed, bounded in size, and written by a thread of their own.

There is no index, so several processes can share the folder, and a kill leaves nothing to repair.
"""

import contextlib
import os
import re
import shutil
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stillshape.cache import cache_root
from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.privacy import OWNER_ONLY

_NAME = re.compile(r"[0-9a-f]{64}(\.\w+\.partial)?")
_MOST_WAITING_BYTES = 1 << 28
_LEFT_FREE_BYTES = 1 << 29  # on the disk, for other programs
_ABANDONED_SECONDS = 600  # after which a partial file is a killed writer's
_SLACK = 16  # the folder is looked over, and trimmed by this part of its limit, whenever that much has been written


def prompts_folder() -> Path:
    return cache_root() / "prompts"


def stored_files(folder: Path) -> dict[Path, os.stat_result]:
    """Nobody else's files are listed, so none is ever removed."""
    found = {}
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in (entry for entry in entries if _NAME.fullmatch(entry.name)):
            with contextlib.suppress(OSError):  # another process has just removed it
                found[Path(entry)] = entry.stat(follow_symlinks=False)
    return found


class PromptStore:
    """A file's date says when it was last of use, and the oldest go first."""

    def __init__(self, most_bytes: int) -> None:
        self._folder, self._most_bytes = prompts_folder(), most_bytes
        try:
            cache_root().mkdir(OWNER_ONLY, parents=True, exist_ok=True)
            self._folder.mkdir(OWNER_ONLY, exist_ok=True)
            self._folder.chmod(OWNER_ONLY)
        except OSError as error:
            raise StillshapeError(
                f"Cannot keep prompts in {self._folder}: {error.strerror}. STILLSHAPE_CACHE moves this cache."
            ) from None
        self._waiting: dict[str, int] = {}  # the size of each file that has yet to be written
        self._lock = threading.Lock()
        self._room = 0  # bytes that may be written before the folder is looked over again
        self._is_failing = False
        self._writer = ThreadPoolExecutor(1, "stillshape-disk")
        self._writer.submit(self._trim, 0)

    def has(self, name: str) -> bool:
        return os.path.exists(self._folder / name)

    def wants(self, name: str) -> bool:
        return name not in self._waiting and not self.has(name)

    def read(self, name: str, size: int) -> memoryview | None:
        """None unless it is whole and is what was written under this name. Any other is dropped."""
        path = self._folder / name
        with contextlib.suppress(OSError):
            with path.open("rb") as file:
                checksum, content = file.read(4), memoryview(file.read(size + 1))
            if len(content) == size and checksum == _checksum(name, content):
                return content
        with contextlib.suppress(OSError):
            path.unlink()
        return None

    def offer(self, name: str, used_at: float, make: Callable[[], bytes]) -> bool:
        """False, at once, if the disk has fallen too far behind."""
        with self._lock:
            if sum(self._waiting.values()) >= _MOST_WAITING_BYTES:
                return False
            self._waiting[name] = len(content := make())
        self._writer.submit(self._write, name, content, used_at)
        return True

    def renew(self, dates: Sequence[tuple[str, float]]) -> None:
        def set_dates() -> None:
            for name, used_at in dates:
                with contextlib.suppress(OSError):
                    os.utime(self._folder / name, (used_at, used_at))

        self._writer.submit(set_dates)

    def close(self) -> None:
        """What is waiting is written first."""
        self._writer.shutdown()

    def _write(self, name: str, content: bytes, used_at: float) -> None:
        partial = None
        try:
            if len(content) + 4 > self._most_bytes:
                return
            if len(content) + 4 > self._room:
                self._trim(len(content) + 4)
            self._folder.mkdir(OWNER_ONLY, exist_ok=True)
            if shutil.disk_usage(self._folder).free < len(content) + _LEFT_FREE_BYTES:
                raise OSError(0, "the disk is nearly full")
            descriptor, partial = tempfile.mkstemp(".partial", f"{name}.", self._folder)
            with open(descriptor, "wb") as file:
                file.writelines([_checksum(name, content), content])
            os.utime(partial, (used_at, used_at))
            os.replace(partial, self._folder / name)
            self._room, self._is_failing = self._room - len(content) - 4, False
        except OSError as error:
            if partial:
                with contextlib.suppress(OSError):
                    os.unlink(partial)
            if not self._is_failing:
                notice(f"prompts are not being kept in {self._folder} for now: {error.strerror}")
            self._is_failing = True
        finally:
            with self._lock:
                self._waiting.pop(name, None)

    def _trim(self, wanted: int) -> None:
        files, self._room = stored_files(self._folder), max(wanted, self._most_bytes // _SLACK)
        excess = sum(status.st_size for status in files.values()) + self._room - self._most_bytes
        for path, status in sorted(files.items(), key=lambda item: item[1].st_mtime):
            if excess > 0 or (path.suffix and status.st_ctime < time.time() - _ABANDONED_SECONDS):
                with contextlib.suppress(OSError):
                    path.unlink()
                excess -= status.st_size


def _checksum(name: str, content: bytes | memoryview) -> bytes:
    return zlib.crc32(content, zlib.crc32(name.encode())).to_bytes(4)
