"""Import what was installed, as a plain shell would."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from moedoctor.extensions.audit import Audit
from moedoctor.extensions.cuda_home import STUB
from moedoctor.extensions.packages import installed
from moedoctor.extensions.plan import Plan
from moedoctor.extensions.variables import plain_environment
from moedoctor.extensions.wheel import Wheel
from moedoctor.findings import Finding, Fix
from moedoctor.logs import explain
from moedoctor.probes.children import ask
from moedoctor.probes.machine.python import Python, probe_python
from moedoctor.system.elf import BadElf
from moedoctor.system.fatbin import GpuCode, read_gpu_code
from moedoctor.system.files import matching, real

_TIMEOUT = 300.0
_NOT_THE_PRODUCT = re.compile(r"tests?|testing|examples?|benchmarks?|docs?|scripts?|tools?|setup|conftest")


@dataclass(frozen=True)
class _Attempt:
    error: str | None = None
    missing_module: str | None = None
    place: str | None = None


def imports(python: Python, name: str) -> bool:
    """Whether the installed distribution `name` imports after torch, with each of its compiled modules."""
    found = installed(python).get(canonicalize_name(name))
    files = [str(file) for file in (found and found.files) or ()]
    compiled = [file for file in files if re.search(r"\.(cpython-[^/]*|abi3)\.so$|(^|/)_C\.so$", file)]
    return found is not None and not _import(_modules(files, compiled), python, plain_environment()).error


def serves(plan: Plan, name: str) -> bool:
    """Whether the installed distribution `name` imports and, if it has GPU code, has some for each known target."""
    codes: set[GpuCode] = set()
    for file in getattr(installed(plan.python).get(name), "files", None) or ():
        with contextlib.suppress(BadElf):
            codes.update(read_gpu_code(file.locate()) if ".so" in file.suffixes else ())
    targets = plan.targets.sms if codes and not plan.targets.is_default else ()
    return all(any(code.runs_on(sm) for code in codes) for sm in targets) and imports(plan.python, name)


def verify(wheel: Wheel, audit: Audit, scratch: Path) -> list[Finding]:
    """Import the wheel's packages. Compiled modules are imported by name, since a package may hide their failure."""
    plan = audit.plan
    names = _modules(
        wheel.files, [str(each.path.relative_to(wheel.unpacked)) for each in audit.binaries if each.is_extension]
    )
    env, findings = plain_environment(), []
    if shadowed := _shadowed(wheel, names, plan):
        return [shadowed]
    if audit.needs_driver and not plan.cuda_home:
        summary = f"{wheel.name} needs NVIDIA's driver, and this machine has none, so it was not imported"
        return [Finding("driver.missing", "warning", summary)]
    if audit.needs_driver:
        env["LD_LIBRARY_PATH"] = ":".join(filter(None, (str(_stand_ins(plan, scratch)), env.get("LD_LIBRARY_PATH"))))
        summary = f"{wheel.name} needs NVIDIA's driver to be imported, and this machine has none"
        evidence = ("The build is sound: it imports once a stub stands in for the driver.",)
        fix = Fix("Import it on a machine with the driver, or start the container with --gpus all.")
        findings.append(Finding("driver.missing", "warning", summary, evidence, (fix,)))
    attempt = _import(names, plan.python, env)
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


def _modules(files: Sequence[str], compiled: Sequence[str]) -> list[str]:
    """What a user imports, leaving aside the tests and examples that many wheels carry by mistake."""
    tops = (re.fullmatch(r"(\w+)(/__init__)?\.py", name) for name in files)
    names = [top[1] for top in tops if top and not _NOT_THE_PRODUCT.fullmatch(top[1])]
    names += (".".join((*Path(file).parent.parts, Path(file).name.partition(".")[0])) for file in compiled)
    return [name for name in names if all(map(str.isidentifier, name.split(".")))]


def _import(names: Sequence[str], python: Python, env: dict[str, str]) -> _Attempt:
    request = json.dumps({"names": names, "files": [], "torch_first": True, "first_entries": []})
    answer, outcome = ask(python.executable, "import_module", request, timeout=_TIMEOUT, env=env)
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
