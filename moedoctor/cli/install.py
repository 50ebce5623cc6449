"""`moedoctor install`, and what it shares with `wheel`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import click

from moedoctor.cli import output
from moedoctor.cli.build import Display
from moedoctor.cli.env import plan_options
from moedoctor.extensions.install import Product, Result, install
from moedoctor.extensions.plan import Options
from moedoctor.extensions.source import identify, read_requirements
from moedoctor.findings import exit_status
from moedoctor.system.process import setting

allow_degraded_option = click.option(
    "--allow-degraded", is_flag=True, help="Accept a build that left out CUDA, NCCL or an architecture."
)
no_repair_option = click.option("--no-repair", is_flag=True, help="Change neither the build's flags nor its source.")


@contextlib.contextmanager
def checking_sources() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise click.BadParameter(output.printable(str(error)), param_hint="SOURCE") from error


def finish(result: Result, display: Display, ending: str, *, as_json: bool) -> NoReturn:
    """Print the report and exit. In JSON, the top level tells of the last source, and `sources` of each."""
    if as_json:
        last = result.products[-1] if result.products else Product("")
        keys = {"wheel": last.wheel, "log": last.log, "manifest": last.manifest, "repairs": last.repairs}
        plan = result.plan.summary() if result.plan else None
        output.finish(
            result.findings, as_json=True, plan=plan, installed=result.installed, **keys, sources=result.products
        )
    for product in result.products:
        for label, path in (("wheel", product.wheel), ("manifest", product.manifest)):
            if path:
                display.note(label, str(path))
    output.print_findings(result.findings)
    status = exit_status(result.findings)
    kept = " What was compiled is kept for the next try." * (status and any(each.log for each in result.products))
    output.say()
    output.say((ending + kept, "bold" if status else "bold green"))
    raise SystemExit(status)


@click.command()
@plan_options
@click.argument("named", metavar="[SOURCE]...", nargs=-1)
@click.option(
    "-e", "--editable", metavar="DIR", multiple=True, help="Install a folder so that edits to it take effect."
)
@click.option("-r", "--requirement", metavar="FILE", multiple=True, help="Install what a requirements file lists.")
@click.option(
    "--dry-run", is_flag=True, help="Show the plan and what can be foreseen. Run no code, and change nothing."
)
@click.option("--from-source", is_flag=True, help="Compile a name on PyPI even if it has a wheel that works.")
@allow_degraded_option
@no_repair_option
@output.json_option
def command(
    options: Options,
    named: tuple[str, ...],
    editable: tuple[str, ...],
    requirement: tuple[str, ...],
    dry_run: bool,
    from_source: bool,
    allow_degraded: bool,
    no_repair: bool,
    as_json: bool,
) -> None:
    """Build PyTorch extensions against your own torch, audit them, and install them.

    SOURCE is a folder, a source archive, a wheel, a URL of one of these or of a git repository, or a name on PyPI.
    """
    if not (named or editable or requirement):
        raise click.UsageError("Name a SOURCE, or use -e or -r.")
    with checking_sources():
        files = [read_requirements(Path(name)) for name in requirement]
        sources = [source for listed, _ in files for source in listed]
        sources += [*map(identify, named), *(identify(name, editable=True) for name in editable)]
    indexes = {name: value for _, variables in files for name, value in variables.items()}
    started = time.monotonic()
    with contextlib.closing(Display(as_json)) as display, setting(indexes):
        result = install(
            sources,
            options,
            display,
            dry_run=dry_run,
            allow_degraded=allow_degraded,
            repair=not no_repair,
            from_source=from_source,
        )
    if dry_run and not exit_status(result.findings):
        ending = "A dry run: none of the project's code ran, so only an install shows whether it builds."
    elif result.installed:
        ending = f"Installed {result.installed} in {time.monotonic() - started:.0f} s."
    else:
        ending = "Nothing was installed."
    finish(result, display, ending, as_json=as_json)
