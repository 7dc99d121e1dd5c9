"""All that Windows, macOS and Linux do differently, apart from counting cores, which cores.py does."""

import contextlib
import ctypes
import mmap
import os
import socket
import stat
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from stillshape.errors import StillshapeError

IS_WINDOWS = sys.platform == "win32"
KERNELS_FILE = "stillshape_kernels.dll" if IS_WINDOWS else "libstillshape_kernels.so"

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_RETRY_SECONDS = 0.05, 0.2, 0.5, 1.5
_SHARING_VIOLATION = 32


def require_linux(feature: str) -> None:
    if sys.platform != "linux":
        raise StillshapeError(f"{feature} needs Linux. On Windows, it runs under WSL.")


def default_cache() -> Path:
    """Where the system keeps caches, unless the Linux place, which release 0.1 used everywhere, has one already."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "stillshape"
    if sys.platform == "linux" or os.path.isdir(usual):
        return usual
    import platformdirs

    return platformdirs.user_cache_path("stillshape", appauthor=False)


def make_private_folder(path: Path) -> None:
    """On Windows, what is then made in it is its owner's alone too. A folder that exists stays as it is."""
    if IS_WINDOWS and sys.version_info < (3, 12, 4):
        raise StillshapeError("On Windows, Stillshape needs Python 3.12.4 or newer, which can make a folder private.")
    path.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)


def rename(source: Path, target: Path) -> None:
    """Over any file that is there. On Windows a virus scanner may hold a new file for a moment, so this retries."""
    for seconds in _RETRY_SECONDS if IS_WINDOWS else ():
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(seconds)
    os.replace(source, target)


def exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step. False where that cannot be done."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(swap and swap(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)


def physical_memory() -> int:
    if sys.platform == "win32":
        import psutil

        return int(psutil.virtual_memory().total)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


if sys.platform == "win32":
    import _winapi
    import msvcrt

    import filelock

    @contextlib.contextmanager
    def lock_file(path: Path, *, wait: bool = True) -> Iterator[None]:
        try:
            held = filelock.FileLock(path).acquire(blocking=wait)
        except filelock.Timeout:
            raise BlockingIOError from None
        try:
            with held:
                yield
        finally:
            with contextlib.suppress(OSError):  # the next holder has it open
                path.unlink()

    def open_to_read(path: Path) -> int:
        return os.open(path, os.O_RDONLY | os.O_BINARY)

    def read_at(descriptor: int, count: int, offset: int) -> bytes:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, count)

    def flush_file(path: Path) -> None:
        with path.open("r+b") as file:
            os.fsync(file.fileno())

    def is_held_open(path: Path) -> bool:
        """Then neither it nor a folder above it can be renamed or deleted."""
        try:
            _winapi.CloseHandle(_winapi.CreateFile(str(path), _winapi.GENERIC_READ, 0, 0, _winapi.OPEN_EXISTING, 0, 0))
        except OSError as error:
            return error.winerror == _SHARING_VIOLATION
        return False

    def change_time(path: Path) -> int:
        """`st_ctime` is the time of creation here. This is FILE_BASIC_INFO's ChangeTime."""
        times = (ctypes.c_int64 * 5)()
        with path.open("rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            if not ctypes.windll.kernel32.GetFileInformationByHandleEx(handle, 0, times, ctypes.sizeof(times)):
                raise ctypes.WinError()
        return int(times[3])

    def untouched_memory(size: int) -> mmap.mmap:
        return mmap.mmap(-1, size)

    def at_fork(**hooks: Callable[[], object]) -> None:
        """There is no fork."""

    def most_descriptors() -> int | None:
        return None

    def claim_address(listener: socket.socket) -> None:
        """SO_REUSEADDR would let another program take the port over."""
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)

else:
    import fcntl
    import resource

    @contextlib.contextmanager
    def lock_file(path: Path, *, wait: bool = True) -> Iterator[None]:
        """Among processes. The file exists only meanwhile. Unless it is to `wait`, it raises BlockingIOError."""
        while True:
            with path.open("a") as file:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                if os.fstat(file.fileno()).st_nlink == 0:
                    continue  # the last holder removed this file, so holding it excludes nobody
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                    fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if a forked child shares the descriptor
                return

    def open_to_read(path: Path) -> int:
        return os.open(path, os.O_RDONLY)

    def read_at(descriptor: int, count: int, offset: int) -> bytes:
        """By offset, since forked processes share a descriptor's position."""
        return os.pread(descriptor, count, offset)

    def flush_file(path: Path) -> None:
        with path.open("rb") as file:
            os.fsync(file.fileno())

    def is_held_open(path: Path) -> bool:
        """In a way that keeps it from being replaced."""
        return False

    def change_time(path: Path) -> int:
        """It moves with every write, even if the time of modification is put back."""
        return path.stat().st_ctime_ns

    def untouched_memory(size: int) -> mmap.mmap:
        """It costs nothing until it is written, a small page at a time."""
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        return memory

    def at_fork(**hooks: Callable[[], object]) -> None:
        os.register_at_fork(**hooks)

    def most_descriptors() -> int | None:
        allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return None if allowed == resource.RLIM_INFINITY else allowed

    def claim_address(listener: socket.socket) -> None:
        """So that a restart need not wait for the last server's connections to time out."""
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
