"""The packages of the user's environment, and pip and the other build tools, supplied where it lacks them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from moedoctor.extensions.keys import area, digest
from moedoctor.extensions.links import publish_links
from moedoctor.extensions.variables import plain_environment
from moedoctor.probes.machine.python import Python
from moedoctor.system.files import real
from moedoctor.system.process import Outcome, run_logged

# From these releases on, pip reports what it would install and setuptools makes wheels by itself.
_BUILD_TOOLS = ("pip>=22.2", "setuptools>=70.1", "wheel", "packaging")


def installed(python: Python) -> dict[str, metadata.Distribution]:
    """By canonical name, the copy that comes first on the import path."""
    found = reversed(list(metadata.distributions(path=[str(entry) for entry in python.sys_path])))
    return {canonicalize_name(name): each for each in found if (name := each.metadata["Name"])}


def is_met(requirement: Requirement, present: Mapping[str, metadata.Distribution]) -> bool:
    found = present.get(canonicalize_name(requirement.name))
    return found is not None and requirement.specifier.contains(found.version, prereleases=True)


class Pip:
    """Runs in the user's interpreter, which need have no pip of its own, as in an environment that uv made."""

    def __init__(self, python: Python, folder: Path) -> None:
        self._python, self._folder = python, folder
        present = installed(python)
        self._lacking = [each.name for each in map(Requirement, _BUILD_TOOLS) if not is_met(each, present)]

    def run(
        self, *arguments: str, env: Mapping[str, str] | None = None, on_line: Callable[[str], None] = lambda line: None
    ) -> Outcome:
        """With `env` this is a build, and gets all the tools. Otherwise pip must see the environment as it is."""
        names = [name for name in self._lacking if env or name == "pip"]
        variables = {**(env or plain_environment()), "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PYTHONUNBUFFERED": "1"}
        # These would send the package to another place than the environment.
        for name in ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_QUIET"):
            variables.pop(name, None)
        if names:
            variables["PYTHONPATH"] = ":".join(filter(None, (str(supply(names)), variables.get("PYTHONPATH"))))
        if index := os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL"):
            variables.setdefault("PIP_INDEX_URL", index)
        command = [str(self._python.executable), "-m", "pip", "--no-input", *arguments]
        return run_logged(command, self._folder, variables, on_line)


def supply(names: list[str]) -> Path:
    """A folder for PYTHONPATH with moedoctor's own copies, so that nothing is downloaded or added to the user's."""
    links: dict[str, Path] = {}
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            own = metadata.distribution(name)
            tops = {file.parts[0] for file in own.files or ()} - {"..", "__pycache__"}
            links |= {top: real(str(own.locate_file(top))) for top in tops}
    return publish_links(area() / "tools" / digest(links), links)
