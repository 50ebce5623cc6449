"""The headers and libraries around the toolkit: the CUDA runtime, the maths libraries, NCCL and Python's own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from moedoctor.actions import PrependPath
from moedoctor.facts import Facts
from moedoctor.findings import Finding, Fix, Severity, first_few
from moedoctor.probes.machine.search_paths import TORCH_CUDA_HEADERS, Found
from moedoctor.remedies.libraries import unload
from moedoctor.remedies.packages import install_python_headers
from moedoctor.remedies.shell import link_into_store
from moedoctor.remedies.toolkit import add_parts
from moedoctor.rules import toolkit


def toolkit_is_settled(facts: Facts) -> bool:
    """Return whether torch takes a sound toolkit of the right version. Until then, what it lacks is not reported."""
    faults = (each for rule in (toolkit.home, toolkit.parts, toolkit.against_torch) for each in rule(facts))
    return facts.extension_tools.toolkit is not None and not any(each.severity == "error" for each in faults)


def usual_needs(facts: Facts) -> Iterator[Finding]:
    """Report the headers and libraries that most extensions need. A project is judged by its own needs instead."""
    if not (facts.torch_has_cuda and toolkit_is_settled(facts)):
        return
    runtime = facts.runtime
    if runtime.libcudart and not runtime.libcudart.path:
        yield missing_library(facts, "cudart", runtime.libcudart, "error", "torch links every CUDA extension to it.")
    if not facts.project:
        absent = {name: found for name, found in runtime.headers.items() if not found.path}
        maths = {name: absent[name] for name in TORCH_CUDA_HEADERS if name in absent}
        yield from missing_headers(facts, maths, "warning", {}, "Most extensions include them through torch's headers.")
        nccl = {name: absent[name] for name in ("nccl.h",) if name in absent}
        yield from missing_headers(facts, nccl, "info", {}, "Only extensions that call NCCL themselves need it.")


def missing_headers(
    facts: Facts, absent: Mapping[str, Found], severity: Severity, places: Mapping[str, str], *notes: str
) -> Iterator[Finding]:
    for finding_id, is_nccl in (("toolkit.headers-missing", False), ("nccl.headers-missing", True)):
        if not (names := [name for name in absent if (name == "nccl.h") == is_nccl]):
            continue
        off_path_copies = {name: off_path for name in names if (off_path := absent[name].off_path)}
        folders = dict.fromkeys(off_path.parents[name.count("/")] for name, off_path in off_path_copies.items())
        show = [PrependPath("CPATH", ":".join(map(str, folders)))] if folders else []
        fix = Fix("Show the compiler the copies that are installed.", *show)
        if lacking := [name for name in names if name not in off_path_copies]:
            what = "NCCL's development package" if is_nccl else f"the toolkit's packages that have {first_few(lacking)}"
            install = f"Install {what}, for the same CUDA version."
            if action := add_parts(facts, names):
                fix = Fix(install, action)
            else:
                fix = Fix(f"{install} Then show the compiler the rest.", *show) if show else Fix(install)
        evidence = (*(f"{name} is included at {places[name]}." for name in names[:4] if name in places), *notes)
        yield Finding(finding_id, severity, f"A build would not find {first_few(names)}", evidence, (fix,))


def missing_library(facts: Facts, name: str, found: Found, severity: Severity, why: str) -> Finding:
    summary, evidence, off_path = f"The linker would not find -l{name}", [why], found.off_path
    if off_path is None and (action := add_parts(facts, [name])):
        fix = Fix("Add it to the toolkit.", action)
    elif off_path is None and name == "cuda":
        fix = Fix("Install the toolkit's stub (cuda-driver-dev), and add its stubs folder to LIBRARY_PATH only.")
    elif off_path is None:
        fix = Fix(f"Install the development package that has lib{name}.so, or add its folder to LIBRARY_PATH.")
    elif off_path.suffix in (".so", ".a"):
        fix = Fix(f"Show the linker {off_path}.", PrependPath("LIBRARY_PATH", off_path.parent))
    else:
        evidence.append(f"{off_path} is there, but the linker looks only for lib{name}.so.")
        # The name without a version is for the linker alone. What it links still records the true SONAME.
        actions = link_into_store(facts, off_path, f"lib{name}.so", "LIBRARY_PATH")
        fix = Fix("Give it that name in a folder of your own.", *actions)
    return Finding("link.library-missing", severity, summary, tuple(evidence), (fix,))


def nccl_versions(facts: Facts) -> Iterator[Finding]:
    loaded, bundled, header = facts.runtime.nccl, facts.runtime.bundled_nccl, facts.runtime.nccl_header
    if not (loaded and loaded.version):
        return
    if bundled and bundled.version and loaded.version.release[:2] < bundled.version.release[:2]:
        summary = f"torch is installed with NCCL {bundled.version}, and {loaded.version} loads in its place"
        fixes = tuple(fix for each in facts.runtime.displaced if "nccl" in each.name for fix in unload(facts, each))
        yield Finding("nccl.version", "warning", summary, (f"{loaded.path}, through {loaded.found_by}",), fixes)
    elif header and header.version and header.version.release[:2] > loaded.version.release[:2]:
        summary = f"Builds include nccl.h {header.version}, and torch loads NCCL {loaded.version}"
        evidence = (f"The header is {header.path}.", "An extension that calls a newer function fails at import.")
        include = loaded.path.parent.parent / "include"
        fix = Fix("Build against torch's NCCL.", *([PrependPath("CPATH", include)] if bundled else []))
        yield Finding("nccl.version", "warning", summary, evidence, (fix,))


def displaced(facts: Facts) -> Iterator[Finding]:
    if facts.torch_import and facts.torch_import.works_without:
        return  # torch's own rule names them as the cause of that.
    if others := [library for library in facts.runtime.displaced if "nccl" not in library.name]:
        summary = f"{others[0].found_by} replaces torch's own {first_few([library.name for library in others])}"
        yield Finding("loader.wrong-library", "warning", summary, (str(others[0].path),), unload(facts, others[0]))


def python_headers(facts: Facts) -> Iterator[Finding]:
    found, python = facts.runtime.headers.get("Python.h"), facts.python
    if found and not found.path and python.version:
        severity: Severity = "error" if facts.project or facts.extension_tools.toolkit else "warning"
        evidence = (f"It is not in {first_few(list(dict.fromkeys(map(str, python.include_dirs))))}.",)
        fixes = install_python_headers(facts)
        yield Finding(
            "python.headers-missing", severity, "Python.h is not found, so no extension compiles", evidence, fixes
        )
