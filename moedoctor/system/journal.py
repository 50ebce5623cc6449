"""Changes to an environment that can be taken back, even after the process that made them was killed.

Before a step, the files that it may touch are saved as hard links. That is enough because installers replace a file
and do not write into it. After the step, only what did change is kept. So the journal need not know the installer.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from moedoctor import store
from moedoctor.system.files import matching
from moedoctor.system.workspace import locked

STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name))

_BESIDE_ENVIRONMENT = ".moedoctor-journal"
_WRITTEN_IN_PLACE = (".pth", "history")
_BEAT_SECONDS = 1.0
# An installer may go on writing for a moment after the process that started it was killed.
_GRACE_SECONDS = 5.0
_FOLDER = [0, 0]

_open: dict[Path, Journal] = {}


class ChangedSince(Exception):
    """Something else has changed a file since the journal did, so taking the change back would lose that."""


class Journal:
    """The steps that changed the environment at `prefix` within a `with` block, which an exception takes back.

    Blocks for one environment nest: an inner one that ends well hands its steps to the outer one. With `keep`, the
    outermost block's steps outlive it, for `undo_last`. Other processes wait for their turn, and call `on_wait` first.
    """

    def __init__(self, prefix: Path, *, keep: bool = False, on_wait: Callable[[], None] = lambda: None) -> None:
        self._prefix, self._keep, self._on_wait = prefix, keep, on_wait
        self._home = _home(prefix)
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Journal:
        if self._home not in _open:
            self._cleanup.enter_context(_lock(self._home, self._on_wait))
            (self._home / "environment").write_bytes(os.fsencode(self._prefix))
            with contextlib.suppress(ChangedSince):
                _take_back_all(self._home / "running")
            _open[self._home] = self
            self._cleanup.callback(_open.pop, self._home)
        self._first_step = len(_steps(self._home / "running"))
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        with self._cleanup, uninterrupted():
            if kind:
                self.roll_back()
            if _open[self._home] is self:
                running, kept = self._home / "running", self._home / "last"
                if _steps(running):
                    # One rename ends the run, so a kill leaves all of it to be taken back or none.
                    ended = kept if self._keep else self._home / "ended"
                    _discard(ended)
                    running.rename(ended)
                _discard(self._home / "ended")
                _discard(running)

    @contextlib.contextmanager
    def changing(self, paths: Iterable[Path]) -> Iterator[None]:
        """Record one step, which may create, replace or delete these files and anything below these folders."""
        running = self._home / "running"
        record = running / f"{len(_steps(running)):06}.json"
        saved = self._folder_for_files() / f"{time.time_ns()}"
        for folder in (running, saved):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        roots = sorted({str(_first_absent(Path(os.path.abspath(path)))) for path in paths})
        before = _states(roots)
        for number, (path, state) in enumerate(before.items()):
            if state != _FOLDER:
                _duplicate(path, saved / str(number), may_link=not (path in roots or path.endswith(_WRITTEN_IN_PLACE)))
        step = {"roots": roots, "saved": str(saved), "files": {p: [n, s] for n, (p, s) in enumerate(before.items())}}
        _write(record, step)
        try:
            with _beating(record):
                yield
        finally:
            with uninterrupted():
                _settle(record, step)

    def roll_back(self) -> None:
        """Take back the steps of this block so far."""
        with uninterrupted():
            for record in reversed(_steps(self._home / "running")[self._first_step :]):
                _take_back(record)

    def _folder_for_files(self) -> Path:
        """Hard links cannot cross from one file system to another."""
        is_apart = os.stat(self._prefix).st_dev != os.stat(self._home).st_dev
        return (
            self._prefix / _BESIDE_ENVIRONMENT
            if is_apart and os.access(self._prefix, os.W_OK)
            else self._home / "files"
        )


def undo_last(prefix: Path) -> bool:
    """Take back the last run that was kept, and return whether there was one. Raises ChangedSince."""
    with _lock(_home(prefix), lambda: None):
        return _take_back_all(_home(prefix) / "last")


def recover() -> Iterator[str]:
    """Take back what killed processes left unfinished, and yield a sentence about each environment."""

    def is_in_use() -> None:
        raise BlockingIOError

    for running in matching(store.home(), "journals/*/running"):
        # The journal of a living process is locked, and another user's cannot be read.
        with contextlib.suppress(BlockingIOError, PermissionError), _lock(running.parent, is_in_use):
            prefix = os.fsdecode((running.parent / "environment").read_bytes())
            if running.parent != _home(Path(prefix)):
                continue  # The store is shared, and that environment is not here.
            try:
                if _take_back_all(running):
                    yield f"An interrupted change to {prefix} was taken back."
            except ChangedSince as error:
                yield f"An interrupted change to {prefix} was not taken back: {error}."


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Within this, a signal to stop is held back until the end."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in received[:1]:
            signal.raise_signal(number)


def _home(prefix: Path) -> Path:
    """The inode tells apart two environments at one path, as in two containers that share a store."""
    inode = os.stat(prefix).st_ino if os.path.exists(prefix) else None
    return store.home() / "journals" / hashlib.sha256(os.fsencode(f"{prefix} {inode}")).hexdigest()[:16]


@contextlib.contextmanager
def _lock(home: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    home.parent.mkdir(parents=True, exist_ok=True)
    home.mkdir(mode=0o700, exist_ok=True)
    with locked(home, on_wait):
        yield


def _first_absent(path: Path) -> Path:
    """The folders that have to be made for a new file are part of the change."""
    return next((folder for folder in reversed(path.parents) if not os.path.lexists(folder)), path)


def _state(path: str) -> list[int] | None:
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _FOLDER if os.path.isdir(path) and not os.path.islink(path) else [status.st_size, status.st_mtime_ns]


def _states(roots: Iterable[str]) -> dict[str, list[int]]:
    """The size and time of each file at or below `roots`. pip moves what it replaces to a name with "~" in front."""
    pending = [*roots]
    for parent in {Path(root).parent for root in pending}:
        pending += map(str, parent.glob("~*"))
    states = {}
    while pending:
        if (path := pending.pop()) not in states and not path.endswith(_BESIDE_ENVIRONMENT) and (state := _state(path)):
            states[path] = state
            if state == _FOLDER and path != str(store.home()):
                pending += (os.path.join(path, name) for name in os.listdir(path))
    return states


def _duplicate(source: str | Path, target: str | Path, *, may_link: bool = True) -> None:
    with contextlib.suppress(OSError):
        if may_link:
            return os.link(source, target, follow_symlinks=False)
    shutil.copy2(source, target, follow_symlinks=False)


@contextlib.contextmanager
def _beating(record: Path) -> Iterator[None]:
    """Keep the record's time at the present, so that after a kill it tells when that was."""
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(_BEAT_SECONDS):
            os.utime(record)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _changes(step: dict[str, Any]) -> dict[str, list[int] | None]:
    """The present state of each file that a step has changed. None stands for a deleted one."""
    if "changes" in step:
        return step["changes"]
    now, before = _states(step["roots"]), {path: state for path, (_, state) in step["files"].items()}
    return {path: now.get(path) for path in {*now, *before} if now.get(path) != before.get(path)}


