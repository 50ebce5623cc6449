"""Build a wheel against the user's own torch, and read what came out."""

from __future__ import annotations

import re
import shutil
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from moedoctor.extensions.packages import Pip
from moedoctor.system.process import Outcome
from moedoctor.system.progress import Reporter

_STEP = re.compile(r"\s*\[([0-9]+)/([0-9]+)\] (.*)")
_NOT_THE_PRODUCT = re.compile(r"tests?|testing|examples?|benchmarks?|docs?|scripts?|tools?|setup|conftest")


@dataclass(frozen=True)
class Wheel:
    path: Path
    unpacked: Path
    name: str
    version: str
    files: tuple[str, ...]
    requirements: tuple[Requirement, ...]

    @property
    def libraries(self) -> list[Path]:
        return [self.unpacked / name for name in self.files if re.search(r"\.so(\.[0-9]+)*$", name)]

    @property
    def packages(self) -> list[str]:
        """What a user imports, leaving aside the tests and examples that many wheels carry by mistake."""
        tops = (re.fullmatch(r"(\w+)(/__init__)?\.py", name) for name in self.files)
        return [top[1] for top in tops if top and not _NOT_THE_PRODUCT.fullmatch(top[1])]


def build_wheel(project: Path, output: Path, pip: Pip, env: Mapping[str, str], reporter: Reporter) -> Outcome:
    def on_line(line: str) -> None:
        if step := _STEP.match(line):
            source = re.search(r"([^/\s]+\.c[a-z]*)'? -o ", step[3])
            reporter.progress(source[1] if source else step[3][:60], int(step[1]), int(step[2]))

    shutil.rmtree(output, ignore_errors=True)
    reporter.working("Building the wheel")
    # Without -v, pip hides the output of a build that ends well, and a fall-back with it.
    # Without --use-pep517, an older pip runs `setup.py clean` after a failure, which deletes the objects.
    options = ("-v", "--no-deps", "--use-pep517", "--no-build-isolation", "--no-cache-dir", "--wheel-dir", str(output))
    return pip.run("wheel", *options, str(project), env={**env, "NINJA_STATUS": "[%f/%t] "}, on_line=on_line)


def read_wheel(path: Path, unpacked: Path) -> Wheel:
    with zipfile.ZipFile(path) as archive:
        archive.extractall(unpacked)
        files = tuple(name for name in archive.namelist() if not name.endswith("/"))
    about = metadata.Distribution.at(next(unpacked.glob("*.dist-info")))
    requirements = tuple(map(Requirement, about.requires or ()))
    return Wheel(path, unpacked, canonicalize_name(about.metadata["Name"]), about.version, files, requirements)
