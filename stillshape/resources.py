"""The cores and memory that this process may really use, container limits included."""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from pathlib import Path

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
    """Physical cores within the affinity mask and the CPU quota. More threads than that only wait for each other."""
    if asked := _ASKED_THREADS.get():
        return asked
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    limits = [len({_read(root / topology.format(cpu)) or cpu for cpu in allowed})]
    for group in _control_groups(root, "cpu"):
        quota = _read(group / "cpu.max").split() or [
            _read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if len(quota) == 2 and all(part.isdigit() and int(part) for part in quota):
            limits.append(int(quota[0]) // int(quota[1]))
    return max(min(limits), 1)


def usable_memory(root: Path = _ROOT) -> int:
    """Bytes: the machine's memory, or the container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups(root, "memory"):
        # Past memory.high a process is not killed, but it is slowed almost to a halt.
        found = (_read(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
        limits += [int(limit) for limit in found if limit.isdigit()]
    return min(limits)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, in cgroup version 1 or 2. Any of them may hold the limit."""
    base = root / "sys/fs/cgroup"
    # Version 1 mounts controllers under their joined names, in either order.
    mounts = [mount for mount in base.glob(f"*{controller}*") if controller in mount.name.split(",")]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for mount in mounts if controllers else [base]:
                yield from (mount / ancestor for ancestor in (group, *group.parents))


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
