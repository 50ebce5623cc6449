"""The interpreter and its import path."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from moedoctor.actions import ByHand, SetVariable, Uninstall
from moedoctor.catalog.packages import compiled_names
from moedoctor.facts import Facts
from moedoctor.findings import Finding, Fix, Severity, first_few
from moedoctor.probes.machine.python import Copy
from moedoctor.remedies.shell import drop_from_list
from moedoctor.rules import module, torch


def interpreter(facts: Facts) -> Iterator[Finding]:
    if facts.python.problem:
        yield Finding("probe.failed", "error", "Python could not be examined", (facts.python.problem,))


def shadowed_copies(facts: Facts) -> Iterator[Finding]:
    for name, copies in facts.python.copies.items():
        if len(copies) < 2:
            continue
        winner, *hidden = copies
        if name == "torch" and facts.torch_import and winner.source in (facts.torch_import.works_without or ""):
            continue  # torch's own rule has the proof that this copy is the cause.
        # Hiding the system's packages is what an environment is for.
        intended = winner.source == "site-packages" and all(copy.source == "system site-packages" for copy in hidden)
        # A stray file or an unbuilt checkout explains a failed import. A whole copy may fail for its own reasons.
        is_incomplete = winner.path.suffix == ".py" or (not winner.version and any(copy.version for copy in hidden))
        is_incomplete |= name not in ("torch", "moecore") and winner.source != "site-packages"
        consequences = _import_failures(facts, name) if is_incomplete else ()
        severity: Severity = "error" if consequences else "info" if intended else "warning"
        yield Finding(
            "python.shadowed",
            severity,
            f"There are {len(copies)} copies of {name}, and the one from {_place(winner)} hides the rest",
            (f"imported: {_describe(winner)}", *(f"hidden:   {_describe(copy)}" for copy in hidden)),
            () if intended else (_uncover(facts, name, winner),),
            consequences,
        )


def hidden_modules(facts: Facts) -> Iterator[Finding]:
    if facts.torch_import and (files := facts.torch_import.hidden_modules):
        summary = "A file in the working directory has the name of a module that torch imports"
        evidence = (first_few(files), "A script that is started here gets that file instead, and torch may fail on it.")
        paths = [Path(each).parent if each.endswith("/__init__.py") else Path(each) for each in files]
        fix = Fix("Rename it, or start Python from another folder.", *map(_rename, paths))
        yield Finding("python.shadowed", "warning", summary, evidence, (fix,))


def moecore_import(facts: Facts) -> Iterator[Finding]:
    copies, error = facts.python.copies.get("moecore"), facts.torch_import and facts.torch_import.moecore_error
    if copies and error and facts.torch_suits_moecore and facts.request.is_about_builds:
        evidence = (error, f"moecore is at {copies[0].path}")
        fix = Fix("See the whole error.", ByHand("moedoctor selftest"))
        yield Finding("python.import-failed", "error", "moecore fails to import or to run", evidence, (fix,))


def _import_failures(facts: Facts, name: str) -> tuple[Finding, ...]:
    rule = {"torch": torch.installation, "moecore": moecore_import}.get(name)
    examined = [each for each in facts.modules if name in (each.package, *compiled_names(each.package))]
    findings = rule(facts) if rule else (each for one in examined for each in module.findings_for(facts, one))
    return tuple(finding for finding in findings if finding.severity == "error")


def _place(copy: Copy) -> str:
    article = {
        "working directory": "the ",
        "user site": "the ",
        ".pth file": "a ",
        "egg": "an ",
        "editable install": "an ",
    }
    return article.get(copy.source, "") + copy.source


def _describe(copy: Copy) -> str:
    return f"{copy.path} ({copy.source}{f', {copy.version}' if copy.version else ''})"


def _rename(path: Path) -> ByHand:
    return ByHand.run("mv", "-n", path, path.with_name(f"my_{path.name}"))


def _uncover(facts: Facts, name: str, winner: Copy) -> Fix:
    if winner.source == "working directory" and winner.path.suffix == ".py":
        return Fix("Rename that file: it hides the package from every script beside it.", _rename(winner.path))
    if winner.source == "working directory":
        return Fix(f"To import the installed {name}, start Python from another folder.", ByHand("cd .."))
    if winner.source == "PYTHONPATH":
        folder = winner.path.parent
        return Fix(f"Take {folder} out of PYTHONPATH.", *drop_from_list(facts, "PYTHONPATH", folder))
    if winner.source == "user site":
        return Fix("Leave the user site out of the import path.", SetVariable("PYTHONNOUSERSITE", "1"))
    installed = (each for one in facts.modules for each in one.copies if each.copy == winner)
    distribution = next((each.distribution.name for each in installed if each.distribution), name)
    return Fix(
        "If the hidden copy is the one you want, remove the other.", Uninstall(facts.python.installer, distribution)
    )
