"""`moedoctor explain`."""

from __future__ import annotations

import shlex
import sys
from typing import BinaryIO

import click

from moedoctor import logs
from moedoctor.cli import CannotRun, output
from moedoctor.findings import exit_status

_NOT_FOR_FIX = ("log.", "build.source-", "install.", "platform.", "torch.api-removed")
_VERSION_LABELS = {
    "cuda": "CUDA {}",
    "gcc": "gcc {}",
    "torch": "torch {}",
    "torch_cuda": "torch built for CUDA {}",
    "python": "Python {}",
    "cxx_standard": "C++{}",
    "cxx11_abi": "CXX11 ABI {}",
}


@click.command("explain")
@click.argument("log", type=click.File("rb"))
@output.json_option
def command(log: BinaryIO, as_json: bool) -> None:
    """Name the root cause in the build or import log LOG, or in standard input if LOG is "-".

    \b
    pip install -v . 2>&1 | moedoctor explain -
    """
    if log.isatty():
        output.say("Paste the log, then press Ctrl-D (on Windows, Ctrl-Z and Enter).", stderr=True)
    name = str(getattr(log, "name", "<stdin>"))
    path = "-" if name == "<stdin>" else name
    try:
        report = logs.read(log, path)
    except logs.UnreadableLog as error:
        raise CannotRun(f"The log {error}.") from error
    if report.is_empty:
        raise CannotRun("The log is empty. Errors go to stderr: capture them with `2>&1`.")
    if as_json:
        output.finish(report.findings, as_json=True, versions=report.versions)
    _print_heading(report)
    output.print_findings(report.findings)
    if _can_be_fixed(report):
        output.say()
        output.say("On the machine that wrote this log, moedoctor can look for the cure and apply it:")
        output.say_command(shlex.join(["moedoctor", "fix", *["--log", path] * (path != "-")]), indent=4)
    sys.exit(exit_status(report.findings))


def _can_be_fixed(report: logs.Report) -> bool:
    """`fix` runs on Linux with CUDA, and neither edits sources nor mends the network."""
    return any(
        finding.severity == "error"
        and not finding.id.startswith(_NOT_FOR_FIX)
        and not {"windows", "rocm"} & set(values)
        for finding, values in zip(report.findings, report.values, strict=True)
    )


def _print_heading(report: logs.Report) -> None:
    if report.versions:
        versions = (_VERSION_LABELS[name].format(value) for name, value in report.versions.items())
        output.say(("In this log: ", "bold"), ", ".join(versions))
    if report.program_error:
        output.say("The log shows no fault of the build or the environment. The program itself failed:")
        output.say(report.program_error, indent=2)
    elif not report.findings:
        output.say("The log shows no failure.")
