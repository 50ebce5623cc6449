"""A wheel, unpacked to be read."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from moedoctor.extensions.obtain import unpack
from moedoctor.extensions.source import Source
from moedoctor.findings import Finding
from moedoctor.system.trees import walk
from moedoctor.toolchain.failure import BuildFailed

MANIFEST_NAME = "moedoctor-manifest.json"


@dataclass(frozen=True)
class Wheel:
    path: Path
    unpacked: Path
    about: Path
    """The .dist-info folder."""
    name: str
    version: str
    files: tuple[str, ...]
    requirements: tuple[Requirement, ...]

    @property
    def libraries(self) -> list[Path]:
        return [self.unpacked / name for name in self.files if re.search(r"\.so(\.[0-9]+)*$", name)]


def read_wheel(path: Path, unpacked: Path) -> Wheel:
    """Raises BuildFailed for a file that is not a wheel."""
    unpack(Source("wheel", str(path)), path, unpacked)
    files = tuple(each.relative_to(unpacked).as_posix() for each in walk(unpacked) if each.is_file())
    try:
        parse_wheel_filename(path.name)
        (about,) = (each.parent for each in unpacked.glob("*.dist-info/METADATA"))
        known = metadata.Distribution.at(about)
        name, requirements = canonicalize_name(known.metadata["Name"] or ""), map(Requirement, known.requires or ())
        return Wheel(path, unpacked, about, name, known.version, files, tuple(requirements))
    except ValueError as error:
        evidence = ("It has no .dist-info folder, or several." if "unpack" in str(error) else str(error),)
        raise BuildFailed(Finding("install.failed", "error", f"{path.name} is not a valid wheel", evidence)) from error
