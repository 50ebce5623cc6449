"""Walk a folder that anyone may have made, in bounded time and memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path

MOST_ENTRIES = 200_000
MOST_LEVELS = 100


class TooLarge(ValueError):
    """A tree has more entries or levels than is reasonable for a project."""


def walk(root: Path, is_skipped: Callable[[Path], bool] = lambda path: False) -> Iterator[Path]:
    """Yield what is below `root` in a fixed order, each folder before its content. Raises TooLarge.

    Links are yielded and never followed. A folder that cannot be read counts as empty.
    """
    pending, count = [(root, 0)], 0
    while pending:
        folder, level = pending.pop()
        if level > MOST_LEVELS:
            raise TooLarge(f"{root} has folders more than {MOST_LEVELS} levels deep")
        try:
            with os.scandir(folder) as entries:
                listed = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)
        except OSError:
            continue
        if (count := count + len(listed)) > MOST_ENTRIES:
            raise TooLarge(f"{root} holds more than {MOST_ENTRIES:,} files")
        kept = [(path, is_folder) for name, is_folder in listed if not is_skipped(path := folder / name)]
        yield from (path for path, _ in kept)
        pending += [(path, level + 1) for path, is_folder in reversed(kept) if is_folder]


def is_environment(path: Path) -> bool:
    """Whether this is the folder of a venv or of a conda environment."""
    return os.path.exists(path / "pyvenv.cfg") or os.path.isdir(path / "conda-meta")
