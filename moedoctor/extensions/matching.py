"""Find the prebuilt release of a package that works with the installed torch, by asking the installer's resolver."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from moedoctor.actions import Install
from moedoctor.extensions.packages import TORCH_PART
from moedoctor.probes.binaries.inventory import installed_versions
from moedoctor.probes.machine.python import Python
from moedoctor.system.journal import Journal
from moedoctor.system.process import Outcome, run_logged
from moedoctor.system.progress import Reporter

_MOST_CANDIDATES = 8


def install_matching(python: Python, wanted: str, works: Callable[[], bool], reporter: Reporter) -> str | None:
    """Install wheels of the requirement `wanted`, newest first, until `works`. Returns the version that was kept.

    The resolver skips each release whose metadata rules this torch out. Any other that fails is taken back.
    """
    assert python.prefix
    requirement = Requirement(wanted)
    name = canonicalize_name(requirement.name)
    upgrade = ("--upgrade-package", name) if python.installer.is_uv else ("--upgrade",)
    for index in _indexes(python):
        rejected: list[str] = []
        for _ in range(_MOST_CANDIDATES):
            before = installed_versions(python).get(name)
            bounds = ",".join(filter(None, (str(requirement.specifier), *(f"!={each}" for each in rejected))))
            extras = f"[{','.join(requirement.extras)}]" if requirement.extras else ""
            action = Install(python.installer, (name + extras + bounds,), (*upgrade, "--only-binary", name, *index))
            reporter.working(f"Looking for a wheel of {name} that fits torch")
            with Journal(python.prefix) as step:
                with step.changing(python.site_dirs):
                    outcome = install_beside_torch(python, action)
                version = installed_versions(python).get(name)
                if outcome.ok and version and (version != before or not rejected) and works():
                    return version
                step.roll_back()
            if not outcome.ok or not version or version in rejected:
                break
            reporter.note("rejected", f"{name} {version}, which does not work here")
            rejected.append(version)
    return None


def install_beside_torch(python: Python, action: Install) -> Outcome:
    """Run an install with torch, and the CUDA libraries that came with it, held at their present versions."""
    held = {name: version for name, version in installed_versions(python).items() if TORCH_PART.fullmatch(name)}
    named = {canonicalize_name(re.split(r"[^\w.-]", each)[0]) for each in action.requirements}
    # Where the action is about torch or one of those libraries, the others may have to move with it.
    names = {"torch"} & held.keys() if named & {*held, "torch", "cuda-toolkit"} else held.keys()
    with tempfile.TemporaryDirectory(prefix="moedoctor-") as folder:
        constraints = Path(folder, "held.txt")
        constraints.write_text("".join(f"{name}=={held[name]}\n" for name in names))
        if action.safety != "torch":
            action = replace(action, options=("--constraint", str(constraints), *action.options))
        # uv takes its settings from the working directory. pip would import a pip.py that lay there.
        where = Path.cwd() if python.installer.is_uv else Path(folder)
        env = {
            name: value for name, value in os.environ.items() if name not in ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT")
        }
        return run_logged(
            action.installer.words("install", *action.options, *action.requirements), where, {**env, "PIP_USER": "0"}
        )


def _indexes(python: Python) -> Iterator[tuple[str, ...]]:
    """The user's own index settings; then PyTorch's index for torch's variant, where torch itself came from there."""
    yield ()
    variant = installed_versions(python).get("torch", "").partition("+")[2]
    if re.fullmatch("cpu|cu[0-9]+", variant) and not (os.environ.get("PIP_NO_INDEX") or os.environ.get("UV_OFFLINE")):
        yield "--index-url", f"https://download.pytorch.org/whl/{variant}"
