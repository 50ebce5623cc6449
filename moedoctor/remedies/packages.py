"""Installing a Python package, building one again, and getting Python's own headers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from packaging.version import Version

from moedoctor.actions import (
    ByHand,
    CondaInstall,
    Delete,
    FetchDebianPackage,
    FindWheel,
    Install,
    PrependPath,
    Rebuild,
)
from moedoctor.catalog.compatibility import OLDEST_TORCH_FOR_MOECORE, release
from moedoctor.catalog.packages import DISTRIBUTIONS
from moedoctor.findings import Fix, first_few
from moedoctor.remedies.compiler import apt_install
from moedoctor.remedies.from_log import Values, advises

if TYPE_CHECKING:
    from moedoctor.facts import Facts
    from moedoctor.probes.binaries.module import Module

_PYTHON_WITH_HEADERS = Fix("Use a Python from conda or uv, which brings its headers and needs no root.")


def install(facts: Facts, *requirements: str, again: bool = False) -> Install:
    """`again` replaces a package that is installed already, and leaves its dependencies alone."""
    return Install(facts.python.installer, requirements, ("--force-reinstall", "--no-deps") if again else ())


def install_by_import_name(facts: Facts, name: str, declared: Sequence[str] = ()) -> Fix:
    """An import name need not be the package's name on the index, where anyone may have taken it."""
    if declared:
        return Fix(f"Install what it declares and lacks: {first_few(declared)}.", install(facts, *declared))
    if distribution := DISTRIBUTIONS.get(name):
        return Fix(f"Install {distribution}.", install(facts, distribution))
    return Fix(f"Install the package that has {name} into the environment of {facts.python.executable}.")


def rebuild_fix(facts: Facts, module: Module) -> Fix:
    """Get a build of this module that suits the environment, by the way that it was installed."""
    distribution, installer = module.distribution, facts.python.installer
    summary = f"Build {module.package} again in this environment."
    if distribution and distribution.source:
        clean = [Delete(module.old_objects)] if module.old_objects else []
        return Fix(summary, *clean, Rebuild(installer, str(distribution.source), distribution.editable))
    if distribution and (distribution.prebuilt or distribution.installer == "conda"):
        by_hand = Fix(f"Install the release of {distribution.name} that is made for this environment.")
        return matching_release(facts, module) or by_hand
    if not (distribution and distribution.from_index):
        return Fix(summary)  # The index may hold a stranger's package of this name.
    return Fix(summary, Rebuild(installer, f"{distribution.name}=={distribution.version}"))


def matching_release(facts: Facts, module: Module) -> Fix | None:
    """Take the release that fits the installed torch, from where the package came: the index, or conda's channels."""
    distribution, python = module.distribution, facts.python
    if not (distribution and facts.torch):
        return None
    summary = f"Install the release of {distribution.name} that works with torch {facts.torch.version}."
    if distribution.installer == "conda" and facts.torch.conda_build and facts.host.conda:
        packages = (f"{distribution.name}!={distribution.version}", facts.torch.conda_build)
        return Fix(summary, CondaInstall(packages, facts.host.conda, python.conda_prefix, options=()))
    if distribution.from_index or distribution.installer == "conda":
        # The release that fits may have dropped a lesser package of the wheel, as torchaudio has dropped torio.
        main = distribution.name.lower().replace("-", "_")
        has_main = main in facts.packages.compiled and module.name not in facts.request.modules
        return Fix(summary, FindWheel(python.installer, distribution.name, main if has_main else module.package))
    return None


def run_on_moecore(package: str, torch: Version | None) -> tuple[Fix, ...]:
    """Programs for Tutel and FastMoE run unchanged on moecore's layer."""
    if package not in ("tutel", "tutel_custom_kernel", "fmoe", "fastmoe", "fmoe_cuda"):
        return ()
    summary = "Run the program unchanged on moecore, with `python -m moecore.compat` in place of `python`."
    return (Fix(summary),) if not torch or torch.release >= OLDEST_TORCH_FOR_MOECORE.release else ()


def after_an_edit(edit: str, rebuild: Fix) -> Fix:
    """A rebuild that helps only once a person has changed the sources."""
    return Fix(f"{edit} Then build it again.", *([ByHand(rebuild.command)] if rebuild.command else []))


def install_python_headers(facts: Facts) -> tuple[Fix, ...]:
    assert facts.python.version
    name = f"python{release(facts.python.version)}"
    if not any(folder.is_relative_to("/usr/include") for folder in facts.python.include_dirs):
        return Fix("Install this Python again, with its include folder."), _PYTHON_WITH_HEADERS
    if not facts.host.has_apt:
        return _PYTHON_WITH_HEADERS, Fix(f"Install the system's package of headers, such as {name}-devel.")
    with_root = Fix("Install them.", apt_install(f"lib{name}-dev", facts))
    folder = facts.home / "headers" / name
    show = PrependPath("CPATH", f"{folder}/usr/include/{name}:{folder}/usr/include")
    unpack = Fix("Unpack them without root.", FetchDebianPackage(f"lib{name}-dev", folder), show)
    return (with_root, unpack) if facts.host.user_id == 0 else (unpack, with_root)


@advises("python.headers-missing")
def _python_headers(values: Values) -> Iterator[Fix]:
    yield _PYTHON_WITH_HEADERS
    yield Fix("Install Python's headers. On Debian and Ubuntu:", apt_install(f"python{values.get('python', '3')}-dev"))
