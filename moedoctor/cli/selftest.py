"""`moedoctor selftest`"""

from __future__ import annotations

import sys
from collections import Counter
from itertools import groupby

import click

from moedoctor.cli import output
from moedoctor.findings import exit_status
from moedoctor.kernels import selftest

_STATUS_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}


@click.command("selftest")
@click.option("--require-gpu", is_flag=True, help="Fail unless the CUDA kernels ran on a GPU.")
@output.json_option
def command(require_gpu: bool, as_json: bool) -> None:
    """Import moecore in a new process, and compare each available back end with a reference."""
    with output.console(stderr=True).status("Testing moecore"):
        report = selftest.run(require_gpu=require_gpu)
    if as_json:
        output.finish(report.findings, as_json=True, checks=report.checks, imported=report.imported)

    output.print_rows(
        (key.replace("_", " "), ", ".join(map(str, value)) if isinstance(value, list) else str(value))
        for key, value in report.imported.items()
        if value
    )
    output.say()
    _print_checks(report.checks)
    output.print_findings(report.findings)
    counts: Counter[str] = Counter(check.status for check in report.checks)
    output.say()
    output.say((", ".join(f"{counts[status]} {status}" for status in _STATUS_STYLES) + ".", "bold"))
    sys.exit(exit_status(report.findings))


def _print_checks(checks: list[selftest.Check]) -> None:
    """One line for each check, but one for a whole group that was skipped for the same reason."""
    for (status, group, reason), run in groupby(checks, lambda c: (c.status, c.name.partition(":")[0], c.reason)):
        members = list(run)
        label = (status.ljust(9), _STATUS_STYLES[status])
        if status == "skipped" and len(members) > 1:
            output.say(label, f"{group}: {len(members)} checks", (f"  {reason}", "dim"))
            continue
        for check in members:
            detail = reason if check.error is None else f"error {check.error:.1e}, worst row {check.row_error:.1e}"
            output.say(label, check.name, (f"  {detail}" if detail else "", "dim"), wrap=False)
