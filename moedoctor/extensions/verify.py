"""Import what was installed, as a plain shell would."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moedoctor.extensions.audit import Audit
from moedoctor.extensions.cuda_home import STUB
from moedoctor.extensions.plan import Plan
from moedoctor.extensions.variables import plain_environment
from moedoctor.extensions.wheel import Wheel
from moedoctor.findings import Finding, Fix
from moedoctor.logs import explain
from moedoctor.probes.children import ask
from moedoctor.probes.machine.python import probe_python
from moedoctor.system.files import matching, real

_TIMEOUT = 300.0


@dataclass(frozen=True)
class _Attempt:
    error: str | None = None
    missing_module: str | None = None
    place: str | None = None


def verify(wheel: Wheel, audit: Audit, plan: Plan, scratch: Path) -> list[Finding]:
    """Compiled modules are imported by name, since a package may hide their failure."""
    files = [binary.path.relative_to(wheel.unpacked) for binary in audit.binaries if binary.is_extension]
    compiled = [".".join((*file.parent.parts, file.name.partition(".")[0])) for file in files]
    compiled = [name for name in compiled if all(part.isidentifier() for part in name.split("."))]
    names = [*wheel.packages, *compiled]
    env, findings = plain_environment(), []
    if shadowed := _shadowed(wheel, names, plan):
        return [shadowed]
    if audit.needs_driver:
        env["LD_LIBRARY_PATH"] = ":".join(filter(None, (str(_stand_ins(plan, scratch)), env.get("LD_LIBRARY_PATH"))))
        summary = f"{wheel.name} needs NVIDIA's driver to be imported, and this machine has none"
        evidence = ("The build is sound: it imports once a stub stands in for the driver.",)
        fix = Fix("Import it on a machine with the driver, or start the container with --gpus all.")
        findings.append(Finding("driver.missing", "warning", summary, evidence, (fix,)))
    attempt = _import(names, plan, env)
    if not attempt.error:
        return findings
    causes = explain(attempt.error)
    if not plan.driver.gpus and causes and causes[0].id.startswith("driver."):
        summary = f"{wheel.name} asks for a GPU as it is imported, and this machine has none"
        return [Finding("driver.missing", "warning", summary, (attempt.error,))]
    missing = (attempt.missing_module or "").partition(".")[0]
    if missing and missing not in {name.partition(".")[0] for name in names}:
        summary = f"{wheel.name} imports {missing}, and does not declare that it needs it"
        fix = Fix(f"Install the package that has {missing}, and run this again: nothing will be compiled twice.")
        return [Finding("python.dependency-missing", "error", summary, (attempt.place or attempt.error,), (fix,))]
    kind = causes[0].id if causes and causes[0].id != "log.unrecognised" else "python.import-failed"
    return [Finding(kind, "error", f"{wheel.name} was built, and does not import in a plain shell", (attempt.error,))]


def _import(names: Sequence[str], plan: Plan, env: dict[str, str]) -> _Attempt:
    request = json.dumps({"names": names, "files": [], "torch_first": True, "first_entries": []})
    answer, outcome = ask(plan.python.executable, "import_module", request, timeout=_TIMEOUT, env=env)
    if answer is None:
        return _Attempt(f"The process {outcome.ending()}")
    missing = answer.get("missing_module")
    return _Attempt(answer.get("error"), missing, dict(answer["not_found"]).get(missing))


def _stand_ins(plan: Plan, scratch: Path) -> Path:
    """The stubs under the loader's names, for this one import."""
    folder = scratch / "stubs"
    folder.mkdir(exist_ok=True)
    for stub in matching((plan.cuda_home / STUB).parent, "*.so") if plan.cuda_home else ():
        if not (link := folder / f"{stub.name}.1").is_symlink():
            link.symlink_to(stub)
    return folder


def _shadowed(wheel: Wheel, names: Sequence[str], plan: Plan) -> Finding | None:
    tops = sorted({name.partition(".")[0] for name in names})
    python = probe_python(plan.python.executable, packages=tops, env=plain_environment())
    for top in tops:
        copies = [copy for copy in python.copies.get(top, ()) if copy.source != "working directory"]
        own = [copy for copy in copies if matching(copy.path.parent, f"*-{wheel.version}.dist-info")]
        if own and real(copies[0].path) != real(own[0].path):
            summary = f"Another copy of {top} would be imported in place of the new one"
            evidence = (f"{copies[0].path}, through {copies[0].source}",)
            return Finding("python.shadowed", "error", summary, evidence, (Fix("Take that copy off the path."),))
    return None
