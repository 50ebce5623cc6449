"""`moedoctor install`."""

from __future__ import annotations

import contextlib
import time

import click

from moedoctor.cli import output
from moedoctor.cli.build import Display
from moedoctor.cli.env import plan_options
from moedoctor.extensions.install import install
from moedoctor.extensions.plan import Options
from moedoctor.extensions.source import Source, identify
from moedoctor.findings import exit_status


def _identify(context: click.Context, argument: click.Parameter, text: str) -> Source:
    try:
        return identify(text)
    except ValueError as error:
        raise click.BadParameter(output.printable(str(error))) from error


@click.command()
@plan_options
@click.argument("source", callback=_identify)
@click.option("--dry-run", is_flag=True, help="Show the plan and check the source's needs. Change nothing.")
@click.option("--allow-degraded", is_flag=True, help="Accept a build that left out CUDA, NCCL or an architecture.")
@output.json_option
def command(options: Options, source: Source, dry_run: bool, allow_degraded: bool, as_json: bool) -> None:
    """Build a PyTorch extension against your own torch, audit it, and install it.

    SOURCE is a folder, a source archive, a git URL or a name on PyPI.
    """
    started = time.monotonic()
    with contextlib.closing(Display(as_json)) as display:
        result = install(source, options, display, dry_run=dry_run, allow_degraded=allow_degraded)
    files = {"wheel": result.wheel, "log": result.log, "manifest": result.manifest}
    if as_json:
        plan = result.plan.summary() if result.plan else None
        output.finish(result.findings, as_json=True, plan=plan, installed=result.installed, **files)

    for label, path in files.items():
        if path:
            display.note(label, str(path))
    output.print_findings(result.findings)
    output.say()
    if result.installed:
        output.say((f"Installed {result.installed} in {time.monotonic() - started:.0f} s.", "bold green"))
    elif dry_run:
        output.say("A dry run: nothing was fetched into the store, built or installed.")
    else:
        kept = " What was compiled is kept for the next try." if result.log else ""
        output.say((f"Nothing was installed.{kept}", "bold"))
    raise SystemExit(exit_status(result.findings))
