"""Memory limits and CPU quotas from cgroups and ulimits."""

import math
import subprocess
import sys

import psutil
import pytest

import eigenaxis as ea
from eigenaxis.runtime import limits, threads

GB = 1 << 30


@pytest.fixture
def create_cgroups(tmp_path, monkeypatch):
    """Return a function that writes a fake cgroup tree and this process's membership file."""

    def write_cgroup_files(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(limits, "_CGROUP_MEMBERSHIP_PATH", str(tmp_path / "membership"))
    monkeypatch.setattr(limits, "_CGROUP_ROOT", str(tmp_path))
    caches = limits._read_system_limit, threads._count_cores
    for cache in caches:
        cache.cache_clear()
    yield write_cgroup_files
    for cache in caches:
        cache.cache_clear()


LAYOUTS = {
    "container": ("0::/", {"memory.max": GB, "cpu.max": "50000 100000"}),
    "slurm": (
        "0::/slurm/job_7/step_0",
        {
            "slurm/memory.max": 4 * GB,
            "slurm/job_7/memory.max": GB,
            "slurm/job_7/cpu.max": "50000 100000",
            "slurm/job_7/step_0/memory.max": "max",
            "slurm/job_7/step_0/cpu.max": "max 100000",
            "slurm/job_8/memory.max": 1000,
        },
    ),
    "systemd": (
        "0::/a.slice/b.scope",
        {
            "a.slice/b.scope/memory.max": 2 * GB,
            "a.slice/b.scope/memory.high": GB,
            "a.slice/cpu.max": "5000 10000",
        },
    ),
    "version 1": (
        "5:cpuset:/other\n4:memory:/job/step\n2:cpu,cpuacct:/job\n1:name=systemd:/\n0::/",
        {
            "memory/memory.limit_in_bytes": 9223372036854771712,
            "memory/job/memory.limit_in_bytes": GB,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "cpu/job/cpu.cfs_quota_us": 50000,
            "cpu/job/cpu.cfs_period_us": 100000,
        },
    ),
    "container with host cgroup path": (
        "4:memory:/docker/abc\n2:cpu:/docker/abc",
        {
            "memory/memory.limit_in_bytes": GB,
            "cpu/cpu.cfs_quota_us": 50000,
            "cpu/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no control groups")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_minimum_limit_of_ancestor_cgroups_applies(create_cgroups, layout):
    create_cgroups(*LAYOUTS[layout])
    assert limits.get_memory_limit() == GB
    assert limits.read_cgroup_cpu_quota() == 0.5
    assert threads.get_thread_count() == 1


def test_limit_is_physical_memory_without_cgroups(create_cgroups):
    assert limits.read_cgroup_memory_limit() == limits.read_cgroup_cpu_quota() == math.inf
    assert limits._read_system_limit() == pytest.approx(psutil.virtual_memory().total, rel=0.01)
    with pytest.raises(ea.TooLargeError, match=r"^This needs about 1,000.0 TB.* Do less\.$"):
        limits.require_memory(1e15, "This", "Do less.")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_ulimit_set_after_import_applies():
    script = (
        "import resource; from eigenaxis.runtime import limits;"
        "half = limits.get_memory_limit() // 2;"
        "resource.setrlimit(resource.RLIMIT_DATA, (half, half));"
        "assert limits.get_memory_limit() == half"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
