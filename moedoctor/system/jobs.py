"""How many compilers may run at once."""

from __future__ import annotations

import math
import os
from pathlib import Path

GIB = 1 << 30


def job_count(bytes_per_job: int, root: Path = Path("/")) -> int:
    """Return how many compilers may run at once, within this process's cores, its memory and MAX_JOBS."""
    limits = [len(os.sched_getaffinity(0))]
    for line in _read(root / "proc/meminfo").splitlines():
        if line.startswith("MemAvailable:"):
            limits.append(int(line.split()[1]) * 1024 // bytes_per_job)
    limits += (memory // bytes_per_job for memory in _group_memory(root))
    for group in _control_groups(root):
        cpu = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = cpu.partition(" ")
        if quota.isdecimal() and period.isdecimal():
            limits.append(math.ceil(int(quota) / int(period)))
    if (asked := os.environ.get("MAX_JOBS", "").strip()).isdecimal():
        limits.append(int(asked))
    return max(1, min(limits))


def memory_limit(root: Path = Path("/")) -> int | None:
    """The machine's memory in bytes, or the less that a container or batch job allows."""
    lines = _read(root / "proc/meminfo").splitlines()
    limits = [int(line.split()[1]) * 1024 for line in lines if line.startswith("MemTotal:")]
    return min([*limits, *_group_memory(root)], default=None)


def _group_memory(root: Path) -> list[int]:
    limits = (_read(group / "memory.max") or _read(group / "memory.limit_in_bytes") for group in _control_groups(root))
    return [int(limit) for limit in limits if limit.isdecimal()]


def _control_groups(root: Path) -> list[Path]:
    """This process's cgroups, version 1 or 2, with their ancestors, whose limits bind too."""
    groups: list[Path] = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        groups += (root / "sys/fs/cgroup" / controllers / folder for folder in (own, *own.parents))
    return groups


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
