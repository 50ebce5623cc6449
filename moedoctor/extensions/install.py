"""From sources to installed modules that import, or to wheels: obtain, build, audit, install, verify."""

from __future__ import annotations

import contextlib
import functools
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from moedoctor import store
from moedoctor.extensions import dependencies, editable, manifest, predictions
from moedoctor.extensions.audit import ALLOW, Audit
from moedoctor.extensions.build import Build, Repair
from moedoctor.extensions.failure import explain_failure, with_quote
from moedoctor.extensions.keys import short_hash
from moedoctor.extensions.matching import install_matching
from moedoctor.extensions.obtain import Tree, obtain, obtain_wheel
from moedoctor.extensions.packages import TORCH_PART, Pip, installed, is_met
from moedoctor.extensions.plan import Options, Plan, Planner
from moedoctor.extensions.portable import make_portable
from moedoctor.extensions.source import Source
from moedoctor.extensions.storage import work_folder
from moedoctor.extensions.transaction import install_wheels
from moedoctor.extensions.verify import imports, serves, verify
from moedoctor.extensions.wheel import Wheel, read_wheel
from moedoctor.findings import Finding, Fix, exit_status
from moedoctor.remedies.packages import run_on_moecore
from moedoctor.system.journal import Journal
from moedoctor.system.process import setting
from moedoctor.system.progress import Reporter
from moedoctor.system.trees import TooLarge
from moedoctor.toolchain.failure import BuildFailed, storage_finding


@dataclass
class Product:
    """What became of one source."""

    source: str
    installed: str | None = None
    """A name and a version."""
    wheel: Path | None = None
    log: Path | None = None
    manifest: Path | None = None
    repairs: list[Repair] = field(default_factory=list)


@dataclass
class Result:
    findings: list[Finding] = field(default_factory=list)
    plan: Plan | None = None
    products: list[Product] = field(default_factory=list)

    @property
    def installed(self) -> str | None:
        return ", ".join(each.installed for each in self.products if each.installed) or None


def install(
    sources: Sequence[Source],
    options: Options,
    reporter: Reporter,
    *,
    dry_run: bool = False,
    allow_degraded: bool = False,
    repair: bool = True,
    from_source: bool = False,
) -> Result:
    """Install the sources in order. If one fails, the environment is left as it was before the first.

    For a name on PyPI, a prebuilt wheel that works comes before compiling, unless `from_source` is set.
    """
    with _session(options, reporter, allow_degraded, repair, dry_run=dry_run) as session:
        for source in sources:
            may_be_prebuilt = source.kind == "pypi" and not from_source
            if session.is_wanted(source):
                session.predict(source, may_be_prebuilt) if dry_run else session.install(source, may_be_prebuilt)
    for product in session.result.products if exit_status(session.result.findings) else ():
        if product.manifest:
            product.manifest.unlink()
        product.installed = product.manifest = None
    return session.result


def make_wheels(
    sources: Sequence[Source],
    folder: Path,
    options: Options,
    reporter: Reporter,
    *,
    allow_degraded: bool = False,
    repair: bool = True,
) -> Result:
    """Build and audit a wheel of each source, for other machines with the same torch, and put it in `folder`."""
    with _session(options, reporter, allow_degraded, repair) as session:
        for source in sources:
            session.make_wheel(source, folder)
    return session.result


@contextlib.contextmanager
def _session(
    options: Options, reporter: Reporter, allow_degraded: bool, repair: bool, *, dry_run: bool = False
) -> Iterator[_Session]:
    """A failure within this becomes the first findings of the session's result."""
    home, result = store.home(), Result()
    try:
        with tempfile.TemporaryDirectory(prefix="moedoctor-") as scratch, contextlib.ExitStack() as cleanup:
            if dry_run:  # It makes the whole plan, in a store that is thrown away.
                cleanup.enter_context(setting({"MOECORE_HOME": f"{scratch}/store"}))
                options = replace(options, fetch_toolkit=False)
            get_planner = functools.cache(lambda: Planner(options, fetched_in=home))
            yield _Session(get_planner, reporter, allow_degraded, repair, Path(scratch), cleanup, result)
    except BuildFailed as failure:
        result.findings[:0] = failure.findings
    except TooLarge as error:
        fix = Fix("Move data and outputs out of the project's folder, or name a fresh clone.")
        result.findings.insert(
            0, Finding("install.no-source", "error", "The source is too large", (str(error),), (fix,))
        )
    except OSError as error:
        if not (finding := storage_finding(error, home)):
            raise
        result.findings.insert(0, finding)


