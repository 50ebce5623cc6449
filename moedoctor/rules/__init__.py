"""Rules are pure functions from facts to findings, a file for each subject.

A rule that knows of a cause and its effects reports the cause, with the effects as its consequences.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from moedoctor.facts import Facts
from moedoctor.findings import Finding
from moedoctor.remedies.versions import needs_a_person
from moedoctor.rules import (
    abi,
    arch,
    compiler,
    driver,
    installation,
    libraries,
    log,
    module,
    project,
    python,
    toolkit,
    torch,
    trial,
)

Rule = Callable[[Facts], Iterable[Finding]]

# An error from one of these stops the build of an extension.
BUILD_RULES: tuple[Rule, ...] = (
    installation.folders,
    installation.edited_torch,
    installation.builder,
    toolkit.home,
    toolkit.named_nvcc,
    toolkit.parts,
    toolkit.against_torch,
    driver.against_toolkit,
    compiler.presence,
    compiler.versions,
    trial.standards,
    trial.outcome,
    trial.known_failures,
    abi.string_abi_flags,
    project.choice_of_toolkit,
    libraries.python_headers,
    libraries.usual_needs,
    installation.ninja,
    project.needs,
    arch.build_targets,
)

# Among findings of one severity, this is the order to fix them in: each may change the answers below it.
IMPORT_RULES: tuple[Rule, ...] = (
    python.interpreter,
    python.shadowed_copies,
    torch.installation,
    installation.overwritten_torch,
    python.hidden_modules,
    python.moecore_import,
    driver.health,
    driver.against_torch,
    arch.torch_itself,
    module.modules,
)
RULES: tuple[Rule, ...] = (
    *IMPORT_RULES,
    *BUILD_RULES,
    driver.against_nvrtc,
    libraries.displaced,
    libraries.nccl_versions,
    installation.jit_cache,
    installation.memory,
)

_SEVERITIES = ("error", "warning", "info")
# Said of the machine and again of what was asked about, these need saying only once, at the higher severity.
_SAID_ONCE = ("torch.missing", "torch.cpu-only", "toolkit.missing")


def diagnose(facts: Facts) -> list[Finding]:
    """Every finding, root cause first."""
    rules = RULES if facts.request.is_about_builds else IMPORT_RULES
    findings = [finding for rule in rules for finding in rule(facts)]
    folded = {consequence for finding in findings for consequence in _all_consequences(finding)}
    roots = (finding for finding in dict.fromkeys(findings) if finding not in folded)
    kept: dict[object, Finding] = {}
    said = False
    for finding in sorted(roots, key=lambda finding: _SEVERITIES.index(finding.severity)):
        if finding.fixes and needs_a_person(finding.fixes[0]):
            # What a person must do is said once, under the first finding that it cures.
            finding = replace(finding, fixes=() if said else finding.fixes)
            said = True
        kept.setdefault(finding.id if finding.id in _SAID_ONCE else finding, finding)
    return log.join(facts, facts.request.log, [*kept.values()]) if facts.request.log else [*kept.values()]


def _all_consequences(finding: Finding) -> Iterator[Finding]:
    for consequence in finding.consequences:
        yield consequence
        yield from _all_consequences(consequence)
