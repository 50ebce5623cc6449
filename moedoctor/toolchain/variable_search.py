"""After a failed trial: find, by trying, the one change of variables with which it passes."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from moedoctor.catalog.judge import Setup, judge
from moedoctor.catalog.variables import NVCC_FLAG_VARIABLES
from moedoctor.probes.machine.compiler import Compiler
from moedoctor.probes.machine.python import Python
from moedoctor.probes.machine.search_paths import split_flags
from moedoctor.probes.machine.torch_tools import ExtensionTools
from moedoctor.system.files import is_executable, real
from moedoctor.system.process import TRIAL_TIMEOUT
from moedoctor.toolchain.trial import ExtensionTrial

Variables = Mapping[str, str | None]
"""New values of variables; None unsets one."""

SYSTEM_HEADERS = "CPLUS_INCLUDE_PATH"
"""Between system headers, nvcc lets pass the declarations in which an older toolkit and a newer glibc differ."""

_OF_ANY_COMPILER = ("CPATH", "CPLUS_INCLUDE_PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH", "LD_LIBRARY_PATH", "TMPDIR")
_OF_HOST_CODE = ("CXXFLAGS", "CFLAGS", "CPPFLAGS")
_OF_LINKING = ("LDFLAGS", "LIBRARY_PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", *_OF_HOST_CODE)
_SUSPECTS = {
    "nvcc": ("PYTORCH_NVCC", *NVCC_FLAG_VARIABLES, *_OF_ANY_COMPILER),
    "c++": (*_OF_HOST_CODE, *_OF_ANY_COMPILER),
    "link": _OF_LINKING,
    "load": _OF_LINKING,
}
_PLAIN = re.compile(
    r"unsupported (GNU|clang) version|cannot find -lcudart"
    r"|unrecognized command.line option .{1,3}-std=c\+\+2|-linux-gnu/python[^/]+/pyconfig\.h"
)
_MOST_COMPILERS = 3


def is_plain_failure(failed: ExtensionTrial, python: Python, tools: ExtensionTools) -> bool:
    """The versions or the toolkit's folders tell the cause, so a search would only take time."""
    toolkit, cuda = tools.toolkit, python.torch.cuda if python.torch else None
    if toolkit and toolkit.version and (not toolkit.runtime_version or (cuda and cuda.major != toolkit.version.major)):
        return True
    if tools.home and not tools.home.has_headers and re.search(r"cuda_runtime(_api)?\.h", failed.output):
        return True
    return bool(_PLAIN.search(failed.output))


def find_passing_variables(
    failed: ExtensionTrial,
    passes: Callable[[Mapping[str, str]], bool],
    tools: ExtensionTools,
    compilers: Sequence[Compiler],
    env: Mapping[str, str],
) -> Variables | None:
    """Empty if no change helps; None if the time ran out first."""
    deadline = time.monotonic() + TRIAL_TIMEOUT
    for change in _changes(failed, tools, compilers, env):
        if time.monotonic() > deadline:
            return None
        if passes({name: value for name, value in {**env, **change}.items() if value is not None}):
            return change
    return {}


def _changes(
    failed: ExtensionTrial, tools: ExtensionTools, compilers: Sequence[Compiler], env: Mapping[str, str]
) -> Iterator[Variables]:
    """The likeliest first, and among those the smallest."""
    if "exception specification is incompatible" in failed.output and tools.toolkit:
        folders = [*map(str, tools.toolkit.include_dirs[:1]), *filter(None, [env.get(SYSTEM_HEADERS)])]
        yield {SYSTEM_HEADERS: ":".join(folders)}
    suspects = [
        name for name in _SUSPECTS[failed.failed_step or ""] if env.get(name) or (name, env.get(name)) == ("TMPDIR", "")
    ]
    for name in suspects:
        if (rest := _without_what_is_named(name, env[name], failed.output)) is not None:
            yield {name: rest or None}
            suspects = [each for each in suspects if rest or each != name]
    if failed.compiler_cache:
        yield {"TORCH_NO_COMPILER_WRAPPER": "1"}
    yield from _without_first_binutils(env)
    yield from ({name: None} for name in suspects)
    for compiler in _other_compilers(tools, compilers, env)[:_MOST_COMPILERS]:
        yield {"CC": str(compiler.c_path or compiler.path), "CXX": str(compiler.path)}


def _without_what_is_named(name: str, value: str, output: str) -> str | None:
    """The value without the flags or folders that the error mentions; None if it mentions none."""
    is_list = name.endswith("PATH")
    parts = value.split(":") if is_list else split_flags(value)
    stems = {part: re.sub("^-[-lDIL]?", "", part) for part in parts}
    kept = [part for part in parts if len(stems[part]) < 4 or stems[part] not in output]
    return None if kept == parts else (":" if is_list else " ").join(kept)


def _without_first_binutils(env: Mapping[str, str]) -> Iterator[Variables]:
    """gcc takes `as` and `ld` from PATH, where those of conda, Homebrew or a cross compiler may come first."""
    folders = env.get("PATH", "").split(":")
    intruders = []
    for program in ("as", "ld"):
        holders = [folder for folder in folders if is_executable(Path(folder, program))]
        if len({real(Path(folder, program)) for folder in holders}) > 1:
            intruders.append(holders[0])
    for intruder in dict.fromkeys(intruders):
        yield {"PATH": ":".join(folder for folder in folders if folder != intruder)}


def _other_compilers(tools: ExtensionTools, compilers: Sequence[Compiler], env: Mapping[str, str]) -> list[Compiler]:
    limits = (tools.toolkit.max_gcc, tools.toolkit.max_clang) if tools.toolkit else (None, None)
    is_named = any(name in env for name in ("CC", "CXX", "NVCC_CCBIN")) or tools.nvcc_host.variable
    taken = tools.cxx.compiler.path
    return [
        each
        for each in compilers
        if each.path and each.version and each.family != "other"
        if not judge(Setup(compiler=each.for_judge, newest_compilers=limits))
        if not (taken and real(each.path) == real(taken)) or (is_named and str(each.path) != env.get("CXX"))
    ]
