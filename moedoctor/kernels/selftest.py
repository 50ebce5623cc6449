"""Run moecore's self-test in a child process, and turn what it reports, or the way it dies, into findings."""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass, field
from typing import Any, Literal

from moedoctor.actions import ByHand
from moedoctor.findings import Finding, Fix
from moedoctor.system import process

# Seconds are usual. The rest is for a first import from a network disk, and for the driver compiling PTX.
TIMEOUT = 600.0

_MARK = "moecore-selftest:"
_IMPORT_TORCH, _IMPORT_MOECORE = "import torch", "import moecore"
_LAST_LINES = 12

# The child takes this process's import path, so it tests the moecore that `moedoctor build` builds for.
_CHILD = f"""
import sys
sys.path[:] = sys.argv[1:]
import faulthandler, json
faulthandler.enable()
def report(event): print("\\n{_MARK}" + json.dumps(event), flush=True)
report(dict(started={_IMPORT_TORCH!r}))
import torch
report(dict(started={_IMPORT_MOECORE!r}))
import moecore.selftest
for event in moecore.selftest.events(): report(event)
report(dict(finished=True))
"""

_DIAGNOSE = Fix("Look for the cause in the environment.", ByHand("moedoctor check"))


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "failed", "skipped"]
    reason: str | None = None
    error: float | None = None
    """Of a comparison that passed: the largest relative error, by norm, among the output and the gradients."""
    row_error: float | None = None


@dataclass
class Report:
    imported: dict[str, Any] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def run(*, require_gpu: bool, timeout: float = TIMEOUT) -> Report:
    outcome = process.run([sys.executable, "-c", _CHILD, *sys.path], timeout=timeout)
    events = [json.loads(line.removeprefix(_MARK)) for line in outcome.stdout.split("\n") if line.startswith(_MARK)]

    report = Report(imported={"python": sys.executable})
    running, finished, mismatches = "start Python", False, []
    for event in events:
        running = event.get("started", running)
        finished = event.get("finished", finished)
        report.imported |= event.get("imported", {})
        report.findings += [_obstacle_finding(require_gpu, **obstacle) for obstacle in event.get("obstacles", ())]
        if "check" in event:
            report.checks.append(Check(**event["check"]))
            if event["mismatch"]:
                mismatches.append(report.checks[-1])

    if mismatches:
        report.findings.append(_mismatch_finding(mismatches))
    if not (finished and outcome.ok):
        step = "exit Python" if finished else running
        ending = f"the process {outcome.failure or 'exited early'}"
        report.checks.append(Check(step, "failed", ending))
        if not finished:
            report.checks.append(Check("the remaining checks", "skipped", ending))
        report.findings.append(_death_finding(step, ending, outcome))
    report.findings.sort(key=lambda finding: finding.severity != "error")
    return report


def _obstacle_finding(require_gpu: bool, finding_id: str, reason: str, command: str | None, broken: bool) -> Finding:
    fixes: tuple[Fix, ...] = ()
    if command:
        fixes = (_DIAGNOSE if command == _DIAGNOSE.command else Fix("Run this, then test again.", ByHand(command)),)
    return Finding(
        finding_id,
        "error" if broken or require_gpu else "warning",
        f"The kernels were not tested: {reason}",
        evidence=("--require-gpu asks that they be.",) if require_gpu else (),
        fixes=fixes,
    )


def _mismatch_finding(checks: list[Check]) -> Finding:
    return Finding(
        "selftest.mismatch",
        "error",
        f"moecore's results differ from the reference in {len(checks)} of the checks.",
        evidence=tuple(f"{check.name}: {check.reason}" for check in checks),
        fixes=(
            _DIAGNOSE,
            Fix("Report it to moecore's maintainers, with this output.", ByHand("moedoctor selftest --json")),
        ),
    )


def _death_finding(step: str, ending: str, outcome: process.Outcome) -> Finding:
    # After a fatal signal the message comes first, and the outermost frames last.
    _, fatal, trace = outcome.stderr.partition("Fatal Python error")
    lines = [line for line in (fatal + trace or outcome.stderr).splitlines() if line.strip()]
    evidence = tuple(line[:500] for line in (lines[:_LAST_LINES] if fatal else lines[-_LAST_LINES:]))
    if step == _IMPORT_TORCH and "ModuleNotFoundError: No module named 'torch'" in lines:
        return Finding("torch.missing", "error", f"torch is not installed for {sys.executable}.", fixes=(_DIAGNOSE,))
    if step == _IMPORT_TORCH and not outcome.timed_out:
        return Finding("torch.import-failed", "error", f"torch cannot be imported: {ending}.", evidence, (_DIAGNOSE,))
    return Finding("selftest.crashed", "error", f'The self-test stopped at "{step}": {ending}.', evidence, (_DIAGNOSE,))
