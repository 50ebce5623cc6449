"""CUDA toolkits: find them, and describe each from its own files."""

from __future__ import annotations

import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.version import Version

from moedoctor.catalog.variables import NVCC_FLAG_VARIABLES
from moedoctor.system.elf import read_soname
from moedoctor.system.files import distinct_folders, is_executable, matching, path_folders, read_text, real
from moedoctor.system.process import run, threads

Layout = Literal["nvidia", "debian", "conda", "wheel"]


_ROOT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDAToolkit_ROOT", "EBROOTCUDA", "NVHPC_CUDA_HOME")
_NVCC_VARIABLES = ("PYTORCH_NVCC", "CUDACXX")
_USUAL_ROOTS = (
    "usr/local/cuda",
    "usr/local/cuda-*",
    "opt/cuda",
    "opt/cuda-*",
    "opt/nvidia/hpc_sdk/*/*/cuda/[0-9]*",
    "usr/lib/nvidia-cuda-toolkit",
)
_TARGETS = {"x86_64": ("x86_64-linux",), "aarch64": ("sbsa-linux", "aarch64-linux")}


@dataclass(frozen=True)
class Nvrtc:
    path: Path
    version: Version


@dataclass(frozen=True)
class Toolkit:
    root: Path
    nvcc: Path
    """The real program, behind any link or wrapper script."""
    layout: Layout
    version: Version | None = None
    """nvcc's, such as 12.4.131; None if it does not run, and then `problem` says why."""
    include_dirs: tuple[Path, ...] = ()
    lib_dirs: tuple[Path, ...] = ()
    """Without the stubs."""
    runtime_version: Version | None = None
    """Major and minor of the runtime's headers; None if they are missing."""
    nvrtc: Nvrtc | None = None
    max_gcc: int | None = None
    max_clang: int | None = None
    """The newest major versions that the toolkit's host_config.h accepts."""
    found_by: tuple[str, ...] = ()
    problem: str | None = None
    cudart_major: int | None = None
    """Of the library that -lcudart finds in it."""
    nvvm_version: Version | None = None
    """Of the wheel that brings cicc. nvcc's own wheel does not pin it."""

    @property
    def defect(self) -> tuple[str, str, str] | None:
        """The finding id, summary and evidence of what is wrong within the toolkit."""
        if not (version := self.version):
            return "probe.failed", f"{self.nvcc} does not tell its version", self.problem or ""
        if not self.runtime_version:
            searched = ", ".join(map(str, self.include_dirs or [self.root / "include"]))
            summary = f"The toolkit at {self.root} has nvcc, but not the CUDA runtime's headers"
            return "toolkit.headers-missing", summary, f"No cuda_runtime_api.h in {searched}."
        if self.runtime_version.major != version.major:
            other = f"the runtime's headers are {self.runtime_version}"
        elif self.nvvm_version and self.nvvm_version.release > version.release[:2]:
            other = f"its ptxas refuses the PTX of nvidia-nvvm {self.nvvm_version}"
        # Debian's and conda's old layouts share their library folder with other packages.
        elif self.nvrtc and self.nvrtc.version.major != version.major and self.layout in ("nvidia", "wheel"):
            other = f"{self.nvrtc.path} is {self.nvrtc.version}"
        elif self.cudart_major not in (None, version.major):
            other = f"its libcudart.so is from CUDA {self.cudart_major}"
        else:
            return None
        summary = f"The toolkit at {self.root} mixes CUDA versions"
        return "toolkit.inconsistent", summary, f"nvcc is {version}, and {other}."

    def header(self, name: str) -> Path | None:
        return _first_file(self.include_dirs, name)

    def library(self, name: str) -> Path | None:
        return _first_file(self.lib_dirs, name)


def find_toolkits(
    env: Mapping[str, str] = os.environ,
    *,
    sys_path: Iterable[str | Path] | None = None,
    extra_roots: Iterable[Path] = (),
) -> tuple[Toolkit, ...]:
    """Every toolkit with an nvcc, working or not, each once. Those that the user pointed to come first.

    `sys_path` is searched for NVIDIA's wheels, by default this interpreter's.
    """
    candidates = _candidates(env, sys.path if sys_path is None else sys_path, extra_roots)
    found = [(nvcc, source) for nvcc, source in candidates if is_executable(nvcc)]
    sources: dict[Path, list[str]] = {}
    with threads() as pool:
        for nvcc, (_, source) in zip(pool.map(lambda pair: follow_wrappers(pair[0], env), found), found, strict=True):
            sources.setdefault(nvcc, []).append(source)
        return tuple(pool.map(lambda nvcc: _describe(nvcc, tuple(dict.fromkeys(sources[nvcc])), env), sources))


