"""The NVIDIA driver and the GPUs, through NVML or, where that is absent, libcuda."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from moedoctor.probes.children import ask
from moedoctor.probes.machine.toolkit import cuda_version
from moedoctor.system.files import matching

_TIMEOUT = 25.0
_CUDA_STUB_LIBRARY = 34  # From cuda.h.


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    capability: tuple[int, int]
    memory_bytes: int | None = None

    @property
    def sm(self) -> int:
        """The compute capability as one number, such as 80 for 8.0."""
        return self.capability[0] * 10 + self.capability[1]


@dataclass(frozen=True)
class Driver:
    version: str | None = None
    """As NVML gives it."""
    cuda: Version | None = None
    """The newest CUDA that the driver knows, or None for no driver. Any cubin of that major runs, but no newer PTX."""
    gpus: tuple[Gpu, ...] = ()
    """Every GPU that this user may open, whatever CUDA_VISIBLE_DEVICES says."""
    nvml_status: int = 0
    nvml_message: str | None = None
    cuda_status: int | None = None
    """What libcuda answered; None if it was not asked, or there is no libcuda."""
    libcuda: Path | None = None
    problem: str | None = None
    """Why the probe gave no answer. This is not the same as having no driver."""
    works_without: Path | None = None
    """After a failure: a folder of LD_LIBRARY_PATH without which the driver answers."""

    @property
    def is_stub(self) -> bool:
        return self.cuda_status == _CUDA_STUB_LIBRARY


def probe_driver(*, start_cuda: bool = False, load_cuda: bool = False, env: Mapping[str, str] | None = None) -> Driver:
    """Ask the driver about itself and its GPUs, in a child process.

    `load_cuda` also loads libcuda and asks its version. `start_cuda` also calls `cuInit`, which can take seconds.
    """
    options = ["start-cuda"] if start_cuda else ["load-cuda"] if load_cuda else []
    answer, outcome = ask(sys.executable, "nvml", *options, timeout=_TIMEOUT, env=env)
    if answer is None:
        return Driver(problem=f"The process that asked the driver {outcome.ending()}")
    cuda, libcuda = answer.pop("cuda", None), answer.pop("libcuda", None)
    gpus = tuple(Gpu(**{**gpu, "capability": tuple(gpu["capability"])}) for gpu in answer.pop("gpus", ()))
    return Driver(
        cuda=cuda_version(cuda) if cuda else None,
        gpus=gpus,
        libcuda=Path(libcuda) if libcuda else None,
        **answer,
    )


def examine_driver(*, start_cuda: bool) -> Driver:
    """Probe the driver. If that fails, see whether a folder of LD_LIBRARY_PATH hides its libraries."""
    driver = probe_driver(start_cuda=start_cuda, load_cuda=True)
    entries = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    holders = [each for each in entries if each and matching(each, "libcuda.so.1", "libnvidia-ml.so.1")]
    if driver.problem or not (driver.cuda_status or driver.nvml_status) or not holders:
        return driver
    env = {**os.environ, "LD_LIBRARY_PATH": ":".join(each for each in entries if each != holders[0])}
    other = probe_driver(start_cuda=start_cuda, load_cuda=True, env=env)
    if other.cuda_status != 0 or (other.nvml_status and not driver.cuda_status):
        return driver
    # NVML takes its CUDA version from the libcuda that loads.
    folder = Path(holders[0]).absolute()
    return replace(driver, version=other.version, cuda=other.cuda, gpus=other.gpus, works_without=folder)
