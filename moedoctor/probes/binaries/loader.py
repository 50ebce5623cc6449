"""Resolve a library's needs as glibc's ld.so would, without loading anything.

`ldd` cannot stand in: it does not know what the process has loaded already, and so misses torch's libraries.
"""

from __future__ import annotations

import functools
import os
import platform
import re
import shutil
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from moedoctor.system.elf import BadElf, Elf, Symbols, read_elf, read_symbols
from moedoctor.system.files import matching, real
from moedoctor.system.process import run


@dataclass(frozen=True)
class Library:
    """One needed library. A sequence of these is a tree, through `needed_by`."""

    name: str
    needed_by: Path
    path: Path | None = None
    """None if it is not found."""
    found_by: str | None = None
    """"RPATH", "LD_LIBRARY_PATH", "RUNPATH", "ld.so.cache", "a default folder", "its path" or "LD_PRELOAD"."""
    loaded_before: bool = False
    problem: str | None = None
    """Why `path` does not load, or why a file of this name was passed over."""
    lacks_versions: tuple[str, ...] = ()

    @property
    def folder(self) -> Path:
        """The entry of a search path that leads to it."""
        assert self.path
        return self.path.parents[2] if self.path.parent.parent.name == "glibc-hwcaps" else self.path.parent

    @cached_property
    def is_stub(self) -> bool:
        return self.path is not None and real(self.path).parent.name == "stubs"


class Loader:
    """A simulation of glibc's dynamic loader in one process: what is loaded, and where a name would be found."""

    def __init__(self, executable: Path | None = None, env: Mapping[str, str] = os.environ) -> None:
        self.loaded: dict[str, Library] = {}
        self.not_found: set[str] = set()
        """What the loaded files asked for in vain."""
        self.damaged: dict[str, Library] = {}
        """What they asked for, and found in a state in which it cannot load."""
        self._env = env
        self._files: dict[Path, Elf] = {}
        self._symbols: dict[Path, Symbols] = {}
        self._reading = threading.Lock()
        self._program_rpath: list[Path] = []
        self._program = real(executable) if executable else None
        for name in re.findall(r"[^\s:]+", env.get("LD_PRELOAD", "")):
            if path := self._search(name, Elf(Path(name), platform.machine()), []).path:
                self.load(path, "LD_PRELOAD")
        if self._program and (program := self._try_read(self._program)):
            self.load(self._program)
            self._program_rpath = _rpath(program)

    def load(self, path: Path, found_by: str = "its path") -> None:
        """Mark a file and its dependencies as loaded, so that they win over other copies. A bad file is ignored."""
        if elf := self._try_read(path):
            libraries = self.resolve(path)
            self.loaded.setdefault(elf.soname or str(path), Library(elf.soname or path.name, path, path, found_by))
            for library in libraries:
                if library.path and not library.problem:
                    self.loaded.setdefault(library.name, library)
                elif library.path:
                    self.damaged.setdefault(library.name, library)
            self.not_found = {*self.not_found, *(each.name for each in libraries if not each.path)} - set(self.loaded)

    def resolve(self, path: Path) -> tuple[Library, ...]:
        """All that `path` needs, breadth first, stopping at what is loaded already. Raises BadElf for `path` itself."""
        edges: list[Library] = []
        chosen: dict[str, Library] = {}
        queue = deque([(self.read(path), self._program_rpath)])
        while queue:
            elf, inherited = queue.popleft()
            rpath = [*_rpath(elf), *inherited]
            for name in elf.needed:
                known = self.loaded.get(name) or chosen.get(name)
                found = chosen[name] = known or self._search(name, elf, rpath)
                provider = self._try_read(found.path) if found.path else None
                if provider and not known:
                    queue.append((provider, rpath))
                # A library with no versions at all satisfies every need, with a warning.
                offered = provider.versions_defined if provider else ()
                lacking = tuple(each for each in elf.versions_needed.get(name, ()) if offered and each not in offered)
                if not known or lacking or elf.path == path:
                    was_loaded = name in self.loaded
                    edges.append(
                        Library(name, elf.path, found.path, found.found_by, was_loaded, found.problem, lacking)
                    )
        return tuple(edges)

    def undefined(self, wanted: Iterable[str], libraries: Sequence[Library] = ()) -> tuple[str, ...]:
        """Those of `wanted` that nothing in `libraries`, and nothing loaded before, defines."""
        left = set(wanted)
        for path in dict.fromkeys(each.path for each in (*libraries, *self.loaded.values())):
            if left and path and self._try_read(path):
                left -= self.symbols(path).defined
        return tuple(sorted(left))

    def read(self, path: Path) -> Elf:
        if path not in self._files:
            self._files[path] = read_elf(path)
        return self._files[path]

    def symbols(self, path: Path) -> Symbols:
        with self._reading:  # Packages are examined side by side, and all of them want torch's symbols.
            if path not in self._symbols:
                self._symbols[path] = read_symbols(path)
        return self._symbols[path]

    def _try_read(self, path: Path) -> Elf | None:
        try:
            return self.read(path)
        except BadElf:
            return None

    def _search(self, name: str, needer: Elf, rpath: list[Path]) -> Library:
        passed_over = None
        for path, found_by in self._candidates(name, needer, rpath):
            if not os.path.exists(path):
                continue
            if not os.access(path, os.R_OK):
                passed_over = f"{path} may not be read"
                continue
            try:
                processor = self.read(path).processor
            except BadElf as error:
                return Library(name, needer.path, path, found_by, problem=f"{path} {error}")
            if processor == needer.processor:
                # The system resolves links before "..", so the name is shortened only where that keeps the file.
                short = Path(os.path.normpath(path))
                return Library(name, needer.path, short if real(short) == real(path) else path, found_by)
            passed_over = f"{path} is for {processor}"
        return Library(name, needer.path, problem=passed_over)

    def _candidates(self, name: str, needer: Elf, rpath: list[Path]) -> Iterator[tuple[Path, str]]:
        if "/" in name:
            yield _expand(name, needer), "its path"
            return
        listed = self._env.get("LD_LIBRARY_PATH")
        program = self._try_read(self._program) if self._program else None
        triplet = f"{platform.machine()}-linux-gnu"
        searched = {
            "RPATH": [] if needer.runpath else rpath,
            "LD_LIBRARY_PATH": [_expand(entry, program or needer) for entry in re.split("[:;]", listed)]
            if listed
            else [],
            "RUNPATH": [_expand(entry, needer) for entry in needer.runpath],
            "ld.so.cache": [],
            "a default folder": [
                Path(root, each) for each in (f"lib/{triplet}", "lib64", "lib") for root in ("/", "/usr")
            ],
        }
        for found_by, folders in searched.items():
            if found_by == "ld.so.cache":
                yield from ((path, found_by) for cached, path in self._cache if cached == name)
            for folder in folders:
                if os.path.isdir(folder / "glibc-hwcaps"):
                    yield from ((folder / "glibc-hwcaps" / level / name, found_by) for level in _hwcaps_levels())
                yield folder / name, found_by

    @cached_property
    def _cache(self) -> list[tuple[str, Path]]:
        listing = run([shutil.which("ldconfig", path="/sbin:/usr/sbin:/usr/bin") or "ldconfig", "-p"]).stdout
        return [(name, Path(path)) for name, path in re.findall(r"(?m)^\s+(\S+) \(.*\) => (.+)$", listing)]


