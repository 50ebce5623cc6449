"""A package or extension: is it there, may it be read, and does its compiled half load?"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from moedoctor.actions import ByHand, Examine
from moedoctor.catalog.packages import KNOWN_PACKAGES, compiled_names, package_of
from moedoctor.facts import Facts
from moedoctor.findings import Finding, Fix, first_few
from moedoctor.probes.binaries.binary import Binary
from moedoctor.probes.binaries.module import Module
from moedoctor.remedies.packages import after_an_edit, install, install_by_import_name, rebuild_fix, run_on_moecore
from moedoctor.rules.binary import DRIVER_LIBRARIES, gpu_fit, lacks_only_foreign_libraries, load_faults, run_faults
from moedoctor.rules.driver import nvrtc_is_ahead
from moedoctor.rules.import_errors import (
    displaced_by_torch,
    foreseen_failure,
    import_failure,
    is_own_compiled,
    load_failure,
)
from moedoctor.rules.packages import other_cudas_only, requirements_of

_VARIANT_MARKS = re.compile(r"[0-9]+|[-_.]?(cuda|cpu|rocm|xpu|hpu|nocublaslt|avx|sm|(cu|gfx|torch|pt)(?=[0-9]))")


def modules(facts: Facts) -> Iterator[Finding]:
    """Report on every examined package. A wheel that holds several packages is blamed only once."""
    reported: set[tuple[object, str]] = set()
    for module in facts.modules:
        is_named = module.name in facts.request.modules
        wheel = module.distribution.name if module.distribution and not is_named else module.name
        findings = [each for each in findings_for(facts, module) if (wheel, each.id) not in reported]
        reported |= {(wheel, each.id) for each in findings}
        yield from findings


def findings_for(facts: Facts, module: Module) -> list[Finding]:
    if not (module.copies or module.other_python) or module.is_empty:
        return [_absent(facts, module)]
    if module.imported and facts.torch_import and module.imported.error == (facts.torch_import.error or ""):
        return []  # It merely imports a torch that has its own finding.
    if module.unreadable:
        return [_unreadable(module)]
    rebuild = rebuild_fix(facts, module)
    of_files = [*_not_built(facts, module, rebuild), *_compiled_files(facts, module, rebuild)]
    found = _with_declared_needs(facts, module, of_files, rebuild)
    if failure := import_failure(facts, module, rebuild):
        cause = next((each for each in found if each.severity == "error"), None)
        # An import that stops at an absent dependency may never have reached a compiled file.
        stopped_early = failure.id == "python.dependency-missing" and module.imported and not module.imported.failures
        if cause and failure.summary == cause.summary:
            found[found.index(cause)] = failure
        elif cause and stopped_early and cause.id != "extension.not-built":
            found.insert(0, failure)
        elif cause and failure.id != "probe.failed":
            found[found.index(cause)] = replace(cause, consequences=(*cause.consequences, failure))
        else:
            found.append(failure)
    found += [*_import_order(module), *_degraded(facts, module, rebuild)]
    elsewhere = run_on_moecore(module.package, facts.setup.torch)
    return [replace(each, fixes=each.fixes + elsewhere) if each.severity == "error" else each for each in found]


def _with_declared_needs(facts: Facts, module: Module, of_files: list[Finding], rebuild: Fix) -> list[Finding]:
    """Join what the package's files show to what its metadata says, so that a wrong wheel is one finding."""
    declared = [*requirements_of(facts, module, rebuild)]
    mismatches = [each for each in (*of_files, *declared) if each.id == "abi.torch-mismatch"]
    if any(each in declared for each in mismatches):
        first, last = mismatches[0], mismatches[-1]
        severity = "error" if first.severity == "error" and module.asked else last.severity
        summary = last.summary if first.fixes == last.fixes else first.summary
        evidence = tuple(dict.fromkeys((*first.evidence, *last.evidence)))
        return [replace(first, severity=severity, summary=summary, evidence=evidence)]
    if not (module.asked or module.package in KNOWN_PACKAGES):
        of_files = [*_without_an_import(facts, module, of_files)]
    return [*declared, *other_cudas_only(facts, module, rebuild), *of_files]