def describe_toolkit(root: str | Path, env: Mapping[str, str] = os.environ) -> Toolkit | None:
    """The toolkit that `root`/bin/nvcc leads to, or None if there is none. Behind a wrapper, its root is elsewhere.

    `root` may also be a folder into which NVIDIA's wheels were installed.
    """
    nvcc = next(filter(is_executable, _nvccs_below(root)), None)
    return _describe(follow_wrappers(nvcc, env), (), env) if nvcc else None


def follow_wrappers(nvcc: Path, env: Mapping[str, str] = os.environ) -> Path:
    """The real nvcc behind links, scripts and compiler caches; `nvcc` itself if that cannot be told."""
    resolved = real(nvcc)
    if os.path.isfile(resolved.with_name("nvcc.profile")) and not _is_script(resolved):
        return resolved
    # However it was started, nvcc says where it lives. It first wants a host compiler that works, though.
    dry_run = run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], env=_without_flags(env))
    homes = re.findall(r"^#\$ _HERE_=(.+)$", dry_run.output, re.MULTILINE)
    named = [Path(home, "nvcc") for home in homes] + _named_in_script(resolved)
    return next((real(path) for path in named if is_executable(path) and real(path) != resolved), resolved)


def is_bare_link(nvcc: Path) -> bool:
    """Return whether this is a link to nvcc alone. That fails, as nvcc seeks its parts beside the link."""
    target = real(nvcc)
    needs_profile = os.path.isfile(target.with_name("nvcc.profile")) and not _is_script(target)
    return needs_profile and not os.path.isfile(nvcc.with_name("nvcc.profile"))


def find_nvrtc(folders: Iterable[Path]) -> Nvrtc | None:
    for folder in folders:
        for library in matching(folder, "libnvrtc.so.[0-9]*", "libnvrtc-*.so.[0-9]*"):
            if "builtins" in library.name:
                continue
            # The SONAME stopped following the minor version at 11.2; that of the builtins still does.
            for named in (*matching(folder, "libnvrtc-builtins.so.[0-9]*"), library):
                if numbers := re.search(r"\.so\.([0-9]+(\.[0-9]+)?)", named.name):
                    return Nvrtc(library, Version(numbers[1]))
    return None


def _candidates(
    env: Mapping[str, str], sys_path: Iterable[str | Path], extra_roots: Iterable[Path]
) -> Iterator[tuple[Path, str]]:
    yield from ((Path(env[name], "bin", "nvcc"), name) for name in _ROOT_VARIABLES if env.get(name))
    yield from ((Path(env[name]), name) for name in _NVCC_VARIABLES if env.get(name))
    yield from ((folder / "nvcc", "PATH") for folder in path_folders(env))
    if env.get("NVHPC_ROOT"):
        yield from ((nvcc, "NVHPC_ROOT") for nvcc in matching(env["NVHPC_ROOT"], "cuda/[0-9]*/bin/nvcc"))
    if env.get("CONDA_PREFIX"):
        yield Path(env["CONDA_PREFIX"], "bin", "nvcc"), "CONDA_PREFIX"
    for entry in map(Path, sys_path):
        yield from ((nvcc, "Python's packages") for nvcc in matching(entry, "nvidia/cu[0-9]*/bin/nvcc"))
        if entry.name == "site-packages":
            yield from ((prefix / "bin" / "nvcc", "Python's prefix") for prefix in entry.parents[2:3])
    yield from ((root / "bin" / "nvcc", "a usual place") for root in matching("/", *_USUAL_ROOTS))
    yield from ((nvcc, "moecore's store") for root in extra_roots for nvcc in _nvccs_below(root))
    if env.get("HOME"):
        prefixes = read_text(Path(env["HOME"], ".conda", "environments.txt")).splitlines()
        yield from ((Path(prefix, "bin", "nvcc"), "conda's list of environments") for prefix in prefixes if prefix)


def _nvccs_below(root: str | Path) -> list[Path]:
    return matching(os.path.abspath(root), "bin/nvcc", "nvidia/cu[0-9]*/bin/nvcc")


def _is_script(path: Path) -> bool:
    return read_text(path, limit=2) == "#!"


def _named_in_script(script: Path) -> list[Path]:
    if not _is_script(script):
        return []
    code = re.sub(r"(?m)^\s*#.*", "", read_text(script, limit=1 << 14))
    paths = re.findall(r"""["'](/[^"'\n]*/nvcc)["']|(?<!\S)(/\S*/nvcc)(?!\S)""", code)
    return [Path(quoted or bare) for quoted, bare in paths]


