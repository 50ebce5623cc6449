"""What a project's CMake files and Makefiles pass to the compilers, from their text alone."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from packaging.version import Version

from moedoctor.probes.project.build_files import cmake, make
from moedoctor.probes.project.build_files.words import Command
from moedoctor.system.files import read_source

_CMAKE = "CMakeLists.txt"
_STARTS_CMAKE = re.compile(r"""(?i)["']cmake["' ]|skbuild|scikit.build|CMake(Extension|Build)""")
_STARTS_MAKE = re.compile(r"""["']make["' ]""")


def is_build_file(name: str) -> bool:
    return name in (_CMAKE, *make.NAMES) or name.endswith((".cmake", ".mk")) or name.startswith("Makefile.")


def entry_points(root: Path, files: Collection[Path]) -> Iterator[Path]:
    """The topmost CMakeLists.txt or Makefile of each branch, unless a setup.py builds the extension without it."""
    taken: list[Path] = []
    for path in sorted(files, key=lambda each: (len(each.parts), each.name)):
        if path.name not in (_CMAKE, *make.NAMES) or any(map(path.is_relative_to, taken)):
            continue
        driver = _driver(root, path)
        starts = _STARTS_CMAKE if path.name == _CMAKE else _STARTS_MAKE
        if starts.search(driver) or not re.search(r"Extension\(|ext_modules", driver):
            # A Makefile at the top often holds only chores.
            is_chores = path.name != _CMAKE and not re.search(r"(?i)nvcc|\bcxx\b|\+\+|make\W+-C", read_source(path))
            taken += [] if is_chores else [path.parent]
            yield path


def read_commands(
    root: Path, entry: Path, files: Collection[Path], cuda: Version | None, env: Mapping[str, str]
) -> list[Command]:
    """`root` has no link in it. Raises ValueError or RecursionError for a file that makes no sense."""
    if entry.name == _CMAKE:
        return cmake.read_cmake(entry, files, cuda, env, _driver(root, entry))
    return make.read_makefile(entry, files, env)


def _driver(root: Path, path: Path) -> str:
    folders = [folder for folder in path.parents if folder.is_relative_to(root)]
    return "\n".join(read_source(folder / name) for folder in folders for name in ("setup.py", "pyproject.toml"))
