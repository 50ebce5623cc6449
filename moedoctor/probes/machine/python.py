"""An interpreter and its torch: first from files alone, which is quick and safe, then by importing it in a child."""

from __future__ import annotations

import ast
import mmap
import os
import platform
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from moedoctor.actions import Installer
from moedoctor.probes.children import ask
from moedoctor.probes.machine.cpp_extension import CppExtension, read_cpp_extension
from moedoctor.probes.machine.toolkit import Nvrtc, find_nvrtc
from moedoctor.system.files import matching, read_text
from moedoctor.system.process import IMPORT_TIMEOUT
from moedoctor.system.syntax import parse_python

# The constructor of c10::Error takes a std::string, whose mangled name tells the two ABIs apart.
_ERROR_CONSTRUCTOR = re.compile(rb"_ZN3c105ErrorC[12]ENS_14SourceLocationE(NSt7__cxx11|Ss)")


@dataclass(frozen=True)
class Copy:
    """One place that a package can be imported from."""

    path: Path
    source: str
    """What puts it on the import path: "working directory", "PYTHONPATH", "user site", "site-packages",
    "system site-packages", "standard library", "egg", ".pth file" or "editable install"."""
    version: Version | None = None
    """From its version.py, where it has one."""


@dataclass(frozen=True)
class Torch:
    path: Path
    version: Version | None = None
    """None if its files do not say, as in a source checkout that was never built."""
    cuda: Version | None = None
    hip: str | None = None
    cxx11_abi: bool | None = None
    nvrtc: Nvrtc | None = None
    archs: tuple[str, ...] = ()
    """The GPU code in torch itself, as in "sm_90" and "compute_90". Empty if that is not known."""
    cpp_extension: CppExtension | None = None
    suffixes: tuple[str, ...] = ()
    """Of its compiled module, as in ".cpython-311-x86_64-linux-gnu.so"."""
    pins: tuple[str, ...] = ()
    """The exact releases that it requires, as in "nvidia-nccl-cu13==2.30.7"."""
    other_records: tuple[Path, ...] = ()
    """The metadata of other releases, left beside its own."""
    conda_build: str | None = None
    """If conda installed it, that package, as in "pytorch=2.5.1=cuda126_mkl_py312"."""


@dataclass(frozen=True)
class Python:
    executable: Path
    version: Version | None = None
    prefix: Path | None = None
    sys_path: tuple[Path, ...] = ()
    copies: Mapping[str, tuple[Copy, ...]] = field(default_factory=dict)
    """For each package asked about, every copy; the first is the one that is imported."""
    torch: Torch | None = None
    problem: str | None = None
    include_dirs: tuple[Path, ...] = ()
    lib_dirs: tuple[Path, ...] = ()
    abi_flags: str = ""
    extension_suffixes: tuple[str, ...] = ()
    user_site: Path | None = None
    """None unless it is on the import path."""
    conda_prefix: Path | None = None
    """The conda environment that it, or the interpreter behind its venv, belongs to."""
    old_pkg_resources: Path | None = None
    """One from before setuptools 49.4, whose versions cannot tell their major number."""
    multiarch_headers: Path | None = None
    """Debian's Python.h includes <x86_64-linux-gnu/python3.X/pyconfig.h>, which conda's compilers do not find."""
    installer: Installer = field(default_factory=Installer)
    site_dirs: tuple[Path, ...] = ()
    """The folders that an installer may change."""

    def torch_variable(self, name: str, env: Mapping[str, str]) -> str | None:
        """Return the value of a variable, or None if it is unset or this torch is too old to read it."""
        builder = self.torch.cpp_extension if self.torch else None
        return None if builder and name in builder.ignored_variables else env.get(name)


@dataclass(frozen=True)
class TorchImport:
    error: str | None = None
    timed_out: bool = False
    cxx11_abi: bool | None = None
    cuda_available: bool = False
    cuda_warning: str | None = None
    moecore_error: str | None = None
    """What importing moecore and running a tiny layer on the CPU raised."""
    archs: Sequence[str] = ()
    works_without: str | None = None
    """After an error: a variable without which the import succeeds, or "the user site"."""
    missing_module: str | None = None
    builder_error: str | None = None
    """What importing torch.utils.cpp_extension raised."""
    hidden_modules: Sequence[str] = ()
    """Files in the working directory that have the name of a module that torch imports."""