def _without_flags(env: Mapping[str, str]) -> dict[str, str]:
    """Drop nvcc's flag variables, since a bad flag in them stops even `nvcc --version`."""
    return {name: value for name, value in env.items() if name not in (*NVCC_FLAG_VARIABLES, "NVCC_CCBIN")}


def _describe(nvcc: Path, found_by: tuple[str, ...], env: Mapping[str, str]) -> Toolkit:
    root, layout = _root_and_layout(nvcc)
    targets = [root / "targets" / name for name in _TARGETS.get(platform.machine(), ())]
    includes = [folder / "include" for folder in (*targets, root)]
    libraries = [*(target / "lib" for target in targets), root / "lib64", root / "lib"]
    if layout == "debian":
        libraries = [root / "lib" / f"{platform.machine()}-linux-gnu"]
    elif layout == "conda" and distinct_folders(targets):
        # The prefix's own include and lib belong to every other package.
        includes, libraries = includes[:-1], libraries[:-2]
    include_dirs = distinct_folders([*includes, *(folder / "cccl" for folder in includes)])
    lib_dirs = distinct_folders(libraries)

    banner = run([nvcc, "--version"], env=_without_flags(env))
    version = re.search(r"release [0-9.]+, V([0-9]+(\.[0-9]+)+)", banner.stdout)
    runtime = re.search(r"#define\s+CUDART_VERSION\s+([0-9]+)", _read_header(include_dirs, "cuda_runtime_api.h"))
    max_gcc, max_clang = _compiler_limits(_read_header(include_dirs, "crt/host_config.h"))
    return Toolkit(
        root=root,
        nvcc=nvcc,
        layout=layout,
        version=Version(version[1]) if version else None,
        include_dirs=include_dirs,
        lib_dirs=lib_dirs,
        runtime_version=cuda_version(int(runtime[1])) if runtime else None,
        nvrtc=find_nvrtc(lib_dirs),
        max_gcc=max_gcc,
        max_clang=max_clang,
        found_by=found_by,
        problem=None if version else banner.describe(),
        cudart_major=_cudart_major(lib_dirs),
        nvvm_version=_nvvm_version(root) if layout == "wheel" else None,
    )


def cuda_version(number: int) -> Version:
    """Convert a version as CUDA's headers and driver write it, such as 12040, to 12.4."""
    return Version(f"{number // 1000}.{number % 1000 // 10}")


def _nvvm_version(root: Path) -> Version | None:
    records = [each.name for each in matching(root.parent.parent, "nvidia_nvvm-*.dist-info")]
    numbers = re.findall(r"-([0-9]+\.[0-9]+)\.", " ".join(records))
    return Version(numbers[0]) if len(numbers) == 1 else None


def _cudart_major(lib_dirs: Iterable[Path]) -> int | None:
    library = _first_file(lib_dirs, "libcudart.so")
    name = (read_soname(library) or real(library).name) if library else ""
    numbered = re.search(r"\.so\.([0-9]+)", name)
    return int(numbered[1]) if numbered else None


def _root_and_layout(nvcc: Path) -> tuple[Path, Layout]:
    root = nvcc.parent.parent
    if root.name == "nvidia-cuda-toolkit":
        return root.parent.parent, "debian"
    if root.parent.name == "targets":
        root = root.parent.parent
    if os.path.isdir(root / "conda-meta"):
        return root, "conda"
    return root, "wheel" if root.parent.name == "nvidia" and re.fullmatch("cu[0-9]+", root.name) else "nvidia"


def _compiler_limits(host_config: str) -> tuple[int | None, int | None]:
    gcc = re.search(r"^#if __GNUC__ > ([0-9]+)", host_config, re.MULTILINE)
    # The header also tests vendors' forks of clang; the plain one is known by its message.
    clang = re.search(
        r"^#if \(?__clang_major__ (>=?) *([0-9]+).*\s+#error -- unsupported clang", host_config, re.MULTILINE
    )
    return int(gcc[1]) if gcc else None, int(clang[2]) - (clang[1] == ">=") if clang else None


def _first_file(folders: Iterable[Path], name: str) -> Path | None:
    return next(filter(os.path.isfile, (folder / name for folder in folders)), None)


def _read_header(include_dirs: Iterable[Path], name: str) -> str:
    header = _first_file(include_dirs, name)
    return read_text(header) if header else ""
