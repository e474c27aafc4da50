"""The thread count under cgroup quotas and Open MPI's CPU binding, and the bounded thread map."""

import itertools
import os
import subprocess
import sys

import pytest

from lamina import cpu_count
from lamina.concurrency import map_buffered
from lamina.cpu_count import read_cpu_quota

V2, V1 = "cgroup2 cgroup2 rw", "cgroup cgroup rw,cpu,cpuacct"


@pytest.mark.parametrize(
    ("file_system", "cgroup", "mount_root", "quotas", "expected"),
    [
        (V2, "0::/", "/", {".": 400}, 4),
        (V2, "0::/", "/", {".": "max"}, None),
        (V2, "0::/a/b/c", "/", {"a/b/c": 300}, 3),
        (V2, "0::/a/b/c", "/", {"a": 200, "a/b": 600, "a/b/c": "max", "a/sibling": 100}, 2),
        (V2, "0::/a:b", "/", {".": 800, "a:b": 50}, 0.5),
        (V1, "3:cpuset:/other\n2:cpu,cpuacct:/a/b\n0::/", "/", {".": -1, "a": 150, "a/b": -1, "other": 100}, 1.5),
        (V1, "2:cpu,cpuacct:/docker/id/job", "/docker/id", {".": 400, "job": 200}, 2),
        (V1, "2:cpu,cpuacct:/", "/docker/id", {".": 400}, 4),
        (V1, "2:cpu,cpuacct:/", "/", {".": -1}, None),
    ],
)
def test_quota_is_the_minimum_over_ancestors(tmp_path, file_system, cgroup, mount_root, quotas, expected):
    for name, quota in quotas.items():
        (directory := tmp_path / "mount point" / name).mkdir(parents=True, exist_ok=True)
        if file_system == V2:
            (directory / "cpu.max").write_text(f"{quota} 100\n")
        else:
            (directory / "cpu.cfs_quota_us").write_text(f"{quota}\n")
            (directory / "cpu.cfs_period_us").write_text("100\n")
    (tmp_path / "cgroup").write_text(cgroup + "\n")
    (tmp_path / "mountinfo").write_text(
        "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"2 1 0:2 {mount_root} {tmp_path}/mount\\040point rw shared:4 - {file_system}\n"
    )
    assert read_cpu_quota(tmp_path) == expected


def test_no_quota_without_procfs(tmp_path):
    assert read_cpu_quota(tmp_path) is None


@pytest.mark.parametrize(("quota", "expected"), [(None, 40), (0.5, 1), (1.5, 2), (64, 40)])
def test_quota_limits_the_cores(monkeypatch, quota, expected):
    monkeypatch.setattr(cpu_count, "read_cpu_quota", lambda: quota)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(40), raising=False)
    assert cpu_count.count_usable_cores() == expected


def test_thread_map_is_ordered_and_reads_a_bounded_number_of_items_ahead():
    items = itertools.count()
    results = map_buffered(str, items, buffer_size=4)
    assert list(itertools.islice(results, 10)) == list(map(str, range(10)))
    results.close()
    assert next(items) <= 14


# Like Open MPI, it binds its child to one CPU and keeps its own affinity.
FAKE_LAUNCHER = """
import os, sys
if os.fork() == 0:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    code = "import os, lamina; lamina.get_num_threads(); print(len(os.sched_getaffinity(0)))"
    os.execv(sys.argv[1], [sys.argv[1], "-c", code])
os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two CPUs")
@pytest.mark.parametrize(
    ("program", "options", "environment", "is_released"),
    [
        ("prterun", "-n 1", {}, True),
        ("mpiexec", "--map-by ppr:1:node", {}, True),
        ("prterun", "--bind-to core", {}, False),
        ("mpirun", "--map-by slot:PE=1", {}, False),
        ("prterun", "-n 1 taskset -c 0", {}, False),
        ("prterun", "-n 1", {"PRTE_MCA_hwloc_default_binding_policy": "core"}, False),
        ("prterun", "-n 2", {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, False),
        ("prted", "", {}, False),
    ],
)
def test_only_the_default_binding_is_released(tmp_path, program, options, environment, is_released):
    environment = os.environ | {"OMPI_COMM_WORLD_SIZE": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"} | environment
    command = [program, "-c", FAKE_LAUNCHER, sys.executable, *options.split()]
    environment |= {"HOME": str(tmp_path), "PYTHONHOME": sys.base_prefix}  # argv[0] no longer locates the library
    output = subprocess.check_output(command, executable=sys.executable, env=environment, timeout=120)
    assert int(output) == (len(os.sched_getaffinity(0)) if is_released else 1)