@dataclass
class _Session:
    planner: Callable[[], Planner]
    reporter: Reporter
    allow_degraded: bool
    repair: bool
    scratch: Path
    cleanup: contextlib.ExitStack
    result: Result
    _journal: Journal | None = None

    @functools.cached_property
    def plan(self) -> Plan:
        """A toolchain is chosen only once something has to be compiled."""
        plan = self.result.plan = self.planner().plan(self.reporter)
        for row in plan.rows():
            self.reporter.note(*row)
        self.result.findings += plan.findings
        return plan

    def journal(self) -> Journal:
        """The environment is locked from the first call on."""
        if not self._journal:
            prefix = self.planner().python.prefix
            assert prefix
            on_wait = functools.partial(self.reporter.working, "Waiting for another install")
            self._journal = self.cleanup.enter_context(Journal(prefix, on_wait=on_wait))
        return self._journal

    def predict(self, source: Source, may_be_prebuilt: bool) -> None:
        job = self._start(source)
        if may_be_prebuilt and job.pip.has_wheel(source.location):
            self.reporter.note("source", f"{source} has prebuilt wheels. It is compiled only if none of them works.")
        elif source.kind == "wheel":
            job.read_wheel()
        else:
            job.predict()

    def install(self, source: Source, may_be_prebuilt: bool) -> None:
        job = self._start(source)
        if may_be_prebuilt and job.install_prebuilt():
            return
        if source.kind == "wheel":
            job.install(*job.read_wheel())
        else:
            with job.built() as (wheel, audit):
                job.install(wheel, audit)

    def make_wheel(self, source: Source, folder: Path) -> None:
        job = self._start(source)
        with job.built() as (wheel, audit):
            record = manifest.for_other_machines(job.describe(wheel, audit))
            job.product.wheel = make_portable(wheel, self.plan, audit.loader, record, folder)

    def _start(self, source: Source) -> _Job:
        self.result.products.append(Product(str(source)))
        return _Job(self, source, self.result.products[-1], Path(tempfile.mkdtemp(dir=self.scratch)))

    def is_wanted(self, source: Source) -> bool:
        python = self.planner().python
        if not dependencies.applies(source.marker, python):
            return False
        if source.kind != "pypi":
            return True
        wanted, present = Requirement(source.location), installed(python)
        name = canonicalize_name(wanted.name)
        if TORCH_PART.fullmatch(name) and name in present:
            self.result.findings += dependencies.unmet([wanted], python)[1]
        elif not (source.is_listed and is_met(wanted, present) and imports(python, name)):
            return True
        self.reporter.note("kept", f"{name} {present[name].version}")
        return False


