"""`moedoctor wheel`."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

import click

from moedoctor.cli import output
from moedoctor.cli.build import Display
from moedoctor.cli.env import plan_options
from moedoctor.cli.install import allow_degraded_option, checking_sources, finish, no_repair_option
from moedoctor.extensions.install import make_wheels
from moedoctor.extensions.plan import Options
from moedoctor.extensions.source import identify
from moedoctor.findings import exit_status


@click.command()
@plan_options
@click.argument("named", metavar="SOURCE...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    "folder",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="Where to put the wheel. Default: the working directory.",
)
@allow_degraded_option
@no_repair_option
@output.json_option
def command(
    options: Options, named: tuple[str, ...], folder: Path, allow_degraded: bool, no_repair: bool, as_json: bool
) -> None:
    """Build and audit a wheel of a PyTorch extension, for any environment with the same Python and torch.

    SOURCE is a folder, a source archive, a git URL or a name on PyPI. Nothing is installed.
    """
    with checking_sources():
        sources = [*map(identify, named)]
        for source in (source for source in sources if source.kind == "wheel"):
            raise ValueError(f"{source} is a wheel already")
    folder.mkdir(parents=True, exist_ok=True)
    started = time.monotonic()
    with contextlib.closing(Display(as_json)) as display:
        result = make_wheels(
            sources, folder.absolute(), options, display, allow_degraded=allow_degraded, repair=not no_repair
        )
    ending = "The build failed." if exit_status(result.findings) else f"Built in {time.monotonic() - started:.0f} s."
    finish(result, display, ending, as_json=as_json)
