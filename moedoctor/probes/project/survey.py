"""A source tree's needs, set against what this machine has."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from moedoctor.probes.binaries.leftovers import OldBuild, compiled_files, inspect_build
from moedoctor.probes.binaries.loader import Loader
from moedoctor.probes.machine.cpp_extension import header_folder
from moedoctor.probes.machine.python import Python
from moedoctor.probes.machine.search_paths import Found, SearchPaths
from moedoctor.probes.machine.toolkit import Toolkit, describe_toolkit
from moedoctor.probes.machine.torch_tools import ExtensionTools
from moedoctor.probes.project.needs import Needs
from moedoctor.probes.project.sources import scan_sources, version_macros
from moedoctor.system.elf import read_soname
from moedoctor.system.files import read_text, real
from moedoctor.system.trees import TooLarge


@dataclass(frozen=True)
class FixedHome:
    """A toolkit's root that the sources spell out."""

    target: Path | None
    """Where it leads; None if it does not exist."""
    version: Version | None = None
    foreign_libraries: tuple[str, ...] = ()
    """The SONAMEs that the link would take from it, where torch's toolkit has others."""


@dataclass(frozen=True)
class Project:
    root: Path
    needs: Needs = field(default_factory=Needs)
    headers: Mapping[str, Found] = field(default_factory=dict)
    """torch's are here only if this torch has headers at all."""
    libraries: Mapping[str, Found] = field(default_factory=dict)
    fixed_homes: Mapping[str, FixedHome] = field(default_factory=dict)
    old_build: OldBuild | None = None
    setup_imports_torch: bool = False
    builds_with_own_torch: bool = False
    """Whether pyproject.toml has pip fetch a torch for the build."""
    problem: str | None = None


def probe_project(
    root: Path, python: Python, tools: ExtensionTools, search: SearchPaths, loader: Loader, nccl: Version | None
) -> Project:
    torch = python.torch
    cuda = (tools.toolkit.version if tools.toolkit else None) or (torch.cuda if torch else None)
    macros = version_macros(cuda, torch.version if torch else None, nccl)
    try:
        needs = scan_sources(root, macros=macros, torch=torch.path if torch else None)
        products = compiled_files(root / "build")
    except TooLarge as error:
        return Project(root, problem=str(error))
    has_headers = torch and os.path.isdir(header_folder(torch.path) / "ATen")
    headers = (*needs.cuda_headers, *needs.submodule_headers, *(needs.torch_headers if has_headers else ()))
    # nvcc adds its toolkit's cccl folder itself.
    cccl = [folder for folder in (tools.toolkit.include_dirs if tools.toolkit else ()) if folder.name == "cccl"]
    homes = {home_of(use.name) for use in needs.cuda_paths}
    libraries = {use.name: search.library(use.name, needs.lib_dirs) for use in needs.libraries}
    linked = [found.path for found in libraries.values() if found.path]
    requirements = re.search(r"(?ms)^requires *= *\[(.{0,5000}?)\][ \t]*$", read_text(root / "pyproject.toml", 1 << 16))
    return Project(
        root=root,
        needs=needs,
        headers={use.name: search.header(use.name, (*needs.include_dirs, *cccl)) for use in headers},
        libraries=libraries,
        fixed_homes={home: _fixed_home(home, linked, tools.toolkit) for home in sorted(homes)},
        old_build=inspect_build(root / "build", products, python, loader),
        setup_imports_torch=bool(re.search(r"(?m)^(import|from) torch\b", read_text(root / "setup.py"))),
        builds_with_own_torch=bool(requirements and re.search(r"""["']torch(?![\w-])""", requirements[1])),
    )


def home_of(path: str) -> str:
    """/usr/local/cuda for /usr/local/cuda/lib64."""
    return str(Path(*Path(path).parts[:4]))


def _fixed_home(home: str, linked: Sequence[Path], taken: Toolkit | None) -> FixedHome:
    if not os.path.isdir(home):
        return FixedHome(None)
    toolkit = describe_toolkit(home)
    pairs = ((path, taken.library(path.name)) for path in linked if taken and path.is_relative_to(home))
    names = ((read_soname(path), read_soname(own)) for path, own in pairs if own)
    foreign = tuple(name for name, own in names if name and own and name != own)
    return FixedHome(real(home), toolkit.version if toolkit else None, foreign)
