"""Why one compiled file does not load, or would not run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from moedoctor.actions import PrependPath
from moedoctor.catalog.compatibility import ptx_isa
from moedoctor.facts import Facts
from moedoctor.findings import Finding, Fix, first_few
from moedoctor.probes.binaries.binary import TORCH_LIBRARY, Binary, Undefined, cuda_major
from moedoctor.probes.binaries.loader import Library
from moedoctor.remedies.gpu_code import arch_list, dotted
from moedoctor.remedies.libraries import install_software, newer_libstdcxx, unload
from moedoctor.remedies.versions import install_torch

DRIVER_LIBRARIES = ("libcuda.so.1", "libnvidia-ml.so.1")

_KNOWN_LIBRARY = re.compile(
    r"lib(cuda|cudart|nvrtc|cublas|cublasLt|cusparse|cusolver|curand|cufft|cudnn|nccl|nvidia-ml)\.|libpython"
)


def load_faults(facts: Facts, binary: Binary, rebuild: Fix, off_path_copies: Mapping[str, Path]) -> Iterator[Finding]:
    """Report why a file would not load. `off_path_copies` maps the names of missing libraries to copies elsewhere."""
    name = binary.path.name
    if binary.problem:
        if binary.readable:
            yield Finding("build.damaged", "error", f"{name} {binary.problem}", (str(binary.path),), (rebuild,))
        return
    if binary.processor != facts.host.processor:
        summary = f"{name} is built for {binary.processor}, and this machine is {facts.host.processor}"
        yield Finding("loader.wrong-library", "error", summary, (str(binary.path),), (rebuild,))
        return
    missing = [library for library in binary.libraries if not library.path]
    if torchs := [library for library in missing if TORCH_LIBRARY.fullmatch(library.name)]:
        yield _without_torch(facts, binary, torchs[0], rebuild)
        return
    of_torch = list(torch_symbols(facts, name, binary.undefined_torch, rebuild))
    if of_torch and of_torch[0].id == "abi.torch-mismatch":
        # That torch's string ABI and CUDA came with it.
        of_cuda = [each for each in missing if cuda_major(each.name)]
        follows = (*of_torch[1:], *_all_missing(facts, binary, of_cuda, rebuild, {}))
        of_torch = [replace(of_torch[0], consequences=follows)]
        missing = [each for each in missing if each not in of_cuda]
    yield from of_torch
    # Finding a library would not help a file that is built for another torch.
    yield from _all_missing(facts, binary, missing, rebuild, {} if of_torch else off_path_copies)
    for library in binary.libraries:
        if library.path and library.problem:
            summary = f"The {library.name} that the loader finds cannot be loaded"
            evidence = (library.problem, _chain(binary, library))
            yield Finding("loader.wrong-library", "error", summary, evidence, (*unload(facts, library), rebuild))
        elif library.lacks_versions:
            yield _too_old(facts, binary, library, rebuild)
    if binary.undefined_nccl:
        nccl = facts.runtime.nccl
        loaded = (f"The NCCL that loads is {nccl.version or 'of unknown version'}, {nccl.path}.",) if nccl else ()
        summary = f"{name} needs a newer NCCL than the one that loads"
        yield Finding(
            "nccl.version", "error", summary, (f"Undefined: {first_few(binary.undefined_nccl)}", *loaded), (rebuild,)
        )


def torch_symbols(facts: Facts, name: str, undefined: Sequence[Undefined], rebuild: Fix) -> Iterator[Finding]:
    """Report undefined symbols of torch: as the wrong string ABI if only strings differ, else as another torch."""
    abi, torch = facts.torch_cxx11_abi, facts.torch
    of_abi = [each for each in undefined if None not in (abi, each.cxx11_abi) and each.cxx11_abi != abi]
    if others := [each for each in undefined if each not in of_abi]:
        summary = f"{name} is built against another torch than {torch.version if torch else 'this one'}"
        yield Finding("abi.torch-mismatch", "error", summary, _symbols(others), (rebuild,))
    if of_abi:
        summary = f"{name} is built with _GLIBCXX_USE_CXX11_ABI={not abi:d}, and torch with {abi:d}"
        yield Finding("abi.cxx11-mismatch", "error", summary, _symbols(of_abi), (rebuild,))


def run_faults(facts: Facts, binary: Binary, rebuild: Fix) -> Iterator[Finding]:
    """Report faults that let a file load and make it fail later, such as a stub or a mix of CUDA versions."""
    name, torch = binary.path.name, facts.torch
    for library in binary.libraries:
        if library.is_stub or (library.path and library.name == "libcuda.so.1" and facts.driver.is_stub):
            summary = f"{name} loads a stub of {library.name}, which is only for linking"
            evidence = (f"{library.path}, through {library.found_by}",)
            yield Finding("loader.wrong-library", "error", summary, evidence, (*unload(facts, library), rebuild))
    majors = {major for major, _ in binary.cuda_libraries}
    evidence = (f"It needs {', '.join(soname for _, soname in binary.cuda_libraries)}.",)
    is_whole = all(library.path for library in binary.libraries if cuda_major(library.name))
    if len(majors) > 1:
        summary = f"{name} is linked to CUDA {' and '.join(map(str, sorted(majors)))} at once"
        cause = "Its build saw two toolkits, often through a hard-coded -L/usr/local/cuda."
        yield Finding("toolkit.inconsistent", "error", summary, (*evidence, cause), (rebuild,))
    elif majors and binary.links_torch and torch and torch.cuda and majors != {torch.cuda.major} and is_whole:
        summary = f"{name} is built with CUDA {min(majors)}, and torch with {torch.cuda}"
        yield Finding("toolkit.torch-mismatch", "warning", summary, evidence, (rebuild,))


def gpu_fit(facts: Facts, name: str, binaries: Sequence[Binary], rebuild: Fix) -> Iterator[Finding]:
    """Report each GPU that no file has code for. A package may keep a file for each kind, so one is enough."""
    codes = sorted({code for binary in binaries for code in binary.gpu_code})
    newest_ptx = ptx_isa(facts.driver.cuda) if facts.driver.cuda else None
    for sm in facts.target_sms if codes else ():
        fitting = [code for code in codes if code.runs_on(sm)]
        targets = arch_list(*map(dotted, facts.target_sms))
        summary = "Build it for this GPU." if rebuild.actions else "Set this, then build it again from clean sources."
        fix = rebuild if any(each.is_search for each in rebuild.actions) else Fix(summary, targets, *rebuild.actions)
        holds = f"It holds {', '.join(dict.fromkeys(map(str, codes)))}."
        if not fitting:
            yield Finding("arch.not-in-binary", "error", f"{name} has no code for sm_{sm}", (holds,), (fix,))
        elif newest_ptx and all(code.ptx_isa and code.ptx_isa > newest_ptx for code in fitting):
            summary = f"{name} has only PTX for sm_{sm}, and that PTX is too new for the driver"
            limit = f"The driver knows CUDA up to {facts.driver.cuda}."
            yield Finding("driver.too-old", "error", summary, (holds, limit), (fix,))


def _symbols(undefined: Sequence[Undefined]) -> tuple[str, ...]:
    more = (f"and {len(undefined) - 2} more",) if len(undefined) > 2 else ()
    return (*(f"Undefined: {each.readable[:300]}" for each in undefined[:2]), *more)


def _chain(binary: Binary, library: Library) -> str:
    names, needers = [library.name], {each.path: each for each in reversed(binary.libraries)}
    while library.needed_by != binary.path and library.needed_by in needers:
        library = needers.pop(library.needed_by)
        names.append(library.name)
    return " -> ".join([str(binary.path), *reversed(names)])


def _without_torch(facts: Facts, binary: Binary, library: Library, rebuild: Fix) -> Finding:
    name, torch, evidence = binary.path.name, facts.torch, (_chain(binary, library),)
    if not torch:
        summary = f"{name} needs torch, which is not installed"
        return Finding("torch.missing", "error", summary, evidence, install_torch(facts))
    if "cuda" in library.name and not torch.cuda:
        summary = f"{name} is built against a torch with CUDA, and torch {torch.version} has none"
        effect = Finding("loader.library-missing", "error", f"{library.name} is not found", evidence)
        return Finding("torch.cpu-only", "error", summary, (), (*install_torch(facts), rebuild), (effect,))
    summary = f"{name} is built against another torch: {torch.version} has no {library.name}"
    return Finding("abi.torch-mismatch", "error", summary, evidence, (rebuild,))


def lacks_only_foreign_libraries(binary: Binary, own: Sequence[str]) -> bool:
    missing = [each.name for each in binary.libraries if not each.path and each.name not in own]
    return not any(_KNOWN_LIBRARY.match(name) or TORCH_LIBRARY.fullmatch(name) for name in missing)


def _all_missing(
    facts: Facts, binary: Binary, missing: Sequence[Library], rebuild: Fix, off_path_copies: Mapping[str, Path]
) -> Iterator[Finding]:
    """Report missing libraries in groups: those of one CUDA, or of software such as FFmpeg, have one cure."""
    groups: dict[object, list[Library]] = {}
    for each in missing:
        known = _KNOWN_LIBRARY.match(each.name) and (cuda_major(each.name) or each.name)
        groups.setdefault(each.name if each.name in off_path_copies else known, []).append(each)
    for key in sorted(groups, key=lambda each: each is None):
        first, names = groups[key][0], first_few([each.name for each in groups[key]], 3)
        found = _missing(facts, binary, first, rebuild, off_path_copies.get(first.name))
        if not key:
            software, installs = install_software(facts, [each.name for each in groups[key]])
            # A new build of the package would need the same software.
            found = replace(found, fixes=installs if software else (*installs, rebuild))
            names = f"{software} ({names})" if software else names
        yield replace(found, summary=found.summary.replace(first.name, names))


def _missing(facts: Facts, binary: Binary, library: Library, rebuild: Fix, off_path: Path | None) -> Finding:
    summary = f"{binary.path.name} needs {library.name}, which the loader does not find"
    evidence = [_chain(binary, library), *([f"Passed over: {library.problem}."] if library.problem else [])]
    fixes = [rebuild]
    if library.name in DRIVER_LIBRARIES:
        evidence.append("That library comes with NVIDIA's driver, not with a toolkit.")
        fixes = [Fix("Import it on a machine with the driver, or start the container with --gpus all.")]
    elif off_path:
        fixes.insert(0, Fix(f"Show the loader {off_path}.", PrependPath("LD_LIBRARY_PATH", off_path.parent)))
    elif major := cuda_major(library.name):
        exact = re.fullmatch(r"libnvrtc\.so\.(10\.[0-2]|11\.[01])", library.name)
        here = f", and torch with {facts.torch.cuda}" if facts.torch and facts.torch.cuda else ""
        evidence.append(f"It was built with CUDA {exact[1] if exact else major}{here}. No other release can stand in.")
        evidence.append("If its sources hard-code another toolkit, a new build repeats this: --project tells.")
    elif other := re.match(r"libpython([0-9]+\.[0-9]+)", library.name):
        evidence.append(f"It is linked to Python {other[1]}, and this is {facts.python.version}.")
    return Finding("loader.library-missing", "error", summary, tuple(evidence), tuple(fixes))


def _too_old(facts: Facts, binary: Binary, library: Library, rebuild: Fix) -> Finding:
    newest = max(library.lacks_versions, key=lambda each: (each[:7], [*map(int, re.findall("[0-9]+", each))]))
    summary = f"{library.needed_by.name} needs {newest}, which the {library.name} that loads lacks"
    evidence = (_chain(binary, library), f"That is {library.path}, through {library.found_by}.")
    fixes = [*unload(facts, library), rebuild]
    if newest == library.name:
        summary = f"The {library.name} that loads is another release under that name, which cannot stand in"
        return Finding("loader.wrong-library", "error", summary, evidence, (rebuild,))
    if newest.startswith("GLIBC_"):
        return Finding(
            "loader.glibc-too-old", "error", summary, (*evidence, f"glibc is {facts.host.glibc}."), (rebuild,)
        )
    if not newest.startswith(("GLIBCXX_", "CXXABI_")):
        return Finding("loader.wrong-library", "error", summary, evidence, tuple(fixes))
    fixes[-1:-1] = newer_libstdcxx(facts, f"{library.path}: {newest}")
    return Finding("loader.libstdcxx-too-old", "error", summary, evidence, tuple(fixes))
