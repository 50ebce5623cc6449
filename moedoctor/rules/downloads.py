"""Fixes that download a part, each one command that also puts the part to use."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from moedoctor.catalog.compatibility import release
from moedoctor.catalog.releases import GCC_FOR_SYMBOL_VERSION, conda_package
from moedoctor.facts import Facts
from moedoctor.findings import Fix
from moedoctor.fixes import PYTHON_WITH_HEADERS, export, prepend
from moedoctor.rules.fixes import show_pyconfig

# Every nvcc from 11.7 on takes it, and it has C++20.
_USUAL_GCC = 11
_NEEDS_CONDA = " This needs conda, mamba or micromamba on PATH."


def toolkit_for_torch(facts: Facts) -> Fix:
    """conda's and PyPI's toolkits need more than CUDA_HOME, and `moedoctor env` sets all of it."""
    cuda = facts.torch.cuda if facts.torch else None
    if not cuda:
        return Fix("Fetch a toolkit into moecore's store.", "moedoctor build --fetch-toolkit")
    if cuda.major not in (12, 13):
        return Fix(f"Install CUDA {cuda} from NVIDIA, and set CUDA_HOME to it.")
    exports = shlex.join(["moedoctor", "env", "--fetch-toolkit", "--python", str(facts.python.executable)])
    summary = f"Fetch CUDA {cuda.major} into moecore's store, without root, and use it in this shell."
    return Fix(summary + (_NEEDS_CONDA if cuda.major == 12 and not facts.host.conda else ""), f'eval "$({exports})"')


def toolkit_parts(facts: Facts, files: Sequence[str]) -> str | None:
    """The command that adds these headers or libraries to torch's toolkit, if that is conda's."""
    toolkit, packages = facts.extension_tools.toolkit, [*dict.fromkeys(map(conda_package, files))]
    if not (toolkit and toolkit.version and toolkit.layout == "conda" and toolkit.version.major >= 12):
        return None
    pin = f"cuda-version={release(toolkit.version)}"
    return _conda(facts, "install", toolkit.root, *filter(None, packages), pin) if all(packages) else None


def newer_libstdcxx(facts: Facts, error: str) -> tuple[Fix, ...]:
    """Where the loader's message names one that belongs to a conda environment."""
    known = [str(each) for each in (facts.variables.get("CONDA_PREFIX"), facts.python.conda_prefix) if each]
    prefix = next((Path(each) for each in known if re.search(rf"{re.escape(each)}/\S*libstdc\+\+", error)), None)
    if not prefix:
        return ()
    needed = (GCC_FOR_SYMBOL_VERSION.get(name) for name in re.findall(r"(?:GLIBCXX|CXXABI)_[0-9.]+", error))
    gcc = next(needed, None) or max(GCC_FOR_SYMBOL_VERSION.values())
    return (Fix("Update the environment's libstdc++.", _conda(facts, "install", prefix, f"libstdcxx-ng>={gcc}")),)


def compiler(facts: Facts, majors: Sequence[int]) -> tuple[Fix, ...]:
    """A gcc of one of these major versions."""
    toolkit = facts.extension_tools.toolkit
    loads = facts.runtime.libstdcxx_gcc
    majors = [each for each in majors if not loads or each <= loads] or majors
    from_system = _system_gcc(facts, majors)
    if toolkit and toolkit.layout == "debian":
        return (from_system,)  # conda's compilers do not search /usr/include.
    major = min(majors, key=lambda each: abs(each - _USUAL_GCC))
    processor, prefix = facts.host.processor, facts.home / "conda" / f"gcc-{major}"
    platform = "linux-64" if processor == "x86_64" else f"linux-{processor}"
    create = _conda(facts, "create", prefix, f"gxx_{platform}={major}", f"sysroot_{platform}=2.17")
    programs = prefix / "bin" / f"{processor}-conda-linux-gnu"
    from_conda = Fix(
        f"Install gcc {major} from conda-forge, without root.{'' if facts.host.conda else _NEEDS_CONDA}",
        " && ".join([create, export(CC=f"{programs}-gcc", CXX=f"{programs}-g++"), *show_pyconfig(facts)]),
    )
    return (from_conda, from_system) if facts.host.conda or not from_system.command else (from_system, from_conda)


def python_headers(facts: Facts, version: Version) -> tuple[Fix, ...]:
    name = f"python{release(version)}"
    if not any(folder.is_relative_to("/usr/include") for folder in facts.python.include_dirs):
        return Fix("Install this Python again, with its include folder."), PYTHON_WITH_HEADERS
    if not facts.host.has_apt:
        return PYTHON_WITH_HEADERS, Fix(f"Install the system's package of headers, such as {name}-devel.")
    install = Fix("Install them.", _apt_install(facts, f"lib{name}-dev"))
    if facts.host.user_id == 0:
        return (install,)
    folder = facts.home / "headers" / name
    place, include = shlex.quote(str(folder)), folder / "usr/include"
    unpack = f"mkdir -p {place} && (cd {place} && apt-get download lib{name}-dev && dpkg -x *.deb . && rm *.deb)"
    return Fix("Unpack them without root.", f"{unpack} && {prepend('CPATH', include / name, include)}"), install


def _system_gcc(facts: Facts, majors: Sequence[int]) -> Fix:
    """The one nearest to the system's own is the likeliest to be on offer."""
    present = [
        each.version.major for each in facts.compilers if each.family == "gcc" and each.version and not each.is_condas
    ]
    if not facts.host.has_apt:
        return Fix(f"Install g++ {min(majors)} to {max(majors)} with the system's package manager.")
    suffix = f"-{min(majors, key=lambda major: abs(major - present[0]))}" if present else ""
    command = f"{_apt_install(facts, f'g++{suffix}')} && {export(CC=f'gcc{suffix}', CXX=f'g++{suffix}')}"
    return Fix(f"Install the system's g++{suffix}.", command)


def _apt_install(facts: Facts, package: str) -> str:
    """A container has neither sudo nor lists of packages."""
    apt = "apt-get" if facts.host.user_id == 0 else "sudo apt-get"
    return f"{apt} update && {apt} install {package}"


def _conda(facts: Facts, verb: str, prefix: Path, *packages: str) -> str:
    return shlex.join([str(facts.host.conda or "conda"), verb, "-p", str(prefix), "-c", "conda-forge", *packages])
