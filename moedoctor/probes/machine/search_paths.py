"""Where an extension's build looks for headers and libraries, and where else on the machine they are."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from moedoctor.probes.machine.cpp_extension import header_folder
from moedoctor.probes.machine.python import Python
from moedoctor.probes.machine.toolkit import Toolkit
from moedoctor.probes.machine.torch_tools import ExtensionTools
from moedoctor.system.files import distinct_folders, matching
from moedoctor.system.process import run

# Nearly every CUDA extension includes ATen/cuda/CUDAContext.h, which includes these.
TORCH_CUDA_HEADERS = ("cublas_v2.h", "cusparse.h", "cusolverDn.h")

_SYSTEM_INCLUDES = ("/usr/local/include", "/usr/include")
_PREFIX_VARIABLES = ("CONDA_PREFIX", "NCCL_HOME", "NCCL_ROOT", "EBROOTNCCL")


@dataclass(frozen=True)
class Found:
    path: Path | None = None
    """The file that the build takes."""
    off_path: Path | None = None
    """Where it takes none: one that would serve. A library may have only its versioned name."""


@dataclass(frozen=True)
class SearchPaths:
    include_dirs: tuple[Path, ...] = ()
    lib_dirs: tuple[Path, ...] = ()
    off_path_include_dirs: tuple[Path, ...] = ()
    off_path_lib_dirs: tuple[Path, ...] = ()
    """Of the same CUDA major version as the build, but not searched by it."""

    def header(self, name: str, extra_dirs: Iterable[Path] = ()) -> Found:
        path = _first([*extra_dirs, *self.include_dirs], name)
        return Found(path, None if path else _first(self.off_path_include_dirs, name))

    def library(self, name: str, extra_dirs: Iterable[Path] = ()) -> Found:
        """What `-l` with this name finds."""
        names = (name[1:],) if name.startswith(":") else (f"lib{name}.so", f"lib{name}.a")
        if path := _first([*extra_dirs, *self.lib_dirs], *names):
            return Found(path)
        versioned = (f"lib{name}.so.[0-9]", f"lib{name}.so.[0-9]*")
        anywhere = [*self.lib_dirs, *self.off_path_lib_dirs]
        return Found(off_path=_first(self.off_path_lib_dirs, *names) or _first(anywhere, *versioned))


def probe_search_paths(python: Python, tools: ExtensionTools, env: Mapping[str, str] = os.environ) -> SearchPaths:
    includes, libraries = cuda_dirs(python, tools, env)
    includes += flag_values("-I", *(env.get(name, "") for name in ("CPPFLAGS", "CFLAGS", "CXXFLAGS")))
    libraries += flag_values("-L", env.get("LDFLAGS", ""))
    if python.torch:
        headers = header_folder(python.torch.path)
        includes += [headers, headers / "torch/csrc/api/include"]
        libraries.append(python.torch.path / "lib")
    includes += python.include_dirs
    libraries += python.lib_dirs
    if tools.cxx.compiler.version and (cxx := tools.cxx.compiler.path):
        # The compiler's answers include CPATH and LIBRARY_PATH.
        english = {**env, "LC_ALL": "C"}
        listing = run([cxx, "-E", "-v", "-x", "c++", os.devnull], env=english).stderr.partition("search starts here")[2]
        includes += map(Path, re.findall(r"(?m)^ (.+)$", listing.partition("End of search list")[0]))
        listed = re.findall(r"(?m)^libraries: =?(.*)$", run([cxx, "-print-search-dirs"], env=english).stdout)
        libraries += [Path(os.path.normpath(entry)) for line in listed for entry in line.split(":")]
    else:
        # What the system's compiler will search, once there is one.
        includes += [Path(entry) for entry in (*env.get("CPATH", "").split(":"), *_SYSTEM_INCLUDES) if entry]
        libraries += matching("/usr", "lib/*-linux-gnu", "lib64", "lib")
    libraries += map(Path, filter(None, env.get("LIBRARY_PATH", "").split(":")))
    libraries += matching("/usr/local", "lib/*-linux-gnu", "lib64", "lib")  # The linker's own.

    roots = _off_path_roots(python, tools.toolkit, env)
    off_path_includes = [root / "include" for root in roots]
    off_path_libraries = [root / folder for root in roots for folder in ("lib64", "lib")]
    if toolkit := tools.toolkit:
        off_path_includes[:0] = toolkit.include_dirs
        off_path_libraries[:0] = [*toolkit.lib_dirs]
        off_path_libraries += [folder / "stubs" for folder in toolkit.lib_dirs]
    return SearchPaths(*map(distinct_folders, (includes, libraries, off_path_includes, off_path_libraries)))


def cuda_dirs(python: Python, tools: ExtensionTools, env: Mapping[str, str]) -> tuple[list[Path], list[Path]]:
    """The CUDA folders that torch gives to the C++ compiler. For a torch without CUDA, the toolkit's own."""
    if not (python.torch and python.torch.cuda and tools.home):
        return ([*tools.toolkit.include_dirs], [*tools.toolkit.lib_dirs]) if tools.toolkit else ([], [])
    homes = [tools.home.path, *map(Path, filter(None, [env.get("CUDNN_HOME") or env.get("CUDNN_PATH")]))]
    lib = "lib64" if os.path.exists(tools.home.path / "lib64") else "lib"
    includes = [home / "include" for home in homes]
    includes += map(Path, filter(None, [python.torch_variable("CUDA_INC_PATH", env)]))
    return [folder for folder in includes if folder != Path("/usr/include")], [home / lib for home in homes]


def split_flags(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def flag_values(flag: str, *texts: str) -> list[Path]:
    """The folders that -I or -L name. -isystem counts as -I."""
    words = [word.replace("-isystem", "-I", 1) for text in texts for word in split_flags(text)]
    pairs = zip(words, [*words[1:], ""], strict=False)
    return [Path(word.removeprefix(flag) or following) for word, following in pairs if word.startswith(flag)]


def wheel_roots(python: Python, cuda_major: int | None = None) -> list[Path]:
    """The folders of NVIDIA's wheels, each with an include or a lib. CUDA 13 shares one among most of them."""
    roots = [root for site in python.sys_path for root in matching(site, "nvidia/*")]
    if cuda_major is None:
        return roots
    if cuda_major < 13:
        return [root for root in roots if not re.fullmatch("cu[0-9]+", root.name)]
    return [root for root in roots if root.name in (f"cu{cuda_major}", "nccl", "cudnn", "cusparselt", "nvshmem")]


def _off_path_roots(python: Python, toolkit: Toolkit | None, env: Mapping[str, str]) -> list[Path]:
    cuda = (toolkit and toolkit.version) or (python.torch and python.torch.cuda)
    roots = []
    if cuda and python.torch and python.torch.cuda and python.torch.cuda.major == cuda.major:
        roots += wheel_roots(python, cuda.major)
    if toolkit:
        # NVIDIA's HPC SDK keeps these beside its cuda/X.Y.
        name = toolkit.root.name
        roots += [toolkit.root.parent.parent / part for part in (f"math_libs/{name}", f"comm_libs/{name}/nccl")]
    return roots + [Path(env[name]) for name in _PREFIX_VARIABLES if env.get(name)]


def _first(folders: Iterable[Path], *patterns: str) -> Path | None:
    return next((path for folder in folders for path in matching(folder, *patterns) if os.path.isfile(path)), None)
