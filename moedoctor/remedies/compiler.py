"""Choosing and installing the host compiler."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from moedoctor.actions import Action, ByHand, CondaInstall, FetchCompiler, Link, PrependPath, SetVariable
from moedoctor.catalog.compatibility import GCC_FOR_STANDARD_MACRO
from moedoctor.catalog.judge import Setup, newest_compiler
from moedoctor.catalog.search import GCC_MAJORS
from moedoctor.catalog.variables import CCBIN_FLAG
from moedoctor.findings import Fix
from moedoctor.remedies.from_log import Values, advises, setup_from_log
from moedoctor.remedies.shell import set_flags
from moedoctor.remedies.toolkit import NEEDS_CONDA

if TYPE_CHECKING:
    from moedoctor.facts import Facts
    from moedoctor.probes.machine.compiler import Compiler

# Every nvcc from 11.7 on takes it, it has C++20, and it asks little of the libstdc++ that torch loads.
_USUAL_GCC = 11


def name_compilers(c: object, cxx: object) -> tuple[Action, ...]:
    """torch gives CC to nvcc, and compiles .cpp files with CXX."""
    return SetVariable("CC", str(c)), SetVariable("CXX", str(cxx))


def use_compiler(facts: Facts, compiler: Compiler) -> Fix:
    actions = name_compilers(compiler.c_path or compiler.path, compiler.path)
    if facts.extension_tools.nvcc_host.variable == "NVCC_APPEND_FLAGS":
        actions += (
            set_flags(facts, "NVCC_APPEND_FLAGS", CCBIN_FLAG.sub("", facts.variables["NVCC_APPEND_FLAGS"]).strip()),
        )
    return Fix(f"Use {compiler}.", *actions, *(show_pyconfig(facts) if compiler.is_condas else ()))


def show_pyconfig(facts: Facts) -> tuple[Action, ...]:
    """What conda's compilers need, if anything, to find all of Debian's Python headers."""
    if not (headers := facts.python.multiarch_headers):
        return ()
    folder = facts.home / "links" / headers.name
    return Link(headers, folder / headers.parent.name / headers.name), PrependPath("CPATH", folder)


def install_gcc(majors: Sequence[int], setup: Setup, facts: Facts | None) -> tuple[Fix, ...]:
    """The ways to get a gcc of one of these major versions, best first."""
    limit = facts.runtime.libstdcxx_gcc if facts else None
    majors = [each for each in majors if not limit or each <= limit] or majors
    usual = min(majors, key=lambda each: abs(each - _USUAL_GCC))
    if not facts:
        return _gcc_elsewhere(majors, usual, setup)
    from_system = _system_gcc(facts, majors)
    if (toolkit := facts.extension_tools.toolkit) and toolkit.layout == "debian":
        return (from_system,)  # conda's compilers do not search /usr/include.
    processor, prefix = facts.host.processor, facts.home / "conda" / f"gcc-{usual}"
    programs = prefix / "bin" / f"{processor}-conda-linux-gnu"
    platform = "linux-64" if processor == "x86_64" else f"linux-{processor}"
    from_conda = Fix(
        f"Install gcc {usual} from conda-forge, without root.{'' if facts.host.conda else NEEDS_CONDA}",
        FetchCompiler(usual, prefix, facts.host.conda, platform),
        *name_compilers(f"{programs}-gcc", f"{programs}-g++"),
        *show_pyconfig(facts),
    )
    return (from_conda, from_system) if facts.host.conda or not from_system.command else (from_system, from_conda)


def _gcc_elsewhere(majors: Sequence[int], usual: int, setup: Setup) -> tuple[Fix, ...]:
    """For a machine that cannot be examined."""
    is_open = majors[-1] == GCC_MAJORS[-1] and not setup.toolkit
    span = f"{majors[0]} to {majors[-1]}" if majors[1:] else str(majors[0])
    named = usual if is_open else _nearest(majors, setup.compiler.version.major if setup.compiler else majors[-1])
    summary = f"Set CC and CXX to gcc {f'{majors[0]} or later, as far as nvcc accepts' if is_open else span}."
    create = ByHand.run("conda", "create", "-n", f"gcc{usual}", "-c", "conda-forge", f"gxx={usual}")
    from_conda = Fix(f"Install gcc {usual} from conda-forge, without root, and name it in CC and CXX.", create)
    return Fix(summary, *name_compilers(f"gcc-{named}", f"g++-{named}")), *[from_conda] * (usual >= 8)


def _nearest(majors: Sequence[int], present: int) -> int:
    """The gcc that is nearest to the system's own is the likeliest to be on offer."""
    return min(majors, key=lambda major: abs(major - present))


def _system_gcc(facts: Facts, majors: Sequence[int]) -> Fix:
    if not facts.host.has_apt:
        return Fix(f"Install g++ {min(majors)} to {max(majors)} with the system's package manager.")
    present = [each.version for each in facts.compilers if each.family == "gcc" and each.version and not each.is_condas]
    suffix = f"-{_nearest(majors, present[0].major)}" if present else ""
    install = apt_install(f"g++{suffix}", facts)
    return Fix(f"Install the system's g++{suffix}.", install, *name_compilers(f"gcc{suffix}", f"g++{suffix}"))


def apt_install(packages: str, facts: Facts | None = None) -> ByHand:
    """A container has neither sudo nor lists of packages."""
    apt = "apt-get" if facts and facts.host.user_id == 0 else "sudo apt-get"
    return ByHand(f"{apt} update && {apt} install {shlex.join(packages.split())}", needs_root=True)


@advises("compiler.cxx-standard")
def _standard(values: Values) -> Iterator[Fix]:
    needed, given = values.get("standard"), values.get("cxx_standard")
    if needed and given and given < needed:
        yield Fix(f"Change -std=c++{given} to -std=c++{needed} in the project's setup.py or CMakeLists.txt.")
    elif needed and given and (gcc := GCC_FOR_STANDARD_MACRO.get(needed)):
        yield Fix(f"If the command that failed had -std=c++{given}, its compiler is too old: use gcc {gcc} or later.")


@advises("compiler.missing")
def _any_gcc(values: Values) -> Iterator[Fix]:
    if "compiler" in values:
        yield Fix("Build with gcc. A cluster's modules often set these variables.", *name_compilers("gcc", "g++"))
    elif re.fullmatch(r"(.*/)?([\w.]+-)*(gcc|[gc]\+\+|cc)(-[\d.]+)?", values.get("name", "")):
        gcc = newest_compiler(setup_from_log(values), "gcc")
        yield Fix("If g++ is installed, name it.", *name_compilers("gcc", "g++"))
        yield Fix("Install it from conda-forge, without root.", CondaInstall((f"gxx={gcc}" if gcc else "gxx",)))


@advises("build.source-error")
def _missing_include(values: Values) -> Iterator[Fix]:
    if re.fullmatch(r"u?int\w+_t", values.get("name", "")):
        yield Fix("Add `#include <cstdint>` to that file. Before gcc 13, other headers included it.")
    elif "windows" in values and "math_constant" in values:
        define = (SetVariable("CL", "/D_USE_MATH_DEFINES"), SetVariable("NVCC_APPEND_FLAGS", "-D_USE_MATH_DEFINES"))
        yield Fix("MSVC has constants such as M_PI only with _USE_MATH_DEFINES.", *define)
