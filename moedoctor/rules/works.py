"""What works on this machine: the end of every report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from moedoctor.catalog.compatibility import OLDEST_TORCH_FOR_MOECORE
from moedoctor.facts import Facts
from moedoctor.findings import Finding
from moedoctor.probes.binaries.module import Module
from moedoctor.rules import BUILD_RULES
from moedoctor.rules.module import findings_for


@dataclass(frozen=True)
class Verdict:
    ok: bool | None
    """None where it was not tried."""
    reason: str


@dataclass(frozen=True)
class Works:
    moecore_on_cpu: Verdict
    build_kernels: Verdict
    run_kernels: Verdict
    build_extensions: Verdict


_NOT_TRIED = Verdict(None, "not tried")


def what_works(facts: Facts, findings: Sequence[Finding]) -> Works:
    return Works(_moecore_on_cpu(facts), _build_kernels(facts), _run_kernels(facts), _build_extensions(facts, findings))


def import_verdict(facts: Facts, module: Module) -> Verdict:
    if errors := [each.id for each in findings_for(facts, module) if each.severity == "error"]:
        return Verdict(False, f"see {', '.join(dict.fromkeys(errors))}")
    if not module.imported:
        return _NOT_TRIED
    return Verdict(False, "torch does not import") if module.imported.error else Verdict(True, "in a child process")


def _torch_obstacle(facts: Facts, *, needs_cuda: bool) -> str | None:
    if facts.python.problem:
        return "Python could not be examined"
    if not facts.torch:
        return "torch is not installed"
    if not (facts.torch_imports or facts.request.quick):
        return "torch does not import"
    return "torch is not a CUDA build" if needs_cuda and not facts.torch_has_cuda else None


def _moecore_on_cpu(facts: Facts) -> Verdict:
    if obstacle := _torch_obstacle(facts, needs_cuda=False):
        return Verdict(False, obstacle)
    if not facts.torch_suits_moecore:
        return Verdict(False, f"it needs torch {OLDEST_TORCH_FOR_MOECORE} or later")
    if not facts.python.copies.get("moecore"):
        return Verdict(False, "moecore is not installed")
    if facts.torch_import and facts.torch_import.moecore_error:
        return Verdict(False, "it fails to import or to run")
    return _NOT_TRIED if facts.request.quick else Verdict(True, "a small layer ran")


def _build_kernels(facts: Facts) -> Verdict:
    kernels = facts.kernels
    if kernels.refusal:
        return Verdict(False, kernels.refusal.summary)
    return _NOT_TRIED if facts.request.quick else Verdict(True, str(kernels.toolchain))


def _run_kernels(facts: Facts) -> Verdict:
    if (on_cpu := _moecore_on_cpu(facts)).ok is False:
        return on_cpu
    if not facts.driver.gpus:
        return Verdict(False, "no GPU was found")
    if obstacle := _torch_obstacle(facts, needs_cuda=True):
        return Verdict(False, obstacle)
    if facts.torch_import and not facts.torch_import.cuda_available:
        return Verdict(False, "torch cannot use the GPU")
    problems = [build.problem for build in facts.kernels.builds if build.problem]
    if len(problems) == len(facts.kernels.builds):
        return Verdict(False, problems[-1])
    partly = f", but not on every GPU: {problems[-1]}" if problems else "; `moedoctor selftest` proves it"
    return Verdict(None if facts.request.quick else True, f"a build fits{partly}")


def _build_extensions(facts: Facts, findings: Sequence[Finding]) -> Verdict:
    if obstacle := _torch_obstacle(facts, needs_cuda=True):
        return Verdict(False, obstacle)
    ids = [each.id for rule in BUILD_RULES for each in rule(facts) if each.severity == "error"]
    if ids:
        return Verdict(False, f"see {', '.join(dict.fromkeys(ids))}")
    if not facts.extension_tools.toolkit:
        return Verdict(False, "torch finds no CUDA toolkit")
    if not facts.trial:
        return Verdict(None, "the versions agree, but nothing was compiled")
    hindrances = ("toolkit.headers-missing", "build.no-arch", "ninja.missing")
    noted = ", ".join(dict.fromkeys(each.id for each in findings if each.id in hindrances))
    return Verdict(True, f"a trial one compiled, linked and loaded{f', but see {noted}' if noted else ''}")
