"""`moedoctor check`."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import sys
from pathlib import Path

import click

from moedoctor.catalog.packages import IMPORT_NAMES
from moedoctor.check import gather_facts
from moedoctor.cli import output
from moedoctor.cli.check_tables import Section, sections, verdict_rows
from moedoctor.facts import Request
from moedoctor.findings import Finding, exit_status
from moedoctor.rules import diagnose
from moedoctor.rules.works import Works, what_works
from moedoctor.system import archs
from moedoctor.system.files import is_executable
from moedoctor.system.process import IMPORT_TIMEOUT

_ANSWER_STYLES = {"yes": "bold green", "no": "bold yellow", "?": "bold"}


def _interpreter(_: click.Context, __: click.Parameter, value: str | None) -> str:
    """Links are kept: a venv's python is one."""
    if value is None:
        return sys.executable
    named = os.path.expanduser(value)
    found = shutil.which(named) or os.path.join(named, "bin", "python")
    if not is_executable(found):
        raise click.BadParameter(f"{value!r} is neither a program nor a folder with bin/python.")
    return os.path.abspath(found)


def _module_names(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    names = [IMPORT_NAMES.get(value.lower(), value.replace("-", "_")) for value in values]
    for value, name in zip(values, names, strict=True):
        if not all(map(str.isidentifier, name.split("."))):
            raise click.BadParameter(f"{value!r} is not a name that Python can import. For a folder, use --project.")
    return tuple(dict.fromkeys(names))


def _archs(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    try:
        return archs.in_order(
            arch for value in values for word in archs.split_list(value) for arch in archs.parse(word)
        )
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from error


@click.command("check")
@click.option("--python", metavar="EXE", callback=_interpreter, help="Examine this interpreter, 3.7 or later.")
@click.option(
    "--module",
    "modules",
    metavar="NAME",
    multiple=True,
    callback=_module_names,
    help="Examine this package or extension, and import it in a child process. May be repeated.",
)
@click.option(
    "--project",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Say what this source tree needs and lacks, without running its code.",
)
@click.option(
    "--arch",
    "arch_names",
    metavar="ARCH",
    multiple=True,
    callback=_archs,
    help="A GPU that the code must run on, such as sm_90, in place of those present. May be repeated.",
)
@click.option("--quick", is_flag=True, help="Import nothing and compile nothing.")
@click.option(
    "--import-timeout",
    metavar="SECONDS",
    type=click.FloatRange(0, min_open=True),
    default=IMPORT_TIMEOUT,
    help=f"How long an import may take; {IMPORT_TIMEOUT:g} by default.",
)
@click.option("-v", "--verbose", is_flag=True, help="Show every place searched, library and variable.")
@click.option("--markdown", is_flag=True, help="Print a report for a bug tracker, without private names.")
@output.json_option
def command(
    python: str,
    modules: tuple[str, ...],
    project: Path | None,
    arch_names: tuple[str, ...],
    quick: bool,
    import_timeout: float,
    verbose: bool,
    markdown: bool,
    as_json: bool,
) -> None:
    """Diagnose this machine's Python, torch, CUDA toolkits, compilers and driver.

    Exits with 1 if a finding is an error.
    """
    if markdown and as_json:
        raise click.UsageError("Choose one of --markdown and --json.")
    if sys.platform != "linux":
        summary = f"moedoctor check needs Linux, and this is {platform.system()}"
        evidence = ("moecore's portable path works wherever torch does.",)
        output.finish(
            [Finding("platform.unsupported", "error", summary, evidence)], as_json=as_json, facts={}, works={}
        )
    if project:
        project = project.resolve() if ".." in project.parts else project.absolute()
    request = Request(modules, project, arch_names, quick, import_timeout)
    progress = output.console(stderr=True)
    with progress.status("Examining this machine") if progress.is_interactive else contextlib.nullcontext():
        facts = gather_facts(python, request)
    findings = diagnose(facts)
    works = what_works(facts, findings)
    if as_json:
        output.print_json(findings, facts=facts, works=works)
    elif markdown:
        from moedoctor.cli.check_markdown import render

        output.say(render(sections(facts, verbose=True), findings, works))
    else:
        _print_sections(sections(facts, verbose=verbose))
        output.print_findings(findings)
        _print_works(works)
    sys.exit(exit_status(findings))


def _print_sections(tables: list[Section]) -> None:
    for title, rows in tables:
        if title:
            output.say("\n", (title, "bold underline"))
        output.print_rows(rows, indent=2 if title else 0)


def _print_works(works: Works) -> None:
    output.say("\n", ("What works", "bold"))
    for answer, label, reason in verdict_rows(works):
        output.say((answer.ljust(3), _ANSWER_STYLES[answer]), f"  {label}: ", (reason, "dim"), indent=2)
