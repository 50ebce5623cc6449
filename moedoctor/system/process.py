"""Run a child process that may hang, crash, flood its output or leave children of its own."""

from __future__ import annotations

import contextlib
import ctypes
import glob
import math
import os
import selectors
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

TOOL_TIMEOUT = 10.0
"""Seconds for a tool to answer a simple question, such as its version."""

TRIAL_TIMEOUT = 20.0
IMPORT_TIMEOUT = 25.0

_KEPT_BYTES = 1 << 20
_KEPT_BYTES_OF_A_LOG = 32 << 20
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.05
_THREADS = 32
_GRACE_SECONDS = 2.0
_MOST_STRETCH = 5

_interrupted = threading.Event()
_hung: list[dict[tuple[str, ...], Outcome]] = []


@dataclass(frozen=True)
class Outcome:
    command: tuple[str, ...]
    status: int | None
    """The exit status, negative for a signal; None if the child did not start or was stopped."""
    stdout: str = ""
    stderr: str = ""
    timed_out: bool = False
    failure: str | None = None
    """What went wrong, as words that follow the program's name: "was killed by SIGSEGV"."""

    @property
    def ok(self) -> bool:
        return self.status == 0

    @property
    def output(self) -> str:
        return self.stdout + self.stderr

    def ending(self) -> str:
        """How it ended, with its last words: "exited with status 1: no such file"."""
        lines = (self.stderr.strip() or self.stdout.strip()).splitlines()
        last_lines = ([line for line in lines if line.startswith("Fatal Python error")] or lines)[-1:]
        return ": ".join([self.failure or "gave an unexpected answer", *(line[:300] for line in last_lines)])

    def describe(self) -> str:
        """Return the command and how it ended, as one line of evidence."""
        return f"`{shlex.join(self.command)}` {self.ending()}"


class TimeLimit:
    """A child's deadline. It is extended while the child waits for a processor, since slow is not hung."""

    def __init__(self, session: int, seconds: float) -> None:
        self._session, self._seconds = session, seconds
        self._deadline = time.monotonic() + seconds
        self._last_deadline = time.monotonic() + seconds * _MOST_STRETCH
        self._over = False

    def is_over(self) -> bool:
        now = time.monotonic()
        if now >= self._deadline and not self._over:
            self._over = now >= self._last_deadline or not self._is_starved()
            self._deadline = now + _GRACE_SECONDS
        return self._over or _interrupted.is_set()

    def _is_starved(self) -> bool:
        """Return whether the child is ready to run and has had less than half of its time on a processor."""
        ready, ticks = False, 0
        for path in glob.glob("/proc/[0-9]*/stat"):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
                if fields[3:4] == [b"%d" % self._session]:
                    ready |= fields[0] == b"R"
                    ticks += sum(map(int, fields[11:15]))
        return ready and ticks < self._seconds / 2 * os.sysconf("SC_CLK_TCK")


