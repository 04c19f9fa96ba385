"""The cores that a container's quota leaves, on a host of 64."""

import os

import pytest

import optgraph.base.cores
from optgraph.base.cores import available_cores

V2 = "30 24 0:26 {top} {folder}/unified rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = """\
31 24 0:27 {top} {folder}/cpuset rw - cgroup cgroup rw,cpuset
32 24 0:28 {top} {folder}/cpu rw,nosuid master:9 - cgroup cgroup rw,cpu,cpuacct"""


def v1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": 100000}


def v2(group, quota):
    return {f"unified/{group}/cpu.max": f"{quota} 100000"}


CASES = {
    "v2": (V2, "/", "0::/", v2("", 250000), 3),
    "v2 with no quota": (V2, "/", "0::/", v2("", "max"), 64),
    "v2 above the cores": (V2, "/", "0::/", v2("", 10**8), 64),
    "v2 nested": (V2, "/", "0::/a/b:c", v2("a", 800000) | v2("a/b:c", 50000), 1),
    "v2 from a parent": (V2, "/", "0::/a/b/c", v2("a", 400000) | v2("a/b", "max"), 4),
    "v2 of a sibling": (V2, "/", "0::/a", v2("b", 100000), 64),
    "v1 in a container": (V1, "/docker/x", "4:cpu,cpuacct:/docker/x", v1("", 200000), 2),
    "v1 nested in one": (V1, "/docker/x", "4:cpu,cpuacct:/docker/x/a", v1("a", 500000), 5),
    "v1 from a parent": (V1, "/", "4:cpu:/a/b\n3:cpuset:/", v1("a", 600000) | v1("a/b", -1), 6),
    "v1 with no quota": (V1, "/", "4:cpu,cpuacct:/", v1("", -1), 64),
    "v1 mount of another group": (V1, "/other", "4:cpu,cpuacct:/a", v1("", 100000), 64),
    "both versions": (f"{V2}\n{V1}", "/", "4:cpu,cpuacct:/a\n0::/b", v1("a", 700000), 7),
    "nothing mounted": ("", "/", "0::/", {}, 64),
}


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(optgraph.base.cores, "_PROCESS", tmp_path / "a b")
    return tmp_path / "a b"


@pytest.mark.parametrize("case", CASES)
def test_the_quota_counts(host, case):
    mounts, top, groups, files, cores = CASES[case]
    mountinfo = mounts.format(top=top, folder=str(host).replace(" ", "\\040"))
    for name, content in (files | {"cgroup": groups, "mountinfo": mountinfo}).items():
        (host / name).parent.mkdir(parents=True, exist_ok=True)
        (host / name).write_text(f"{content}\n")
    assert available_cores() == cores


def test_a_system_with_no_control_groups(host):
    assert available_cores() == 64


@pytest.mark.parametrize(
    ("ranks", "own", "share"),
    [("", 64, 64), ("8", 64, 8), ("8", 4, 4), ("8", 32, 8), ("99", 64, 1)],
)
def test_ranks_share_their_launchers_cores(host, monkeypatch, ranks, own, share):
    monkeypatch.setattr(os, "sched_getaffinity", lambda other: set(range(64 if other else own)))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert optgraph.base.cores.cores_of_rank() == share
