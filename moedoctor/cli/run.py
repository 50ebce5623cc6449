"""`moedoctor run`."""

from __future__ import annotations

import os
import re
import shutil
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from moedoctor.cli import output
from moedoctor.cli.env import plan_options, try_plan
from moedoctor.extensions.failure import with_quote
from moedoctor.extensions.plan import Options
from moedoctor.logs import explain
from moedoctor.system.files import read_text

_STOPPED_ON_PURPOSE = (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)


def _interpreter(words: Sequence[str]) -> str | None:
    """The Python that a command starts: itself, or the one in the first line of a script such as torchrun."""
    program = next((word for word in words if word != "env" and not re.match(r"\w+=", word)), "")
    path = shutil.which(program) or ""
    names = [path, *re.findall(r"\A#! *(?:/usr/bin/env +)?(\S+)", read_text(path, limit=4096))]
    found = (shutil.which(name) for name in names if re.fullmatch(r"python[0-9.]*t?", os.path.basename(name)))
    return next(map(os.path.abspath, filter(None, found)), None)


@click.command(context_settings={"allow_interspersed_args": False})
@plan_options
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(options: Options, words: tuple[str, ...]) -> None:
    """Run COMMAND with a toolchain that suits the torch of the Python that it starts. Exits with COMMAND's status."""
    plan, findings = try_plan(replace(options, python=options.python or _interpreter(words)))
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
