"""In place of ``tutel.system``."""

from __future__ import annotations

import atexit
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from moecore.compat import collectives
from moecore.compat.tutel import net

_session: list[net.DistributedProperties] = []


def init_data_model_parallel(group_count: int = 1, backend: str = "nccl") -> net.DistributedProperties:
    """Start torch.distributed if a launcher started this process, and choose its device."""
    if not collectives.is_distributed():
        atexit.register(_stop)
    _session[:] = [net.create_groups_from_world(group_count, include_init=backend)]
    return _session[0]


def _stop() -> None:
    if collectives.is_distributed():
        dist.destroy_process_group()


def get_local_session() -> net.DistributedProperties:
    if not _session:
        raise RuntimeError("call system.init_data_model_parallel() first, or give record_time its is_cuda")
    return _session[0]


def init_affinity_at_program_beginning() -> None:
    """Keep each run of ``NUMA_TYPE`` local ranks on one NUMA node's processors. Zero turns that off."""
    together, nodes = int(os.getenv("NUMA_TYPE", "1")), list(Path("/sys/devices/system/node").glob("node[0-9]*"))
    if together > 0 and nodes:
        nodes.sort(key=lambda node: int(node.name.removeprefix("node")))
        node = nodes[int(os.getenv("LOCAL_RANK", "0")) // together % len(nodes)]
        if allowed := {int(cpu.name.removeprefix("cpu")) for cpu in node.glob("cpu[0-9]*")} & os.sched_getaffinity(0):
            os.sched_setaffinity(0, allowed)


def record_time(is_cuda: bool | None = None) -> float:
    if get_local_session().is_cuda if is_cuda is None else is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter()


def perform(fn: Callable[[], object], num_runs: int = 100) -> float:
    """Print and return the seconds that a call takes, after five to warm up."""
    for _ in range(5):
        fn()
    start = record_time()
    for _ in range(num_runs):
        fn()
    seconds = (record_time() - start) / num_runs
    print(f"{seconds:.8f} seconds a call")
    return max(seconds, 1e-6)


def save(t: Tensor, path: str | Path) -> None:
    import numpy

    numpy.save(path, t.numpy(force=True))


def load(path: str | Path, device: torch.device | str | None = None) -> Tensor:
    import numpy

    return torch.tensor(numpy.load(path), device=device)


def apply_rank_size_from_pattern(filename: str, rank: int, size: int, create_dir: bool = True) -> str:
    if "{rank}" not in filename and size > 1:
        warnings.warn(f"{filename} has no {{rank}}, so all the ranks will use one file", stacklevel=2)
    filename = filename.replace("{rank}", str(rank)).replace("{size}", str(size))
    if create_dir:
        Path(filename).parent.mkdir(parents=True, exist_ok=True)
    return filename


class LocalCache:
    """Values of this process by key, where programs collect their layers' losses."""

    _entries: ClassVar[dict[object, Any]] = {}

    @classmethod
    def reset(cls) -> None:
        cls._entries.clear()

    @classmethod
    def set(cls, key: object, val: Any) -> None:
        cls._entries[key] = val

    @classmethod
    def get(cls, key: object = None) -> Any:
        """The key's value or, where it has none, a list of all the values."""
        return cls._entries.get(key, list(cls._entries.values()))


def cache() -> type[LocalCache]:
    return LocalCache
