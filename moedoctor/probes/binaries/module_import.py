"""Import a package in a child, and note each compiled file that fails to load."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from moedoctor.catalog.packages import KNOWN_PACKAGES
from moedoctor.probes.children import ask
from moedoctor.probes.machine.python import Python, first_entries
from moedoctor.system.elf import demangle
from moedoctor.system.files import real
from moedoctor.system.process import IMPORT_TIMEOUT, without_each


@dataclass(frozen=True)
class LoadFailure:
    path: Path
    error: str
    asked_by: str
    """A file and line."""
    after_torch: bool = True
    undefined: str | None = None
    """The symbol that the error names, demangled."""
    loads_without: str | None = None
    """A variable without which the file loads."""


@dataclass(frozen=True)
class ModuleImport:
    error: str | None = None
    timed_out: bool = False
    missing_module: str | None = None
    stopped_at: str | None = None
    """The file and line of the error or the crash."""
    loaded: tuple[Path, ...] = ()
    """Those of its compiled files that were in memory afterwards."""
    failures: tuple[LoadFailure, ...] = ()
    """Of its compiled files, whether or not the package let the error out."""
    not_found: tuple[tuple[str, str], ...] = ()
    """Each module that the package tried to import and did not find, with the file and line."""
    without_torch: LoadFailure | None = None
    """What failed until torch was imported first. The other fields then tell of that second try."""
    before_torch: tuple[Path, ...] = ()
    """Those of its compiled files that load when it is imported ahead of torch."""


def import_module(
    name: str, python: Python, location: Path, files: Sequence[Path], *, timeout: float = IMPORT_TIMEOUT
) -> ModuleImport:
    """Import `name`, which lies at `location`, in a child: as a user would, then after torch if that may differ."""
    names = [name, *filter(None, [known_entry(name, location)])]
    own = {real(path): path for path in files}

    def is_inside(place: str) -> bool:
        return Path(place.rpartition(":")[0]).absolute().is_relative_to(location)

    def attempt(torch_first: bool, env: Mapping[str, str] | None = None) -> ModuleImport:
        request = {"names": names, "files": files, "torch_first": torch_first, "first_entries": first_entries(python)}
        answer, outcome = ask(
            python.executable, "import_module", json.dumps(request, default=str), timeout=timeout, env=env
        )
        if answer is None:
            places = re.findall(
                r'(?m)^  File "(/.*)", line ([0-9]+) in', outcome.stderr.rpartition("Current thread")[2]
            )
            place = next((f"{file}:{line}" for file, line in places if "import_module.py" not in file), None)
            return ModuleImport(f"The process {outcome.ending()}", outcome.timed_out, stopped_at=place)
        error = answer.get("error")
        failures = {
            each["path"]: LoadFailure(
                **{**each, "path": own.get(real(each["path"]), Path(each["path"]))}, undefined=_undefined(each["error"])
            )
            for each in answer["failures"]
            if os.path.isfile(each["path"])
            if real(each["path"]) in own
            or each["error"] == error
            or (is_inside(each["asked_by"]) and name.partition(".")[0].lower() in Path(each["path"]).name.lower())
        }
        loaded = tuple(map(Path, answer["loaded"]))
        early = set(map(real, answer["before_torch"]))
        return ModuleImport(
            error=error,
            missing_module=answer.get("missing_module"),
            stopped_at=next(iter(answer.get("stopped_at", ())), None),
            loaded=loaded,
            # A package may load a library that was missing, and try again.
            failures=tuple(each for each in failures.values() if error or each.path not in loaded),
            not_found=tuple((module, place) for module, place in answer["not_found"] if is_inside(place)),
            before_torch=tuple(path for path in loaded if real(path) in early),
        )

    def with_suspects(failed: ModuleImport, torch_first: bool) -> ModuleImport:
        """Import again without LD_PRELOAD and LD_LIBRARY_PATH, to see whether one brings in an older library."""
        if any(each.undefined for each in failed.failures):
            for variable, env in without_each("LD_PRELOAD", "LD_LIBRARY_PATH").items():
                loaded = attempt(torch_first, env).loaded
                marked = (
                    replace(each, loads_without=variable) if each.path in loaded else each for each in failed.failures
                )
                failed = replace(failed, failures=tuple(marked))
        return failed

    first = attempt(torch_first=False)
    if python.torch and first.before_torch and not (first.error or first.failures):
        # Most programs import torch first, and its libraries then take the place of any with the same name.
        second = attempt(torch_first=True)
        breaks = any(each.path in first.before_torch for each in second.failures)
        return replace(second, before_torch=first.before_torch) if breaks else first
    early = next((each for each in first.failures if not each.after_torch), None)
    if not (early and python.torch and re.search(r"lib(c10|torch|cu|nv|nccl)|undefined symbol", early.error)):
        return with_suspects(first, False)
    second = attempt(torch_first=True)
    return replace(second, without_torch=early) if early.path in second.loaded else with_suspects(second, True)


def known_entry(name: str, location: Path) -> str | None:
    entry = KNOWN_PACKAGES[name].entry if name in KNOWN_PACKAGES else None
    return entry if entry and os.path.isfile(location.parent / f"{entry.replace('.', '/')}.py") else None


def _undefined(error: str) -> str | None:
    symbol = re.search(r"undefined symbol: (\w+)", error)
    return demangle(symbol[1]) if symbol else None