def _settle(record: Path, step: dict[str, Any]) -> None:
    changes, files = _changes(step), step["files"]
    with contextlib.suppress(OSError):  # On a full disk, the first record serves as well.
        _write(record, {**step, "changes": changes, "files": {path: files[path] for path in changes if path in files}})
        for path in files.keys() - changes.keys():
            Path(step["saved"], str(files[path][0])).unlink(missing_ok=True)


def _take_back_all(run: Path) -> bool:
    """Raises ChangedSince, and then forgets the run without touching the environment."""
    records = _steps(run)[::-1]
    seen: set[str] = set()
    try:
        for record in records:
            step, ended = json.loads(record.read_bytes()), record.stat().st_mtime + _GRACE_SECONDS
            for path, state in _changes(step).items():
                now, old = _state(path), step["files"].get(path, [0, None])[1]
                if path in seen or "__pycache__" in path or now == old:
                    continue
                is_later = "changes" not in step and now not in (None, _FOLDER) and os.lstat(path).st_ctime > ended
                if now not in (state, None) or is_later:
                    raise ChangedSince(f"{path} has changed since")
            seen.update(_changes(step))
    except ChangedSince:
        _discard(run)
        raise
    with uninterrupted():
        for record in records:
            _take_back(record)
        _discard(run)
    return bool(records)


def _take_back(record: Path) -> None:
    """This can be repeated, so it may be killed too."""
    step = json.loads(record.read_bytes())
    changes, files = _changes(step), step["files"]
    for path in map(Path, sorted(changes, reverse=True)):
        if _state(str(path)) != _FOLDER:
            path.unlink(missing_ok=True)
        if path.suffix == ".py":
            for compiled in path.parent.glob(f"__pycache__/{glob.escape(path.stem)}.*.pyc"):
                compiled.unlink()
        is_new_folder = _state(str(path)) == _FOLDER and files.get(str(path), [0, None])[1] != _FOLDER
        if is_new_folder:
            shutil.rmtree(path / "__pycache__", ignore_errors=True)
        for folder in (path.parent / "__pycache__", *[path] * is_new_folder):
            with contextlib.suppress(OSError):  # It holds other files too.
                folder.rmdir()
    for name in sorted(changes.keys() & files.keys()):
        number, state = files[name]
        os.makedirs(name if state == _FOLDER else os.path.dirname(name), exist_ok=True)
        if state != _FOLDER:
            _duplicate(Path(step["saved"], str(number)), name)
    _forget(record)


def _steps(run: Path) -> list[Path]:
    return sorted(run.glob("*.json"))


def _write(record: Path, step: dict[str, Any]) -> None:
    draft = record.with_suffix(".part")
    draft.write_text(json.dumps(step))
    draft.replace(record)


def _forget(record: Path) -> None:
    saved = Path(json.loads(record.read_bytes())["saved"])
    record.unlink()
    shutil.rmtree(saved, ignore_errors=True)
    with contextlib.suppress(OSError):  # Other steps have files there.
        saved.parent.rmdir()


def _discard(run: Path) -> None:
    for record in _steps(run):
        _forget(record)
    shutil.rmtree(run, ignore_errors=True)