def _without_an_import(facts: Facts, module: Module, findings: list[Finding]) -> Iterator[Finding]:
    """What is certain of a package that was only found installed.

    Large wheels carry plug-ins for other GPUs and for libraries that few users have, and find some libraries
    themselves. So a file's fault is an error only where the package cannot be doing without that file.
    """
    faulty = [each for each in module.binaries if each.undefined_torch or not all(one.path for one in each.libraries)]
    of_torch = [each for each in module.binaries if each.links_torch]
    is_prebuilt = module.distribution is not None and module.distribution.prebuilt
    has_one_per_torch = all(re.search("torch_?[0-9]", each.path.name) for each in of_torch)
    has_a_sound_one = any(each not in faulty for each in of_torch)
    may_survive = (module.guards_its_loading and is_prebuilt) or has_one_per_torch or has_a_sound_one
    for finding in findings:
        is_off_path = any(name in finding.summary for name in module.off_path_libraries)
        of_other_cuda = re.search(r"lib(cudart|nvrtc|cublas)\w*\.so", finding.summary) and not is_off_path
        if finding.id.startswith(("abi.", "build.damaged", "torch.", "fs.")) or of_other_cuda:
            is_certain = not may_survive or not (is_prebuilt or of_other_cuda)
            yield finding if is_certain else replace(finding, severity="warning")
        elif not (may_survive or is_off_path or any(name in finding.summary for name in DRIVER_LIBRARIES)):
            is_foreign = finding.id == "loader.library-missing" and is_prebuilt
            yield replace(finding, severity="warning") if is_foreign or finding.id.startswith("arch.") else finding


def _absent(facts: Facts, module: Module) -> Finding:
    name, python = module.package, facts.python
    evidence = tuple(f"{path} is not on its import path." for path in module.elsewhere[:3])
    if module.is_empty:
        evidence = (f"{module.copies[0].copy.path} is an empty folder, which imports as an empty package.",)
    fix = install_by_import_name(facts, name)
    summary = f"{name} is not installed for {python.executable}"
    if module.lost_source:
        summary = f"{name} is an editable install of {module.lost_source}, which is gone"
        fix = Fix("Move the folder back, or install it again from its new place, with --editable.")
    if known := package_of(name):
        fix = Fix(f"It is the compiled part of {known.title}. Build that with its CUDA extensions switched on.")
    return Finding("extension.not-built" if known else "python.dependency-missing", "error", summary, evidence, (fix,))


def _unreadable(module: Module) -> Finding:
    owner = module.copies[0].owner if module.copies else None
    evidence = (first_few(list(map(str, module.unreadable))), f"The package belongs to {owner}.")
    paths = [
        *(each.copy.path for each in module.copies[:1]),
        *(each.path for each in module.binaries if not each.readable),
    ]
    fix = Fix("As its owner, let others read it.", ByHand.run("chmod", "-R", "a+rX", *dict.fromkeys(paths)))
    return Finding("fs.permission", "error", f"This user may not read all of {module.package}", evidence, (fix,))


def _not_built(facts: Facts, module: Module, rebuild: Fix) -> Iterator[Finding]:
    python, attempt = facts.python, module.imported
    known = KNOWN_PACKAGES.get(module.name)
    # A release with no entry, such as flash-attn 4, has no compiled part.
    compiled = compiled_names(module.name) if known and (known.compiled or module.has_entry or not known.entry) else ()
    sought = dict(attempt.not_found) if attempt else {}
    needed = attempt.missing_module if attempt else None
    if module.other_python:
        # A package that imports without them may carry files for many Pythons on purpose.
        stems = {path.name.partition(".")[0] for path in module.other_python}
        is_missed = any(name.rpartition(".")[2] in stems for name in (*sought, *compiled, module.name))
        has_others = any(binary.is_extension for binary in module.binaries)
        matters = not module.copies or is_missed or (not has_others and (not attempt or attempt.error))
        summary = f"{module.package} is compiled for another Python than {python.version}"
        evidence = (first_few([str(path) for path in module.other_python]),)
        yield Finding("extension.not-built", "error" if matters else "warning", summary, evidence, (rebuild,))
    elif known and compiled and not any(map(python.copies.get, compiled)) and not module.binaries:
        copy = module.copies[0].copy
        state = "a checkout" if copy.source == "working directory" else "installed"
        summary = f"{known.title} is {state} without its compiled module, {compiled[0]}"
        # On ROCm, flash-attn can run on Triton alone.
        is_needed = known.compiled or (module.has_entry and not (facts.torch and facts.torch.hip))
        evidence = (f"It is at {copy.path}." + ("" if is_needed else " Only its Python parts work."),)
        yield Finding("extension.not-built", "error" if is_needed else "warning", summary, evidence, (rebuild,))
    elif any(binary.problem for binary in module.binaries):
        return  # A dead link counts as absent to Python, and has a finding of its own.
    elif attempt and attempt.error:
        candidates = [name for name in (needed, *reversed(sought)) if name and is_own_compiled(module, name)]
        for name in [each for each in candidates if each == needed or each.rpartition(".")[2] in attempt.error][:1]:
            summary = f"{module.package} is installed without its compiled module, {name}"
            yield Finding("extension.not-built", "error", summary, fixes=(rebuild,))
    elif not module.binaries and not (known and not known.compiled):
        for name in [each for each in sought if is_own_compiled(module, each)][:1]:
            summary = f"{module.package} imports without its compiled module, {name}"
            evidence = (f"The error is caught at {sought[name]}.",)
            yield Finding("extension.not-built", "warning", summary, evidence, (rebuild,))


