"""What the store keeps, and the removal of what no installed module needs."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from moedoctor import store
from moedoctor.extensions.keys import extensions_folder
from moedoctor.system.files import matching
from moedoctor.system.workspace import locked

KEPT_DAYS = 14
KEPT_BYTES = 10 << 30
KEPT_FOR_EACH_SOURCE = 2

# Each row is a pattern, what it holds, and whether it can be made again without anything ceasing to work.
# The patterns are narrow, as MOECORE_HOME may be a folder that holds other things too.
_KINDS = (
    ("builds/*", "moecore's kernels", False),
    ("toolkits/*", "a fetched toolkit, whose libraries modules may load", False),
    ("compilers/*", "a fetched compiler, whose libraries modules may load", False),
    ("conda/*", "a compiler that a fix fetched", False),
    ("headers", "headers that a fix fetched", False),
    ("links", "links that a fix made", False),
    ("journals", "what is needed to take a change back", False),
    ("extensions/manifests", "the records of installs", False),
    ("extensions/cuda", "merged toolkits, which modules and shells may name", False),
    ("extensions/tools", "links to build tools, which shells may name", False),
    ("extensions/jit/*", "what torch compiled at first use", False),
    ("extensions/work/*", "a project's copy, objects and log", True),
    ("cache", "objects and trial results", True),
    ("logs", "compilers' output", True),
)


@dataclass(frozen=True)
class Entry:
    path: Path
    holds: str
    bytes: int
    removable: bool


def list_store() -> list[Entry]:
    return [
        Entry(path, holds, _size(path), removable)
        for pattern, holds, removable in _KINDS
        for path in matching(store.home(), pattern)
    ]


def clean_store() -> Iterator[Entry]:
    """Remove, and yield, all that is removable and not in use."""
    for entry in (entry for entry in list_store() if entry.removable and entry.bytes):
        if entry.path.parent == extensions_folder() / "work":
            yield from [entry] * _remove_work(entry.path)
            continue
        with contextlib.suppress(BlockingIOError), locked(store.home() / "work", _give_up, name=".writer"):
            for path in matching(entry.path, "moecore-*"):
                path.unlink()
            yield Entry(entry.path, entry.holds, entry.bytes - _size(entry.path), True)


@contextlib.contextmanager
def work_folder(name: str, on_wait: Callable[[], None]) -> Iterator[Path]:
    """Lock a folder that only this user can read, in which a project is built. Older ones are then removed."""
    folder = extensions_folder() / "work" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Copies from before they were private become so too.
    for each in (folder, *matching(folder.parent, "*")):
        each.mkdir(mode=0o700, exist_ok=True)
        with contextlib.suppress(OSError):
            each.chmod(0o700)
    with locked(folder.parent, on_wait, name=f".{name}.lock"):
        folder.mkdir(mode=0o700, exist_ok=True)
        os.utime(folder)
        try:
            yield folder
        finally:
            _bound_work(folder)


def _bound_work(newest: Path) -> None:
    others = [each for each in matching(newest.parent, "*") if each != newest and os.access(each, os.W_OK)]
    total, copies = 0, Counter[str]()
    for folder in (newest, *sorted(others, key=_age)):
        source = folder.name.rpartition("-")[0]
        size = _size(folder)
        is_over = (
            copies[source] >= KEPT_FOR_EACH_SOURCE or total + size > KEPT_BYTES or _age(folder) > KEPT_DAYS * 86400
        )
        if folder == newest or not (is_over and _remove_work(folder)):
            total += size
            copies[source] += 1


def _remove_work(folder: Path) -> bool:
    lock = f".{folder.name}.lock"
    with contextlib.suppress(OSError), locked(folder.parent, _give_up, name=lock):
        shutil.rmtree(folder)
        return True
    return False


def _give_up() -> None:
    raise BlockingIOError


def _age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except OSError:
        return 0.0


def _size(path: Path) -> int:
    total, pending = 0, [str(path)]
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                else:
                    total += entry.stat(follow_symlinks=False).st_size
    return total
