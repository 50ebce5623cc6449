"""`moedoctor run`."""

from __future__ import annotations

import signal
import sys
from dataclasses import replace
from pathlib import Path

import click

from moedoctor.cli import output
from moedoctor.cli.env import plan_options, try_plan
from moedoctor.extensions.blame import with_quote
from moedoctor.extensions.plan import Options
from moedoctor.logs import explain

_STOPPED_ON_PURPOSE = (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)


@click.command(context_settings={"allow_interspersed_args": False})
@plan_options
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(options: Options, words: tuple[str, ...]) -> None:
    """Run COMMAND so that the PyTorch extensions that it compiles will build. Exits with COMMAND's status."""
    plan, findings = try_plan(options)
    output.print_findings(findings, stderr=True)
    if not plan:
        sys.exit(1)

    from moedoctor.extensions.relay import relay  # It needs modules that only POSIX systems have.

    try:
        status, log = relay(words, plan.variables.applied())
    except OSError as error:
        output.say(f"Error: {words[0]} could not start: {error.strerror}", stderr=True)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
    if -status not in _STOPPED_ON_PURPOSE:
        found = explain(log)
        if status == 0:
            fell_back = [f for f in found if "extension.degraded" in (f.id, *(each.id for each in f.consequences))]
            found = [replace(each, severity="warning") for each in fell_back]
        output.print_findings((with_quote(each, Path.cwd()) for each in found), stderr=True)
    sys.exit(status if status >= 0 else 128 - status)
