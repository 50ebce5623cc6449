"""A source tree against this machine.

Only what a file that is certain to be compiled includes or uses can be an error. What a build script says is a
prediction, and so a warning.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from packaging.version import Version

from moedoctor.actions import ByHand, SetVariable
from moedoctor.catalog.features import FEATURES, TORCH_HEADER
from moedoctor.facts import Facts
from moedoctor.findings import Finding, Fix, Severity, first_few
from moedoctor.probes.project.needs import Use
from moedoctor.probes.project.survey import Project, home_of
from moedoctor.remedies.versions import switch_toolkit
from moedoctor.rules import arch, libraries
from moedoctor.rules.arch import UNDECIDED
from moedoctor.rules.installation import stale_build

_MAY_NOT_MATTER = "The build may leave that part out, or look in a folder that it works out when it runs."
_IN_CODE = re.compile(r".*\.(c|cc|cpp|cxx|cu|h|hpp|hxx|cuh|inl|inc):")
_FEATURES = {f"{feature.product} {feature.title}": feature for feature in FEATURES}


def choice_of_toolkit(facts: Facts) -> Iterator[Finding]:
    """What calls for another toolkit, and so comes before all that the present one lacks."""
    if facts.project and not facts.project.problem:
        yield from _fixed_paths(facts, facts.project)
        yield from _features(facts, facts.project)


def needs(facts: Facts) -> Iterator[Finding]:
    if not (project := facts.project):
        return
    if project.problem:
        fix = Fix("Name the folder that holds the project's setup.py, CMakeLists.txt or Makefile.")
        yield Finding("probe.failed", "error", "The project could not be read", (project.problem,), (fix,))
        return
    if project.needs.unread:
        yield Finding("probe.failed", "warning", "A part of the project could not be read", project.needs.unread[:3])
    if not project.needs.units and not project.needs.absent_units:
        yield Finding("probe.failed", "warning", f"No C, C++ or CUDA source was found in {project.root}")
    for rule in (_prerequisites, _absent_sources, _headers, _libraries, _flags, arch.project_targets, _isolation):
        yield from rule(facts, project)
    if project.old_build:
        yield from stale_build(facts, project.old_build)


def _severity(*uses: Use) -> Severity:
    return "error" if any(use.certain for use in uses) else "warning"


def _prerequisites(facts: Facts, project: Project) -> Iterator[Finding]:
    if not project.needs.requires_cuda:
        return
    if not facts.extension_tools.toolkit and not (
        facts.extension_tools.home and facts.extension_tools.home.is_explicit
    ):
        summary = "The project needs a CUDA toolkit, and torch finds none"
        is_outgrown = any(use.name.startswith("CUDA") for use, _ in _unmet_features(facts, project))
        fixes = (Fix("Change torch first, then install its CUDA."),) if is_outgrown else switch_toolkit(facts)
        yield Finding("toolkit.missing", "error", summary, fixes=fixes)


def _absent_sources(facts: Facts, project: Project) -> Iterator[Finding]:
    if uses := [use for use in project.needs.submodule_headers if not project.headers[use.name].path]:
        summary = "The project includes headers from a git submodule that was never fetched"
        fetch = ByHand.run("git", "-C", project.root, "submodule", "update", "--init", "--recursive")
        fix = Fix("Fetch it. A downloaded archive has no submodules: clone the project instead.", fetch)
        yield Finding("build.source-missing", _severity(*uses), summary, _places(uses), (fix,))
    elif absent := list(project.needs.absent_units):
        fix = Fix("Clone the project with its submodules: this copy, or the archive that it came from, is not whole.")
        yield Finding(
            "build.source-missing", "warning", "setup.py lists sources that are not there", _places(absent), (fix,)
        )


def _headers(facts: Facts, project: Project) -> Iterator[Finding]:
    absent = {name: found for name, found in project.headers.items() if not found.path}
    gone = [use for use in project.needs.torch_headers if use.name in absent]
    # A torch without CUDA lacks some headers for that reason alone.
    gone = [use for use in gone if facts.torch_has_cuda or not re.search("(?i)cuda|nccl|cudnn", use.name)]
    if gone:
        summary = f"The project includes headers that torch {facts.torch and facts.torch.version} does not have"
        fix = Fix("Use a release of the project that is written for this torch, or the torch that it was written for.")
        yield Finding("torch.api-removed", _severity(*gone), summary, _places(gone), (fix,))
    if not libraries.toolkit_is_settled(facts):
        return
    unmet = {use.where for use, _ in _unmet_features(facts, project)}
    uses = [use for use in project.needs.cuda_headers if use.name in absent and not TORCH_HEADER.fullmatch(use.name)]
    uses = [use for use in uses if f"{use.where}, {use.name}" not in unmet]
    for certain in (True, False):
        places = {use.name: use.where for use in uses if use.certain == certain}
        wanted = {name: absent[name] for name in places}
        notes = () if certain else (_MAY_NOT_MATTER,)
        yield from libraries.missing_headers(facts, wanted, "error" if certain else "warning", places, *notes)


def _unmet_features(facts: Facts, project: Project) -> Iterator[tuple[Use, Version]]:
    toolkit, nccl = facts.extension_tools.toolkit, facts.runtime.nccl_header or facts.runtime.nccl
    versions = {
        # With no toolkit yet, the one to install is torch's.
        "CUDA": toolkit.version if toolkit else facts.torch and facts.torch.cuda,
        "NCCL": nccl and nccl.version,
        "torch": facts.torch and facts.torch.version,
    }
    for use in project.needs.features:
        feature = _FEATURES[use.name]
        if isinstance(version := versions[feature.product], Version):
            too_old = feature.since and version.release[:2] < Version(feature.since).release
            if too_old or (feature.removed and version.release[:2] >= Version(feature.removed).release):
                yield use, version


def _features(facts: Facts, project: Project) -> Iterator[Finding]:
    for use, version in _unmet_features(facts, project):
        feature = _FEATURES[use.name]
        product, evidence = feature.product, (use.where,)
        if feature.since:
            summary = f"The project uses {feature.title}, which needs {product} {feature.since}, and this is {version}"
            fixes = [Fix(f"Use {product} {feature.since} or later, with a torch built for it.")]
            if product == "CUDA" and facts.torch and facts.torch.cuda and facts.torch.cuda >= Version(feature.since):
                fixes[:0] = switch_toolkit(facts)
            yield Finding(
                "toolkit.too-old" if product == "CUDA" else "nccl.version",
                _severity(use),
                summary,
                evidence,
                tuple(fixes),
            )
        else:
            summary = (
                f"The project uses {feature.title}, which {product} {feature.removed} removed, and this is {version}"
            )
            fix = Fix(f"Use a newer release of the project, or {product} before {feature.removed}.")
            edits = (Fix(f"Use {feature.instead} there."),) if feature.instead else ()
            finding_id = "toolkit.too-new" if product == "CUDA" else "torch.api-removed"
            yield Finding(finding_id, _severity(use), summary, evidence, (*edits, fix))


def _libraries(facts: Facts, project: Project) -> Iterator[Finding]:
    for use in project.needs.libraries:
        found, is_cudas = project.libraries[use.name], re.match("cu|nv|nccl", use.name)
        # Any other library below a condition is one that the build looks for first.
        if not found.path and (libraries.toolkit_is_settled(facts) if is_cudas else use.certain):
            why = f"{use.where} asks for it. {_MAY_NOT_MATTER}"
            yield libraries.missing_library(facts, use.name, found, "warning", why)


def _flags(facts: Facts, project: Project) -> Iterator[Finding]:
    torch, abi, standards = facts.torch, facts.torch_cxx11_abi, project.needs.standards
    oldest = torch.cpp_extension.oldest_standard if torch and torch.cpp_extension else None
    too_old = [use for use in standards if oldest and int(use.name) < oldest]
    # A script that chooses between standards is taken to choose well.
    if too_old and (any(use.certain for use in too_old) or len(too_old) == len(standards)):
        summary = f"The project asks for C++{too_old[0].name}, and torch's headers need C++{oldest}"
        fix = Fix(f"Remove that flag, so that torch chooses, or make it -std=c++{oldest}.")
        evidence = tuple(f"-std=c++{use.name} at {use.where}" for use in too_old[:8])
        evidence += () if any(use.certain for use in too_old) else (UNDECIDED,)
        yield Finding("compiler.cxx-standard", "warning", summary, evidence, (fix,))
    flags = project.needs.abi_flags
    for use in flags:
        if abi is not None and int(use.name) != abi and (use.certain or len(flags) == 1):
            summary = f"The project sets _GLIBCXX_USE_CXX11_ABI={use.name}, and torch was built with {abi:d}"
            yield Finding("abi.cxx11-mismatch", "warning", summary, (use.where,), (Fix("Remove that flag."),))


def _fixed_paths(facts: Facts, project: Project) -> Iterator[Finding]:
    if not (toolkit := facts.extension_tools.toolkit):
        return
    for home, fixed in project.fixed_homes.items():
        if fixed.target == toolkit.root:
            continue
        uses = [use for use in project.needs.cuda_paths if home_of(use.name) == home]
        state = f"CUDA {fixed.version}" if fixed.version else "not a toolkit" if fixed.target else "absent"
        summary = f"The project hard-codes {home}, which is {state}, while torch builds with {toolkit.root}"
        fixes = [Fix(f"Change those lines to {toolkit.root}, or take a release of the project that reads CUDA_HOME.")]
        if fixed.version and facts.torch and facts.torch.cuda and fixed.version.major == facts.torch.cuda.major:
            fixes.insert(0, Fix("Build with that toolkit throughout.", SetVariable("CUDA_HOME", home)))
        # A compiler ignores a -I or -L folder that is absent. Code that runs nvcc or NVRTC cannot.
        in_code = [use for use in uses if _IN_CODE.match(use.where)]
        mixes = fixed.version and toolkit.version and fixed.version.major != toolkit.version.major
        matters = fixed.target or in_code or any("/bin" in use.name for use in uses)
        severity = _severity(*in_code) if mixes or not fixed.version else "warning"
        recorded = [f"The module would need {name}, from there." for name in fixed.foreign_libraries]
        effect = Finding("toolkit.headers-missing", "error", "What it compiles finds neither nvcc nor CUDA's headers")
        consequences = (effect,) if severity == "error" and not fixed.version else ()
        evidence = (*_places(uses), *recorded)
        yield Finding(
            "toolkit.bad-home", severity if matters else "info", summary, evidence, tuple(fixes), consequences
        )


def _isolation(facts: Facts, project: Project) -> Iterator[Finding]:
    if project.setup_imports_torch or (project.builds_with_own_torch and project.needs.torch_headers):
        state = "fetches a torch of its own" if project.builds_with_own_torch else "has no torch"
        summary = f"The build needs torch, and pip's isolated build {state}"
        fix = Fix(
            "Build against this environment's torch.",
            ByHand.run(*facts.python.installer.words("install", "--no-build-isolation", str(project.root))),
        )
        yield Finding("build.isolation", "warning", summary, fixes=(fix,))


def _places(uses: list[Use]) -> tuple[str, ...]:
    more = (f"and {first_few([use.name for use in uses[4:]])}",) if uses[4:] else ()
    return (*(f"{use.name} at {use.where}" for use in uses[:4]), *more)
