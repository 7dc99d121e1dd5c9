"""Counting the fast physical cores. Each stage of a step waits for its slowest thread, so slow cores are left out."""

import contextlib
import ctypes
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

_FAST_SHARE = 0.6  # of the best core's capacity. Arm's middle cores have more, and its little ones less


def fast_cores(root: Path) -> int:
    """Among those that this process may run on."""
    if sys.platform == "win32":
        return count_windows_cores(*_windows_records())
    if sys.platform == "darwin":
        return _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu") or 1
    return count_linux_cores(root, os.sched_getaffinity(0))


def count_linux_cores(root: Path, allowed: set[int]) -> int:
    def about(cpu: int, name: str) -> str:
        return read_setting(root / f"sys/devices/system/cpu/cpu{cpu}/{name}")

    allowed = allowed & set(_listed(read_setting(root / "sys/devices/cpu_core/cpus"))) or allowed  # Intel's fast ones
    capacities = {cpu: int(about(cpu, "cpu_capacity") or 0) for cpu in allowed}
    fast = [cpu for cpu in allowed if capacities[cpu] >= _FAST_SHARE * max(capacities.values())]
    return len({about(cpu, "topology/thread_siblings_list") or cpu for cpu in fast})


def count_windows_cores(records: bytes, allowed: int) -> int:
    """From a SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for each core, and the process's affinity mask, which may be 0."""
    classes, at = [], 0
    while at < len(records):
        size, efficiency_class, threads = struct.unpack_from("<4xIxB22xQ", records, at)
        classes += [efficiency_class] if threads & allowed or not allowed else []
        at += size
    return classes.count(max(classes)) if classes else 1  # the highest class is the fastest


def read_setting(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""


def _listed(text: str) -> Iterator[int]:
    """As in 0-7,16."""
    for part in filter(None, text.split(",")):
        first, _, last = part.partition("-")
        yield from range(int(first), int(last or first) + 1)


def _sysctl(name: str) -> int:
    value, size = ctypes.c_int32(0), ctypes.c_size_t(4)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


if sys.platform == "win32":

    def _windows_records() -> tuple[bytes, int]:
        kernel, size = ctypes.windll.kernel32, ctypes.c_uint32(0)
        kernel.GetLogicalProcessorInformationEx(0, None, ctypes.byref(size))  # 0 asks for cores
        records, own, everyone = ctypes.create_string_buffer(size.value), ctypes.c_uint64(0), ctypes.c_uint64(0)
        if not kernel.GetLogicalProcessorInformationEx(0, records, ctypes.byref(size)):
            raise ctypes.WinError()
        kernel.GetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.byref(own), ctypes.byref(everyone))
        return records.raw, 0 if own.value == everyone.value else own.value
