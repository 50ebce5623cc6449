"""Install wheels into the user's environment through the journal, so that any failure leaves it as it was."""

from __future__ import annotations

import os
import re
import site
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from moedoctor.extensions.packages import TORCH_PART, Pip, installed
from moedoctor.findings import Finding
from moedoctor.probes.machine.python import Python
from moedoctor.system.files import matching
from moedoctor.system.journal import Journal
from moedoctor.toolchain.failure import BuildFailed


def install_wheels(what: str, wheels: Sequence[Path], python: Python, pip: Pip, journal: Journal) -> dict[str, str]:
    """Install exactly these wheels, and return their names and versions. Raises BuildFailed."""
    versions: dict[str, str] = {
        canonicalize_name(wheel.name.split("-")[0]): wheel.name.split("-")[1] for wheel in wheels
    }
    if parts := [name for name in installed(python) if name in versions and TORCH_PART.fullmatch(name)]:
        summary = f"{what} is {parts[0]} itself, which moedoctor never replaces"
        raise BuildFailed(Finding("install.failed", "error", summary))
    if wheels:
        with journal.changing([*_places(wheels, set(versions), python)]):
            pip.must_run(what, "install", "--no-deps", "--no-index", "--force-reinstall", *map(str, wheels))
    return versions


def _places(wheels: Sequence[Path], names: set[str], python: Python) -> Iterator[Path]:
    """All that pip may write or remove. It overwrites another package's file without a word."""
    sites = [entry for entry in python.sys_path if entry.name.endswith("-packages")]
    if python.version and python.prefix and not (python.prefix / "pyvenv.cfg").exists():
        # pip falls back to the user's site, which need not exist yet.
        sites.append(Path(site.getuserbase(), f"lib/python{python.version.major}.{python.version.minor}/site-packages"))
    prefixes = [each.parents[2] for each in sites if each.parents[2:]]
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            for name in archive.namelist():
                kind, path = (
                    match.groups() if (match := re.fullmatch(r"[^/]+\.data/(\w+)/(.+)", name)) else ("lib", name)
                )
                if kind.endswith("lib"):
                    yield from (each / path.partition("/")[0] for each in sites)
                else:
                    inner = {"scripts": f"bin/{path}", "data": path}.get(kind, "include/site")
                    yield from (prefix / inner for prefix in prefixes)
                if name.endswith(".dist-info/entry_points.txt"):
                    programs = re.findall(r"(?m)^([^\s=\[]+)\s*=", archive.read(name).decode(errors="replace"))
                    yield from (prefix / "bin" / program for prefix in prefixes for program in programs)
    for name, old in installed(python).items():
        files = (old.files or ()) if name in names else ()
        tops = {file if file.parts[0] in ("..", "/", "__pycache__") else file.parts[0] for file in files}
        yield from (Path(os.path.normpath(str(old.locate_file(each)))) for each in tops)
    # pip removes these along with an install that setup.py made.
    yield from (path for each in sites for path in matching(each, "easy-install.pth", "*.egg-link", "*.egg"))
