"""The two host compilers of an extension build: torch's for .cpp files, and nvcc's for .cu files."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from moedoctor.catalog.compatibility import (
    GCC_FOR_NVCC,
    GCC_FOR_TORCH_HEADERS,
    NEWEST_COMPILERS,
    oldest_gcc,
    release,
)
from moedoctor.catalog.known_bugs import KNOWN_BUGS, KnownBug
from moedoctor.catalog.releases import GCC_FOR_STANDARD
from moedoctor.facts import Facts
from moedoctor.findings import Finding, Fix, Severity
from moedoctor.fixes import export
from moedoctor.probes.machine.compiler import LAUNCHERS, Compiler
from moedoctor.probes.machine.toolkit import Toolkit
from moedoctor.probes.machine.torch_tools import CCBIN_FLAG, ChosenCompiler
from moedoctor.rules import downloads
from moedoctor.rules.fixes import link_into_store, show_pyconfig

_HOST_ROLE = "nvcc's host compiler"
_CXX_ROLE = "torch's C++ compiler"
_OLDEST_ON_OFFER, _NEWEST_ON_OFFER = 7, 15


def presence(facts: Facts) -> Iterator[Finding]:
    tools = facts.extension_tools
    roles = {_CXX_ROLE: tools.cxx, **({_HOST_ROLE: tools.nvcc_host} if tools.toolkit else {})}
    broken = {role: chosen for role, chosen in roles.items() if chosen.compiler.problem}
    if not broken:
        return
    evidence = tuple(f"{role}{_origin(chosen)}: {chosen.compiler.problem}" for role, chosen in broken.items())
    subject = " and ".join(broken)
    if not any(chosen.compiler.answered for chosen in broken.values()):
        yield Finding("probe.failed", "error", f"{subject} could not be examined", evidence, switch_compiler(facts))
        return
    # A machine that only runs code needs no compiler.
    expected = tools.toolkit or any(chosen.variable or chosen.compiler.path for chosen in broken.values())
    severity: Severity = "error" if expected else "warning"
    summary = f"{subject} {'are' if len(broken) > 1 else 'is'} missing or cannot compile C++"
    yield Finding("compiler.missing", severity, summary, evidence, switch_compiler(facts))


def versions(facts: Facts) -> Iterator[Finding]:
    tools = facts.extension_tools
    toolkit, host, cxx = tools.toolkit, tools.nvcc_host, tools.cxx
    fixes = switch_compiler(facts)
    passed = facts.trial is not None and facts.trial.with_cuda and not facts.trial.failed_step
    if toolkit and (limit := _exceeded_limit(host.compiler, toolkit)):
        summary = f"{host.compiler} is too new for nvcc {toolkit.version}, which takes {limit}"
        source = toolkit.header("crt/host_config.h") if toolkit.max_gcc else "NVIDIA's documentation"
        note = "A small trial compiled all the same." if passed else f"The limit is in {source}."
        evidence = (_identify(_HOST_ROLE, host), note)
        yield Finding("compiler.too-new", "warning" if passed else "error", summary, evidence, fixes)
    elif toolkit and (refused := _refused_by_torch(facts, cxx.compiler)):
        summary = f"{cxx.compiler} is too new for torch, which wants less than {refused} with CUDA {toolkit.version}"
        evidence = (_identify(_CXX_ROLE, cxx), "torch's own check stops a setup.py that has .cu files.")
        yield Finding("compiler.too-new", "error", summary, evidence, (*_by_bare_name(facts, cxx.compiler), *fixes))
    elif _torchs_limit(facts, cxx.compiler) and (program := _unknown_to_torch(cxx.compiler)):
        summary = f"torch takes {program} for a C++ compiler of version 0.0.0, and refuses it as too old"
        evidence = (f"CXX={cxx.compiler.name}", "torch's own check stops a setup.py that has .cu files.")
        yield Finding("compiler.too-old", "error", summary, evidence, fixes)

    torch_version = facts.torch.version if facts.torch else None
    needs = [(_CXX_ROLE, cxx, f"torch {torch_version}", _oldest_for_torch(facts))]
    if toolkit and facts.torch_has_cuda:
        needs.append((_HOST_ROLE, host, f"torch {torch_version}", oldest_gcc(GCC_FOR_TORCH_HEADERS, torch_version)))
    if toolkit:
        needs.append((_HOST_ROLE, host, f"nvcc {toolkit.version}", oldest_gcc(GCC_FOR_NVCC, toolkit.version)))
    for role, chosen, user, oldest in needs:
        if _is_gcc_before(chosen.compiler, oldest):
            summary = f"{chosen.compiler} is too old for {user}, which needs gcc {oldest} or later"
            yield Finding("compiler.too-old", "error", summary, (_identify(role, chosen),), fixes)
            return


def _oldest_for_torch(facts: Facts) -> int:
    """nvcc drops a standard that its host lacks, but gcc itself stops. Every gcc since 5 takes -std=c++17."""
    if not (torch := facts.torch):
        return 0
    standard = (torch.cpp_extension and torch.cpp_extension.standard) or 0
    for_flag = GCC_FOR_STANDARD.get(str(standard), 0) if standard > 17 else 0
    return max(oldest_gcc(GCC_FOR_TORCH_HEADERS, torch.version), for_flag)


def _origin(chosen: ChosenCompiler) -> str:
    return f", from {chosen.variable}" if chosen.variable else ""


def _identify(role: str, chosen: ChosenCompiler) -> str:
    return f"{role} is {chosen.compiler.path}{_origin(chosen)}."


def _newest(family: str, toolkit: Toolkit) -> int | None:
    gcc, clang = NEWEST_COMPILERS.get(release(toolkit.version) if toolkit.version else "", (None, None))
    return {"gcc": toolkit.max_gcc or gcc, "clang": toolkit.max_clang or clang}.get(family)


def _exceeded_limit(compiler: Compiler, toolkit: Toolkit) -> str | None:
    newest = _newest(compiler.family, toolkit)
    exceeded = newest and compiler.version and compiler.version.major > newest
    return f"{compiler.family} up to {newest}" if exceeded else None


def _refused_by_torch(facts: Facts, compiler: Compiler) -> Version | None:
    """The first version that torch's own table refuses, if this compiler has reached it."""
    limit = None if _unknown_to_torch(compiler) else _torchs_limit(facts, compiler)
    return limit if limit and compiler.version and compiler.version >= limit else None


