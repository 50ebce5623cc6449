"""`moedoctor fix`."""

from __future__ import annotations

import contextlib
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from moedoctor.actions import FindWheel
from moedoctor.check import Report
from moedoctor.cli import CannotRun, output
from moedoctor.cli.build import Display
from moedoctor.cli.check import print_environment_note
from moedoctor.cli.examining import request_options
from moedoctor.facts import Request
from moedoctor.findings import Finding, Fix, exit_status
from moedoctor.fix import FixRun, Result, Step, Supervisor
from moedoctor.probes.machine.python import probe_python
from moedoctor.rules.goals import automatic_fixes, goals
from moedoctor.system.journal import ChangedSince, undo_last

_EFFECTS = {"safe": "changes no package", "packages": "changes packages", "torch": "REPLACES TORCH"}


class _Terminal(Display, Supervisor):
    """Shows the plan, and asks the user."""

    def __init__(self, as_json: bool, yes: bool, replace_torch: bool) -> None:
        super().__init__(as_json)
        self._yes, self._replace_torch = yes, replace_torch
        self.can_ask = sys.stdin is not None and sys.stdin.isatty()

    def show(self, plan: Sequence[Step]) -> None:
        self.close()
        output.say(("Plan", "bold"), stderr=self._as_json)
        for number, step in enumerate(plan, 1):
            problem = (f"{number}. ", "bold"), (f"[{step.finding.id}] ", "dim"), step.finding.summary
            output.say(*problem, indent=2, hang=3, stderr=self._as_json)
            output.say(step.fix.summary, (f" ({_EFFECTS[step.fix.safety]})", "dim"), indent=5, stderr=self._as_json)
            for action in step.fix.actions:
                if not action.is_search:
                    output.say_command(str(action.command), indent=7, stderr=self._as_json)

    def approves(self, plan: Sequence[Step]) -> bool:
        self.show(plan)
        return self._yes or self._ask("Go ahead? [y/N]") in ("y", "yes")

    def allows_torch(self, step: Step) -> bool:
        if self._replace_torch or not self.can_ask:
            return self._replace_torch
        return self._ask("Only replacing torch cures this. To agree, type torch:") == "torch"

    def _ask(self, question: str) -> str:
        self.close()
        click.echo(f"{question} ", nl=False, err=True)
        return sys.stdin.readline().strip().lower()


@click.command("fix")
@request_options
@click.option("--fetch-toolkit", is_flag=True, help="Download a CUDA toolkit into the store, if one is needed.")
@click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask. This does not cover replacing torch.")
@click.option("--replace-torch", is_flag=True, help="Agree to replacing torch, where nothing else would do.")
@click.option("--undo", is_flag=True, help="Take back the last run that changed this environment.")
@output.json_option
def command(
    python: str,
    request: Request,
    fetch_toolkit: bool,
    dry_run: bool,
    yes: bool,
    replace_torch: bool,
    undo: bool,
    as_json: bool,
) -> None:
    """Apply the fixes that `check` offers, check again, and stop when it works.

    Exits with 1 if an error is left, and with 2 if it would have to ask and has no terminal.
    """
    if undo and dry_run:
        raise click.UsageError("Choose one of --undo and --dry-run.")
    if undo:
        return _undo(python, as_json)
    with contextlib.closing(_Terminal(as_json, yes, replace_torch)) as terminal:
        terminal.working("Examining this machine")
        fix_run = FixRun(python, request, terminal, fetch_toolkit=fetch_toolkit)
        terminal.close()
        print_environment_note(fix_run.report, stderr=as_json)
        plan = fix_run.plan()
        must_ask = bool(plan) and not (dry_run or yes or terminal.can_ask)
        if plan and (dry_run or must_ask):
            terminal.show(plan)
        result = fix_run.run() if plan and not (dry_run or must_ask) else Result(fix_run.report.findings)
    if as_json:
        output.print_json(
            result.findings,
            planned=[*map(_for_json, plan)],
            applied=[*map(_for_json, result.applied)],
            taken_back=[{**_for_json(step), "reason": reason} for step, reason in result.taken_back],
            shell=result.shell,
            script=result.script,
        )
    elif not must_ask:
        _print_result(result, fix_run.report, plan if dry_run else (), fetch_toolkit)
    if must_ask:
        raise CannotRun("Nothing was changed: there is no terminal to ask on. Add --yes to go ahead.")
    sys.exit(exit_status(result.findings))


