"""`moedoctor fix`: apply the least invasive fix, check again, and go on until the environment works.

Each step is journalled, and is taken back unless its finding goes away while all that worked before still does.
"""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from moedoctor import actions, store
from moedoctor.check import Report, examine
from moedoctor.extensions.install import install
from moedoctor.extensions.matching import install_beside_torch, install_matching
from moedoctor.extensions.plan import Options, Planner
from moedoctor.extensions.source import identify
from moedoctor.facts import Request
from moedoctor.findings import Finding, Fix
from moedoctor.probes.binaries.inventory import installed_versions
from moedoctor.rules import module
from moedoctor.rules.goals import automatic_fixes, goals
from moedoctor.system.cache import digest
from moedoctor.system.files import matching, read_text
from moedoctor.system.journal import Journal
from moedoctor.system.process import Outcome, run, run_logged
from moedoctor.system.progress import Reporter
from moedoctor.toolchain.failure import BuildFailed

_MOST_STEPS = 25
_LOCK_FILES = ("uv.lock", "poetry.lock", "pdm.lock", "pixi.lock", "Pipfile.lock", "pylock*.toml", "conda-lock.yml")


@dataclass(frozen=True)
class Step:
    finding: Finding
    fix: Fix

    @property
    def fetches_toolkit(self) -> bool:
        return any(isinstance(action, actions.FetchToolkit) for action in self.fix.actions)


class Supervisor(Reporter):
    """Is told what happens, and decides what may. This base class allows everything but replacing torch."""

    def approves(self, plan: Sequence[Step]) -> bool:
        return True

    def allows_torch(self, step: Step) -> bool:
        return False


@dataclass
class Result:
    findings: list[Finding]
    """What is left."""
    applied: list[Step] = field(default_factory=list)
    taken_back: list[tuple[Step, str]] = field(default_factory=list)
    """Each with the reason."""
    shell: str = ""
    """The lines that the user's shell must run."""
    script: Path | None = None
    """A file that holds those lines."""


class _StepFailed(Exception):
    """The message says why, for the user."""


