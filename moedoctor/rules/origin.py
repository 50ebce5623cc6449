"""What follows from where a package came from: how to build or install it again."""

from __future__ import annotations

import shlex
from dataclasses import replace

from moedoctor.facts import Facts
from moedoctor.findings import Finding, Fix
from moedoctor.fixes import REBUILD_FLAGS
from moedoctor.probes.binaries.binary import Binary
from moedoctor.probes.binaries.module import Module
from moedoctor.rules.fixes import check_again, pip


def rebuild_fix(facts: Facts, module: Module) -> Fix:
    distribution = module.copies[0].distribution if module.copies else None
    install = ("install", *REBUILD_FLAGS)
    summary = f"Build {module.package} again in this environment, from a clean build folder."
    if distribution and distribution.source:
        clean = shlex.join(["rm", "-rf", str(distribution.source / "build")])
        source = [*(["--editable"] if distribution.editable else []), str(distribution.source)]
        return Fix(summary, f"{clean} && {pip(facts, *install, *source)}")
    if distribution and distribution.prebuilt:
        summary = f"Install the release of {distribution.name} that is made for this environment."
    if not (distribution and distribution.from_index):
        return Fix(summary)  # The index may hold a stranger's package of this name.
    if distribution.prebuilt:
        return Fix(f"{summary} This takes the newest.", pip(facts, *install, distribution.name))
    return Fix(summary, pip(facts, *install, f"{distribution.name}=={distribution.version}"))


def with_its_origin(facts: Facts, module: Module, finding: Finding) -> Finding:
    """Add what the package's metadata and sources tell about a file's fault."""
    if not (distribution := module.copies[0].distribution if module.copies else None):
        return finding
    release = f"{distribution.name}=={distribution.version}"
    if finding.id == "build.damaged" and (distribution.wheel or distribution.from_index):
        again = pip(facts, "install", *REBUILD_FLAGS, str(distribution.wheel or release))
        return replace(finding, fixes=(Fix("Install the same release again.", again),))
    if finding.id == "abi.torch-mismatch" and distribution.torch_pin:
        finding = replace(finding, evidence=(*finding.evidence, f"{release} asks for torch {distribution.torch_pin}."))
    wrong = [use for use in module.abi_flags if int(use.name) != facts.torch_cxx11_abi]
    if finding.id == "abi.cxx11-mismatch" and wrong:
        summary = f"Remove that flag from {distribution.source}/{wrong[0].where}. Then build it again."
        return replace(finding, fixes=(replace(finding.fixes[0], summary=summary),))
    return finding


def fix_for_its_owner(facts: Facts, module: Module, binary: Binary) -> Fix | None:
    """For a file of another package, which the import reached. Building this one again would not help."""
    sites = [site for site in facts.python.sys_path if binary.path.parent.is_relative_to(site)]
    parts = binary.path.relative_to(max(sites, key=lambda site: len(site.parts))).parts if sites else ()
    if len(parts) < 2 or not parts[0].isidentifier() or parts[0] == module.package or not module.copies:
        return None
    if binary.path.is_relative_to(module.copies[0].copy.path):
        return None
    summary = f"The file belongs to {parts[0]}, which {module.package} imports. Build that again; this tells how:"
    return Fix(summary, check_again(facts, "--module", parts[0]))
