"""`moedoctor env`, and the options that it shares with `run` and `install`."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from moedoctor import store
from moedoctor.cli import output
from moedoctor.cli.build import Display, not_empty
from moedoctor.extensions.plan import Options, Plan, Planner
from moedoctor.extensions.targets import spell
from moedoctor.findings import Finding
from moedoctor.system.archs import split_list
from moedoctor.system.progress import Reporter
from moedoctor.toolchain.failure import BuildFailed, storage_finding


def _parse_archs(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    try:
        return tuple(name for value in values for word in split_list(value) or [value] for name in spell(word))
    except ValueError as error:
        raise click.BadParameter(output.printable(str(error))) from error


def _find_python(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    if value is None:
        return None
    path = os.path.expanduser(value)
    if found := shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path):
        return os.path.abspath(found)
    raise click.BadParameter(output.printable(f"{value!r} is neither a program nor an environment's folder"))


def plan_options(function: Callable[..., None]) -> Callable[..., None]:
    """The command gets them as one `Options`, its first argument."""

    @click.option("--python", metavar="EXE", callback=_find_python, help="Build for this interpreter's torch.")
    @click.option(
        "--arch",
        metavar="ARCH",
        multiple=True,
        callback=_parse_archs,
        help="A GPU architecture, such as sm_80, 8.0 or 9.0a. Repeatable. "
        "Default: TORCH_CUDA_ARCH_LIST, else the GPUs present, else sm_80 and sm_90.",
    )
    @click.option("--cuda-home", metavar="DIR", callback=not_empty, help="Use this CUDA toolkit and no other.")
    @click.option("--cxx", metavar="EXE", callback=not_empty, help="Use this host compiler and no other.")
    @click.option("--fetch-toolkit", is_flag=True, help="Download a toolkit or compiler into the store, if none works.")
    @functools.wraps(function)
    def with_options(
        python: str | None,
        arch: tuple[str, ...],
        cuda_home: str | None,
        cxx: str | None,
        fetch_toolkit: bool,
        **rest: Any,
    ) -> None:
        home = Path(cuda_home).expanduser() if cuda_home else None
        function(Options(python, arch, home, cxx, fetch_toolkit), **rest)

    return with_options


def try_plan(options: Options) -> tuple[Plan | None, tuple[Finding, ...]]:
    """Writes nothing to stdout, and shows progress only on a terminal or where a download may take long."""
    try:
        with contextlib.closing(Display(as_json=True)) as display:
            shown = options.fetch_toolkit or output.console(stderr=True).is_interactive
            plan = Planner(options).plan(display if shown else Reporter())
    except BuildFailed as failure:
        return None, failure.findings
    except OSError as error:
        if finding := storage_finding(error, store.home()):
            return None, (finding,)
        raise
    return plan, plan.findings


@click.command()
@plan_options
@output.json_option
def command(options: Options, as_json: bool) -> None:
    """Print shell exports under which PyTorch extensions build: eval "$(moedoctor env)"."""
    plan, findings = try_plan(options)
    if as_json:
        output.finish(findings, as_json=True, plan=plan.summary() if plan else None)
    output.print_findings(findings, stderr=True)
    # `eval` hides this command's status, so a failure is passed on in the script too.
    click.echo(os.fsencode(plan.variables.script() if plan else "false"))
    raise SystemExit(0 if plan else 1)
