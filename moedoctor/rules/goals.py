"""Which findings `moedoctor fix` sets out to cure, and by which of their fixes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from moedoctor.actions import ByHand, FetchToolkit, Rebuild
from moedoctor.facts import Facts
from moedoctor.findings import Finding, Fix
from moedoctor.probes.machine.python import choose_interpreter
from moedoctor.rules import module, torch

# These are only warnings, since a machine need not build anything. Where it does, each of them stops builds.
_HINDER_BUILDS = (
    *("toolkit.missing", "toolkit.headers-missing", "toolkit.glibc-conflict", "nccl.headers-missing"),
    *("compiler.missing", "compiler.known-bug", "python.headers-missing", "link.library-missing"),
    *("ninja.missing", "build.no-arch", "build.out-of-memory", "arch.not-in-binary"),
)


def goals(facts: Facts, findings: Sequence[Finding], *, will_build: bool = False) -> list[Finding]:
    """Every error, and the warnings that stand in the way of what was asked about."""
    builds = will_build or facts.project or any(each.version for each in facts.toolkits)
    of_modules = {each: one.asked for one in facts.modules for each in module.findings_for(facts, one)}

    def matters(warning: Finding) -> bool:
        if warning in of_modules:
            return of_modules[warning] and warning.id.startswith(("extension.", "toolkit."))
        if warning.id == "torch.cpu-only":
            return bool(facts.driver.gpus)
        return bool(facts.project if warning.id == "build.stale" else builds and warning.id in _HINDER_BUILDS)

    return [each for each in findings if each.severity == "error" or (each.severity == "warning" and matters(each))]


def automatic_fixes(finding: Finding) -> list[Fix]:
    """Return the fixes that need neither root nor a person. Replacing torch counts only if nothing else does."""
    gentle = [fix for fix in finding.fixes if fix.safety in ("safe", "packages")]
    return gentle or [fix for fix in finding.fixes if fix.safety == "torch"]


def commands_that_cure(facts: Facts, findings: Sequence[Finding]) -> list[Fix]:
    """The `fix` that would cure some of these findings, and the `install` that builds what they are about."""
    request, commands = facts.request, []
    python = () if facts.python.executable == Path(choose_interpreter()) else ("--python", str(facts.python.executable))
    archs = [word for arch in request.archs for word in ("--arch", arch)]
    # `fix --module` leaves the toolchain alone.
    of_imports = [*torch.installation(facts), *module.modules(facts)] if request.modules else []
    is_narrow = request.modules and not request.project
    curable = [fixes[0] for each in goals(facts, findings) if (fixes := automatic_fixes(each))]
    actions = [action for fix in curable for action in fix.actions]
    fetch = ["--fetch-toolkit"] * any(isinstance(action, FetchToolkit) for action in actions)
    if curable:
        is_of_imports = any(automatic_fixes(each) and each.severity == "error" for each in of_imports)
        asked = [word for name in request.modules if is_of_imports or not is_narrow for word in ("--module", name)]
        asked += ["--project", str(request.project)] if request.project else []
        asked += ["--log", request.log.path] if request.log and request.log.path else []
        summary = "moedoctor can apply such fixes itself, and check that they work:"
        commands.append(Fix(summary, ByHand.run("moedoctor", "fix", *python, *asked, *archs, *fetch)))
    rebuilt = [action.source for action in actions if isinstance(action, Rebuild) and not action.editable]
    for source in dict.fromkeys([*([str(request.project)] if request.project else []), *rebuilt]):
        summary = f"moedoctor can build and install {source} with a toolchain that works:"
        commands.append(Fix(summary, ByHand.run("moedoctor", "install", *python, *archs, *fetch, source)))
    return commands
