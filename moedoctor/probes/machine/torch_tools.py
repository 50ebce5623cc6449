"""Predict the tools that `torch.utils.cpp_extension` takes, which are often not the ones on PATH."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from moedoctor.catalog.variables import CCBIN_FLAG
from moedoctor.probes.machine.compiler import Compiler, describe_compiler
from moedoctor.probes.machine.toolkit import Toolkit, describe_toolkit, is_bare_link
from moedoctor.system.files import is_executable, path_folders, real
from moedoctor.system.process import run, threads

DEFAULT_HOME = "/usr/local/cuda"


@dataclass(frozen=True)
class CudaHome:
    """The folder that torch takes as CUDA_HOME. It runs bin/nvcc there, and passes include and lib64 unchecked."""

    path: Path
    source: str
    """One of "CUDA_HOME", "CUDA_PATH", "PATH" or "default"."""
    exists: bool = True
    has_headers: bool = True
    nvcc_is_bare_link: bool = False
    is_toolkit_root: bool = True
    """False where its bin/nvcc only starts one that lives elsewhere."""
    toolkit: Toolkit | None = None
    """What its bin/nvcc leads to."""
    nvcc_is_locked: bool = False
    """Its bin/nvcc is there, but this user may not run it."""
    passed_over: tuple[tuple[str, Path], ...] = ()
    """The later sources that name a folder too."""

    @property
    def is_explicit(self) -> bool:
        return self.source in ("CUDA_HOME", "CUDA_PATH")


@dataclass(frozen=True)
class ChosenCompiler:
    compiler: Compiler
    variable: str | None = None
    """The variable that names it; None for the default."""


@dataclass(frozen=True)
class ExtensionTools:
    home: CudaHome | None
    """What a CUDA build of torch takes. A CPU-only torch takes none."""
    cxx: ChosenCompiler
    nvcc_host: ChosenCompiler
    nvcc_archs: tuple[str, ...] = ()
    """What that nvcc compiles for, as in "sm_90a". Empty if it does not say."""
    named_nvcc_is_absent: bool = False
    """PYTORCH_NVCC is set, and a shell would find no such program."""

    @property
    def toolkit(self) -> Toolkit | None:
        return self.home.toolkit if self.home else None


def predict_extension_tools(env: Mapping[str, str] = os.environ) -> ExtensionTools:
    with threads() as pool:
        cxx = pool.submit(describe_compiler, env.get("CXX", "c++"), env)
        home = _predict_home(env)
        nvcc_host = _predict_nvcc_host(home.toolkit if home else None, env)
        archs = _nvcc_archs(home.toolkit) if home and home.toolkit and home.toolkit.version else ()
        chosen_cxx = ChosenCompiler(cxx.result(), "CXX" if "CXX" in env else None)
        return ExtensionTools(home, chosen_cxx, nvcc_host, archs, _named_nvcc_is_absent(env))


def _named_nvcc_is_absent(env: Mapping[str, str]) -> bool:
    command = env.get("PYTORCH_NVCC")
    if command is None or re.search(r"""["'\\$~=]""", command):
        return False  # Only a shell can tell what that runs.
    programs = [word for index, word in enumerate(command.split()) if not index or word.endswith("nvcc")]
    return not (programs and all(shutil.which(word, path=env.get("PATH")) for word in programs))


def _nvcc_archs(toolkit: Toolkit) -> tuple[str, ...]:
    """List nvcc's architectures from its help, which unlike --list-gpu-code has those with a suffix."""
    lists = re.findall(r"Allowed values for this option:([^.]*)", run([toolkit.nvcc, "--help"]).stdout)
    return tuple(dict.fromkeys(re.findall(r"'(sm_[0-9]+[af]?)'", " ".join(lists))))


def _predict_home(env: Mapping[str, str]) -> CudaHome | None:
    candidates = [(Path(env[name]), name) for name in ("CUDA_HOME", "CUDA_PATH") if env.get(name)]
    if not candidates and "CUDA_PATH" in env:
        return None  # torch takes an empty CUDA_PATH for an answer.
    candidates += [(folder.parent, "PATH") for folder in path_folders(env) if is_executable(folder / "nvcc")]
    if os.path.exists(DEFAULT_HOME):
        candidates.append((Path(DEFAULT_HOME), "default"))
    if not candidates:
        return None
    path, source = candidates[0]
    nvcc = path / "bin" / "nvcc"
    toolkit = describe_toolkit(path, env) if is_executable(nvcc) else None
    return CudaHome(
        path=path,
        source=source,
        exists=os.path.isdir(path),
        has_headers=os.path.isfile(path / "include" / "cuda_runtime_api.h"),
        nvcc_is_bare_link=is_bare_link(nvcc),
        is_toolkit_root=toolkit is not None and toolkit.root == real(path),
        toolkit=toolkit,
        nvcc_is_locked=os.path.isfile(nvcc) and not is_executable(nvcc),
        passed_over=tuple(dict.fromkeys((later, folder) for folder, later in candidates[1:])),
    )


def _predict_nvcc_host(toolkit: Toolkit | None, env: Mapping[str, str]) -> ChosenCompiler:
    # The last -ccbin wins, and torch's, made from CC, stands between the two flag variables. CXX plays no part.
    named = {
        "NVCC_APPEND_FLAGS": _last_ccbin(env.get("NVCC_APPEND_FLAGS", "")),
        "CC": env.get("CC"),
        "NVCC_PREPEND_FLAGS": _last_ccbin(env.get("NVCC_PREPEND_FLAGS", "")),
        "NVCC_CCBIN": env.get("NVCC_CCBIN"),
    }
    for variable, name in named.items():
        if name or (variable == "CC" and name is not None):
            program = os.path.join(name, "gcc") if os.path.isdir(name) else name
            return ChosenCompiler(describe_compiler(_as_nvcc_finds(program, toolkit), env), variable)
    return ChosenCompiler(describe_compiler(_as_nvcc_finds("gcc", toolkit), env))


def _as_nvcc_finds(program: str, toolkit: Toolkit | None) -> str:
    """Resolve a compiler's name as nvcc does: in its own folder first, where Debian keeps a gcc for it."""
    return (shutil.which(program, path=toolkit.nvcc.parent) if toolkit else None) or program


def _last_ccbin(flags: str) -> str | None:
    return next((quoted or bare for quoted, bare in reversed(CCBIN_FLAG.findall(flags))), None)
