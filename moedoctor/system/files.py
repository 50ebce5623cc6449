"""Look at folders that may be missing or unreadable, where pathlib would raise."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path


def matching(folder: str | Path, *patterns: str) -> list[Path]:
    """What matches below `folder`, pattern by pattern, higher numbers first: cuda-12.10 before cuda-12.9."""
    return [
        Path(folder, name)
        for pattern in patterns
        for name in sorted(glob.glob(pattern, root_dir=folder), key=_numbers_then_name, reverse=True)
    ]


def _numbers_then_name(name: str) -> tuple[list[int], str]:
    return [int(number) for number in re.findall(r"[0-9]+", name)], name


def is_executable(path: str | Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def distinct_folders(paths: Iterable[Path]) -> tuple[Path, ...]:
    """Return the folders that exist, each once however many links lead to it."""
    folders: dict[Path, Path] = {}
    for path in filter(os.path.isdir, paths):
        folders.setdefault(real(path), path)
    return tuple(folders.values())


def path_folders(env: Mapping[str, str]) -> list[Path]:
    return [Path(os.path.abspath(entry)) for entry in os.get_exec_path(env)]


def read_text(path: str | Path, limit: int = 1 << 20) -> str:
    """The start of a file; empty if it cannot be read, or is a pipe or a device, which may never end."""
    if not os.path.isfile(path):
        return ""
    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            return file.read(limit)
    except OSError:
        return ""


def read_source(path: Path) -> str:
    """Read a file that people edit, and drop its byte order mark."""
    return read_text(path, limit=1 << 23).removeprefix("\ufeff")
