"""What the trial extension showed, and the tables of known failures where it could not show it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import replace

from packaging.version import Version

from moedoctor.actions import ByHand, PrependPath, UnsetVariable
from moedoctor.catalog.compatibility import CUDA_FOR_GLIBC
from moedoctor.catalog.judge import judge
from moedoctor.catalog.known_bugs import KNOWN_BUGS
from moedoctor.catalog.variables import FLAG_VARIABLES
from moedoctor.facts import Facts
from moedoctor.findings import Finding, Fix
from moedoctor.remedies.compiler import show_pyconfig
from moedoctor.remedies.libraries import newer_libstdcxx
from moedoctor.remedies.shell import set_flags
from moedoctor.remedies.toolkit import AS_SYSTEM_HEADERS
from moedoctor.remedies.versions import make_build_fit, switch_compiler, switch_toolkit
from moedoctor.rules import compiler, installation, libraries, toolkit
from moedoctor.toolchain.trial import ExtensionTrial
from moedoctor.toolchain.variable_search import SYSTEM_HEADERS

_STANDARD_FLAG = re.compile(r"(?<!\S)--?std[= ](?:c|gnu)\+\+([012][0-9])(?!\S)")
_SIGNATURES = (
    *((bug.signature, "compiler.known-bug", "fail together") for bug in KNOWN_BUGS if bug.signature),
    (r"not defined for option 'std'|unrecognized command.line option .{1,3}-std=", "compiler.cxx-standard", ""),
    (r"version `(GLIBCXX|CXXABI)_", "loader.libstdcxx-too-old", "needs a newer libstdc++ than the one that loads"),
    (r"version `GLIBC_", "loader.glibc-too-old", "needs a newer glibc than this machine's"),
    (r"cannot open shared object file", "loader.library-missing", "needs a library that is not found"),
    (
        r"error: .?(new|functional|iostream|stdexcept|tuple|chrono|bits/\S+|features\.h).?(: No such| file not)",
        "compiler.missing",
        "lacks its own C or C++ headers",
    ),
    (r"cannot (execute|find) .{1,3}(as|ld)\b", "compiler.missing", "lacks its assembler or linker, from binutils"),
)
_WHEN_OPTIMISED = "Optimised extensions, such as pip builds, need it too. A small unoptimised one may load."
_STEPS = {"nvcc": "nvcc", "c++": "the C++ compiler", "link": "the link", "load": "loading it"}


def outcome(facts: Facts) -> Iterator[Finding]:
    trial = facts.trial
    if not (trial and trial.failed_step):
        return
    finding = _explain(facts, trial)
    rules = [toolkit.home, toolkit.named_nvcc, toolkit.parts, toolkit.against_torch, compiler.versions, standards]
    if trial.failed_step == "link":
        rules.append(libraries.usual_needs)
    causes = {each.id for rule in (*rules, installation.folders) for each in rule(facts) if each.severity == "error"}
    # These tell of a fault of their own. Any other failure follows from a cause that is already named.
    stands_alone = finding.id.startswith(
        ("probe.", "loader.libstdcxx", "loader.glibc", "compiler.known-bug", "toolkit.glibc")
    )
    if not causes or (stands_alone and finding.id not in causes):
        yield finding


def _explain(facts: Facts, trial: ExtensionTrial) -> Finding:
    if trial.timed_out:
        return _hang(facts, trial)
    found = _cause(facts, trial, f"A trial extension fails in {_STEPS[trial.failed_step or '']}")
    if not trial.passes_with:
        return found
    name, value = next(iter(trial.passes_with.items()))
    actions = [
        UnsetVariable(key) if each is None else set_flags(facts, key, each) for key, each in trial.passes_with.items()
    ]
    if found.id == "toolkit.glibc-conflict" and name == SYSTEM_HEADERS:
        return replace(found, fixes=(Fix(f"{AS_SYSTEM_HEADERS} The trial passes after this.", *actions), *found.fixes))
    if name == "CC":
        fix = Fix(f"Use {trial.passes_with['CXX']}. The trial passes with it.", *actions)
        if " " in facts.variables.get("CC", "") and trial.failed_step == "nvcc":
            found = replace(found, summary="CC holds more than a program's name, and torch hands it to nvcc as one")
        return replace(found, fixes=(fix, *newer_libstdcxx(facts, trial.output)))
    if name == "PATH":
        dropped = next(each for each in facts.variables["PATH"].split(":") if each not in str(value).split(":"))
        summary = f"The assembler or linker in {dropped} does not work with the compiler"
        fix = Fix("Take that folder out of PATH. The trial passes after this.", *actions)
        return Finding("compiler.missing", "error", summary, found.evidence, (fix,))
    cache = trial.compiler_cache if name == "TORCH_NO_COMPILER_WRAPPER" else None
    fix = Fix(f"{f'Build without {cache}' if cache else f'Correct {name}'}. The trial passes after this.", *actions)
    culprit = f"The {cache} on PATH" if cache else name
    setting = [f"{name}={facts.variables[name]}"] if name in facts.variables else []
    # A flag or another system's headers can make a sound compiler look incomplete, or glibc old.
    misleads = found.id == "compiler.missing" or (
        found.id.startswith("loader.") and trial.failed_step in ("nvcc", "c++")
    )
    finding_id = "toolchain.trial-failed" if misleads else found.id
    summary = f"{culprit} makes a trial extension fail in {_STEPS[trial.failed_step or '']}"
    folders = facts.variables.get(name, "").split(":") if name == "LD_LIBRARY_PATH" else []
    also = (
        each for each in installation.ninja(facts) if any(f"{one}/" in str(each.evidence) for one in folders if one)
    )
    return Finding(finding_id, "error", summary, (*found.evidence, *setting), (fix,), tuple(also))


def _hang(facts: Facts, trial: ExtensionTrial) -> Finding:
    tools = facts.extension_tools
    fixes: tuple[Fix, ...] = ()
    if trial.failed_step == "nvcc":
        # nvcc may be waiting for its host compiler, which is the first suspect where a variable chose it.
        hosts, toolkits = switch_compiler(facts, avoid=tools.nvcc_host.compiler), switch_toolkit(facts)
        fixes = (*hosts, *toolkits) if tools.nvcc_host.variable else (*toolkits, *hosts)
    elif trial.failed_step != "load":
        fixes = switch_compiler(facts, avoid=tools.cxx.compiler)
    fixes += (Fix("If the tools lie on a slow network disk, check again: a second read is quicker."),)
    summary = f"A trial extension hangs in {_STEPS[trial.failed_step or '']}"
    return Finding("probe.failed", "error", summary, (trial.output,), fixes)


def _cause(facts: Facts, trial: ExtensionTrial, summary: str) -> Finding:
    """Name the cause of a failed trial from its output alone."""
    tools = facts.extension_tools
    host = (tools.nvcc_host if trial.failed_step == "nvcc" else tools.cxx).compiler
    # Where a search found no cure, the machine's other compilers have failed too.
    other_compiler = switch_compiler(facts, avoid=host, only_new=trial.passes_with == {})
    for pattern, finding_id, words in _SIGNATURES:
        if line := next((line for line in trial.output.splitlines() if re.search(pattern, line)), None):
            fixes = (*newer_libstdcxx(facts, line), *other_compiler)
            if finding_id == "loader.library-missing" and line.startswith("libcudart"):
                summary, fixes = (
                    "What this toolkit links needs a libcudart that is not found",
                    switch_toolkit(facts),
                )
            elif finding_id == "compiler.known-bug":
                summary = f"nvcc {tools.toolkit and tools.toolkit.version} and {host} {words}"
            elif finding_id == "compiler.cxx-standard":
                summary = f"{_STEPS[trial.failed_step or '']} does not know torch's -std=c++{trial.standard}"
                fixes = switch_toolkit(facts) if "option 'std'" in line else fixes
            else:
                summary = f"{host} {words}" if finding_id == "compiler.missing" else f"What {host} builds {words}"
            notes = (_WHEN_OPTIMISED,) if finding_id == "loader.libstdcxx-too-old" and "trial.so" in line else ()
            return Finding(finding_id, "error", summary, (line.strip()[:500], *notes), fixes)

    if host.is_condas and "/pyconfig.h" in trial.output and (actions := show_pyconfig(facts)):
        summary = f"conda's {host} does not search /usr/include, where this Python keeps some of its headers"
        evidence = (f"They are in {facts.python.multiarch_headers}.",)
        return Finding("python.headers-missing", "error", summary, evidence, (Fix("Show it those.", *actions),))
    if locked := re.search(r"(?m)^(?:\S*sh: (?:line )?[0-9]+: )(/.+): Permission denied$", trial.output):
        program = os.path.normpath(locked[1])
        fix = Fix("As its owner, let it run.", ByHand.run("chmod", "a+rx", program))
        return Finding("fs.permission", "error", f"This user may not run {program}", (locked[0],), (fix,))
    found = trial.named_cause or Finding("toolchain.trial-failed", "error", summary)
    fixes = switch_toolkit(facts) if found.id.startswith(("toolkit.", "link.", "arch.")) else other_compiler
    if found.id == "toolkit.glibc-conflict":
        fixes = (Fix("Name conda-forge's gcc in CC and CXX: it brings older C headers of its own."), *fixes)
    return Finding(
        found.id,
        "error",
        summary if found.id.startswith(("fs.", "toolchain.")) else found.summary,
        found.evidence,
        fixes,
    )


def standards(facts: Facts) -> Iterator[Finding]:
    extension = facts.torch.cpp_extension if facts.torch else None
    if not (extension and facts.torch):
        return
    for name in FLAG_VARIABLES:
        flags = facts.variables.get(name, "")
        last = [int(number) for number in _STANDARD_FLAG.findall(flags)][-1:]
        # Elsewhere torch's own flag comes later on the command line, and wins.
        if name == "NVCC_APPEND_FLAGS" and last and last[0] < (extension.oldest_standard or 0):
            summary = f"{name} forces C++{last[0]}, and torch's headers need C++{extension.oldest_standard}"
            fix = Fix("Let torch choose.", set_flags(facts, name, _STANDARD_FLAG.sub("", flags).strip()))
            yield Finding("compiler.cxx-standard", "error", summary, (f"{name}={flags}",), (fix,))
    for conflict in facts.conflicts("compiler.cxx-standard"):
        if not facts.trial and libraries.toolkit_is_settled(facts):
            yield Finding(conflict.id, "error", conflict.summary, fixes=make_build_fit(facts))


def known_failures(facts: Facts) -> Iterator[Finding]:
    taken, host = facts.extension_tools.toolkit, facts.extension_tools.nvcc_host.compiler
    if not (taken and taken.version and host.version):
        return
    for conflict in judge(facts.setup):
        if (bug := conflict.bug) and not (bug.signature and facts.trial):
            evidence = (f"The error is in {bug.symptom} ({bug.source}). This was not tried here.",)
            fixes = switch_compiler(facts, avoid=host)
            yield Finding(bug.finding_id, "error" if bug.signature else "warning", conflict.summary, evidence, fixes)
    # Debian's toolkit has its headers among the system's.
    if not facts.trial and facts.host.glibc and not host.is_condas and taken.layout != "debian":
        needed = [cuda for since, cuda in CUDA_FOR_GLIBC.items() if Version(facts.host.glibc) >= Version(since)]
        marked = facts.variables.get(SYSTEM_HEADERS, "").split(":")
        unmarked = [folder for folder in taken.include_dirs[:1] if str(folder) not in marked]
        if needed and taken.version < max(needed) and unmarked:
            summary = f"The headers of CUDA {taken.version} are known to clash with glibc {facts.host.glibc}"
            fix = Fix(AS_SYSTEM_HEADERS, PrependPath(SYSTEM_HEADERS, unmarked[0]))
            yield Finding("toolkit.glibc-conflict", "warning", summary, ("This was not tried here.",), (fix,))
