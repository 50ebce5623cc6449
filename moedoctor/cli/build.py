"""`moedoctor build`."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from moedoctor import store
from moedoctor.cli import output
from moedoctor.kernels.build import Request, build_kernels
from moedoctor.kernels.manifest import Manifest
from moedoctor.kernels.prebuilt import build_wheel
from moedoctor.system import archs
from moedoctor.system.progress import Reporter

if TYPE_CHECKING:
    from rich.progress import Progress

_LABEL_WIDTH = 11


class Display(Reporter):
    """A progress bar on a terminal, and a line for each step in a log."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._console = output.console(stderr=True)
        self._bar: Progress | None = None

    def note(self, label: str, text: str) -> None:
        self.close()
        # A path must survive being copied, even if it has spaces.
        is_path = text.startswith("/")
        output.say((label.ljust(_LABEL_WIDTH), "bold"), text, hang=_LABEL_WIDTH, wrap=not is_path, stderr=self._as_json)

    def working(self, activity: str) -> None:
        self._show(activity, f"{activity}...", 0, None)

    def progress(self, step: str, done: int, total: int) -> None:
        self._show(f"Compiling {done}/{total}", f"[{done}/{total}] {step}" if step else "Compiling...", done, total)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _show(self, caption: str, line: str, done: int, total: int | None) -> None:
        if not self._console.is_interactive:
            output.say(line, stderr=True)
            return
        if self._bar is None or done == 0:
            from rich.progress import BarColumn, Progress, TimeElapsedColumn

            self.close()
            columns = ("{task.description}", BarColumn(), TimeElapsedColumn())
            self._bar = Progress(*columns, console=self._console, transient=True, redirect_stdout=False)
            self._bar.add_task(caption, total=total)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], description=caption, completed=done)


def _parse_archs(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    words = [word for value in values for word in archs.split_list(value) or [value]]
    try:
        return archs.in_order(arch for word in words for arch in archs.parse(word))
    except ValueError as error:
        raise click.BadParameter(output.printable(str(error))) from error


def _read_manifest(context: click.Context, option: click.Parameter, path: Path | None) -> Manifest | None:
    try:
        return Manifest.read(path) if path else None
    except (OSError, ValueError) as error:
        raise click.BadParameter(output.printable(f"{path} is not a manifest of a build: {error}")) from error


def not_empty(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    if value is not None and not value.strip():
        raise click.BadParameter("it is empty")
    return value


@click.command()
@click.option(
    "--arch",
    "requested",
    metavar="ARCH",
    multiple=True,
    callback=_parse_archs,
    help="A GPU architecture, such as sm_80, 8.0 or 90. Repeatable. "
    "Default: the GPUs present, else TORCH_CUDA_ARCH_LIST, else sm_80 and sm_90.",
)
@click.option("--cuda-home", metavar="DIR", callback=not_empty, help="Use this CUDA toolkit and no other.")
@click.option("--cxx", metavar="EXE", callback=not_empty, help="Use this host compiler and no other.")
@click.option(
    "--fetch-toolkit",
    type=click.Choice(["always", "if-needed"]),
    is_flag=False,
    flag_value="always",
    help="Download a pinned toolkit into moecore's store, once, and build with it. "
    "With if-needed, only when no toolkit on this machine works.",
)
@click.option(
    "--replay",
    metavar="MANIFEST",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    callback=_read_manifest,
    help="Rebuild what a manifest records, from nothing, and compare the hashes.",
)
@click.option(
    "--wheel",
    "wheel_folder",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Make a wheel of moecore in DIR, with kernels for sm_80 to sm_120 inside. Installing it needs no compiler.",
)
@output.json_option
def command(
    requested: tuple[str, ...],
    cuda_home: str | None,
    cxx: str | None,
    fetch_toolkit: Literal["always", "if-needed"] | None,
    replay: Manifest | None,
    wheel_folder: Path | None,
    as_json: bool,
) -> None:
    """Build moecore's CUDA kernels into $MOECORE_HOME. Needs no GPU, and no CUDA build of torch."""
    if replay and requested:
        raise click.UsageError("--replay takes the archs from the manifest, so it cannot go with --arch.")
    if replay and wheel_folder:
        raise click.UsageError("Choose one of --replay and --wheel.")
    if cuda_home and fetch_toolkit:
        raise click.UsageError("--cuda-home and --fetch-toolkit both choose the toolkit; give one.")
    request = Request(requested, Path(cuda_home).expanduser() if cuda_home else None, cxx, fetch_toolkit, replay)
    started = time.monotonic()
    with contextlib.closing(Display(as_json)) as display:
        result = build_wheel(request, wheel_folder, display) if wheel_folder else build_kernels(request, display)

    build = result.build
    manifest = build.library.with_name(store.MANIFEST_NAME) if build else None
    if build and not as_json:
        display.note("library", str(build.library))
        display.note("manifest", str(manifest))
        display.note("sha256", build.sha256)
        if result.wheel:
            display.note("wheel", f"{result.wheel} ({result.wheel.stat().st_size / 1e6:.1f} MB)")
        if named := os.environ.get("MOECORE_LIBRARY"):
            display.note("note", f"moecore loads {named} instead, until MOECORE_LIBRARY is unset")
        verb = "Reproduced" if replay else "Built"
        ending = "Up to date." if result.cached else f"{verb} in {time.monotonic() - started:.0f} s."
        output.say((ending, "bold green"))
    output.finish(
        result.findings,
        as_json=as_json,
        library=build.library if build else None,
        manifest=manifest,
        sha256=build.sha256 if build else None,
        archs=build.archs if build else (),
        cached=result.cached,
        **({"wheel": result.wheel} if wheel_folder else {}),
    )