def choose_interpreter() -> str:
    """Return moedoctor's interpreter if it has torch, else the active environment's, else python3 on PATH."""
    # The working directory is on the path of `python -m`, and may hold a checkout of torch.
    if PathFinder.find_spec("torch", [entry for entry in sys.path if entry not in ("", os.getcwd())]):
        return sys.executable
    active = active_environment()
    found = (active and shutil.which("python", path=active / "bin")) or shutil.which("python3")
    return os.path.abspath(found) if found else sys.executable


def active_environment() -> Path | None:
    """Return the activated venv, else the activated conda environment, on top of which a venv often lies."""
    named = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    return Path(named) if named and os.path.isdir(named) else None


def probe_python(
    executable: str | Path = sys.executable,
    *,
    packages: Sequence[str] = ("moecore",),
    env: Mapping[str, str] | None = None,
) -> Python:
    """Describe an interpreter, its torch, and the copies of `packages`. Imports none of them."""
    answer, outcome = ask(executable, "interpreter", "torch", *packages, env=env)
    if answer is None:
        return Python(Path(executable), problem=f"{executable} {outcome.ending()}")
    sys_path = tuple(map(Path, answer["sys_path"]))
    copies = _copies(answer)
    torch = read_torch(copies["torch"][0].path, sys_path) if copies["torch"] else None
    include_dirs = tuple(map(Path, filter(None, answer["include_dirs"])))
    return Python(
        executable=Path(answer["executable"] or executable),
        version=Version(answer["version"]),
        prefix=Path(answer["prefix"]),
        sys_path=sys_path,
        copies=copies,
        torch=torch,
        include_dirs=include_dirs,
        lib_dirs=tuple(map(Path, filter(None, answer["lib_dirs"]))),
        user_site=Path(answer["user_site"]) if answer["user_site"] else None,
        conda_prefix=Path(answer["conda_prefix"]) if answer["conda_prefix"] else None,
        old_pkg_resources=_old_pkg_resources(sys_path),
        multiarch_headers=_multiarch_headers(include_dirs),
        installer=_installer(answer),
        site_dirs=tuple(dict.fromkeys(map(Path, answer["site_dirs"]))),
        abi_flags=answer["abi_flags"],
        extension_suffixes=tuple(answer["extension_suffixes"]),
    )


def find_copies(python: Python, packages: Sequence[str]) -> dict[str, tuple[Copy, ...]]:
    """Every copy of more packages than `probe_python` was asked about."""
    answer, _ = ask(python.executable, "interpreter", *packages)
    return _copies(answer) if answer else {}


def _copies(answer: Mapping[str, Any]) -> dict[str, tuple[Copy, ...]]:
    return {
        name: tuple(Copy(Path(path), source, _read_version(Path(path))) for path, source in found)
        for name, found in answer["copies"].items()
    }


def read_torch(package: Path, sys_path: Sequence[Path] = ()) -> Torch:
    """Describe the torch in the folder `package` from its files."""
    values = _assigned_strings(read_text(package / "version.py"))
    cuda = _parse_version(values.get("cuda"))
    library_folders = [package / "lib"]
    if cuda:
        for site in (package.parent, *sys_path):
            library_folders += matching(site, f"nvidia/cu{cuda.major}/lib", "nvidia/cuda_nvrtc/lib")
        library_folders += package.parents[2:3]  # conda keeps it in the prefix's lib.
    version = _read_version(package)
    own_records, other_records = _records(package.parent, version)
    metadata = "".join(read_text(record / "METADATA") for record in own_records)
    return Torch(
        path=package,
        version=version,
        cuda=cuda,
        hip=values.get("hip"),
        cxx11_abi=_read_cxx11_abi(package / "lib" / "libc10.so"),
        nvrtc=find_nvrtc(library_folders),
        archs=_read_archs(package / "lib" / "libtorch_python.so") if cuda else (),
        cpp_extension=read_cpp_extension(package),
        suffixes=tuple(path.name.removeprefix("_C") for path in matching(package, "_C.*so")),
        pins=tuple(map("".join, re.findall(r"(?m)^Requires-Dist: *([\w.-]+) *\(?(==[\w.]+)", metadata))),
        other_records=other_records,
        conda_build=conda_build(package.parent, "pytorch"),
    )


