"""Installing torch, or the same torch again."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from moedoctor.actions import CondaInstall, Install, Installer
from moedoctor.catalog.judge import Setup
from moedoctor.catalog.torch_wheels import TorchWheel, torch_wheels
from moedoctor.findings import Fix

if TYPE_CHECKING:
    from moedoctor.facts import Facts


def _index(variant: str) -> tuple[str, str]:
    return "--index-url", f"https://download.pytorch.org/whl/{variant}"


def install_wheel(wheel: TorchWheel, setup: Setup, facts: Facts | None) -> Fix:
    """`setup` is the machine as it is now."""
    installer = facts.python.installer if facts else Installer()
    options: tuple[str, ...] = ("--force-reinstall",) if not facts or facts.torch else ()
    is_same = setup.torch is not None and setup.torch.release[:2] == wheel.version.release[:2]
    is_final = setup.torch is not None and len(setup.torch.release) == 3 and not setup.torch.is_prerelease
    version = setup.torch.base_version if setup.torch and is_same and is_final else str(wheel.version)
    # "==2.9.1" would also match 2.9.1+cpu.
    requirement = f"torch{'===' if is_same and wheel.on_pypi else '=='}{version}"
    summary = f"Install torch {version} for CUDA {wheel.cuda}"
    if not setup.python:
        summary += f", which needs Python 3.{wheel.pythons[0]} to 3.{wheel.pythons[-1]}"
    if not wheel.on_pypi:
        options += _index(f"cu{wheel.cuda.major}{wheel.cuda.minor}")
    elif not (setup.torch or setup.driver or setup.gpus) and wheel.version == _newest_for(setup):
        summary, requirement = "Install the newest torch", "torch"  # The index knows better which one that is.
    return Fix(f"{summary}.", Install(installer, (requirement,), options))


def _newest_for(setup: Setup) -> object:
    wheels = (each for each in torch_wheels(setup.processor) if not setup.python or setup.python.minor in each.pythons)
    return max((each.version for each in wheels), default=None)


def reinstall_torch(facts: Facts, *, alone: bool = False) -> Fix:
    summary = "Install torch again." if alone else "Install it again, with its dependencies."
    version, python = facts.torch.version if facts.torch else None, facts.python
    if facts.torch and facts.torch.conda_build and facts.host.conda:
        package = (facts.torch.conda_build,)
        return Fix(summary, CondaInstall(package, facts.host.conda, python.conda_prefix, ("--force-reinstall",)))
    options = ("--force-reinstall", *(["--no-deps"] if alone else []))
    if version and version.local and re.fullmatch("cpu|cu[0-9]+", version.local) and not _is_pypis(facts):
        options += _index(version.local)
    return Fix(summary, Install(python.installer, (f"torch=={version.public}" if version else "torch",), options))


def _is_pypis(facts: Facts) -> bool:
    """Such a torch comes from the user's own index, although its version.py names a variant."""
    setup = facts.setup
    return any(
        each.on_pypi
        and setup.torch
        and (each.version.release[:2], each.cuda) == (setup.torch.release[:2], setup.torch_cuda)
        for each in torch_wheels(setup.processor)
    )


def restore_nvidia_wheel(facts: Facts, library: str) -> tuple[Fix, ...]:
    """Install the one wheel of NVIDIA's that holds this library, which spares a download of gigabytes."""
    stem = re.split("[._]", library.removeprefix("lib").lower())[0]
    pins = [pin for pin in (facts.torch.pins if facts.torch else ()) if re.match(rf"nvidia-{re.escape(stem)}\b", pin)]
    installs = (Install(facts.python.installer, (pin,), ("--force-reinstall", "--no-deps")) for pin in pins[:1])
    return tuple(Fix("Install the release that torch asks for.", install) for install in installs)
