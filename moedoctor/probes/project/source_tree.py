"""The files of a source tree that can matter to its build."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from pathlib import Path

from moedoctor.system.files import matching, read_text
from moedoctor.system.trees import is_environment, walk

UNITS = (".cu", ".cpp", ".cc", ".cxx", ".c")
OTHER_BUILD_FILES = ("CMakeLists.txt", "Makefile", "GNUmakefile", "makefile", "meson.build")

_HEADERS = (".h", ".hpp", ".cuh", ".hxx", ".inl", ".inc")
_NEVER_READ = re.compile(r"\..*|build|dist|__pycache__|node_modules|site-packages|.*\.egg-info")
_NOT_ITS_OWN = re.compile(r"(?i)tests?|examples?|benchmarks?|docs?|third[_-]?party|3rdparty|externals?|vendor|cutlass")


class SourceTree:
    """Raises TooLarge, as `walk` does."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.by_name: dict[str, list[Path]] = defaultdict(list)
        self.own_files: dict[Path, str] = {}
        """Without tests, examples and vendored code. The values are relative to the root."""
        for path in walk(root, _is_skipped):
            if path.name.endswith((".py", *UNITS, *_HEADERS, *OTHER_BUILD_FILES)) and os.path.isfile(path):
                self.by_name[path.name].append(path)
                relative = path.relative_to(root)
                if not any(map(_NOT_ITS_OWN.fullmatch, relative.parts[:-1])):
                    self.own_files[path] = relative.as_posix()

    def lacks(self, source: str) -> bool:
        """Whether this is the path of a source file, and no file in the tree has its name."""
        is_path = source.endswith(UNITS) and re.fullmatch(r"[\w-][\w./-]*", source)
        return bool(is_path) and not os.path.exists(self.root / source) and Path(source).name not in self.by_name

    def meant_by(self, name: str, beside: Path) -> list[Path]:
        """The files that `name` may mean, or only the one next to `beside` if there is one."""
        near = Path(os.path.normpath(beside.parent / name))
        candidates = self.by_name.get(near.name, [])
        tail = "/" + re.sub(r"^(\.*/)+", "", name)
        return [near] if near in candidates else [path for path in candidates if path.as_posix().endswith(tail)]


def empty_submodules(root: Path) -> list[str]:
    """The paths, relative to `root`, of the git submodules that were never fetched."""
    paths = [line.strip() for line in re.findall(r"(?m)^[ \t]*path[ \t]*=(.*)", read_text(root / ".gitmodules"))]
    return [path for path in paths if path and "\0" not in path and not matching(root / path, "*")]


def _is_skipped(path: Path) -> bool:
    return bool(_NEVER_READ.fullmatch(path.name)) or (not path.name.endswith((*UNITS, ".h")) and is_environment(path))