def run(
    command: Sequence[str | os.PathLike[str]],
    *,
    timeout: float = TOOL_TIMEOUT,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    on_line: Callable[[str], None] | None = None,
) -> Outcome:
    """Run `command` with no input. Its whole process group is gone when this returns or is interrupted.

    Of a very long output, the start and the end are kept. For `on_line`, see `run_logged`.
    """
    words = tuple(os.fspath(word) for word in command)
    if _hung and words in _hung[-1]:
        return _hung[-1][words]
    try:
        child = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if on_line else subprocess.PIPE,
            env=env,
            cwd=cwd,
            start_new_session=True,
            preexec_fn=end_with_this_process() if on_line else None,
        )
    except OSError as error:
        return Outcome(words, None, failure=f"could not start ({error.strerror})")
    with child:
        try:
            stdout, stderr = _read_until_exit(child, TimeLimit(child.pid, timeout), on_line)
            status = child.poll()
        finally:
            if on_line and child.poll() is None:
                # ninja's compilers are in groups of their own, and only ninja can stop them.
                _signal_group(child, signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(_GRACE_SECONDS)
            _signal_group(child, signal.SIGKILL)
    if status is None:
        outcome = Outcome(words, None, stdout, stderr, timed_out=True, failure=f"did not finish in {timeout:g} s")
        for commands in () if on_line else _hung:
            commands[words] = outcome
        return outcome
    return Outcome(words, status, stdout, stderr, failure=_describe_status(status))


def run_logged(
    command: Sequence[str],
    folder: Path,
    env: Mapping[str, str],
    on_line: Callable[[str], None] = lambda line: None,
    timeout: float | None = None,
) -> Outcome:
    """Run a build or an installer, which cannot outlive this process. `on_line` gets each line as it is printed.

    Both streams go to one log. It is kept in memory, as the failure that it explains may be a full disk.
    """
    outcome = run(command, timeout=timeout or math.inf, env=env, cwd=folder, on_line=on_line)
    name = Path(command[0]).name
    if outcome.status is None and not outcome.timed_out:
        return replace(outcome, stderr=f"error: {name} {outcome.failure}\n")
    return (
        replace(outcome, stderr=f"{name} died due to signal {-outcome.status}\n")
        if outcome.status and outcome.status < 0
        else outcome
    )


def end_with_this_process() -> Callable[[], None]:
    """A `preexec_fn` after which the child gets SIGTERM when this process dies, even of SIGKILL."""
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))


def without_each(*variables: str) -> dict[str, dict[str, str]]:
    """Map each of these variables that is set to a copy of the environment without it."""
    present = filter(os.environ.get, variables)
    return {dropped: {name: value for name, value in os.environ.items() if name != dropped} for dropped in present}


@contextlib.contextmanager
def setting(variables: Mapping[str, str]) -> Iterator[None]:
    """Within this, this process and its children have these environment variables."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def remembering_hangs() -> Iterator[None]:
    """Within this, a command that hung is not waited for a second time."""
    _hung.append({})
    try:
        yield
    finally:
        _hung.pop()


@contextlib.contextmanager
def threads() -> Iterator[ThreadPoolExecutor]:
    """A pool for probes, so that tools that hang use up their time limits together. Ctrl-C stops its children too."""
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            yield pool
        except (KeyboardInterrupt, SystemExit):
            _interrupted.set()
            try:
                pool.shutdown(cancel_futures=True)
            finally:
                _interrupted.clear()
            raise


def _read_until_exit(
    child: subprocess.Popen[bytes], limit: TimeLimit, on_line: Callable[[str], None] | None
) -> tuple[str, str]:
    stdout, stderr, unfinished = bytearray(), bytearray(), b""
    kept = _KEPT_BYTES_OF_A_LOG if on_line else _KEPT_BYTES
    with selectors.DefaultSelector() as selector:
        for pipe, content in ((child.stdout, stdout), (child.stderr, stderr)):
            if pipe:
                selector.register(pipe, selectors.EVENT_READ, content)
        while selector.get_map() and not limit.is_over():
            exited = child.poll() is not None
            if exited:
                # Something that it left running may hold the pipes open.
                _signal_group(child, signal.SIGKILL)
            ready = selector.select(_POLL_SECONDS)
            if exited and not ready:
                break
            for key, _ in ready:
                chunk = os.read(key.fd, 1 << 16)
                if not chunk:
                    selector.unregister(key.fileobj)
                key.data.extend(chunk)
                del key.data[kept:-kept]
                if on_line:
                    *lines, unfinished = (unfinished[-_KEPT_BYTES:] + chunk).split(b"\n")
                    for line in lines:
                        on_line(line.decode(errors="replace"))
    while child.poll() is None and not limit.is_over():
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_POLL_SECONDS)
    return stdout.decode(errors="replace"), stderr.decode(errors="replace")


def _signal_group(child: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, number)


def _describe_status(status: int) -> str | None:
    if status >= 0:
        return f"exited with status {status}" if status else None
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
