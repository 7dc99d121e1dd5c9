import os

import numpy
import pytest
import threadpoolctl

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
