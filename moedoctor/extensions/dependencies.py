"""What a wheel needs beside itself, leaving out torch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from moedoctor.extensions.packages import TORCH_PART, installed, is_met
from moedoctor.findings import Finding
from moedoctor.probes.machine.python import Python


def applies(marker: Marker | None, python: Python, extras: Iterable[str] = ()) -> bool:
    """Whether a requirement's condition holds for this interpreter, which need not be the one that runs moedoctor."""
    full = python.version
    about = {"python_full_version": str(full), "python_version": f"{full.major}.{full.minor}"} if full else {}
    return not marker or any(marker.evaluate({**about, "extra": extra}) for extra in ("", *extras))


def unmet(
    requirements: Iterable[Requirement], python: Python, extras: Iterable[str] = ()
) -> tuple[list[Requirement], list[Finding]]:
    """Those to install, and a warning for each that would replace a part of torch."""
    present = installed(python)
    wanted, warnings = [], []
    for each in requirements:
        name = canonicalize_name(each.name)
        if not applies(each.marker, python, extras):
            continue
        bare = Requirement(str(each))
        bare.marker = None
        if name == "torch" or (TORCH_PART.fullmatch(name) and name in present):
            if name in present and not is_met(each, present):
                summary = f"The project asks for {bare}, and {name} {present[name].version} was kept"
                warnings.append(Finding("install.torch-kept", "warning", summary))
        elif each.extras or not is_met(each, present):
            wanted.append(bare)
    return wanted, warnings


def listed_only(project: Path, python: Python) -> Iterator[Requirement]:
    """What requirements.txt names and the environment lacks. Many projects list their needs only there."""
    path, present = project / "requirements.txt", installed(python)
    for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if path.is_file() else ():
        with contextlib.suppress(InvalidRequirement):
            requirement = Requirement(line.partition(" #")[0].strip())
            # ninja serves the build alone, which was given one.
            if canonicalize_name(requirement.name) not in (*present, "ninja"):
                yield requirement
