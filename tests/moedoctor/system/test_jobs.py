import os

import pytest

from moedoctor.system.jobs import GIB, job_count

V2 = {"proc/self/cgroup": "0::/job/step\n"}
V1 = {"proc/self/cgroup": "4:memory:/job\n3:cpu,cpuacct:/job\n"}
CPU = "sys/fs/cgroup/cpu,cpuacct/job/cpu"


@pytest.mark.parametrize(
    ("files", "max_jobs", "expected"),
    [
        ({}, "", 64),
        ({}, "5", 5),
        ({}, "many", 64),
        ({"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable: {9 << 20} kB\n"}, "100", 4),
        ({"proc/meminfo": "MemAvailable: 1 kB\n"}, "", 1),
        (V2 | {"sys/fs/cgroup/job/memory.max": 6 * GIB, "sys/fs/cgroup/job/step/memory.max": "max"}, "", 3),
        (V2 | {"sys/fs/cgroup/cpu.max": "150000 100000"}, "", 2),
        (V1 | {"sys/fs/cgroup/memory/job/memory.limit_in_bytes": 14 * GIB}, "", 7),
        (V1 | {f"{CPU}.cfs_quota_us": 800000, f"{CPU}.cfs_period_us": 100000}, "", 8),
        (V1 | {f"{CPU}.cfs_quota_us": -1, f"{CPU}.cfs_period_us": 100000}, "", 64),
    ],
)
def test_the_tightest_limit_wins(tmp_path, monkeypatch, files, max_jobs, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setenv("MAX_JOBS", max_jobs)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    assert job_count(2 * GIB, tmp_path) == expected
