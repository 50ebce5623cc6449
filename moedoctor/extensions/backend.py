"""A project's build backend, with the tools that it asks for in a layer of their own."""

from __future__ import annotations

import contextlib
import json
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from moedoctor.extensions.dependencies import applies
from moedoctor.extensions.keys import short_hash
from moedoctor.extensions.packages import TORCH_PART, Pip, installed, is_met, lend_packages, script
from moedoctor.findings import Finding
from moedoctor.probes.machine.python import Python
from moedoctor.system.files import read_source
from moedoctor.system.process import Outcome, run_logged
from moedoctor.system.progress import Reporter
from moedoctor.toolchain.choice import as_warning
from moedoctor.toolchain.failure import BuildFailed

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class Backend:
    """Calls the hooks of PEP 517 in the user's interpreter, which sees the user's torch. Raises BuildFailed."""

    def __init__(self, project: Path, python: Python, pip: Pip, work: Path) -> None:
        self._project, self._python, self._pip, self._work = project, python, pip, work
        try:
            table = tomllib.loads(read_source(project / "pyproject.toml")).get("build-system", {})
        except (ValueError, RecursionError) as error:
            summary = "The project's pyproject.toml cannot be read"
            raise BuildFailed(Finding("build.source-error", "error", summary, (str(error),))) from error
        self._name: str = table.get("build-backend", "setuptools.build_meta:__legacy__")
        self._path, self._requires = table.get("backend-path", []), table.get("requires", [])
        self._layers = [lend_packages(pip.lent)] if pip.lent else []
        self.refuses_wheels = False
        """Whether the build is kept from downloading a prebuilt wheel."""
        self.missing_tools: list[Finding] = []
        """A warning for each tool that could not be had. The build may do without it."""

    def get_tools(self, env: Mapping[str, str], reporter: Reporter) -> None:
        self.add_tools(self._requires, reporter)
        # To ask setuptools would run setup.py, and so import torch, once more.
        setup = read_source(self._project / "setup.py") + read_source(self._project / "setup.cfg")
        if not self._name.startswith("setuptools.") or "setup_requires" in setup:
            self.add_tools(self._call("get_requires_for_build_wheel", [], env)[0] or [], reporter)

    def build_wheel(self, env: Mapping[str, str], on_line: Callable[[str], None]) -> tuple[Path | None, Outcome]:
        folder = self._work / "wheel"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        # In build/temp.*, objects outlast the build.
        keeps_objects = self._name.startswith(("scikit_build_core.build", "mesonpy"))
        settings = {"build-dir": "build/temp.objects"} if keeps_objects else None
        name, log = self._call("build_wheel", [str(folder), settings], env, on_line)
        return folder / name if name and (folder / name).is_file() else None, log

    def _call(
        self, hook: str, arguments: list[Any], env: Mapping[str, str], on_line: Callable[[str], None] = lambda _: None
    ) -> tuple[Any, Outcome]:
        request = {"backend": self._name, "path": self._path, "hook": hook, "arguments": arguments}
        answer = self._work / "answer.json"
        answer.unlink(missing_ok=True)
        words = [script("build_backend"), json.dumps({**request, "refuses_wheels": self.refuses_wheels}), str(answer)]
        wrapper, *path = env["PATH"].split(":")
        variables = {
            "PYTHONPATH": ":".join(filter(None, [*map(str, self._layers), env.get("PYTHONPATH")])),
            "PATH": ":".join([wrapper, *(str(layer / "bin") for layer in self._layers), *path]),
            "PYTHONUNBUFFERED": "1",
        }
        log = run_logged([str(self._python.executable), *words], self._project, {**env, **variables}, on_line)
        return json.loads(answer.read_bytes()) if log.ok and answer.exists() else None, log

    def add_tools(self, lines: list[str], reporter: Reporter) -> bool:
        """Get those of these requirements that are not met. Returns whether any was added."""
        present, wanted, count = installed(self._python, self._layers), [], len(self._layers)
        for line in lines:
            with contextlib.suppress(InvalidRequirement):
                each = Requirement(line)
                name = canonicalize_name(each.name)
                is_given = name in ("ninja", "torch") or (TORCH_PART.fullmatch(name) and name in present)
                if applies(each.marker, self._python) and not is_given and (each.extras or not is_met(each, present)):
                    wanted.append(each)
        if not wanted:
            return False
        reporter.working("Getting the tools that the build asks for")
        with contextlib.suppress(BuildFailed):
            self._layers.insert(0, self._layer(wanted))
            return True
        # One tool that cannot be had, or that asks for another torch, must not cost the build the others.
        for each in wanted:
            for is_alone in (False, True)[: 1 + (canonicalize_name(each.name) not in present)]:
                try:
                    self._layers.insert(0, self._layer([each], is_alone=is_alone))
                    break
                except BuildFailed as failure:
                    self.missing_tools += () if is_alone else map(as_warning, failure.findings)
        return len(self._layers) > count

    def _layer(self, wanted: list[Requirement], *, is_alone: bool = False) -> Path:
        """What the environment has already, as torch, is not repeated in it. `is_alone` leaves out all dependencies."""
        layer = self._work / "tools" / short_hash(sorted(map(str, wanted)), self._python.prefix, is_alone)
        if not layer.is_dir():
            what = f"{', '.join(each.name for each in wanted)}, for the build,"
            draft = layer.with_suffix(".part")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            if packages := wanted if is_alone else self._pip.download(what, wanted):
                options = ("--no-deps", "--no-compile", "--no-user", "--target", str(draft))
                self._pip.must_run(what, "install", *options, *map(str, packages))
            draft.rename(layer)
        return layer
