"""The host's limits on cores and memory."""

import sys

import numpy as np
import psutil
import pytest
from helpers import LVQ

import jaxdrift as jd
from jaxdrift._base import host


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        (
            "0::/job/step",
            {"job/memory.max": "1000", "job/step/memory.max": "max", "job/cpu.max": "150 100"},
        ),
        (
            "4:memory:/job\n3:cpu,cpuacct:/job\n2:pids:/job",
            {
                "memory/job/memory.limit_in_bytes": "1000",
                "memory/memory.limit_in_bytes": "9223372036854771712",
                "cpu/job/cpu.cfs_quota_us": "150",
                "cpu/job/cpu.cfs_period_us": "100",
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_the_tightest_limit_of_a_control_group_is_read(listing, files, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (host._cgroup_memory(tmp_path), host._cgroup_cores(tmp_path)) == (1000, 1.5)
    assert host._cgroup_memory(tmp_path / "no linux") == np.inf


def test_what_a_control_group_would_kill_is_refused(monkeypatch):
    monkeypatch.setattr(host, "_cgroup_memory", lambda: 2**30)
    monkeypatch.setattr(host, "_cgroup_cores", lambda: 0.5)
    assert host.cores() == 1
    with pytest.raises(ValueError, match="GiB of memory"):
        jd.simulate(LVQ, [0, 1, 3], N=20, runs=3 * 10**6)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
@pytest.mark.parametrize(("free", "least"), [(2**30, 2**28), (2**28, 2**24)])
def test_a_cap_on_the_address_space_limits_the_memory(monkeypatch, free, least):
    cap = psutil.Process().memory_info().vms + free
    monkeypatch.setattr("resource.getrlimit", lambda _: (cap, cap))
    assert least < host.memory_limit() < free
