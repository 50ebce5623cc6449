"""`moedoctor check`."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import replace

import click

from moedoctor.check import Report, examine, other_active_environment
from moedoctor.cli import output
from moedoctor.cli.check_tables import sections, verdict_rows
from moedoctor.cli.examining import request_options
from moedoctor.facts import Request
from moedoctor.findings import exit_status

_ANSWER_STYLES = {"yes": "bold green", "no": "bold yellow", "?": "bold"}


@click.command("check")
@request_options
@click.option("--quick", is_flag=True, help="Import nothing and compile nothing.")
@click.option("-v", "--verbose", is_flag=True, help="Show every place searched, library and variable.")
@click.option("--markdown", is_flag=True, help="Print a report for a bug tracker, without private names.")
@output.json_option
def command(python: str, request: Request, quick: bool, verbose: bool, markdown: bool, as_json: bool) -> None:
    """Diagnose this machine's Python, torch, compiled packages, CUDA toolkits, compilers and driver.

    Exits with 1 if a finding is an error.
    """
    if markdown and as_json:
        raise click.UsageError("Choose one of --markdown and --json.")
    progress = output.console(stderr=True)
    with progress.status("Examining this machine") if progress.is_interactive else contextlib.nullcontext():
        report = examine(python, replace(request, quick=quick))
    if as_json:
        output.print_json(report.findings, facts=report.facts, works=report.works, cures=report.cures)
    elif markdown:
        from moedoctor.cli.check_markdown import render

        output.print_document(render(sections(report.facts, verbose=True), report.findings, report.works))
    else:
        print_report(report, verbose=verbose)
    sys.exit(exit_status(report.findings))


def print_report(report: Report, *, verbose: bool = False) -> None:
    print_environment_note(report)
    for title, rows in sections(report.facts, verbose=verbose):
        if title:
            output.say("\n", (title, "bold underline"))
        output.print_rows(rows, indent=2 if title else 0)
    output.print_findings(report.findings)
    output.say("\n", ("What works", "bold"))
    for answer, label, reason in verdict_rows(report.works, report.facts):
        output.say((answer.ljust(3), _ANSWER_STYLES[answer]), f"  {label}: ", (reason, "dim"), indent=2, hang=5)
    for cure in report.cures:
        output.say("\n", (cure.summary, "bold green"))
        output.say_command(str(cure.command), indent=4)


def print_environment_note(report: Report, *, stderr: bool = False) -> None:
    if active := other_active_environment(report.facts.python):
        note = f"Another environment is active: {active}. This is about {report.facts.python.prefix}; see --python."
        output.say((note, "bold yellow"), stderr=stderr)