def _compiled_files(facts: Facts, module: Module, rebuild: Fix) -> Iterator[Finding]:
    """Report each kind of fault in a package's files once. What the import showed outranks what they suggest."""
    attempt = module.imported
    loaded = set(attempt.loaded if attempt else ())
    failed = {each.path: each for each in (attempt.failures if attempt else ())}
    fixes = {binary.path: _fix_for_its_owner(facts, module, binary) or rebuild for binary in module.binaries}
    faults: dict[Path, list[Finding]] = {}
    for binary in module.binaries:
        if binary.path not in failed:
            libraries = tuple(each for each in binary.libraries if each.name not in module.self_loaded)
            binary = replace(binary, libraries=libraries)
        its = () if binary.path in loaded else load_faults(facts, binary, fixes[binary.path], module.off_path_libraries)
        faults[binary.path] = [_with_its_origin(facts, module, each) for each in its]
        faults[binary.path] = faults[binary.path] or [*foreseen_failure(facts, module, binary, fixes[binary.path])]
    sound = [binary for binary in module.binaries if not faults[binary.path] and binary.path not in failed]
    found: dict[tuple[str, str], list[Finding]] = {}
    in_use = []
    for binary in sorted(module.binaries, key=lambda each: each.path not in failed):
        failure, fix = failed.get(binary.path), fixes[binary.path]
        if _is_alternative(binary, sound, loaded) or not (
            failure or binary.path in loaded or _is_needed(binary, sound)
        ):
            continue
        in_use.append(binary)
        own = [*faults[binary.path], *run_faults(facts, binary, fix)]
        only_ahead_of_torch = attempt and binary.path in attempt.before_torch
        if failure and not faults[binary.path]:
            explain = displaced_by_torch if only_ahead_of_torch else load_failure
            own.insert(0, explain(facts, binary, failure, fix))
        if failure and only_ahead_of_torch:
            order = "It loads only when it is imported ahead of torch, whose libraries otherwise replace its own."
            own[0] = replace(own[0], evidence=(*own[0].evidence, order))
        if failure and attempt and failure.error != attempt.error:
            verb = "reports another error in place of this one" if attempt.error else "hides this error"
            hidden = f"{module.package} {verb} at {failure.asked_by}: {failure.error}"
            own[0] = replace(own[0], evidence=(*own[0].evidence, hidden))
        # The import does without it, as without an optional back end for sox or FFmpeg.
        stopped_it = failure and attempt and (attempt.error or not loaded)
        has_a_core = any(each.links_torch or each.path in loaded for each in sound)
        is_optional = has_a_core and not stopped_it and lacks_only_foreign_libraries(binary, module.self_loaded)
        for finding in own:
            if is_optional and finding.id == "loader.library-missing":
                finding = replace(finding, severity="warning")
            if not module.asked and any(name in finding.summary for name in DRIVER_LIBRARIES) and not facts.driver.cuda:
                finding = replace(finding, severity="warning")  # As on a login node.
            # Builds for several releases of one library differ only in numbers.
            kind = re.sub("[0-9]+", "", finding.summary.replace(binary.path.name, ""))
            found.setdefault((finding.id, kind), []).append(_with_its_package(module, binary, finding))
    for first, *others in found.values():
        more = (f"{len(others)} more of its files have such a fault.",) if others else ()
        yield replace(first, evidence=(*first.evidence, *more))
    yield from gpu_fit(facts, module.name, in_use, rebuild)
    for binary in [each for each in in_use if each.loads_nvrtc_ptx][:1]:
        yield from nvrtc_is_ahead(facts, module.nvrtc, f"{module.name} asks it for PTX only", "error", binary.libraries)