class _Job:
    """The steps for one source."""

    def __init__(self, session: _Session, source: Source, product: Product, scratch: Path) -> None:
        self.session, self.source, self.product, self.scratch = session, source, product, scratch
        self.reporter, self.python = session.reporter, session.planner().python
        self.pip = Pip(self.python, scratch)
        self.project = scratch
        self.revision: str | None = None
        self.warnings: list[Finding] = []

    def predict(self) -> None:
        plan, tree = self.session.plan, self._obtain()
        self.project = tree.root / tree.inner
        self._judge(predictions.predict(plan, tree, self.reporter))

    def install_prebuilt(self) -> bool:
        plan, wanted = self.session.planner().without_toolchain(), Requirement(self.source.location)
        name = canonicalize_name(wanted.name)

        def works() -> bool:
            # An old wheel with nothing compiled in it may be a mere placeholder for the later source releases.
            found = installed(self.python)[name]
            is_compiled = any(".so" in file.suffixes for file in found.files or ())
            return (is_compiled or self.pip.is_newest(wanted, found.version)) and serves(plan, name)

        self.session.journal()  # Once it is open, a later failure takes this install back too.
        version = install_matching(self.python, self.source.location, works, self.reporter)
        if version:
            self.session.result.plan, self.product.installed = self.session.result.plan or plan, f"{name} {version}"
        return bool(version)

    def read_wheel(self) -> tuple[Wheel, Audit]:
        self.reporter.working("Auditing the wheel")
        plan = self.session.planner().without_toolchain()
        self.session.result.plan = self.session.result.plan or plan
        wheel = read_wheel(obtain_wheel(self.source, self.scratch, self.pip), self.scratch / "wheel")
        audit = Audit(wheel, plan)
        self._judge([*self._allowed(audit.shortfalls()), *audit.faults()])
        return wheel, audit

    @contextlib.contextmanager
    def built(self) -> Iterator[tuple[Wheel, Audit]]:
        """Build a wheel that passes the audit. Its work folder stays locked meanwhile."""
        plan, tree = self.session.plan, self._obtain()
        flags = {name: value for name, value in plan.variables.applied().items() if name in manifest.FLAGS}
        settings = short_hash(plan.key, flags, self.session.repair)
        name = f"{self.source.label}.{short_hash(str(self.source))[:6]}-{settings}"
        with work_folder(name, lambda: self.reporter.working("Waiting for another build of this source")) as work:
            build = Build(tree, work, plan, self.pip, self.reporter, repair=self.session.repair)
            self.project, self.product.log = build.project, build.log
            while True:
                wheel, audit, findings = self._attempt(build)
                symptoms = "\n".join(line for each in findings for line in (each.summary, *each.evidence))
                if not (exit_status(findings) and build.repair(symptoms)):
                    break
            self.product.repairs = build.repairs
            for repair in build.repairs:
                self.reporter.note("repaired", str(repair))
            self._judge([*findings, *build.warnings, *(build.backend.missing_tools if exit_status(findings) else ())])
            assert wheel and audit
            self.product.wheel = wheel.path
            yield wheel, audit

    def install(self, wheel: Wheel, audit: Audit) -> None:
        wanted, warnings = dependencies.unmet(wheel.requirements, self.python, self.source.extras)
        self._judge(warnings)
        self.reporter.working("Installing")
        added, journal, path = self._add(wanted), self.session.journal(), wheel.path
        if self.source.editable:
            path = editable.make_editable(wheel, Path(self.source.location), self.scratch, journal)
        install_wheels("The wheel", [path], self.python, self.pip, journal)
        if self.source.editable:
            editable.record_origin(wheel, Path(self.source.location), self.python, journal)
        self.reporter.working("Importing it in a plain shell")
        findings = verify(wheel, audit, self.scratch)
        undeclared = [each for each in findings if each.id == "python.dependency-missing"]
        in_file = dependencies.listed_only(self.project, self.python) if undeclared else ()
        if listed := dependencies.unmet(in_file, self.python)[0]:
            self.reporter.working("Installing what requirements.txt lists")
            added |= self._add(listed)
            cure = f"Its requirements.txt lists {', '.join(map(str, listed))}, so pip was asked for that too."
            findings = verify(wheel, audit, self.scratch)
            if not exit_status(findings):
                findings += (Finding(e.id, "warning", e.summary, (*e.evidence, cure)) for e in undeclared)
        self._judge(findings)
        self.product.manifest = manifest.keep({**self.describe(wheel, audit), "dependencies_installed": added})
        self.product.installed = f"{wheel.name} {wheel.version}"

    def describe(self, wheel: Wheel, audit: Audit) -> dict[str, Any]:
        warnings = [*audit.plan.findings, *self.warnings]
        return manifest.describe(self.source, self.revision, wheel, audit, self.product.repairs, warnings)

    def _obtain(self) -> Tree:
        self.reporter.working("Reading the source")
        tree = obtain(self.source, self.scratch, self.pip)
        self.revision = tree.revision
        self.reporter.note("source", f"{self.source} ({tree.revision})" if tree.revision else str(self.source))
        return tree

    def _attempt(self, build: Build) -> tuple[Wheel | None, Audit | None, list[Finding]]:
        if not (path := build.run()):
            return None, None, explain_failure(build.output)
        self.reporter.working("Auditing the wheel")
        wheel = read_wheel(path, Path(tempfile.mkdtemp(dir=self.scratch), "wheel"))
        audit = Audit(wheel, self.session.plan, build)
        return wheel, audit, [*self._allowed(audit.shortfalls()), *audit.faults()]

    def _add(self, requirements: Sequence[Requirement]) -> dict[str, str]:
        """All that can take long, and so be interrupted, is done before the environment is touched."""
        what = "The project's dependencies"
        wheels = self.pip.download(what, requirements) if requirements else []
        return install_wheels(what, wheels, self.python, self.pip, self.session.journal())

    def _allowed(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        for each in findings:
            fixes = tuple(fix for fix in each.fixes if fix != ALLOW)
            allowed = replace(each, severity="warning", fixes=fixes, consequences=())
            yield allowed if self.session.allow_degraded else each

    def _judge(self, findings: Iterable[Finding]) -> None:
        """Stop at an error, and carry warnings along."""
        quoted = [with_quote(each, self.project) for each in findings]
        if exit_status(quoted):
            first, *rest = sorted(quoted, key=lambda each: each.severity != "error")
            alternatives = run_on_moecore(
                re.split("[-.]", self.source.label.lower())[0], self.session.planner().torch.version
            )
            raise BuildFailed(replace(first, fixes=(*first.fixes, *alternatives)), *rest)
        self.warnings += quoted
        self.session.result.findings += quoted
