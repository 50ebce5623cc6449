"""What installed packages declare about each other, against what is installed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from moedoctor.facts import Facts
from moedoctor.findings import Finding, Fix, Severity
from moedoctor.probes.binaries.inventory import Unmet
from moedoctor.probes.binaries.module import Module
from moedoctor.remedies.packages import install, matching_release

_LACKING_MODULE = re.compile(r"(?:import name '\w+' from|module|No module named) '(\w+)")
_CUDA_VARIANT = re.compile(r"[-_.]?cu(?:da)?(1[0-9])([0-9])?(?![0-9])")


def requirements_of(facts: Facts, module: Module, rebuild: Fix) -> Iterator[Finding]:
    """Report a package's unmet requirement on torch or, if that is met, those on other compiled packages."""
    owner = canonicalize_name(module.distribution.name) if module.distribution else None
    unmet = [each for each in facts.packages.unmet if each.owner == owner and each.installed and not each.is_optional]
    works = module.imported and not (module.imported.error or module.imported.failures)
    for each in [each for each in unmet if each.name == "torch"][:1]:
        torch = Version(str(each.installed))
        # torch keeps its C++ interface between the patches of one release.
        is_near = any(f"{torch.major}.{torch.minor}.{patch}" in SpecifierSet(each.specifier) for patch in range(10))
        severity: Severity = "warning" if works or is_near else "error"
        if any(binary.links_torch for binary in module.binaries) and not is_near:
            summary = f"{each.owner} {each.owner_version} is built for another torch than {torch}"
            yield Finding("abi.torch-mismatch", severity, summary, (declared(each),), (rebuild,))
        else:
            fix = matching_release(facts, module) or rebuild
            yield Finding("python.version-conflict", severity, _conflict(each), fixes=(fix,))
        return
    compiled = {facts.packages.providers.get(name) for name in facts.packages.compiled}
    for each in [each for each in unmet if each.name in compiled]:
        yield _version_conflict(facts, each, "warning" if works else "error")


def declared(unmet: Unmet) -> str:
    return f"{unmet.owner} {unmet.owner_version} asks for {unmet.name} {unmet.specifier.removeprefix('==')}."


def conflict_behind(facts: Facts, error: str, importers: Sequence[str]) -> Finding | None:
    """The unmet requirement that explains an import's error. `importers` are the modules that it passed through."""
    providers = facts.packages.providers
    owners = [providers.get(name.partition(".")[0]) for name in importers]
    lacking = [providers.get(name) for name in _LACKING_MODULE.findall(error)]
    # The package that lacks the name may be too old or too new for any other, or the error may arise inside it.
    suspects = [
        each
        for each in facts.packages.unmet
        if each.installed and each.name != "torch" and each.name in (*lacking, *owners)
        if each.owner in owners or (each.name in lacking and not each.is_optional and not any(owners))
    ]
    best = min(suspects, key=lambda each: (each.name not in lacking, each.is_optional), default=None)
    return _version_conflict(facts, best, "error") if best and (best.name in lacking or not best.is_optional) else None


def absent_requirements(facts: Facts, module: Module) -> list[str]:
    """What the package declares and does not have, as after an install with --no-deps."""
    owner = facts.packages.providers.get(module.package)
    absent = (each for each in facts.packages.unmet if each.owner == owner and not (each.installed or each.is_optional))
    return [each.name + each.specifier for each in absent if each.name != "torch"]


def other_cudas_only(facts: Facts, module: Module, rebuild: Fix) -> Iterator[Finding]:
    """Report a package that, like bitsandbytes, has a library for each of several CUDAs but not for torch's."""
    families: dict[str, list[re.Match[str] | None]] = {}
    for binary in module.binaries:
        name = binary.path.name
        families.setdefault(_CUDA_VARIANT.sub("", name), []).append(_CUDA_VARIANT.search(name))
    for marks in families.values():
        cudas = sorted({Version(f"{mark[1]}.{mark[2]}" if mark[2] else mark[1]) for mark in marks if mark})
        wanted = facts.torch.cuda if facts.torch else None
        if not (wanted and all(marks) and cudas[1:]) or {wanted, Version(str(wanted.major))} & set(cudas):
            continue
        has_its_major = any(each.major == wanted.major for each in cudas)
        summary = f"{module.package} has libraries for CUDA {cudas[0]} to {cudas[-1]}, and none for torch's {wanted}"
        yield Finding("loader.library-missing", "warning" if has_its_major else "error", summary, fixes=(rebuild,))
        return


def _conflict(unmet: Unmet) -> str:
    wanted = unmet.specifier.removeprefix("==")
    return f"{unmet.name} {unmet.installed} is installed, and {unmet.owner} {unmet.owner_version} needs {wanted}"


def _version_conflict(facts: Facts, unmet: Unmet, severity: Severity) -> Finding:
    fix = Fix(f"Install the {unmet.name} that {unmet.owner} asks for.", install(facts, unmet.name + unmet.specifier))
    return Finding("python.version-conflict", severity, _conflict(unmet), fixes=(fix,))
