"""The files of a source tree that can matter to its build."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from moedoctor.probes.project import build_files
from moedoctor.system.files import matching, read_text

MOST_FILES = 200_000

UNITS = (".cu", ".cpp", ".cc", ".cxx", ".c")
_HEADERS = (".h", ".hpp", ".cuh", ".hxx", ".inl", ".inc")
_NEVER_READ = re.compile(r"\..*|build|dist|__pycache__|node_modules|site-packages|.*\.egg-info")
_NOT_ITS_OWN = re.compile(r"(?i)tests?|examples?|benchmarks?|docs?|third[_-]?party|3rdparty|externals?|vendor|cutlass")


class TooLarge(ValueError):
    pass


class SourceTree:
    """Raises TooLarge for more than MOST_FILES files."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.by_name: dict[str, list[Path]] = defaultdict(list)
        files = list(_walk(root))
        for path in files:
            self.by_name[path.name].append(path)
        self.own_files = dict.fromkeys(path for path in files if not self._is_foreign(path))
        self.empty_submodules = _empty_submodules(root)

    def lacks(self, source: str) -> bool:
        """By its name alone, which may be only the end of one."""
        is_path = source.endswith(UNITS) and re.fullmatch(r"[\w-][\w./-]*", source)
        ending = Path(source).name
        return bool(is_path) and not (self.root / source).exists() and not any(n.endswith(ending) for n in self.by_name)

    def meant_by(self, name: str, beside: Path) -> list[Path]:
        """The files that `name` may mean, the one next to `beside` first."""
        near = Path(os.path.normpath(beside.parent / name))
        candidates = self.by_name.get(near.name, [])
        tail = "/" + re.sub(r"^(\.*/)+", "", name)
        return [near] if near in candidates else [path for path in candidates if path.as_posix().endswith(tail)]

    def _is_foreign(self, path: Path) -> bool:
        return any(map(_NOT_ITS_OWN.fullmatch, path.relative_to(self.root).parts[:-1]))


def _empty_submodules(root: Path) -> set[str]:
    """Their names, unless the build fetches them itself."""
    scripts = read_text(root / "setup.py") + read_text(root / "CMakeLists.txt")
    if re.search(r"submodule\W+update", scripts) and os.path.exists(root / ".git"):
        return set()
    paths = re.findall(r"(?m)^\s*path\s*=\s*(.*\S)", read_text(root / ".gitmodules"))
    return {Path(path).name.lower() for path in paths if not matching(root / path, "*")}


def _walk(root: Path) -> Iterator[Path]:
    count = 0
    for folder, subfolders, names in os.walk(root):
        is_environment = folder != str(root) and ("pyvenv.cfg" in names or "conda-meta" in subfolders)
        subfolders[:] = [] if is_environment else sorted(name for name in subfolders if not _NEVER_READ.fullmatch(name))
        if (count := count + len(names)) > MOST_FILES:
            raise TooLarge(f"{root} holds more than {MOST_FILES:,} files")
        wanted = (
            name for name in names if name.endswith((".py", *UNITS, *_HEADERS)) or build_files.is_build_file(name)
        )
        paths = (Path(folder, name) for name in sorted(wanted))
        yield from filter(os.path.isfile, paths)
