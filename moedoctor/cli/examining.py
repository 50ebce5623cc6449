"""The options that `check` and `fix` share: which environment to examine, and what to ask about it."""

from __future__ import annotations

import functools
import os
import platform
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import click

from moedoctor.check import import_name, read_failure
from moedoctor.cli import CannotRun, output
from moedoctor.facts import LoggedFailure, Request
from moedoctor.findings import Finding
from moedoctor.probes.machine.python import choose_interpreter
from moedoctor.system import archs
from moedoctor.system.files import is_executable
from moedoctor.system.process import IMPORT_TIMEOUT


def _interpreter(_: click.Context, __: click.Parameter, value: str | None) -> str:
    """Turn `--python` into an absolute path. Links are not resolved, since a venv's python is one."""
    if value is None:
        return choose_interpreter()
    named = os.path.expanduser(value)
    found = shutil.which(named) or os.path.join(named, "bin", "python")
    if not is_executable(found):
        raise click.BadParameter(f"{value!r} is neither a program nor a folder with bin/python.")
    return os.path.abspath(found)


def _module_names(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    try:
        return tuple(dict.fromkeys(map(import_name, values)))
    except ValueError as error:
        raise click.BadParameter(f"{error}. For a folder, use --project.") from error


def _archs(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    try:
        return archs.parse_all(values)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from error


def _log(_: click.Context, __: click.Parameter, file: BinaryIO | None) -> LoggedFailure | None:
    try:
        return read_failure(file) if file else None
    except ValueError as error:
        raise CannotRun(f"The log {error}.") from error


def request_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add the shared options to a command, which gets the interpreter and a `Request` as its first arguments."""

    @click.option("--python", metavar="EXE", callback=_interpreter, help="Examine this interpreter, 3.7 or later.")
    @click.option(
        "--module",
        metavar="NAME",
        multiple=True,
        callback=_module_names,
        help="Examine this package or extension, and import it in a child process. May be repeated.",
    )
    @click.option(
        "--project",
        metavar="DIR",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="Examine what this source tree needs, without running its code.",
    )
    @click.option(
        "--arch",
        metavar="ARCH",
        multiple=True,
        callback=_archs,
        help="A GPU that the code must run on, such as sm_90, in place of those present. May be repeated.",
    )
    @click.option(
        "--log",
        metavar="FILE",
        type=click.File("rb"),
        callback=_log,
        help="Find the cause of the failure in this log, which was written on this machine.",
    )
    @click.option(
        "--import-timeout",
        metavar="SECONDS",
        type=click.FloatRange(0, min_open=True),
        default=IMPORT_TIMEOUT,
        help=f"How long an import may take; {IMPORT_TIMEOUT:g} by default.",
    )
    @functools.wraps(function)
    def with_options(
        python: str,
        module: tuple[str, ...],
        project: Path | None,
        arch: tuple[str, ...],
        log: LoggedFailure | None,
        import_timeout: float,
        **rest: Any,
    ) -> None:
        if sys.platform != "linux":
            summary = f"moedoctor can examine only Linux, and this is {platform.system()}"
            evidence = ("moecore's portable path works wherever torch does.",)
            finding = Finding("platform.unsupported", "error", summary, evidence)
            output.finish([finding], as_json=rest["as_json"], facts={}, works={})
        if project:
            project = project.resolve() if ".." in project.parts else project.absolute()
        function(python, Request(module, project, arch, import_timeout=import_timeout, log=log), **rest)

    return with_options