def _torchs_limit(facts: Facts, compiler: Compiler) -> Version | None:
    """None where torch does not check the compiler."""
    toolkit, extension = facts.extension_tools.toolkit, facts.torch.cpp_extension if facts.torch else None
    is_off = facts.variables.get("TORCH_DONT_CHECK_COMPILER_ABI") in ("ON", "1", "YES", "TRUE", "Y")
    version = facts.torch.version if facts.torch else None
    is_off |= bool(version and version.pre and version.local)  # A build from source, such as 2.9.0a0+145a3a7.
    if is_off or not (toolkit and toolkit.version and extension and compiler.version and facts.torch_has_cuda):
        return None
    # torch picks the table by the program's name.
    return extension.refuses_from("clang" if compiler.name.startswith("clang") else "gcc", toolkit.version)


def _unknown_to_torch(compiler: Compiler) -> str | None:
    """The program that torch asks for a version, if it is neither gcc nor clang. That is the first word of CXX."""
    first = Path(compiler.name.split()[0]).name if compiler.name.strip() else ""
    is_foreign = compiler.family == "other" and not re.search(r"gcc|g\+\+|gnu-c|clang", str(compiler.path))
    return first if first in LAUNCHERS or is_foreign else None


def _by_bare_name(facts: Facts, compiler: Compiler) -> tuple[Fix, ...]:
    """torch holds a clang that is named by its path to gcc's limit."""
    if compiler.family != "clang" or not compiler.path or _refused_by_torch(facts, replace(compiler, name="clang++")):
        return ()
    command = f"{link_into_store(facts, compiler.path, 'clang++', 'PATH')} && {export(CXX='clang++')}"
    return (Fix("Name it without its folder, or torch takes it for gcc.", command),)


def _is_gcc_before(compiler: Compiler, major: int) -> bool:
    return compiler.family == "gcc" and compiler.version is not None and compiler.version.major < major


def switch_compiler(
    facts: Facts, avoid: Compiler | None = None, among: Sequence[Compiler] | None = None
) -> tuple[Fix, ...]:
    """One compiler that both nvcc and torch accept: one that is here, or else one to install."""
    toolkit = facts.extension_tools.toolkit
    oldest = max(_oldest_for_torch(facts), oldest_gcc(GCC_FOR_NVCC, toolkit.version if toolkit else None))
    newest = _newest("gcc", toolkit) if toolkit else None
    if newest and newest < oldest:
        return (Fix(f"Use a newer toolkit: this one takes gcc up to {newest}, and torch needs {oldest} or later."),)
    for compiler in facts.compilers if among is None else among:
        if compiler.family == "other" or not compiler.path or _is_gcc_before(compiler, oldest):
            continue
        if (avoid and avoid.path in (compiler.path, compiler.c_path)) or known_bugs(facts, compiler):
            continue
        if toolkit and toolkit.layout == "debian" and compiler.is_condas:
            continue
        if not (toolkit and _exceeded_limit(compiler, toolkit)) and not _refused_by_torch(facts, compiler):
            return (Fix(f"Use {compiler}.", _select(facts, compiler)),)
    majors = range(max(oldest, _OLDEST_ON_OFFER), (newest or _NEWEST_ON_OFFER) + 1)
    late_releases = {major: Compiler("g++", family="gcc", version=Version(f"{major}.4")) for major in majors}
    sound = [
        major for major, gcc in late_releases.items() if not (known_bugs(facts, gcc) or _refused_by_torch(facts, gcc))
    ]
    if not sound:
        return (Fix("Use another toolkit: no gcc is known to suit both this one and torch."),)
    return downloads.compiler(facts, sound)


def known_bugs(facts: Facts, compiler: Compiler) -> list[KnownBug]:
    """Those of this compiler with torch's nvcc."""
    toolkit, torch = facts.extension_tools.toolkit, facts.torch
    if not (toolkit and toolkit.version and compiler.family == "gcc" and compiler.version):
        return []
    pybind11 = torch.cpp_extension.pybind11 if torch and torch.cpp_extension else None
    versions = (toolkit.version, compiler.version, torch.version if torch else None, pybind11)
    return [bug for bug in KNOWN_BUGS if bug.affects(*versions)]


def _select(facts: Facts, compiler: Compiler) -> str:
    assert compiler.path
    # torch hands CC to nvcc, but a build may also compile C with it.
    variables = {"CC": str(compiler.c_path or compiler.path), "CXX": str(compiler.path)}
    if facts.extension_tools.nvcc_host.variable == "NVCC_APPEND_FLAGS":
        variables["NVCC_APPEND_FLAGS"] = CCBIN_FLAG.sub("", facts.variables["NVCC_APPEND_FLAGS"]).strip()
    return " && ".join([export(**variables), *(show_pyconfig(facts) if compiler.is_condas else ())])
