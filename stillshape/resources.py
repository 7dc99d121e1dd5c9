"""The cores and memory that this process may really use, container limits included."""

import contextlib
import contextvars
from collections.abc import Iterator
from pathlib import Path

from stillshape import system
from stillshape.cores import fast_cores, read_setting
from stillshape.errors import StillshapeError, check_integer

_ROOT = Path("/")
_MOST_THREADS = 1024
_ASKED_THREADS: contextvars.ContextVar[int | None] = contextvars.ContextVar("threads", default=None)


def check_threads(threads: object) -> int:
    if (count := check_integer("num_threads", threads)) > _MOST_THREADS:
        raise StillshapeError(f"num_threads {count} is past the limit of {_MOST_THREADS}.")
    return count


@contextlib.contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    """For a tool's whole run: numpy, and all that asks for `usable_cores`, take this many."""
    import threadpoolctl

    count = None if threads is None else check_threads(threads)
    earlier = _ASKED_THREADS.set(count or _ASKED_THREADS.get())
    try:
        with threadpoolctl.threadpool_limits(count):
            yield
    finally:
        _ASKED_THREADS.reset(earlier)


def usable_cores(root: Path = _ROOT) -> int:
    """Fast physical cores, within the affinity mask and the CPU quota. More threads only wait for each other."""
    if asked := _ASKED_THREADS.get():
        return asked
    limits = [fast_cores(root)]
    for group in _control_groups(root, "cpu"):
        quota = read_setting(group / "cpu.max").split() or [
            read_setting(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if len(quota) == 2 and all(part.isdigit() and int(part) for part in quota):
            limits.append(int(quota[0]) // int(quota[1]))
    return max(min(limits), 1)


def usable_memory(root: Path = _ROOT) -> int:
    """Bytes: the machine's memory, or the container's limit if that is lower."""
    limits = [system.physical_memory()]
    for group in _control_groups(root, "memory"):
        # Past memory.high a process is not killed, but it is slowed almost to a halt.
        found = (read_setting(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
        limits += [int(limit) for limit in found if limit.isdigit()]
    return min(limits)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, in cgroup version 1 or 2. Any of them may hold the limit."""
    base = root / "sys/fs/cgroup"
    # Version 1 mounts controllers under their joined names, in either order.
    mounts = [mount for mount in base.glob(f"*{controller}*") if controller in mount.name.split(",")]
    for line in read_setting(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for mount in mounts if controllers else [base]:
                yield from (mount / ancestor for ancestor in (group, *group.parents))
