"""A package or extension: its copies, its compiled files, and what happens when it is imported."""

from __future__ import annotations

import ast
import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from moedoctor.catalog.packages import KNOWN_PACKAGES, compiled_names
from moedoctor.probes.binaries.binary import Binary, inspect_binary, with_other_undefined
from moedoctor.probes.binaries.inventory import GPU_LIBRARY
from moedoctor.probes.binaries.leftovers import compiled_files
from moedoctor.probes.binaries.loader import Loader
from moedoctor.probes.binaries.module_import import ModuleImport, import_module, known_entry
from moedoctor.probes.machine.cuda_libraries import library_version
from moedoctor.probes.machine.distribution import Distribution, find_distribution, lost_source, owner
from moedoctor.probes.machine.python import Copy, Python
from moedoctor.probes.project.needs import Use
from moedoctor.probes.project.sources import scan_sources
from moedoctor.system.elf import BadElf, read_symbols
from moedoctor.system.files import matching, read_text
from moedoctor.system.process import IMPORT_TIMEOUT
from moedoctor.system.syntax import parse_python
from moedoctor.system.trees import TooLarge, walk

_LOADS_BY_PATH = re.compile(r"\b(load_library|CDLL|LoadLibrary)\(")


@dataclass(frozen=True)
class InstalledCopy:
    copy: Copy
    distribution: Distribution | None = None
    owner: str | None = None


@dataclass(frozen=True)
class Module:
    name: str
    asked: bool = True
    """False for one that was looked at only because it is installed."""
    copies: tuple[InstalledCopy, ...] = ()
    binaries: tuple[Binary, ...] = ()
    other_python: tuple[Path, ...] = ()
    """Compiled modules that exist only for another version of Python."""
    elsewhere: tuple[Path, ...] = ()
    """Where there is no copy: those that are off this interpreter's import path."""
    unreadable: tuple[Path, ...] = ()
    off_path_libraries: Mapping[str, Path] = field(default_factory=dict)
    """For a library that the loader does not find, a file of that very name."""
    nvrtc: Version | None = None
    """The version of the NVRTC that it loads."""
    imported: ModuleImport | None = None
    is_empty: bool = False
    """It is a folder with no file in it, which Python imports all the same."""
    lost_source: str | None = None
    """Where there is no copy: the folder, now gone, that an editable install points to."""
    has_entry: bool = False
    """Of a well-known package: whether it has the submodule that needs its compiled module."""
    self_loaded: tuple[str, ...] = ()
    """Libraries of its own that the loader does not find, where its code loads libraries by their paths."""
    abi_flags: tuple[Use, ...] = ()
    """Where it has the wrong string ABI: the flags in the sources that it was built from."""
    old_objects: tuple[Path, ...] = ()
    """What setuptools compiled in the folder that it was built from, and would reuse."""
    guards_its_loading: bool = False
    """Whether it is written to import even if its compiled files do not load."""

    @property
    def distribution(self) -> Distribution | None:
        return self.copies[0].distribution if self.copies else None

    @property
    def uses_gpu(self) -> bool:
        """Whether any of its compiled files links torch or CUDA."""
        return any(
            each.gpu_code or any(GPU_LIBRARY.match(one.name) for one in each.libraries) for each in self.binaries
        )

    @property
    def package(self) -> str:
        return self.name.partition(".")[0]

    def with_off_path_libraries(self, library_dirs: Sequence[Path]) -> Module:
        """Fill in `off_path_libraries`, by looking beside the module's files, in `library_dirs` and in its sources."""
        absent = _absent_libraries(self.binaries)
        source = _source(self.copies) if absent else None
        in_source = [each.parent for each in matching(source, "*.so*", "*/*.so*", "*/*/*.so*")] if source else []
        folders = reversed([*dict.fromkeys(binary.path.parent for binary in self.binaries), *library_dirs, *in_source])
        off_path = {name: folder / name for folder in folders for name in absent if os.path.isfile(folder / name)}
        return replace(self, off_path_libraries=off_path)


def probe_module(
    name: str,
    python: Python,
    loader: Loader,
    *,
    asked: bool = True,
    import_timeout: float | None = IMPORT_TIMEOUT,
) -> Module:
    """Read a package's compiled files and, unless `import_timeout` is None, import it in a child process.

    `python.copies` must include the package and its `compiled_names`.
    """
    package = name.partition(".")[0]
    copies = tuple(
        InstalledCopy(copy, find_distribution(copy.path, python.sys_path), owner(copy.path))
        for copy in python.copies.get(package, ())
    )
    files, unreadable = _compiled_files(name, copies[0] if copies else None, python, asked or package in KNOWN_PACKAGES)
    usable = [path for path in files if _suits(path, python)]
    stems = {_stem(path) for path in usable}
    imported = None
    if copies and import_timeout:
        imported = import_module(name, python, copies[0].copy.path, usable, timeout=import_timeout)
        usable += [each.path for each in imported.failures if each.path not in usable]
    binaries = tuple(inspect_binary(path, loader) for path in dict.fromkeys(usable))
    if binaries and not imported and (asked or package in KNOWN_PACKAGES):
        binaries = with_other_undefined(binaries, loader)
    libraries = [library for binary in binaries for library in binary.libraries]
    nvrtc = next((each.path for each in libraries if each.path and each.name.startswith("libnvrtc.")), None)
    source = _source(copies)
    return Module(
        name=name,
        asked=asked,
        copies=copies,
        binaries=binaries,
        other_python=tuple(path for path in files if _stem(path) not in stems),
        elsewhere=() if copies else tuple(_off_the_path(package, python)),
        unreadable=tuple(dict.fromkeys([*unreadable, *(each.path for each in binaries if not each.readable)])),
        nvrtc=library_version(nvrtc) if nvrtc else None,
        imported=imported,
        is_empty=bool(copies) and not unreadable and _is_empty(copies[0].copy.path),
        has_entry=bool(copies and known_entry(name, copies[0].copy.path)),
        lost_source=None if copies else lost_source(package, python.sys_path),
        old_objects=_old_objects(source),
        guards_its_loading=bool(copies) and not asked and _guards_its_loading(copies[0].copy.path),
        self_loaded=_self_loaded(copies[0].copy.path, binaries) if copies else (),
        abi_flags=_abi_flags(_source(copies), binaries),
    )


