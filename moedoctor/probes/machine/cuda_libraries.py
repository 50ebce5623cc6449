"""The CUDA libraries that load with torch, and the headers and libraries that an extension's build would meet."""

from __future__ import annotations

import mmap
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from moedoctor.catalog.compatibility import GCC_FOR_SYMBOL_VERSION
from moedoctor.probes.binaries.loader import Library, Loader
from moedoctor.probes.machine.python import Python
from moedoctor.probes.machine.search_paths import TORCH_CUDA_HEADERS, Found, SearchPaths, wheel_roots
from moedoctor.probes.machine.toolkit import cuda_version, find_nvrtc
from moedoctor.system.files import matching, read_text, real


@dataclass(frozen=True)
class VersionedFile:
    path: Path
    version: Version | None = None
    found_by: str | None = None


@dataclass(frozen=True)
class Runtime:
    cudart: VersionedFile | None = None
    nvrtc: VersionedFile | None = None
    nccl: VersionedFile | None = None
    """These three are what the process has once torch is imported."""
    bundled_nccl: VersionedFile | None = None
    """The one that was installed with torch."""
    nccl_header: VersionedFile | None = None
    """The one that a build includes."""
    from_variables: tuple[Library, ...] = ()
    """The libraries that load through LD_LIBRARY_PATH or LD_PRELOAD."""
    displaced: tuple[Library, ...] = ()
    """Those of them that take the place of one installed with torch."""
    not_found: tuple[str, ...] = ()
    """The libraries that torch needs and the loader does not find."""
    damaged: tuple[Library, ...] = ()
    headers: Mapping[str, Found] = field(default_factory=dict)
    libcudart: Found | None = None
    """What -lcudart finds."""
    libstdcxx_gcc: int | None = None
    """The newest gcc whose output loads with torch's libstdc++; None where no limit is known."""


def probe_runtime(python: Python, loader: Loader, search: SearchPaths) -> Runtime:
    own_dirs = [root / "lib" for root in wheel_roots(python)] + ([python.torch.path / "lib"] if python.torch else [])
    from_variables = tuple(each for each in loader.loaded.values() if str(each.found_by).startswith("LD_"))
    displaced = tuple(
        library
        for library in from_variables
        if library.path
        if (copies := [real(folder / library.name) for folder in own_dirs if (folder / library.name).is_file()])
        if real(library.path) not in copies
    )
    headers = {name: search.header(name) for name in (*TORCH_CUDA_HEADERS, "nccl.h", "Python.h")}
    nccl_header = headers["nccl.h"].path
    bundled = next((path for folder in own_dirs for path in matching(folder, "libnccl.so.[0-9]")), None)
    return Runtime(
        cudart=_loaded(loader, "cudart"),
        nvrtc=_loaded(loader, "nvrtc"),
        nccl=_loaded(loader, "nccl"),
        bundled_nccl=VersionedFile(bundled, library_version(bundled)) if bundled else None,
        nccl_header=VersionedFile(nccl_header, nccl_header_version(nccl_header)) if nccl_header else None,
        from_variables=from_variables,
        displaced=displaced,
        not_found=tuple(sorted(loader.not_found)),
        damaged=tuple(loader.damaged.values()),
        headers=headers,
        libcudart=search.library("cudart"),
        libstdcxx_gcc=_libstdcxx_gcc(loader),
    )


def _libstdcxx_gcc(loader: Loader) -> int | None:
    library = loader.loaded.get("libstdc++.so.6")
    offered = loader.read(library.path).versions_defined if library and library.path else ()
    return min(
        (gcc - 1 for name, gcc in GCC_FOR_SYMBOL_VERSION.items() if offered and name not in offered), default=None
    )


def library_version(path: Path) -> Version | None:
    """The release of a libcudart, libnvrtc or libnccl, as far as the file or its neighbours tell."""
    path = real(path)
    numbers = re.search(r"\.so\.([0-9]+(\.[0-9]+)*)$", path.name)
    named = Version(numbers[1]) if numbers else None
    if named and len(named.release) > 2:
        return named
    include = path.parent.parent / "include"
    if "nccl" in path.name:
        return nccl_header_version(include / "nccl.h") or _nccl_banner(path)
    if "nvrtc" in path.name:
        nvrtc = find_nvrtc([path.parent])
        beside = nvrtc.version if nvrtc else None
    else:
        macro = re.search(r"#define\s+CUDART_VERSION\s+([0-9]+)", read_text(include / "cuda_runtime_api.h", 1 << 16))
        beside = cuda_version(int(macro[1])) if macro else None
        # Every CUDA 11 names it libcudart.so.11.0.
        named = Version("11") if named == Version("11.0") else named
    return beside if beside and named and beside.major == named.major else named


def nccl_header_version(header: Path) -> Version | None:
    numbers = re.findall(r"#define\s+NCCL_(?:MAJOR|MINOR|PATCH)\s+([0-9]+)", read_text(header))
    return Version(".".join(numbers)) if numbers else None


def _nccl_banner(library: Path) -> Version | None:
    try:
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            banner = re.search(rb"NCCL version ([0-9]+\.[0-9]+\.[0-9]+)", data)
            return Version(banner[1].decode()) if banner else None
    except (OSError, ValueError):
        return None


def _loaded(loader: Loader, stem: str) -> VersionedFile | None:
    for name, library in loader.loaded.items():
        # Old wheels put a hash into the names of the libraries that they bundle.
        if library.path and re.match(rf"lib{stem}(-[0-9a-f]{{8}})?\.so", name):
            return VersionedFile(library.path, library_version(library.path), library.found_by)
    return None
