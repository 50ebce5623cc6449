"""From a source to an installed module that imports: check, build, audit, install, verify."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import filelock
from packaging.requirements import Requirement

from moedoctor import store
from moedoctor.extensions import blame, dependencies, preflight
from moedoctor.extensions.audit import ALLOW, Audit
from moedoctor.extensions.keys import area, digest
from moedoctor.extensions.packages import Pip
from moedoctor.extensions.plan import Options, Plan, make_plan
from moedoctor.extensions.source import Source, mirror, obtain
from moedoctor.extensions.transaction import Transaction
from moedoctor.extensions.verify import verify
from moedoctor.extensions.wheel import Wheel, build_wheel, read_wheel
from moedoctor.facts import FLAG_VARIABLES, INCLUDE_VARIABLES, Facts
from moedoctor.findings import Finding, Fix, exit_status
from moedoctor.system.progress import Reporter
from moedoctor.toolchain.failure import BuildFailed, storage_finding

MANIFEST_SCHEMA = 1

# These reach the compilers without showing in the commands that ninja compares.
_UNSEEN_BY_NINJA = (*FLAG_VARIABLES, *INCLUDE_VARIABLES, "TORCH_CUDA_ARCH_LIST")
_TRY_ANYWAY = Fix("If the project can do without it, add --allow-degraded.")


@dataclass
class Result:
    findings: list[Finding] = field(default_factory=list)
    plan: Plan | None = None
    installed: str | None = None
    """A name and a version."""
    wheel: Path | None = None
    log: Path | None = None
    manifest: Path | None = None


def install(source: Source, options: Options, reporter: Reporter, *, dry_run: bool, allow_degraded: bool) -> Result:
    result, home = Result(), store.home()
    try:
        with tempfile.TemporaryDirectory(prefix="moedoctor-") as name, contextlib.ExitStack() as stack:
            if dry_run:
                stack.enter_context(_store_at(Path(name, "store")))
                options = replace(options, fetch_toolkit=False)
            plan = result.plan = make_plan(options, reporter, fetched_in=home)
            for row in plan.rows():
                reporter.note(*row)
            result.findings += plan.findings
            _Install(source, plan, Path(name), reporter, result, allow_degraded).run(dry_run)
    except BuildFailed as failure:
        result.findings[:0] = failure.findings
    except OSError as error:
        if not (finding := storage_finding(error, home)):
            raise
        result.findings.insert(0, finding)
    return result


@contextlib.contextmanager
def _store_at(folder: Path) -> Iterator[None]:
    """A dry run makes the whole plan, in a store that is thrown away."""
    previous = str(store.home())
    os.environ["MOECORE_HOME"] = str(folder)
    try:
        yield
    finally:
        os.environ["MOECORE_HOME"] = previous


@dataclass
class _Install:
    source: Source
    plan: Plan
    scratch: Path
    reporter: Reporter
    result: Result
    allow_degraded: bool

    def __post_init__(self) -> None:
        self.env = self.plan.variables.applied()
        self.pip = Pip(self.plan.python, self.scratch)
        self.project = self.scratch
        self.revision: str | None = None

    def run(self, dry_run: bool) -> None:
        self.reporter.working("Reading the source")
        tree, inner, self.revision = obtain(self.source, self.scratch, self.pip, self.env)
        self.project = tree / inner
        self.reporter.note("source", f"{self.source} ({self.revision})" if self.revision else str(self.source))
        facts = preflight.facts_under(self.plan, self.project)
        unmet = preflight.unmet_needs(facts)
        self._judge(self._allowed(_with_fix(each, _TRY_ANYWAY) for each in unmet))
        if facts.project and (uses := (*facts.project.needs.cuda_headers, *facts.project.needs.libraries)):
            self.reporter.note("needs", ", ".join(use.name for use in uses))
        if dry_run:
            return

        flags = {name: self.env.get(name) for name in _UNSEEN_BY_NINJA}
        work = area() / "work" / f"{self.source.label}-{digest(self.source.location, self.plan.key, flags)}"
        with self._locked(work, "Waiting for another build of this source"):
            mirror(tree, work / "source", inner)
            self.project = work / "source" / inner
            wheel, audit = self._build(work, facts)
            with self._locked(area() / "locks" / digest(self.plan.python.prefix), "Waiting for another install"):
                self._install(wheel, audit)

    def _build(self, work: Path, facts: Facts) -> tuple[Wheel, Audit]:
        log = build_wheel(self.project, work / "wheel", self.pip, self.env, self.reporter)
        self.result.log = work / "build.log"
        self.result.log.write_text(log.output, encoding="utf-8")
        if not log.ok:
            self._judge(blame.explain_failure(log.output))
        self.reporter.working("Auditing the wheel")
        self.result.wheel = next((work / "wheel").glob("*.whl"))
        wheel = read_wheel(self.result.wheel, self.scratch / "wheel")
        audit = Audit(wheel, self.plan, facts)
        self._judge([*self._allowed(audit.shortfalls(log.output)), *audit.faults()])
        if audit.compiles_at_first_use:
            fix = Fix("Start the program that uses it under the same plan, with `moedoctor run --` before its command.")
            summary = f"{wheel.name} holds sources and no compiled module, so it may compile at first use"
            self._judge([Finding("extension.not-built", "warning", summary, fixes=(fix,))])
        return wheel, audit

    def _install(self, wheel: Wheel, audit: Audit) -> None:
        python = self.plan.python
        extras = Requirement(self.source.location).extras if self.source.kind == "pypi" else ()
        wanted, warnings = dependencies.unmet(wheel.requirements, python, extras)
        self._judge(warnings)
        with Transaction(python, self.pip, self.scratch) as transaction:
            self.reporter.working("Installing")
            if wanted:
                transaction.add_requirements(wanted)
            transaction.add_wheel(wheel)
            self.reporter.working("Importing it in a plain shell")
            findings = verify(wheel, audit, self.plan, self.scratch)
            undeclared = [each for each in findings if each.id == "python.dependency-missing"]
            if undeclared and (listed := dependencies.unmet(dependencies.listed_only(self.project, python), python)[0]):
                self.reporter.working("Installing what requirements.txt lists")
                transaction.add_requirements(listed)
                cure = f"Its requirements.txt lists {', '.join(map(str, listed))}, so pip was asked for that too."
                findings = verify(wheel, audit, self.plan, self.scratch)
                if not exit_status(findings):
                    findings += (Finding(e.id, "warning", e.summary, (*e.evidence, cure)) for e in undeclared)
            self._judge(findings)
            self.result.manifest = self._write_manifest(wheel, audit, transaction.added)
        self.result.installed = f"{wheel.name} {wheel.version}"

    def _allowed(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        for each in findings:
            fixes = tuple(fix for fix in each.fixes if fix not in (ALLOW, _TRY_ANYWAY))
            yield replace(each, severity="warning", fixes=fixes, consequences=()) if self.allow_degraded else each

    def _judge(self, findings: Iterable[Finding]) -> None:
        """Stop at an error, and carry warnings along."""
        quoted = [blame.with_quote(each, self.project) for each in findings]
        if exit_status(quoted):
            raise BuildFailed(*sorted(quoted, key=lambda each: each.severity != "error"))
        self.result.findings += quoted

    @contextlib.contextmanager
    def _locked(self, folder: Path, waiting: str) -> Iterator[None]:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock")
        try:
            held = lock.acquire(blocking=False)
        except filelock.Timeout:
            self.reporter.working(waiting)
            held = lock.acquire()
        with held:
            yield

    def _write_manifest(self, wheel: Wheel, audit: Audit, added: dict[str, str]) -> Path:
        sha256 = hashlib.sha256(wheel.path.read_bytes()).hexdigest()
        record = {
            "schema": MANIFEST_SCHEMA,
            "name": wheel.name,
            "version": wheel.version,
            "source": {"kind": self.source.kind, "location": str(self.source), "revision": self.revision},
            "wheel": {"file": wheel.path.name, "sha256": sha256},
            "gpu_code": sorted({str(code) for binary in audit.binaries for code in binary.gpu_code}),
            "plan": self.plan.summary(),
            "flags": {name: self.env[name] for name in (*_UNSEEN_BY_NINJA, "LDFLAGS") if name in self.env},
            "dependencies_installed": added,
            "warnings": [{"id": each.id, "summary": each.summary} for each in self.result.findings],
        }
        moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        path = area() / "manifests" / f"{wheel.name}-{wheel.version}-{moment}-{sha256[:8]}.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(record, indent=2) + "\n")
        return path


def _with_fix(finding: Finding, fix: Fix) -> Finding:
    return replace(finding, fixes=(*finding.fixes, fix)) if finding.severity == "error" else finding