class FixRun:
    """One run of `fix` on one environment. Making it examines the environment and changes nothing."""

    def __init__(self, python: str, request: Request, supervisor: Supervisor, *, fetch_toolkit: bool = False) -> None:
        self._python, self._supervisor, self._fetch_toolkit = python, supervisor, fetch_toolkit
        self._request = replace(request, for_fix=True)
        self._tried: set[Fix] = set()
        self._exports: dict[actions.Action, str] = {}
        """For each action that sets variables, the lines that do so."""
        self.report = self._examine()

    def plan(self) -> list[Step]:
        """The next fix to try for each finding that has one. A fix that cures several is listed once."""
        steps: dict[Fix, Step] = {}
        for finding in goals(self.report.facts, self.report.findings, will_build=self._fetch_toolkit):
            candidates = (Step(finding, fix) for fix in automatic_fixes(finding) if fix not in self._tried)
            allowed = (each for each in candidates if self._fetch_toolkit or not each.fetches_toolkit)
            if step := next(allowed, None):
                steps.setdefault(step.fix, step)
        return list(steps.values())

    def run(self) -> Result:
        """An exception, such as KeyboardInterrupt, leaves the environment as it was."""
        result, python = Result(self.report.findings), self.report.facts.python
        if not python.prefix:
            return result
        versions, approved = installed_versions(python), set[Fix]()
        with _variables_restored(), Journal(python.prefix, keep=True) as journal:
            for _ in range(_MOST_STEPS):
                if not (plan := self.plan()):
                    break
                step = plan[0]
                if step.fix not in approved and not self._supervisor.approves(plan):
                    break
                approved |= {each.fix for each in plan}
                self._tried.add(step.fix)
                if step.fix.safety != "torch" or self._supervisor.allows_torch(step):
                    self._attempt(step, result)
            lines = (self._exports[each] for step in result.applied for each in step.fix.actions if each.changes_shell)
            result.shell = "".join(f"{line}\n" for line in lines)
            if result.shell:
                result.script = store.home() / "shell" / f"{digest(os.fsencode(result.shell)).decode()[:12]}.sh"
                with journal.changing([result.script]):
                    result.script.parent.mkdir(parents=True, exist_ok=True)
                    result.script.write_bytes(os.fsencode(result.shell))
        result.findings = [*self.report.findings, *self._lock_files(versions)]
        return result

    def _examine(self) -> Report:
        """The packages that the files show to be broken are imported too, since only that proves a cure."""
        report = examine(self._python, self._request)
        facts = report.facts
        broken = [each.name for each in facts.modules if not each.asked and _errors(report, each.package)]
        return self._also_importing(*broken) if broken else report

    def _also_importing(self, *names: str) -> Report:
        self._request = replace(self._request, also_imported=(*self._request.also_imported, *names))
        return examine(self._python, self._request)

    def _attempt(self, step: Step, result: Result) -> None:
        before, variables = self.report, dict(os.environ)
        assert before.facts.python.prefix
        self._supervisor.note("trying", step.fix.summary)
        with Journal(before.facts.python.prefix) as journal:
            try:
                for action in step.fix.actions:
                    self._apply(action, journal)
                if self.report is before:
                    self.report = self._examine()
                if not isinstance(step.fix.actions[0], actions.Examine):
                    _demand_progress(step.finding, before, self.report)
                    result.applied.append(step)
            except _StepFailed as failure:
                journal.roll_back()
                _set_variables(variables)
                self.report = before
                self._supervisor.note("taken back", str(failure))
                result.taken_back.append((step, str(failure)))

    def _apply(self, action: actions.Action, journal: Journal) -> None:
        python = self.report.facts.python
        if isinstance(action, actions.Examine):
            self.report = self._also_importing(action.module)
        elif isinstance(action, actions.FindWheel):
            self._find_wheel(action)
        elif isinstance(action, actions.Rebuild):
            self._build(action.source, editable=action.editable)
        elif isinstance(action, actions.Install):
            with journal.changing(self._writable(python.site_dirs)):
                _demand_success(install_beside_torch(python, action))
        elif action.changes_shell:
            is_fetch = isinstance(action, actions.FetchToolkit)
            self._exports[action] = self._fetch_toolchain() if is_fetch else str(action.command)
            _run_for_its_variables(self._exports[action])
        else:
            with journal.changing(self._writable(self._touched_by(action))):
                _demand_success(run_logged(["/bin/sh", "-c", str(action.command)], Path.cwd(), os.environ))

    def _fetch_toolchain(self) -> str:
        """Return the exports themselves, since the user's shell may not find moedoctor, as after uvx."""
        try:
            plan = Planner(Options(self._python, self._request.archs, fetch_toolkit=True)).plan(self._supervisor)
        except BuildFailed as failure:
            raise _StepFailed(_reason(failure.findings[0])) from failure
        except OSError as error:
            raise _StepFailed(str(error)) from error
        return plan.variables.script()

    def _touched_by(self, action: actions.Action) -> Sequence[Path]:
        """A download stays in the store, where it harms nothing and need not be fetched twice."""
        match action:
            case actions.Delete(files):
                return files
            case actions.Link(path=path) | actions.MakeFolder(path):
                return [path]
            case actions.CondaInstall(prefix=Path() as prefix):
                held = (*matching(prefix, "*"), prefix / "targets", prefix / "nvvm")
                return [path for path in held if path.name not in ("envs", "pkgs")]
        return ()

    @staticmethod
    def _writable(paths: Sequence[Path]) -> Sequence[Path]:
        """pip would fall back to the user site, which other environments share and the journal does not watch."""
        if locked := [path for path in paths if path.is_dir() and not os.access(path, os.W_OK)]:
            raise _StepFailed(f"This user may not write in {locked[0]}.")
        return paths

    def _find_wheel(self, action: actions.FindWheel) -> None:
        python = self.report.facts.python
        self._writable(python.site_dirs)
        start = installed_versions(python)

        def works() -> bool:
            if installed_versions(python) == start:
                return False
            alone = examine(
                self._python, replace(self._request, modules=(action.module,), also_imported=(), project=None, log=None)
            )
            # A resolver may go back to a release so old that it has no compiled part, and asks for no torch.
            return action.module in _working(alone) and any(each.binaries for each in alone.facts.modules)

        if version := install_matching(python, action.name, works, self._supervisor):
            self._supervisor.note("installed", f"{action.name} {version}")
            return
        self._supervisor.note("no wheel", f"of {action.name} works with this torch, so it is built from source")
        self._build(action.name)

    def _build(self, source: str, *, editable: bool = False) -> None:
        options = Options(self._python, self._request.archs, fetch_toolkit=self._fetch_toolkit)
        result = install([identify(source, editable=editable)], options, self._supervisor, from_source=True)
        if not result.installed:
            raise _StepFailed(_reason(result.findings[0]))

    def _lock_files(self, before: Mapping[str, str]) -> Iterator[Finding]:
        """A lock file that lacks a release that was just installed would take it out again."""
        python = self.report.facts.python
        changed = {name: version for name, version in installed_versions(python).items() if before.get(name) != version}
        folders = dict.fromkeys((Path.cwd(), *(python.prefix.parents[:1] if python.prefix else ())))
        for path in (path for folder in folders for path in matching(folder, *_LOCK_FILES)):
            words = re.findall(r"[\w.+-]+", read_text(path, limit=1 << 26))
            pairs = {
                (canonicalize_name(a), c)
                for a, b, c in zip(words, words[1:], words[2:], strict=False)
                if b == "version"
            }
            text = " ".join(words).lower().replace("_", "-")
            if lost := [f"{a}=={b}" for a, b in changed.items() if (a, b) not in pairs and f"{a}-{b}" not in text]:
                summary = f"The next sync from {path} would undo this change"
                fix = Fix(f"Require {', '.join(lost)} in the project, and update the lock file.")
                yield Finding("install.lock-file", "warning", summary, fixes=(fix,))