def loader_with_torch(executable: Path | None, torch: Path | None, env: Mapping[str, str] = os.environ) -> Loader:
    """Simulate a Python process that has imported the torch in the folder `torch`."""
    loader = Loader(executable, env)
    if torch:
        entry_points = matching(
            torch, "lib/libtorch_global_deps.so", "_C.*so", "lib/libtorch_python.so", "lib/libc10.so"
        )
        for path in entry_points:
            loader.load(path)
        # What the loader does not find, torch looks for in NVIDIA's wheels.
        for name in sorted(loader.not_found):
            for path in matching(torch.parent, f"nvidia/*/lib/{name}")[:1]:
                loader.load(path)
    return loader


def _rpath(elf: Elf) -> list[Path]:
    return [] if elf.runpath else [_expand(entry, elf) for entry in elf.rpath]


def _expand(entry: str, elf: Elf) -> Path:
    def value(token: re.Match[str]) -> str:
        name = token[1] or token[2]
        return str(elf.path.absolute().parent) if name == "ORIGIN" else _ask_loader(name)

    return Path(re.sub(r"\$(ORIGIN|LIB|PLATFORM)\b|\$\{(ORIGIN|LIB|PLATFORM)\}", value, entry)).absolute()


def _ask_loader(token: str) -> str:
    """What $LIB or $PLATFORM stands for. Each distribution builds its loader with values of its own."""
    key, default = ("dl_dst_lib", "lib64") if token == "LIB" else ("dl_platform", platform.machine())
    found = re.search(rf'(?m)^{key}="(.*)"', _loader_says("--list-diagnostics"))
    return found[1] if found else default


def _hwcaps_levels() -> list[str]:
    """The folders below glibc-hwcaps that this processor can use, best first. glibc before 2.33 has none."""
    section = _loader_says("--help").partition("glibc-hwcaps directories")[2].partition("\n\n")[0]
    return re.findall(r"(?m)^ +(\S+) \(supported, searched\)", section)


@functools.cache
def _loader_says(option: str) -> str:
    programs = matching("/", "lib64/ld-linux-*.so.[0-9]", "lib/ld-linux-*.so.[0-9]")
    return run([programs[0], option]).stdout if programs else ""