def import_torch(
    python: Python, *, timeout: float = IMPORT_TIMEOUT, env: Mapping[str, str] | None = None
) -> TorchImport:
    """Import `python.torch` in a child process."""
    answer, outcome = ask(python.executable, "import_torch", *first_entries(python), timeout=timeout, env=env)
    if answer is None:
        return TorchImport(error=f"The process {outcome.ending()}", timed_out=outcome.timed_out)
    return TorchImport(**answer)


def first_entries(python: Python) -> list[str]:
    """Return what a child must put first on sys.path: the working directory, if a copy there hides the others."""
    sources = {copy.source for copies in python.copies.values() for copy in copies[:1]}
    return [""] if "working directory" in sources else []


def conda_build(site: Path, name: str) -> str | None:
    """The exact conda package of this name in the environment that holds `site`, as "name=version=build"."""
    records = (
        path.stem.rsplit("-", 2) for root in site.parents[2:3] for path in matching(root, f"conda-meta/{name}-*")
    )
    return next(("=".join(parts) for parts in records if parts[0] == name), None)


def _installer(answer: Mapping[str, Any]) -> Installer:
    """Choose uv if it made the environment or pip is absent, else its own pip, else the pip beside moedoctor."""
    python, uv = answer["executable"], shutil.which("uv")
    made_by_uv = re.search(r"(?m)^uv *=", read_text(Path(answer["prefix"], "pyvenv.cfg")))
    if uv and (made_by_uv or not answer["has_pip"]):
        return Installer(python, uv, answer["is_system"])
    beside = shutil.which("pip", path=os.path.dirname(sys.executable))
    return Installer(python, None if answer["has_pip"] else beside or "pip", answer["is_system"])


def _records(site: Path, version: Version | None) -> tuple[tuple[Path, ...], tuple[Path, ...]]:
    """The metadata folders of this release, and those that others left. Neither, if a vendor names it differently."""
    records = matching(site, "torch-[0-9]*.dist-info", "torch-[0-9]*.egg-info")
    versions = {path: _parse_version(path.stem.split("-")[1]) for path in records}
    # PyPI's wheels have no "+cu130" in the folder's name.
    for name in (version, Version(version.public)) if version else ():
        if own := tuple(path for path in records if versions[path] == name):
            return own, tuple(path for path in records if path not in own)
    return (), ()


def _old_pkg_resources(sys_path: Sequence[Path]) -> Path | None:
    """Find a pkg_resources from before setuptools 49.4. Debian packages it apart, so it outlives an upgrade."""
    folder = next(filter(os.path.isdir, (site / "pkg_resources" for site in sys_path)), None)
    source = read_text(folder / "_vendor/packaging/version.py") if folder else ""
    return folder if source and "def major" not in source else None


def _multiarch_headers(include_dirs: Sequence[Path]) -> Path | None:
    folders = (each.parent / f"{platform.machine()}-linux-gnu" / each.name for each in include_dirs)
    return next(filter(os.path.isdir, folders), None)


def _read_archs(library: Path) -> tuple[str, ...]:
    """Return what torch.cuda.get_arch_list() would, from the string in torch's library."""
    try:
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            lists = re.findall(rb"sm_[0-9]+[af]?(?: (?:sm|compute)_[0-9]+[af]?)+\0", data)
    except (OSError, ValueError):
        return ()
    return tuple(max(lists, key=len, default=b"").rstrip(b"\0").decode().split())


def _read_version(package: Path) -> Version | None:
    return _parse_version(_assigned_strings(read_text(package / "version.py")).get("__version__"))


def _assigned_strings(source: str) -> dict[str, str]:
    try:
        statements = parse_python(source).body
    except (SyntaxError, ValueError):
        return {}
    values = {}
    for statement in statements:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=str(value)))
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.Constant(value=str(value)))
            ):
                values[name] = value
    return values


def _parse_version(text: str | None) -> Version | None:
    try:
        return Version(text or "")
    except InvalidVersion:
        # Vendors append labels that are not valid versions.
        numbers = re.match(r"[0-9]+(\.[0-9]+)*", text or "")
        return Version(numbers[0]) if numbers else None


def _read_cxx11_abi(libc10: Path) -> bool | None:
    try:
        symbol = _ERROR_CONSTRUCTOR.search(libc10.read_bytes())
    except OSError:
        return None
    return symbol[1] != b"Ss" if symbol else None
