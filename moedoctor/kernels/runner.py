"""Run ninja on a recipe."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from moedoctor.findings import Finding
from moedoctor.kernels.recipe import Recipe, Unit, ninja_file
from moedoctor.store import LIBRARY_NAME
from moedoctor.system.jobs import GIB, job_count
from moedoctor.system.process import Outcome, run_logged
from moedoctor.toolchain.failure import BuildFailed
from moedoctor.toolchain.ninja import INSTALL_NINJA, ninja_program
from moedoctor.toolchain.pair import tool_environment

_BYTES_PER_JOB = 3 * GIB // 2
_STEP_FINISHED = re.compile(r"\[\d+/\d+\] (.*)")


def run_ninja(
    recipe: Recipe,
    to_compile: Collection[Unit],
    folder: Path,
    on_step: Callable[[str], None] = lambda label: None,
    timeout: float | None = None,
) -> Outcome:
    """Compile and link in a folder that has been laid out. `on_step` is told of each step as it ends."""
    (folder / "build.ninja").write_bytes(os.fsencode(ninja_file(recipe, to_compile)))
    (folder / "tmp").mkdir()

    def on_line(line: str) -> None:
        if finished := _STEP_FINISHED.match(line):
            on_step(finished[1])

    command = [ninja_program(), f"-j{job_count(_BYTES_PER_JOB)}"]
    log = run_logged(command, folder, {**tool_environment(), "TMPDIR": "tmp"}, on_line, timeout)
    if log.ok and not (folder / LIBRARY_NAME).exists():
        summary = f"{command[0]} reported success and built nothing"
        raise BuildFailed(Finding("ninja.no-op", "error", summary, fixes=(INSTALL_NINJA,)))
    return log