def _reason(cause: Finding) -> str:
    return " ".join([f"{cause.summary}.", *cause.evidence[:1], *(fix.summary for fix in cause.fixes[:1])])


def _errors(report: Report, name: str) -> list[Finding]:
    found = (
        each for one in report.facts.modules if one.package == name for each in module.findings_for(report.facts, one)
    )
    return [each for each in found if each.severity == "error"]


def _working(report: Report) -> set[str]:
    """What is proven to work, in words that follow "It broke"."""
    facts = report.facts
    parts = {"torch": facts.torch_imports, "the trial extension": facts.trial and not facts.trial.failed_step}
    # While torch does not import, its packages get no findings of their own.
    # A wheel's packages stand or fall together, since the release that cures one may have dropped another.
    wheel = {each.package: each.distribution.name if each.distribution else each.package for each in facts.modules}
    broken = {wheel[name] for name in wheel if _errors(report, name)}
    parts |= {name: facts.torch_imports and wheel[name] not in broken for name in wheel}
    return {name for name, works in parts.items() if works}


def _demand_progress(finding: Finding, before: Report, after: Report) -> None:
    if any(
        (each.id, each.summary, each.severity) == (finding.id, finding.summary, finding.severity)
        for each in after.findings
    ):
        raise _StepFailed("It did not help.")
    broken = _working(before) - _working(after)
    if (
        before.facts.setup.torch != after.facts.setup.torch
        or before.facts.setup.torch_cuda != after.facts.setup.torch_cuda
    ):
        broken &= {"torch"}  # What was built for the old torch is dealt with next.
    elif before.facts.trial and after.facts.trial and after.facts.trial.with_cuda > before.facts.trial.with_cuda:
        broken.discard("the trial extension")  # It is a harder one now.
    if broken:
        raise _StepFailed(f"It broke {' and '.join(sorted(broken))}.")


def _demand_success(outcome: Outcome) -> None:
    if not outcome.ok:
        errors = [
            line.strip()
            for line in outcome.output.splitlines()
            if re.match(r"(?i)\s*(error|critical|cause:|[^\x00-\x7f])", line)
        ]
        raise _StepFailed(" ".join(errors[:2])[:600] or f"The command {outcome.ending()}")


def _run_for_its_variables(lines: str) -> None:
    """Run the very lines that the user's shell will, and take over the variables that they leave."""
    outcome = run(["/bin/sh", "-ec", f"{lines}\nexec /usr/bin/env -0"])
    _demand_success(outcome)
    _set_variables(dict(entry.split("=", 1) for entry in outcome.stdout.split("\0") if "=" in entry))


def _set_variables(variables: Mapping[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None  # It remembers TMPDIR.


@contextlib.contextmanager
def _variables_restored() -> Iterator[None]:
    variables = dict(os.environ)
    try:
        yield
    finally:
        _set_variables(variables)