def _for_json(step: Step) -> dict[str, object]:
    return {"id": step.finding.id, "summary": step.fix.summary, "command": step.fix.command, "safety": step.fix.safety}


def _print_result(result: Result, report: Report, planned: Sequence[Step], fetch_toolkit: bool) -> None:
    for index, step in enumerate(result.applied):
        output.say("" if index else "\n", ("Cured: ", "bold green"), step.finding.summary, hang=7)
    is_planned = {step.fix for step in planned}
    left = goals(report.facts, report.findings, will_build=fetch_toolkit)
    left = [each for each in left if is_planned.isdisjoint(each.fixes)]
    if left:
        output.say("\n", ("Left for you", "bold"))
    advised = (_without_failed_fixes(each, result) for each in left)
    output.print_findings([*advised, *(each for each in result.findings if each not in report.findings)])
    untried = [Step(finding, fix) for finding in left for fix in automatic_fixes(finding)]
    if not fetch_toolkit and any(step.fetches_toolkit for step in untried):
        output.say("\nWith --fetch-toolkit, fix downloads the toolkit itself.")
    if any(step.fix.safety == "torch" and step not in dict(result.taken_back) for step in untried):
        output.say("\nWith --replace-torch, fix replaces torch itself.")
    if result.script:
        _print_shell(result.script, report)
    if planned:
        output.say("\nA dry run: nothing was changed.")
    elif not exit_status(result.findings) and (result.applied or not left):
        imported = [each.name for each in report.facts.modules if each.imported and not each.imported.error]
        proof = [f"torch{''.join(f', {name}' for name in imported)} imported"] * report.facts.torch_imports
        proof += ["a trial extension compiled and loaded"] * bool(report.facts.trial)
        verdict = "It works" if result.applied else "Nothing to fix"
        output.say("\n", (f"{verdict}: {' and '.join(proof)}.", "bold green"))
    if result.applied:
        output.say("`moedoctor fix --undo` takes this back.")


def _without_failed_fixes(finding: Finding, result: Result) -> Finding:
    """What has just been taken back is evidence, and no longer advice."""
    failed = {step.fix: reason for step, reason in result.taken_back if step.fix in finding.fixes}
    names = (action.name for fix in failed for action in fix.actions if isinstance(action, FindWheel))
    other_torch = (Fix(f"Take a torch that {name} has a release for, or build it from a clone.") for name in names)
    return replace(
        finding,
        evidence=(*finding.evidence, *(f"Tried: {fix.summary} {reason}" for fix, reason in failed.items())),
        fixes=(*(fix for fix in finding.fixes if fix not in failed), *other_torch),
    )


def _print_shell(script: Path, report: Report) -> None:
    output.say("\n", ("No program can set variables in your shell, so run this there:", "bold"))
    line = f". {shlex.quote(str(script))}"
    output.say_command(line, indent=4)
    python = report.facts.python
    if python.conda_prefix and python.conda_prefix == python.prefix:
        hooks = python.conda_prefix / "etc/conda/activate.d"
        output.say("To have conda run it whenever this environment is activated:")
        copy = shlex.join(["cp", str(script), str(hooks / f"moedoctor-{script.name}")])
        output.say_command(f"mkdir -p {shlex.quote(str(hooks))} && {copy}", indent=4)


def _undo(executable: str, as_json: bool) -> None:
    python = probe_python(executable, packages=())
    if not python.prefix:
        raise CannotRun(f"Python could not be examined: {python.problem}")
    try:
        undone = undo_last(python.prefix)
    except ChangedSince as error:
        raise CannotRun(f"Nothing was taken back, since that would lose later work: {error}.") from error
    if as_json:
        output.print_json([], applied=[], shell="", undone=undone)
    elif undone:
        output.say(f"Took back the last fix of {python.prefix}. Variables that it gave you last until a new shell.")
    else:
        output.say(f"There is no fix of {python.prefix} to take back.")
