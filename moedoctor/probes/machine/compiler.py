"""Host C++ compilers."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.version import Version

from moedoctor.catalog.judge import HostCompiler
from moedoctor.system.files import is_executable, matching, path_folders, real
from moedoctor.system.process import run, threads

Family = Literal["gcc", "clang", "other"]

LAUNCHERS = ("ccache", "sccache", "distcc")

_VARIABLES = ("NVCC_CCBIN", "CUDAHOSTCXX", "CXX")
_GCC_NAMES = ("g++", "c++", "g++-[0-9]*", "*-conda*-linux-gnu-g++")
_CLANG_NAMES = ("clang++", "clang++-[0-9]*")
# Others imitate clang's macros and clang imitates gcc's, so the order matters.
_VERSION_MACROS: tuple[tuple[Family, tuple[str, ...]], ...] = (
    ("other", ("__NVCOMPILER_MAJOR__", "__NVCOMPILER_MINOR__")),
    ("other", ("__INTEL_LLVM_COMPILER",)),
    ("other", ("__INTEL_COMPILER",)),
    ("clang", ("__clang_major__", "__clang_minor__", "__clang_patchlevel__")),
    ("gcc", ("__GNUC__", "__GNUC_MINOR__", "__GNUC_PATCHLEVEL__")),
)


@dataclass(frozen=True)
class Compiler:
    name: str
    """As it was asked for: a path, or a name to look up."""
    path: Path | None = None
    """None if there is no such program. Links are kept, since a compiler's behaviour depends on its name."""
    family: Family = "other"
    version: Version | None = None
    """None if it cannot process C++, and then `problem` says why."""
    problem: str | None = None
    answered: bool = True
    """False if it hung or printed nonsense, so that nothing is known of it."""
    c_path: Path | None = None
    """The C compiler that goes with it."""

    @property
    def is_condas(self) -> bool:
        """Whether it is from conda-forge. Those bring C headers of their own, and do not search the system's."""
        return self.path is not None and "-conda" in real(self.path).name

    @property
    def for_judge(self) -> HostCompiler | None:
        return HostCompiler(self.family, self.version) if self.version else None

    def __str__(self) -> str:
        kind = Path(self.name).name if self.family == "other" else self.family
        return f"{kind} {self.version}" if self.version else self.name


def describe_compiler(name: str | Path, env: Mapping[str, str] = os.environ) -> Compiler:
    """Ask a compiler for its version. `name` is a path, a program on PATH or a command such as "ccache g++"."""
    name = os.fspath(name)
    if not name.strip():
        return Compiler(name, problem="it is set, but empty, and torch takes that for a program's name")
    path = _locate(name, env)
    if not path:
        return Compiler(name, problem=f"{name} is not {'an executable file' if os.sep in name else 'on PATH'}")
    # Unlike --version, this fails for a gcc that was installed without its C++ half.
    outcome = run([path, "-dM", "-E", "-x", "c++", os.devnull], env={**env, "LC_ALL": "C"})
    macros = dict(re.findall(r"^#define (\w+) ([0-9]+)$", outcome.stdout, re.MULTILINE))
    for family, names in _VERSION_MACROS:
        if outcome.ok and all(macro in macros for macro in names):
            version = Version(".".join(macros[macro] for macro in names))
            return Compiler(name, path, family, version, c_path=_c_compiler_beside(path))
    reason = next((line for line in outcome.stderr.splitlines() if "error" in line.lower()), None)
    return Compiler(name, path, problem=reason or outcome.describe(), answered=not (outcome.ok or outcome.timed_out))


def find_compilers(env: Mapping[str, str] = os.environ, *, extra_dirs: Iterable[Path] = ()) -> tuple[Compiler, ...]:
    """Every C++ compiler, working or not, each once: those that variables name, then gcc, then clang.

    `extra_dirs` are searched after PATH. A conda toolkit keeps a compiler that suits it beside its nvcc.
    """
    paths: dict[Path, Path] = {}
    for path in filter(is_executable, _candidates(env, extra_dirs)):
        # Every link in a compiler cache's folder leads to the one program.
        paths.setdefault(path if real(path).name in LAUNCHERS else real(path), path)
    with threads() as pool:
        return tuple(pool.map(lambda path: describe_compiler(path, env), paths.values()))


def _c_compiler_beside(path: Path) -> Path | None:
    sibling = path.with_name(path.name.replace("clang++", "clang").replace("g++", "gcc").replace("c++", "cc"))
    return sibling if is_executable(sibling) else None


def _locate(command: str, env: Mapping[str, str]) -> Path | None:
    program = next((word for word in command.split() if Path(word).name not in LAUNCHERS), command)
    search_path = os.pathsep.join(os.get_exec_path(env))
    found = shutil.which(command, path=search_path) or shutil.which(program, path=search_path)
    return Path(os.path.abspath(found)) if found and not os.path.isdir(found) else None


def _candidates(env: Mapping[str, str], extra_dirs: Iterable[Path]) -> Iterator[Path]:
    for variable in _VARIABLES:
        if env.get(variable) and (path := _locate(env[variable], env)):
            yield path
    folders = [*path_folders(env), *extra_dirs, *matching("/opt/rh", "*toolset-*/root/usr/bin")]
    for names in (_GCC_NAMES, _CLANG_NAMES):
        for folder in dict.fromkeys(folders):
            yield from matching(folder, *names)
