"""torch itself: is it there, does it import, and can it use CUDA?"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from moedoctor.actions import ByHand, SetVariable, UnsetVariable
from moedoctor.catalog.compatibility import OLDEST_TORCH_FOR_MOECORE
from moedoctor.facts import Facts
from moedoctor.findings import Finding, Fix, first_few
from moedoctor.probes.machine.python import Torch, TorchImport
from moedoctor.remedies.libraries import newer_libstdcxx, unload_or_unset
from moedoctor.remedies.packages import install
from moedoctor.remedies.shell import check_again, drop_from_list
from moedoctor.remedies.torch import reinstall_torch, restore_nvidia_wheel
from moedoctor.remedies.versions import install_torch
from moedoctor.rules import toolkit, trial
from moedoctor.rules.import_errors import loader_error_id, out_of_address_space
from moedoctor.rules.installation import ninja

_TRACED_IMPORT = ("-X", "faulthandler", "-c", "import torch")
_NOT_IN_PACKAGE = re.compile(r"cannot import name '(\w+)' from '(\w+)[\w.]*' \(.*-packages/")


def installation(facts: Facts) -> Iterator[Finding]:
    torch, attempt = facts.torch, facts.torch_import
    if facts.python.problem:
        return
    if torch is None:
        summary = f"torch is not installed for {facts.python.executable}"
        yield Finding("torch.missing", "error", summary, fixes=install_torch(facts))
    elif _is_for_another_python(facts) and not (attempt and (attempt.works_without or not attempt.error)):
        yield _for_another_python(facts, torch)
    elif attempt and attempt.error:
        yield _import_failure(facts, attempt)
    elif torch.hip:
        yield Finding("platform.unsupported", "warning", f"torch {torch.version} is built for ROCm, not for CUDA")
    elif torch.version and not torch.cuda:
        gpus = tuple(f"It cannot use this machine's {gpu.name}." for gpu in facts.driver.gpus[:1])
        summary = f"torch {torch.version} is a CPU-only build"
        needs = facts.project.needs if facts.project else None
        is_needed = needs and needs.torch_headers and needs.requires_cuda
        why = ("The project is a CUDA extension, which this torch cannot build.",) if is_needed else ()
        yield Finding("torch.cpu-only", "error" if why else "warning", summary, (*why, *gpus), install_torch(facts))
    yield from _too_old(facts)


def _too_old(facts: Facts) -> Iterator[Finding]:
    if (torch := facts.torch) and not facts.torch_suits_moecore and facts.python.copies.get("moecore"):
        summary = f"moecore needs torch {OLDEST_TORCH_FOR_MOECORE} or later, and this is {torch.version}"
        yield Finding("torch.too-old", "warning", summary, fixes=install_torch(facts, f">={OLDEST_TORCH_FOR_MOECORE}"))


def _is_for_another_python(facts: Facts) -> bool:
    suffixes = facts.torch.suffixes if facts.torch else ()
    return bool(suffixes) and set(suffixes).isdisjoint(facts.python.extension_suffixes)


def _for_another_python(facts: Facts, torch: Torch) -> Finding:
    summary = f"torch is compiled for another Python than {facts.python.version}"
    source = facts.python.copies["torch"][0].source
    evidence = (f"{torch.path / '_C'}{torch.suffixes[0]}, from {source}",)
    fix = reinstall_torch(facts)
    if source == "PYTHONPATH" and (drop := drop_from_list(facts, source, torch.path.parent)):
        own = install_torch(replace(facts, python=replace(facts.python, torch=None), torch_import=None))[0]
        fix = Fix("Take that folder out of PYTHONPATH, and give this Python its own.", *drop, *own.actions)
    return Finding("torch.import-failed", "error", summary, evidence, (fix,))


def _import_failure(facts: Facts, attempt: TorchImport) -> Finding:
    assert facts.torch and attempt.error
    evidence = (attempt.error, f"torch is at {facts.torch.path}")
    see_it = Fix("See the whole error.", ByHand.run(facts.python.executable, *_TRACED_IMPORT))
    if attempt.timed_out:
        longer = check_again(facts, "--import-timeout", "300")
        fix = Fix("If it is only slow, as on a network file system, wait longer.", longer)
        return Finding("probe.failed", "error", "Importing torch did not finish", evidence, (fix,))
    failure = Finding(
        "torch.import-failed", "error", "torch does not import", evidence, (reinstall_torch(facts), see_it)
    )
    if not (variable := attempt.works_without):
        return _cause_in_its_environment(facts, attempt, failure) or failure
    if not variable.startswith("LD_"):
        return _shadowed(facts, variable, failure)
    brought = [each for each in facts.runtime.from_variables if each.found_by == variable]
    named = [each for each in brought if each.name.partition(".so")[0].lower() in attempt.error.lower()]
    culprits = [each for each in facts.runtime.displaced if each in brought] or named or brought
    undo = unload_or_unset(facts, variable, culprits[:1])
    evidence_of_cause = (*(str(each.path) for each in culprits[:3]), "torch imports without that variable.")
    finding_id = _kind_of_library(attempt.error) or "loader.wrong-library"
    summary = f"{variable} brings in a library that breaks torch"
    others = (*ninja(facts), *trial.outcome(facts))
    also = [each for each in others if any(str(culprit.path) in " ".join(each.evidence) for culprit in culprits)]
    return Finding(finding_id, "error", summary, evidence_of_cause, undo, (failure, *also))


def _kind_of_library(error: str) -> str | None:
    """The id for an error that shows a library to be older than torch needs."""
    if re.search("undefined symbol: p?nccl", error):
        return "nccl.version"
    if re.search(r"undefined symbol: _*(cu|nv)|version `lib", error):
        return "loader.wrong-library"
    return loader_error_id(error) if "version `" in error else None


def _cause_in_its_environment(facts: Facts, attempt: TorchImport, failure: Finding) -> Finding | None:
    """Explain a failed import of torch by something that it needs being absent, or of another release."""
    assert facts.torch and attempt.error
    error, reinstall = attempt.error, reinstall_torch(facts)
    if damaged := facts.runtime.damaged:
        evidence = (*(str(each.problem) for each in damaged[:3]), *failure.evidence)
        fixes = (*restore_nvidia_wheel(facts, damaged[0].name), reinstall) if len(damaged) == 1 else (reinstall,)
        return replace(failure, evidence=evidence, fixes=fixes)
    if absent := facts.runtime.not_found:
        summary = f"torch needs {first_few(absent)}, which the loader does not find"
        fixes = (*restore_nvidia_wheel(facts, absent[0]), reinstall) if len(absent) == 1 else (reinstall,)
        return Finding("loader.library-missing", "error", summary, (), fixes, (failure,))
    if limited := out_of_address_space(facts, "torch", error):
        return replace(limited, evidence=(), consequences=(failure,))
    if (finding_id := _kind_of_library(error)) == "nccl.version":
        nccl = facts.runtime.nccl
        summary = f"torch needs a newer NCCL than the {(nccl and nccl.version) or 'one'} that loads"
        where = (f"{nccl.path}. NCCL's wheels for two CUDA versions overwrite each other.",) if nccl else ()
        return Finding(
            finding_id, "error", summary, where, (*restore_nvidia_wheel(facts, "libnccl"), reinstall), (failure,)
        )
    if finding_id == "loader.wrong-library":
        summary = "The CUDA libraries that load with torch are of releases that do not fit together"
        return Finding(finding_id, "error", summary, (), (reinstall,), (failure,))
    if finding_id:
        library = "glibc" if "glibc-" in finding_id else "libstdc++"
        other = Fix(f"Use a newer {library}, or a torch that is built for this system.")
        fixes = (*newer_libstdcxx(facts, error), other)
        return Finding(finding_id, "error", f"torch needs a newer {library} than loads here", (), fixes, (failure,))
    if attempt.missing_module and attempt.missing_module.partition(".")[0] != "torch":
        summary = f"torch imports {attempt.missing_module}, which is not installed"
    elif (old := _NOT_IN_PACKAGE.search(error)) and old[2] != "torch":
        summary = f"torch imports {old[1]} from {old[2]}, and the installed release has no such name"
    else:
        return None
    wanted = f"torch=={facts.torch.version.public}" if facts.torch.version else "torch"
    fixes = (Fix("Install what torch depends on.", install(facts, wanted)), reinstall)
    return Finding("python.dependency-missing", "error", summary, (), fixes, (failure,))


def _shadowed(facts: Facts, place: str, failure: Finding) -> Finding:
    """Report that a package from `place`, which is "PYTHONPATH" or "the user site", keeps torch from importing."""
    winner = facts.python.copies["torch"][0]
    is_torch = winner.source in place
    if place == "PYTHONPATH":
        drop = drop_from_list(facts, place, winner.path.parent) if is_torch else ()
        fix = Fix("Take that folder out of PYTHONPATH.", *drop) if drop else Fix("Drop it.", UnsetVariable(place))
    else:
        fix = Fix("Leave the user site out of the import path.", SetVariable("PYTHONNOUSERSITE", "1"))
    summary = f"A {'copy of torch' if is_torch else 'package'} from {place} hides the one that works"
    where = winner.path if is_torch else facts.variables.get(place) or facts.python.user_site
    # What is said of the wrong torch's version goes with it.
    of_its_version = (*toolkit.against_torch(facts), *_too_old(facts)) if is_torch else ()
    evidence = (str(where), f"torch imports without {place}.")
    return Finding("python.shadowed", "error", summary, evidence, (fix,), (failure, *of_its_version))