def _is_alternative(binary: Binary, sound: list[Binary], loaded: set[Path]) -> bool:
    """Return whether this is an unused variant, such as libx_cuda118.so beside a libx_cuda124.so that works."""
    family = _VARIANT_MARKS.sub("", binary.path.name)
    kin = [each for each in sound if each is not binary and _VARIANT_MARKS.sub("", each.path.name) == family]
    return binary.path not in loaded and (
        any(each.path in loaded for each in kin) or (bool(kin) and binary not in sound)
    )


def _is_needed(binary: Binary, sound: list[Binary]) -> bool:
    """Return whether a file that no import touched matters. Large packages carry plug-ins that few users need."""
    uses_gpu = binary.gpu_code or binary.cuda_libraries
    uses_torch = binary.links_torch or binary.undefined_torch
    return bool(uses_torch or binary.problem or not sound or binary in sound or (binary.is_extension and uses_gpu))


def _import_order(module: Module) -> Iterator[Finding]:
    if module.imported and (failure := module.imported.without_torch):
        # Every bare extension is like this. A package is expected to see to it.
        is_bare = failure.path.name.partition(".")[0] == module.name
        summary = f"{module.name} loads only once torch is imported"
        fix = Fix("Put `import torch` first.")
        yield Finding("loader.torch-not-imported", "info" if is_bare else "error", summary, (failure.error,), (fix,))


def _degraded(facts: Facts, module: Module, rebuild: Fix) -> Iterator[Finding]:
    for known in KNOWN_PACKAGES.values():
        for binary in module.binaries if known.gpu_library and facts.torch_has_cuda else ():
            names = " ".join(library.name for library in binary.libraries if library.needed_by == binary.path)
            if binary.path.name.partition(".")[0] == known.compiled and names and str(known.gpu_library) not in names:
                summary = f"{known.title} was built without CUDA"
                evidence = (
                    f"{binary.path} does not need {known.gpu_library}.",
                    "Its build hides a failure in this way.",
                )
                summary_of_fix = "Check its sources with --project, then build it again and read the first error."
                fix = Fix(summary_of_fix, *rebuild.actions)
                yield Finding(
                    "extension.degraded", "error" if facts.driver.gpus else "warning", summary, evidence, (fix,)
                )


def _with_its_package(module: Module, binary: Binary, finding: Finding) -> Finding:
    """Many packages have a _C.so, so a report on all of them must say whose it is."""
    is_inside = module.copies and module.copies[0].copy.path in binary.path.parents
    if is_inside and module.package not in finding.summary and finding.summary.startswith(binary.path.name):
        return replace(finding, summary=f"{module.package}'s {finding.summary}")
    return finding


def _with_its_origin(facts: Facts, module: Module, finding: Finding) -> Finding:
    """Add what the package's metadata and sources tell about a file's fault."""
    if not (distribution := module.distribution):
        return finding
    release = f"{distribution.name}=={distribution.version}"
    if finding.id == "build.damaged" and (distribution.wheel or distribution.from_index):
        again = install(facts, str(distribution.wheel or release), again=True)
        return replace(finding, fixes=(Fix("Install the same release again.", again),))
    wrong = [use for use in module.abi_flags if int(use.name) != facts.torch_cxx11_abi]
    if finding.id == "abi.cxx11-mismatch" and wrong:
        edit = f"Remove that flag from {distribution.source}/{wrong[0].where}."
        return replace(finding, fixes=(after_an_edit(edit, finding.fixes[0]),))
    return finding


def _fix_for_its_owner(facts: Facts, module: Module, binary: Binary) -> Fix | None:
    """If the file belongs to another package that this one imports, point to that package."""
    if not module.copies or binary.path.is_relative_to(module.copies[0].copy.path):
        return None
    sites = [site for site in facts.python.sys_path if binary.path.parent.is_relative_to(site)]
    parts = binary.path.relative_to(max(sites, key=lambda site: len(site.parts))).parts if sites else ()
    if len(parts) < 2 or not parts[0].isidentifier() or parts[0] == module.package:
        return None
    summary = f"The file belongs to {parts[0]}, which {module.package} imports. This tells how to mend that:"
    return Fix(summary, Examine(str(facts.python.executable), parts[0]))
