"""A container's limits on processor time and memory, and the user's on threads."""

import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from lanewise.core.kernels import cgroups, threads
from lanewise.core.kernels.cpu import CpuOps
from lanewise.core.kernels.spill import host_bytes
from lanewise.core.options import Options
from lanewise.core.startup.placement import place

GIB = 1 << 30


@pytest.fixture
def contain(tmp_path, monkeypatch):
    """Puts the process in the group /pod/app, on 64 cores with 100 GiB. The group `root` is mounted."""
    monkeypatch.setattr(cgroups, "_PROC", tmp_path)
    monkeypatch.setattr(threads, "physical_cores", lambda: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))
    monkeypatch.setattr(os, "environ", {})
    before = torch.get_num_threads()

    def write(version, files, root="/"):
        kinds = ["cgroup2 cgroup2 rw"] if version == 2 else ["cgroup cgroup rw,cpu,cpuacct", "cgroup cgroup rw,memory"]
        groups = "0::/pod/app\n" if version == 2 else "4:memory:/pod/app\n3:cpuset:/\n2:cpu,cpuacct:/pod/app\n0::/\n"
        mounts = [f"37 36 0:33 {root} {tmp_path}/fs rw shared:9 - {kind}" for kind in kinds]
        files = {f"fs/{name}": text for name, text in files.items()}
        for name, text in (files | {"cgroup": groups, "mountinfo": "\n".join(mounts)}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".rstrip("\n") + "\n")

    yield write
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("version", "files", "root", "count"),
    [
        (2, {"pod/app/cpu.max": "max 100000"}, "/", 64),
        (2, {"pod/app/cpu.max": "250000 100000"}, "/", 2),
        (2, {"pod/app/cpu.max": "50000 100000"}, "/", 1),
        (2, {"pod/app/cpu.max": "800000 100000", "pod/cpu.max": "150000 50000"}, "/", 3),
        (2, {"cpu.max": "400000 100000"}, "/", 4),
        (1, {"pod/app/cpu.cfs_quota_us": -1, "pod/app/cpu.cfs_period_us": 100000}, "/", 64),
        (1, {"pod/cpu.cfs_quota_us": 500000, "pod/cpu.cfs_period_us": 100000}, "/", 5),
        (1, {"cpu.cfs_quota_us": 300000, "cpu.cfs_period_us": 100000}, "/pod/app", 3),
    ],
)
def test_threads_keep_within_the_tightest_quota(contain, version, files, root, count):
    contain(version, files, root)
    assert threads.default_threads() == count


@pytest.mark.parametrize(
    ("variable", "flag", "count"),
    [("2", None, 2), ("3,1", None, 3), ("9", None, 4), ("", None, 4), ("0", None, 4), ("x", None, 4), ("2", 5, 5)],
)
def test_one_count_holds_for_the_team_torch_and_the_tokenizer(contain, variable, flag, count):
    contain(2, {"cpu.max": "400000 100000"})
    os.environ["OMP_NUM_THREADS"] = variable
    (ops,) = place(Options("a", device="cpu", threads=flag)).stages
    assert (ops.threads, torch.get_num_threads(), os.environ["RAYON_NUM_THREADS"]) == (count, count, str(count))


def v2(group, limit, used, cache=0, kind="max"):
    half = cache * GIB // 2
    stat = f"anon 1\nfile {(cache + 1) * GIB}\nshmem {GIB}\nactive_file {half}\ninactive_file {half}"
    files = {f"memory.{kind}": limit * GIB if limit else "max", "memory.current": used * GIB, "memory.stat": stat}
    return {f"{group}/{name}": text for name, text in files.items()}


def v1(group, limit, used, cache=0):
    stat = f"active_file 7\ntotal_active_file {cache * GIB // 2}\ntotal_inactive_file {cache * GIB // 2}"
    files = {"memory.limit_in_bytes": limit * GIB, "memory.usage_in_bytes": used * GIB, "memory.stat": stat}
    return {f"{group}/{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("version", "files", "free"),
    [
        (2, {}, 100),
        (2, v2("pod/app", None, 3), 100),
        (2, v2("pod/app", 8, 8, cache=6), 6),
        (2, v2("pod/app", 8, 1) | v2("pod", 16, 14), 2),
        (2, v2("pod/app", 4, 5, kind="high"), 0),
        (2, v2("pod/app", 500, 1), 100),
        (1, v1("pod/app", 2**33 - 1, 3), 100),
        (1, v1("pod/app", 2**33 - 1, 3) | v1("pod", 8, 7, cache=4), 5),
    ],
)
def test_free_memory_is_what_the_tightest_limit_leaves_with_the_file_cache(contain, version, files, free):
    contain(version, files)
    assert host_bytes() == CpuOps(threads=1).free_bytes() == free * GIB
