"""The operating system, and the package managers that it offers."""

from __future__ import annotations

import os
import platform
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from moedoctor.probes.machine.environment_modules import CudaModule, find_cuda_modules
from moedoctor.system.files import path_folders, read_text

_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv", "/.singularity.d")


@dataclass(frozen=True)
class Host:
    system: str
    processor: str
    glibc: str | None
    wsl: bool = False
    container: bool = False
    user_id: int = 0
    windows_libcuda: Path | None = None
    """Under WSL, the one that Windows' driver provides."""
    cuda_modules: tuple[CudaModule, ...] = ()
    address_space: int | None = None
    """In bytes, where `ulimit -v` limits it."""
    conda: str | None = None
    """How to start conda, mamba or micromamba."""
    has_apt: bool = False


def probe_host() -> Host:
    wsl = "microsoft" in platform.release().lower()
    folders = [each for each in (*path_folders(os.environ), Path("/usr/lib/wsl/lib")) if each.match("wsl/lib")]
    from_windows = filter(os.path.isfile, (folder / "libcuda.so.1" for folder in folders))
    return Host(
        system=platform.system(),
        processor=platform.machine(),
        glibc=platform.libc_ver()[1] or None,
        wsl=wsl,
        container=any(map(os.path.exists, _CONTAINER_MARKS)),
        user_id=os.getuid(),
        windows_libcuda=next(from_windows, None) if wsl else None,
        cuda_modules=find_cuda_modules(),
        address_space=_address_space(),
        conda=find_conda(),
        has_apt=bool(shutil.which("apt-get")),
    )


def _address_space() -> int | None:
    limit = re.search(r"(?m)^Max address space +([0-9]+)", read_text("/proc/self/limits"))
    return int(limit[1]) if limit else None


def find_conda() -> str | None:
    names = ("micromamba", os.environ.get("MAMBA_EXE"), "mamba", "conda", os.environ.get("CONDA_EXE"))
    return next(filter(None, map(shutil.which, filter(None, names))), None)
