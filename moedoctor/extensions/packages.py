"""The packages of the user's environment, and pip and the other build tools, supplied where it lacks them."""

from __future__ import annotations

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from moedoctor.extensions.keys import extensions_folder, short_hash
from moedoctor.extensions.links import publish_links
from moedoctor.extensions.variables import plain_environment
from moedoctor.findings import Finding, Fix
from moedoctor.logs.failure import name_cause
from moedoctor.probes import children
from moedoctor.probes.machine.python import Python
from moedoctor.system.files import matching, real
from moedoctor.system.process import Outcome, run_logged
from moedoctor.toolchain.failure import BuildFailed

TORCH_PART = re.compile(r"torch|(pytorch-)?triton|cuda-toolkit|nvidia-(cu|nccl|nvjitlink|nvshmem|nvtx).*")

# From these releases on, pip reports what it would install and setuptools makes wheels by itself.
_BUILD_TOOLS = ("pip>=22.2", "setuptools>=70.1", "wheel", "packaging")
_BY_HAND = Fix("Install versions of them that suit this torch, and run this again: nothing will be compiled twice.")


def installed(python: Python, first: Sequence[Path] = ()) -> dict[str, metadata.Distribution]:
    """By canonical name, the copy that comes first on the import path, with the folders `first` in front of that."""
    # The folder's name is enough, and to read every package's metadata would take long.
    records = [path for site in (*first, *python.sys_path) for path in matching(site, "*.dist-info", "*.egg-info")]
    return {
        canonicalize_name(path.stem.partition("-")[0]): metadata.Distribution.at(path) for path in reversed(records)
    }


def is_met(requirement: Requirement, present: Mapping[str, metadata.Distribution]) -> bool:
    found = present.get(canonicalize_name(requirement.name))
    return found is not None and requirement.specifier.contains(found.version, prereleases=True)


def script(name: str) -> str:
    return str(Path(children.__file__).with_name(f"{name}.py"))


class Pip:
    """Runs in the user's interpreter, which need have no pip of its own, as in an environment that uv made."""

    def __init__(self, python: Python, folder: Path) -> None:
        self._python, self._folder = python, folder
        present = installed(python)
        lacking = (each.name for each in map(Requirement, _BUILD_TOOLS) if not is_met(each, present))
        self.lent = [name for name in lacking if _runs_in(name, python)]
        """The build tools that moedoctor supplies."""

    def run(self, *arguments: str, env: Mapping[str, str] | None = None, unpack_to: Path | None = None) -> Outcome:
        """Run pip. With `unpack_to`, it stops once it has unpacked a source archive, which is moved there."""
        variables = {**(env or plain_environment()), "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PYTHONUNBUFFERED": "1"}
        # These would send the package to another place than the environment.
        for name in ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_QUIET"):
            variables.pop(name, None)
        if "pip" in self.lent:
            variables["PYTHONPATH"] = ":".join(filter(None, (str(lend_packages(["pip"])), variables.get("PYTHONPATH"))))
        if index := os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL"):
            variables.setdefault("PIP_INDEX_URL", index)
        start = [script("download_source"), str(unpack_to)] if unpack_to else ["-m", "pip"]
        command = [str(self._python.executable), *start, "--no-input", *arguments]
        return run_logged(command, self._folder, {**variables, "TMPDIR": str(self._folder)})

    def has_wheel(self, requirement: str) -> bool:
        options = ("--dry-run", "--ignore-installed", "--no-deps", "--only-binary", ":all:")
        return self.run("install", *options, requirement).ok

    def is_newest(self, requirement: Requirement, version: str) -> bool:
        """Whether the index has no later release that meets the requirement, not even as source."""
        listed = re.findall(r"(?m)^Available versions: (.*)", self.run("index", "versions", requirement.name).output)
        meeting = requirement.specifier.filter(", ".join(listed).split(", ") if listed else ())
        return all(Version(each) <= Version(version) for each in meeting)

    def must_run(self, what: str, *arguments: str, fixes: tuple[Fix, ...] = ()) -> None:
        """Run pip, and raise BuildFailed if it fails. `what` names what was to be installed."""
        if not (log := self.run(*arguments)).ok:
            found = name_cause(log.output, Finding("install.failed", "error", ""))
            lines = [line.strip() for line in log.output.splitlines() if re.match(r"(?i)error|\s+.* depends on ", line)]
            kind = found.id if found.id.startswith("fs.") else "install.failed"
            evidence = tuple(lines[:4]) or found.evidence
            raise BuildFailed(Finding(kind, "error", f"{what} could not be installed", evidence, fixes))

    def download(self, what: str, requirements: Sequence[Requirement]) -> list[Path]:
        """Get the wheels that the environment lacks for these requirements, with torch and its libraries held fixed.

        Raises BuildFailed.
        """
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        constraints, report = folder / "torch.txt", folder / "report.json"
        fixed = {name: each.version for name, each in installed(self._python).items() if TORCH_PART.fullmatch(name)}
        constraints.write_text("".join(f"{name}=={version}\n" for name, version in fixed.items()))
        options = ("--dry-run", "--report", str(report), "--constraint", str(constraints))
        self.must_run(what, "install", *options, *map(str, requirements), fixes=(_BY_HAND,))
        entries = {canonicalize_name(e["metadata"]["name"]): e for e in json.loads(report.read_bytes())["install"]}
        if parts := sorted({"torch", *fixed} & set(entries)):
            summary = f"{what} would replace {', '.join(parts)}"
            raise BuildFailed(Finding("install.failed", "error", summary, fixes=(_BY_HAND,)))
        if entries:
            pinned = map(_pinned, entries.values())
            self.must_run(what, "wheel", "--no-deps", "--wheel-dir", str(folder), *pinned, fixes=(_BY_HAND,))
        return matching(folder, "*.whl")


def lend_packages(names: list[str]) -> Path:
    """A folder for PYTHONPATH with moedoctor's own copies, so that nothing is downloaded or added to the user's."""
    links: dict[str, Path] = {}
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            own = metadata.distribution(name)
            tops = {file.parts[0] for file in own.files or ()} - {"..", "__pycache__"}
            links |= {top: real(str(own.locate_file(top))) for top in tops}
    return publish_links(extensions_folder() / "tools" / short_hash(links), links)


def _runs_in(name: str, python: Python) -> bool:
    try:
        supported = SpecifierSet(metadata.metadata(name)["Requires-Python"] or "")
    except metadata.PackageNotFoundError:
        return False
    return not python.version or python.version in supported


def _pinned(entry: dict[str, Any]) -> str:
    """Exactly what an entry of pip's report names."""
    name, origin = entry["metadata"]["name"], entry["download_info"]
    if not entry["is_direct"]:
        return f"{name}=={entry['metadata']['version']}"
    vcs = origin.get("vcs_info")
    url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"]
    return f"{name} @ {url}" + (f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else "")
