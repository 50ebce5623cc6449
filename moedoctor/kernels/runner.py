"""Run ninja, or another long command, so that it cannot outlive this process."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from moedoctor.findings import Finding, Fix
from moedoctor.kernels.recipe import Recipe, Unit, ninja_file
from moedoctor.store import LIBRARY_NAME
from moedoctor.system.jobs import GIB, job_count
from moedoctor.system.process import TimeLimit
from moedoctor.toolchain.failure import BuildFailed
from moedoctor.toolchain.pair import tool_environment

_BYTES_PER_JOB = 3 * GIB // 2
_INSTALL_NINJA = Fix("Install ninja beside moedoctor.", "pip install --force-reinstall ninja")
_PR_SET_PDEATHSIG = 1
_STEP_FINISHED = re.compile(r"\[\d+/\d+\] (.*)")


@dataclass(frozen=True)
class Log:
    ok: bool
    text: str
    timed_out: bool = False


def run_ninja(
    recipe: Recipe,
    to_compile: Collection[Unit],
    folder: Path,
    on_step: Callable[[str], None] = lambda label: None,
    timeout: float | None = None,
) -> Log:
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
        raise BuildFailed(Finding("ninja.no-op", "error", summary, fixes=(_INSTALL_NINJA,)))
    return log


def run_logged(
    command: Sequence[str],
    folder: Path,
    env: Mapping[str, str],
    on_line: Callable[[str], None] = lambda line: None,
    timeout: float | None = None,
) -> Log:
    """The log is kept in memory, as the failure that it explains may be a full disk."""
    prctl = ctypes.CDLL(None).prctl
    lines = []
    expired, finished = threading.Event(), threading.Event()
    with subprocess.Popen(
        command,
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        # However this process dies, the child gets SIGTERM, on which ninja stops its compilers.
        start_new_session=True,
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
    ) as child:
        assert child.stdout

        def stop() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGTERM)

        def watch(limit: TimeLimit) -> None:
            while not limit.is_over():
                if finished.wait(0.2):
                    return
            expired.set()
            stop()

        try:
            if timeout:
                threading.Thread(target=watch, args=[TimeLimit(child.pid, timeout)], daemon=True).start()
            for line in child.stdout:
                lines.append(line)
                on_line(line.rstrip("\n"))
        except BaseException:
            stop()
            child.wait()
            raise
        finally:
            finished.set()
    if child.returncode < 0:
        lines.append(f"{Path(command[0]).name} died due to signal {-child.returncode}\n")
    return Log(child.returncode == 0, "".join(lines), expired.is_set())


def ninja_program() -> str:
    """The one installed with moedoctor comes first: its environment need not be activated."""
    folders = [os.environ.get("PATH", os.defpath)]
    with contextlib.suppress(ImportError):
        import ninja

        folders.insert(0, ninja.BIN_DIR)
    if program := shutil.which("ninja", path=os.pathsep.join(filter(None, folders))):
        return os.path.abspath(program)
    raise BuildFailed(Finding("ninja.missing", "error", "ninja is not installed", fixes=(_INSTALL_NINJA,)))
