"""The two host compilers of an extension build: torch's for .cpp files, and nvcc's for .cu files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from moedoctor.actions import SetVariable
from moedoctor.catalog.compatibility import (
    release,
)
from moedoctor.catalog.judge import Conflict, judge
from moedoctor.facts import Facts
from moedoctor.findings import Finding, Fix, Severity
from moedoctor.probes.machine.compiler import LAUNCHERS, Compiler
from moedoctor.probes.machine.torch_tools import ChosenCompiler
from moedoctor.remedies.shell import link_into_store
from moedoctor.remedies.versions import make_build_fit, switch_compiler

_HOST_ROLE = "nvcc's host compiler"
_CXX_ROLE = "torch's C++ compiler"
_TORCH_CHECKS = "torch's own check stops a setup.py that has .cu files."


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
    toolkit, cxx = tools.toolkit, tools.cxx.compiler
    foreign = _unknown_to_torch(facts, cxx)
    too_new = [each for each in facts.conflicts("compiler.too-new") if not (foreign and "cxx" in each.parts)]
    if too_new and toolkit and "toolkit" in too_new[0].parts:
        passed = facts.trial is not None and facts.trial.with_cuda and not facts.trial.failed_step
        source = toolkit.header("crt/host_config.h") if toolkit.max_gcc else "NVIDIA's documentation"
        note = "A small trial compiled all the same." if passed else f"The limit is in {source}."
        yield _finding(facts, too_new[0], "warning" if passed else "error", note)
    elif too_new:
        found = _finding(facts, too_new[0], "error", _TORCH_CHECKS)
        yield replace(found, fixes=(*_by_bare_name(facts, cxx), *found.fixes))
    elif foreign:
        summary = f"torch takes {foreign} for a C++ compiler of version 0.0.0, and refuses it as too old"
        yield Finding("compiler.too-old", "error", summary, (f"CXX={cxx.name}", _TORCH_CHECKS), switch_compiler(facts))
    for conflict in facts.conflicts("compiler.too-old"):
        if not conflict.bug:
            yield _finding(facts, conflict, "error")


def _finding(facts: Facts, conflict: Conflict, severity: Severity, *notes: str) -> Finding:
    tools = facts.extension_tools
    role, chosen = (_CXX_ROLE, tools.cxx) if "cxx" in conflict.parts else (_HOST_ROLE, tools.nvcc_host)
    evidence = (f"{role} is {chosen.compiler.path}{_origin(chosen)}.", *notes)
    return Finding(conflict.id, severity, conflict.summary, evidence, make_build_fit(facts))


def _origin(chosen: ChosenCompiler) -> str:
    return f", from {chosen.variable}" if chosen.variable else ""


def _unknown_to_torch(facts: Facts, compiler: Compiler) -> str | None:
    """The program that torch asks for a version, if it is neither gcc nor clang. That is the first word of CXX."""
    setup = facts.setup
    is_checked = setup.toolkit and any(cuda == release(setup.toolkit) for _, cuda, _ in setup.torch_refuses)
    if not (is_checked and setup.torch_cuda and compiler.version):
        return None
    first = Path(compiler.name.split()[0]).name if compiler.name.strip() else ""
    is_foreign = compiler.family == "other" and not re.search(r"gcc|g\+\+|gnu-c|clang", str(compiler.path))
    return first if first in LAUNCHERS or is_foreign else None


def _by_bare_name(facts: Facts, compiler: Compiler) -> tuple[Fix, ...]:
    """Offer to name clang without its folder, since torch applies gcc's limit to one that is named by path."""
    if compiler.family != "clang" or not compiler.path or judge(replace(facts.setup, cxx=compiler.for_judge)):
        return ()
    actions = (*link_into_store(facts, compiler.path, "clang++", "PATH"), SetVariable("CXX", "clang++"))
    return (Fix("Name it without its folder, or torch takes it for gcc.", *actions),)
