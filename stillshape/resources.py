"""The cores and memory that this process may really use, container limits included."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores within the affinity mask and the CPU quota. More threads than that only wait for each other."""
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
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            limits.append(int(limit))
    return min(limits)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, in cgroup version 1 or 2. Any of them may hold the limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for ancestor in group, *group.parents:
                yield root / "sys/fs/cgroup" / controllers / ancestor


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
