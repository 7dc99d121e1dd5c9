import os
import struct
from pathlib import Path

import numpy
import pytest
import threadpoolctl

from stillshape import TextGenerationPipeline
from stillshape.cores import count_windows_cores
from stillshape.resources import usable_cores, usable_memory, using_threads

V1, V2 = "3:cpu,cpuacct:/job\n2:memory:/job\n", "0::/pod/job\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight allowed processors, and a root folder with these files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)

    def build(groups, files):
        for name, content in {"proc/self/cgroup": groups, **{f"sys/{k}": v for k, v in files.items()}}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n".replace("\n\n", "\n"))
        return tmp_path

    return build


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (V2, {"fs/cgroup/pod/job/cpu.max": "max 100000"}, 8),
        (V2, {"fs/cgroup/pod/job/cpu.max": "250000 100000"}, 2),
        (V2, {"fs/cgroup/pod/job/cpu.max": "400000 100000", "fs/cgroup/pod/cpu.max": "50000 100000"}, 1),
        (V2, {"fs/cgroup/cpu.max": "1600000 100000"}, 8),
        (V1, {"fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 300, "fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100}, 3),
        (V1, {"fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1, "fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100}, 8),
        (V1, {"fs/cgroup/cpuacct,cpu/cpu.cfs_quota_us": 300, "fs/cgroup/cpuacct,cpu/cpu.cfs_period_us": 100}, 3),
        (V1, {"fs/cgroup/cpu/job/cpu.cfs_quota_us": 200, "fs/cgroup/cpu/job/cpu.cfs_period_us": 100}, 2),
        (V2, {f"devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}, 4),
        (V2, {"devices/cpu_core/cpus": "0-1,5"}, 3),
        (V2, {"devices/cpu_core/cpus": "8-15"}, 8),  # only slow cores are allowed
        (
            V2,
            {f"devices/system/cpu/cpu{n}/cpu_capacity": each for n, each in enumerate([400] * 4 + [800] * 3 + [1024])},
            4,
        ),
    ],
)
def test_cores_follow_quotas_and_siblings(machine, groups, files, cores):
    assert usable_cores(machine(groups, files)) == cores


@pytest.mark.parametrize(
    ("groups", "name"), [(V2, "pod/memory.max"), (V2, "pod/job/memory.high"), (V1, "memory/job/memory.limit_in_bytes")]
)
def test_memory_follows_the_containers_limit(machine, groups, name):
    assert usable_memory(machine(groups, {f"fs/cgroup/{name}": 12345678})) == 12345678


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_one_allowed_core():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_a_tools_threads_hold_for_numpy_and_for_engines_until_it_ends():
    def counts():
        numpy.ones((2, 2)) @ numpy.ones(2)
        return usable_cores(), {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}

    before = counts()
    with using_threads(1), using_threads(None):
        assert counts() == (1, {1})
    assert counts() == before


@pytest.mark.parametrize(("allowed", "cores"), [(0, 2), (0b000011, 1), (0b110000, 2), (0b110100, 1)])
def test_windows_counts_the_fastest_class_of_cores(allowed, cores):
    """Two fast cores of two threads each, and two slow ones. The layout is that of winnt.h."""
    each = [(1, 1, 0b11), (1, 1, 0b1100), (0, 0, 0b10000), (0, 0, 0b100000)]  # flags, efficiency class, mask
    records = b"".join(struct.pack("<IIBB20xHQH6x", 0, 48, flags, kind, 1, mask, 0) for flags, kind, mask in each)
    assert count_windows_cores(records, allowed) == cores


def test_onnx_runtime_pins_no_thread_when_it_is_given_a_count(tiny):
    """So the system is free to keep our threads on its fast cores, and `taskset` and `numactl` hold."""
    with TextGenerationPipeline(tiny("llama").folder, num_threads=2) as pipe:
        pipe("an old", max_new_tokens=2)
        threads = [int(path.name) for path in Path("/proc/self/task").iterdir()]
        assert len(threads) > 1 and all(os.sched_getaffinity(each) == os.sched_getaffinity(0) for each in threads)
