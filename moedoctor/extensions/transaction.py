"""Change the user's environment so that any failure leaves it as it was, and torch is never replaced."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from moedoctor.extensions.packages import Pip, installed
from moedoctor.extensions.wheel import Wheel
from moedoctor.findings import Finding, Fix
from moedoctor.logs.failure import name_cause
from moedoctor.probes.machine.python import Python, probe_python
from moedoctor.system.files import matching
from moedoctor.toolchain.failure import BuildFailed

TORCH_PART = re.compile(r"torch|(pytorch-)?triton|cuda-toolkit|nvidia-(cu|nccl|nvjitlink|nvshmem|nvtx).*")

_BY_HAND = Fix("Install versions of them that suit this torch, and run this again: nothing will be compiled twice.")


class Transaction:
    """Undoes all that was installed through it, unless it is left without an exception."""

    def __init__(self, python: Python, pip: Pip, scratch: Path) -> None:
        self._python, self._pip, self._scratch = python, pip, scratch
        self._before = installed(python)
        self._saved: dict[Path, Path] = {}
        self._new: list[Path] = []
        self._names: set[str] = set()
        self._untouched: set[tuple[Path, int]] = set()
        self.added: dict[str, str] = {}
        """The dependencies that were installed, with their versions."""

    def __enter__(self) -> Transaction:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind:
            with _uninterrupted():
                self._roll_back()

    def add_requirements(self, requirements: Sequence[Requirement]) -> None:
        constraints, report = self._scratch / "torch.txt", self._scratch / "report.json"
        fixed = {name: each.version for name, each in self._before.items() if TORCH_PART.fullmatch(name)}
        constraints.write_text("".join(f"{name}=={version}\n" for name, version in fixed.items()))
        options = ("--dry-run", "--report", str(report), "--constraint", str(constraints))
        self._run("The project's dependencies", "install", *options, *map(str, requirements), fixes=(_BY_HAND,))
        entries = {canonicalize_name(e["metadata"]["name"]): e for e in json.loads(report.read_bytes())["install"]}
        if parts := sorted({"torch", *fixed} & set(entries)):
            summary = f"The project's dependencies would replace {', '.join(parts)}"
            raise BuildFailed(Finding("install.failed", "error", summary, fixes=(_BY_HAND,)))
        if entries:
            # All that can take long, and so be interrupted, is done before the environment is touched.
            folder = tempfile.mkdtemp(dir=self._scratch)
            fetching = ("--no-deps", "--wheel-dir", folder, *map(_pinned, entries.values()))
            self._run("The project's dependencies", "wheel", *fetching, fixes=(_BY_HAND,))
            self._put("The project's dependencies", entries, matching(folder, "*.whl"))
            self.added |= {name: entry["metadata"]["version"] for name, entry in entries.items()}

    def add_wheel(self, wheel: Wheel) -> None:
        if TORCH_PART.fullmatch(wheel.name) and wheel.name in self._before:
            summary = f"The wheel is {wheel.name} itself, which moedoctor never replaces"
            raise BuildFailed(Finding("install.failed", "error", summary))
        self._put("The wheel", [wheel.name], [wheel.path])

    def _put(self, what: str, names: Iterable[str], wheels: Sequence[Path]) -> None:
        places: list[Path] = []
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                places += (site / name for name in archive.namelist() for site in self._python.sys_path)
        # pip overwrites another package's file without a word, and leaves what it wrote if the disk fills up.
        self._save(names, places)
        self._new += (path for path in places if not os.path.lexists(path))
        with _uninterrupted():
            self._run(what, "install", "--no-deps", "--no-index", "--force-reinstall", *map(str, wheels))

    def _run(self, what: str, *arguments: str, fixes: tuple[Fix, ...] = ()) -> None:
        log = self._pip.run(*arguments)
        if not log.ok:
            found = name_cause(log.output, Finding("install.failed", "error", ""))
            lines = [line.strip() for line in log.output.splitlines() if re.match(r"(?i)error|\s+.* depends on ", line)]
            kind = found.id if found.id.startswith("fs.") else "install.failed"
            evidence = tuple(lines[:4]) or found.evidence
            raise BuildFailed(Finding(kind, "error", f"{what} could not be installed", evidence, fixes))

    def _save(self, names: Iterable[str], more: Iterable[Path] = ()) -> None:
        fresh = set(names) - self._names
        old = [each for each in self._distributions(self._python) if _name(each) in fresh]
        paths = [path for each in old for path in _files(each)]
        # What pip removes along with an install that setup.py made.
        legacy = [path for site in self._python.sys_path for path in matching(site, "easy-install.pth", "*.egg-link")]
        for path in dict.fromkeys((*paths, *legacy, *more)):
            if path not in self._saved and os.path.isfile(path):
                self._saved[path] = Path(shutil.copy2(path, self._scratch / f"saved-{len(self._saved)}"))
        self._untouched |= {mark for each in old for mark in _marks(each)}
        self._names |= fresh

    def _roll_back(self) -> None:
        # A first install into the user's site adds that folder to the path.
        now = probe_python(self._python.executable, packages=())
        python = self._python if now.problem else now
        for each in self._distributions(python):
            if _name(each) in self._names and not _marks(each) <= self._untouched:
                _delete(_files(each), python.sys_path)
        _delete([path for path in self._new if os.path.isfile(path)], python.sys_path)
        for path, copy in self._saved.items():
            if not path.exists() or path.stat().st_mtime_ns != copy.stat().st_mtime_ns:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)
                shutil.copy2(copy, path)

    @staticmethod
    def _distributions(python: Python) -> list[metadata.Distribution]:
        return list(metadata.distributions(path=[str(entry) for entry in python.sys_path]))


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A signal to stop takes effect afterwards."""
    received: list[int] = []
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in stops}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        raise SystemExit(128 + received[0])


def _pinned(entry: dict[str, Any]) -> str:
    """Exactly what an entry of pip's report names."""
    name, origin = entry["metadata"]["name"], entry["download_info"]
    if not entry["is_direct"]:
        return f"{name}=={entry['metadata']['version']}"
    vcs = origin.get("vcs_info")
    url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"]
    return f"{name} @ {url}" + (f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else "")


def _name(distribution: metadata.Distribution) -> str:
    return canonicalize_name(distribution.metadata["Name"] or "")


def _files(distribution: metadata.Distribution) -> list[Path]:
    return [Path(os.path.normpath(str(file.locate()))) for file in distribution.files or ()]


def _marks(distribution: metadata.Distribution) -> set[tuple[Path, int]]:
    """Tell one install from a later one of the same version."""
    return {(path, path.stat().st_mtime_ns) for path in _files(distribution) if path.name == "RECORD" and path.exists()}


def _delete(files: Sequence[Path], sites: Sequence[Path]) -> None:
    for path in files:
        compiled = matching(path.parent, f"__pycache__/{path.stem}.*.pyc") if path.suffix == ".py" else []
        for each in (path, *compiled):
            each.unlink(missing_ok=True)
    folders = {folder for path in files for folder in (path.parent / "__pycache__", *path.parents)}
    for folder in sorted(folders, reverse=True):
        if folder not in sites and any(folder.is_relative_to(site) for site in sites):
            with contextlib.suppress(OSError):  # It holds other packages' files too.
                folder.rmdir()
