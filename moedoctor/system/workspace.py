"""Writing to the store: one writer at a time, in scratch folders, published by renaming."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from moedoctor.system.redaction import redact

_DAY = 24 * 3600
_KEPT_DAYS = 30


@contextlib.contextmanager
def locked(folder: Path, on_wait: Callable[[], None], name: str = ".lock") -> Iterator[None]:
    """Make `folder` and hold its lock, which ends with the process. `on_wait` is called if another process has it."""
    import filelock

    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / name)
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        on_wait()
        held = lock.acquire()
    with held:
        yield


class Workspace:
    """Takes the store's lock at the first write, so that a build with nothing to do needs no write access.

    The lock is the operating system's, which ends with its process.
    """

    def __init__(self, home: Path, on_wait: Callable[[], None] = lambda: None) -> None:
        self.home = home
        self._on_wait = on_wait
        self._cleanup = contextlib.ExitStack()
        self._folder: Path | None = None

    def __enter__(self) -> Workspace:
        return self

    def __exit__(self, *exception: object) -> None:
        self._folder = None
        self._cleanup.close()

    def lock(self) -> Path:
        """Wait for other writers. Returns this one's folder, which goes when the workspace is left."""
        if self._folder is None:
            work = self.home / "work"
            self._cleanup.enter_context(locked(work, self._on_wait, name=".writer"))
            self._sweep()
            self._folder = work / f"{_node()}-{uuid.uuid4().hex[:8]}"
            self._cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
            self._folder.mkdir()
        return self._folder

    def scratch(self) -> Path:
        folder = self.lock() / uuid.uuid4().hex[:8]
        folder.mkdir()
        return folder

    def write(self, path: Path, content: bytes) -> None:
        """A reader sees the old content or the new, even after a crash."""
        draft = self.lock() / "draft"
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(path)

    def keep_log(self, text: str) -> str:
        """Returns a line of evidence that says where the log is."""
        path = self.home / "logs" / f"moecore-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}.log"
        try:
            self.write(path, redact(text).encode())
        except OSError as error:
            return f"The full log could not be saved: {error.strerror}"
        return f"Full log: {path}"

    def _sweep(self) -> None:
        """Remove what killed builds left, and old cache entries and logs. Builds themselves are never removed."""
        for folder in (self.home / "work").glob("moecore-*"):
            # Some network file systems lock within one node only, so another node's folder may be in use.
            if folder.name.rpartition("-")[0] == _node() or _age(folder) > _DAY:
                shutil.rmtree(folder, ignore_errors=True)
        # The names are checked, as MOECORE_HOME may be a folder that holds other things too.
        for path in (*self.home.glob("cache/moecore-*"), *self.home.glob("logs/moecore-*")):
            if _age(path) > _KEPT_DAYS * _DAY:
                with contextlib.suppress(OSError):
                    path.unlink()


def _node() -> str:
    return f"moecore-{platform.node()}"


def _age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except OSError:
        return 0.0