def _absent_libraries(binaries: Sequence[Binary]) -> set[str]:
    return {each.name for binary in binaries for each in binary.libraries if not each.path}


def _source(copies: Sequence[InstalledCopy]) -> Path | None:
    return copies[0].distribution.source if copies and copies[0].distribution else None


def _self_loaded(package: Path, binaries: Sequence[Binary]) -> tuple[str, ...]:
    own = sorted(_absent_libraries(binaries) & {binary.path.name for binary in binaries})
    with contextlib.suppress(TooLarge):
        if own and any(_LOADS_BY_PATH.search(read_text(path)) for path in walk(package) if path.suffix == ".py"):
            return tuple(own)
    return ()


def _old_objects(source: Path | None) -> tuple[Path, ...]:
    with contextlib.suppress(TooLarge):
        return tuple(compiled_files(source / "build")) if source else ()
    return ()


def _guards_its_loading(package: Path) -> bool:
    """Whether its __init__.py loads compiled files within `try`, and so is written to do without them."""
    try:
        tree = parse_python(read_text(package / "__init__.py"))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    guarded = (ast.dump(each) for node in ast.walk(tree) if isinstance(node, ast.Try) for each in node.body)
    return any(re.search(r"'(load_library|CDLL|LoadLibrary|_C\w*)'", each) for each in guarded)


def _abi_flags(source: Path | None, binaries: Sequence[Binary]) -> tuple[Use, ...]:
    if source and any(each.cxx11_abi is not None for binary in binaries for each in binary.undefined_torch):
        with contextlib.suppress(TooLarge):
            return scan_sources(source).abi_flags
    return ()


def _compiled_files(
    name: str, winner: InstalledCopy | None, python: Python, with_sources: bool
) -> tuple[list[Path], list[Path]]:
    """The compiled files of `name`, for any Python, and which of them or of its sources this user may not read."""
    package, *inner = name.split(".")
    files: list[Path] = []
    unreadable: list[Path] = []

    def note_unreadable(error: OSError) -> None:
        unreadable.append(Path(error.filename))

    if not inner:
        for each in (package, *compiled_names(package)):
            copies = python.copies.get(each, ())
            files += [copy.path for copy in copies[:1] if copy.path.suffix == ".so"]
            if not copies:
                files += [path for site in (Path.cwd(), *python.sys_path) for path in matching(site, f"{each}.*.so")]
    if winner is None:
        return files, unreadable
    root = winner.copy.path.joinpath(*inner)
    if inner:
        files += matching(root.parent, f"{root.name}.so", f"{root.name}.*.so")
    elif winner.distribution and os.path.isdir(root):
        # Of a module that the import path also has elsewhere, the copy that wins is here already.
        names = {_stem(path).name for path in files}
        files += [path for path in winner.distribution.top_level_binaries if _stem(path).name not in names]
    if os.path.exists(winner.copy.path) and not os.access(winner.copy.path, os.R_OK):
        unreadable.append(winner.copy.path)
    elif os.path.isdir(root):
        for folder, subfolders, entries in os.walk(root, onerror=note_unreadable):
            subfolders[:] = sorted(each for each in subfolders if each != "__pycache__")
            paths = [
                Path(folder, entry)
                for entry in sorted(entries)
                if entry.endswith((".so", ".py") if with_sources else ".so")
            ]
            files += [path for path in paths if path.suffix == ".so"]
            unreadable += [path for path in paths if not os.access(path, os.R_OK) and not os.path.islink(path)]
    return files, unreadable


def _is_empty(package: Path) -> bool:
    return os.path.isdir(package) and not any(
        names for folder, _, names in os.walk(package) if "__pycache__" not in folder
    )


def _stem(path: Path) -> Path:
    return path.with_name(path.name.partition(".")[0])


def _suits(path: Path, python: Python) -> bool:
    tag = re.search(r"\.(cpython|pypy)[^.]*\.so$", path.name)
    if not tag or tag[0] in python.extension_suffixes:
        return True
    # A library of operators, which is loaded by its path, keeps the name that its builder's Python gave it.
    try:
        return not any(symbol.startswith("PyInit_") for symbol in read_symbols(path).defined)
    except BadElf:
        return False


def _off_the_path(package: str, python: Python) -> Iterator[Path]:
    prefixes = [python.prefix, os.path.expanduser("~/.local"), os.environ.get("CONDA_PREFIX"), "/usr/local", "/usr"]
    patterns = [f"lib*/python3*/*-packages/{package}{ending}" for ending in ("", ".py", ".*so", "-*.egg")]
    for prefix in dict.fromkeys(map(Path, filter(None, [*prefixes, os.environ.get("VIRTUAL_ENV")]))):
        yield from (path for path in matching(prefix, *patterns) if path.parent not in python.sys_path)
