"""The facts of a check as tables of text, for the terminal and for Markdown alike."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from moedoctor.catalog.packages import KNOWN_PACKAGES
from moedoctor.facts import Facts
from moedoctor.findings import first_few
from moedoctor.probes.binaries.binary import Binary
from moedoctor.probes.binaries.loader import Library
from moedoctor.probes.binaries.module import InstalledCopy, Module
from moedoctor.probes.machine.search_paths import Found
from moedoctor.probes.machine.toolkit import Toolkit
from moedoctor.probes.machine.torch_tools import ChosenCompiler
from moedoctor.probes.project.needs import Use
from moedoctor.probes.project.survey import Project
from moedoctor.rules.arch import torch_arch_list
from moedoctor.rules.works import Works, import_verdict

Row = tuple[str, str]
Section = tuple[str, list[Row]]

_HOME_SOURCES = {"PATH": "above the nvcc on PATH", "default": "the default"}
_HOME_ORDER = {"CUDA_HOME": "CUDA_HOME", "CUDA_PATH": "CUDA_PATH", "PATH": "nvcc on PATH", "default": "/usr/local/cuda"}
_LAYOUTS = {"debian": "Debian's", "conda": "conda", "wheel": "PyPI wheels"}
_SHORT_LIST = 3


def sections(facts: Facts, *, verbose: bool) -> list[Section]:
    """Return the tables of a report. The first describes the machine, and has no title."""
    tables = [("", list(_machine(facts, verbose)))]
    if verbose:
        tables += [("How torch chooses", list(_choices(facts))), ("Environment", list(_environment(facts)))]
    tables += [(f"Module {each.name}", list(_module(each, verbose))) for each in facts.modules if verbose or each.asked]
    if facts.project:
        tables.append((f"Project {facts.project.root}", list(_project(facts.project, verbose))))
    return tables


def verdict_rows(works: Works, facts: Facts | None = None) -> Iterator[tuple[str, str, str]]:
    """With `facts`, a report on a package or a project speaks of that, and not of moecore."""
    verdicts = {
        "moecore on the CPU": works.moecore_on_cpu,
        "building its kernels": works.build_kernels,
        "running its kernels": works.run_kernels,
        "building other extensions": works.build_extensions,
    }
    if facts and (facts.request.modules or facts.project):
        verdicts = {f"importing {each.name}": import_verdict(facts, each) for each in facts.modules if each.asked}
        verdicts["building extensions"] = works.build_extensions
    for label, verdict in verdicts.items():
        yield {True: "yes", False: "no", None: "?"}[verdict.ok], label, verdict.reason


def _machine(facts: Facts, verbose: bool) -> Iterator[Row]:
    python, tools, runtime, driver = facts.python, facts.extension_tools, facts.runtime, facts.driver
    yield "Python", f"{python.version or 'unknown'}  {python.executable}"
    yield "torch", _describe_torch(facts)
    parts = {
        "libcudart": runtime.cudart,
        "libnvrtc": runtime.nvrtc or (facts.torch and facts.torch.nvrtc),
        "NCCL": runtime.nccl,
    }
    loaded = {f"{name} {part.version or 'unknown'}": part.path for name, part in parts.items() if part}
    if loaded:
        yield from _labelled("It loads", [f"{a}  {b}" for a, b in loaded.items()] if verbose else [", ".join(loaded)])
    yield from _labelled("Toolkits", _shortened([_describe_toolkit(each, verbose) for each in facts.toolkits], verbose))
    yield "CUDA_HOME", _describe_home(facts)
    if nvcc := python.torch_variable("PYTORCH_NVCC", facts.variables):
        yield "nvcc", f"{nvcc} (set by PYTORCH_NVCC)"
    yield "C++ compiler", _describe_compiler(tools.cxx)
    if tools.toolkit:
        yield "nvcc's host", _describe_compiler(tools.nvcc_host)
    if facts.torch and (extension := facts.torch.cpp_extension):
        entries, origin = torch_arch_list(facts)
        targets = f" for {';'.join(entries)} (from {origin})" if entries else ", with no GPU or list to build for"
        yield "Builds", f"C++{extension.standard or ' of unknown standard'}{targets if facts.torch_has_cuda else ''}"
    if driver.cuda or driver.version:
        yield "Driver", f"{driver.version or 'unknown version'}, for CUDA up to {driver.cuda}"
    else:
        yield "Driver", "unknown" if driver.problem else "none that works" if driver.libcuda else "none"
    yield from _labelled("GPUs", _describe_gpus(facts))
    if known := [each for each in facts.modules if not each.asked]:
        yield from _labelled("Extensions", _shortened([*map(_describe_known, known)], verbose, 8))


def _choices(facts: Facts) -> Iterator[Row]:
    tools, variables, home = facts.extension_tools, facts.variables, facts.extension_tools.home
    named = dict(reversed([(home.source, home.path), *home.passed_over])) if home else {}
    places = [
        f"{label}: {named.get(source, 'none')}{'  <- taken' if home and source == home.source else ''}"
        for source, label in _HOME_ORDER.items()
    ]
    yield from _labelled("CUDA_HOME", places)
    for label, chosen, order, default in (
        ("C++ compiler", tools.cxx, ("CXX",), "c++ on PATH"),
        (
            "nvcc's host",
            tools.nvcc_host,
            ("NVCC_APPEND_FLAGS", "CC", "NVCC_PREPEND_FLAGS", "NVCC_CCBIN"),
            "gcc beside nvcc or on PATH",
        ),
    ):
        steps: dict[str | None, str] = {name: f"{name}: {variables.get(name) or 'not set'}" for name in order}
        steps[None] = default
        yield from _labelled(label, [text + "  <- taken" * (name == chosen.variable) for name, text in steps.items()])
    yield from _labelled(
        "Compilers", (f"{each if each.version else 'broken'}  {each.path}" for each in facts.compilers)
    )
    yield "nvcc knows", " ".join(tools.nvcc_archs) or "unknown"
    yield "torch holds", " ".join(facts.torch_archs) or "unknown"
    yield from _labelled("Include path", map(str, facts.search.include_dirs))
    yield from _labelled("Library path", map(str, facts.search.lib_dirs))
    yield from _labelled(
        "Headers", (f"{name}: {_describe_found(each)}" for name, each in facts.runtime.headers.items())
    )
    if trial := facts.trial:
        state = (
            f"failed at {trial.failed_step}" if trial.failed_step else "passed earlier" if trial.cached else "passed"
        )
        yield from _labelled("Trial", [state, *trial.commands, *trial.output.splitlines()[:40]])


def _environment(facts: Facts) -> Iterator[Row]:
    host, resources = facts.host, facts.resources
    yield (
        "System",
        f"{host.system} {host.processor}, glibc {host.glibc}{', WSL' * host.wsl}{', container' * host.container}",
    )
    yield from _labelled("Import path", map(str, facts.python.sys_path))
    if resources:
        yield "ninja", str(resources.ninja.path or "not on PATH")
        yield "Jobs", f"{resources.jobs}, in {(resources.memory_bytes or 0) / 2**30:.0f} GiB"
        for folder in resources.folders:
            state = folder.problem or f"{(folder.free_bytes or 0) / 2**30:.1f} GiB free"
            yield "Folder", f"{folder.path}, for {folder.purpose}: {state}"
    yield from _labelled("Variables", (f"{name}={value}" for name, value in sorted(facts.variables.items())))


def _module(module: Module, verbose: bool) -> Iterator[Row]:
    for index, installed in enumerate(module.copies):
        yield "Hidden" if index else "Found", _describe_copy(installed)
    if not module.copies:
        yield "Found", "nowhere on the import path"
    if attempt := module.imported:
        works = "works, but hides an error" if attempt.failures else "works"
        yield (
            "Import",
            "did not finish"
            if attempt.timed_out
            else "fails"
            if attempt.error
            else f"{works} after torch"
            if attempt.without_torch
            else works,
        )
    touched = {*attempt.loaded, *(each.path for each in attempt.failures)} if attempt else set()
    binaries = sorted(module.binaries, key=lambda each: (each.path not in touched, not each.links_torch))
    shown = binaries if verbose else binaries[:_SHORT_LIST]
    lines = [line for each in shown for line in _describe_binary(each, verbose)]
    more = [f"and {len(binaries) - len(shown)} more; -v shows all"] if len(shown) < len(binaries) else []
    yield from _labelled("Compiled", [*lines, *more])


def _describe_copy(installed: InstalledCopy) -> str:
    notes = [installed.copy.source]
    if distribution := installed.distribution:
        notes.append(f"{distribution.name} {distribution.version} by {distribution.installer or 'an unknown tool'}")
        notes += [f"for {tag.partition('-')[0]}" for tag in distribution.tags[:1]]
    return f"{installed.copy.path} ({', '.join(notes)}; owner {installed.owner})"


def _describe_known(module: Module) -> str:
    installed = module.copies[0]
    version = f" {installed.distribution.version}" if installed.distribution else ""
    files = f"{len(module.binaries)} compiled file{'s' * (len(module.binaries) != 1)}"
    return f"{KNOWN_PACKAGES[module.name].title if module.name in KNOWN_PACKAGES else module.name}{version}, {files}"


def _describe_binary(binary: Binary, verbose: bool) -> Iterator[str]:
    codes = " ".join(dict.fromkeys(map(str, binary.gpu_code)))
    yield f"{binary.path}{f' ({binary.problem or codes})' if binary.problem or codes else ''}"
    children: dict[Path, list[Library]] = {}
    for library in binary.libraries:
        children.setdefault(library.needed_by, []).append(library)

    def tree(path: Path, depth: int) -> Iterator[str]:
        for library in children.pop(path, ()):
            below = list(tree(library.path, depth + 1)) if library.path and not library.loaded_before else []
            is_faulty = not library.path or library.problem or library.lacks_versions or library.is_stub
            if verbose or is_faulty or below or not (library.loaded_before or library.found_by == "ld.so.cache"):
                how = "loaded already" if library.loaded_before else library.found_by
                place = f"{library.path} ({how})" if library.path else "not found"
                lacks = f", lacks {first_few(library.lacks_versions)}" if library.lacks_versions else ""
                yield from (f"{'  ' * depth}{library.name} => {place}{lacks}", *below)

    yield from tree(binary.path, 1)
    if verbose:
        yield from (f"  undefined: {each.readable}" for each in binary.undefined_torch)


def _project(project: Project, verbose: bool) -> Iterator[Row]:
    def listed(uses: Sequence[Use], found: Mapping[str, Found]) -> list[str]:
        if verbose:
            return [f"{use.name}: {_describe_found(found[use.name])} ({use.where})" for use in uses]
        return [first_few([use.name + " (not found)" * (not found[use.name].path) for use in uses], 10)] if uses else []

    needs = project.needs
    kernels = sum(unit.suffix == ".cu" for unit in needs.units)
    yield "Sources", f"{kernels} CUDA, {len(needs.units) - kernels} C or C++"
    yield from _labelled("Headers", listed(needs.cuda_headers, project.headers))
    yield from _labelled("Libraries", listed(needs.libraries, project.libraries))
    yield "Uses", ", ".join(use.name for use in needs.features) or "nothing tied to a release"
    yield (
        "Not seen",
        "; ".join(filter(None, [first_few(needs.other_build_files), "what the build works out as it runs"])),
    )
    yield "To be sure", shlex.join(["moedoctor", "install", str(project.root)])


def _describe_found(found: Found) -> str:
    return str(found.path or (f"not found, but there is {found.off_path}" if found.off_path else "not found"))


def _shortened(lines: list[str], verbose: bool, most: int = _SHORT_LIST) -> list[str]:
    if verbose or len(lines) <= most + 1:
        return lines
    return [*lines[:most], f"and {len(lines) - most} more; -v shows all"]


def _labelled(label: str, values: Iterable[str]) -> Iterator[Row]:
    return zip(itertools.chain([label], itertools.repeat("")), list(values) or ["none"], strict=False)


def _describe_torch(facts: Facts) -> str:
    torch = facts.torch
    if not torch:
        return "unknown" if facts.python.problem else "none"
    parts = [str(torch.version or "unknown version")]
    if torch.version:
        parts.append(f"CUDA {torch.cuda}" if torch.cuda else f"ROCm {torch.hip}" if torch.hip else "no CUDA")
    if facts.torch_cxx11_abi is not None:
        parts.append(f"CXX11 ABI {facts.torch_cxx11_abi:d}")
    return f"{', '.join(parts)}  {torch.path}"


def _describe_toolkit(toolkit: Toolkit, verbose: bool) -> str:
    nvrtc = f"libnvrtc {toolkit.nvrtc.version}" if toolkit.nvrtc else "no libnvrtc"
    layout = f" ({_LAYOUTS[toolkit.layout]})" if toolkit.layout in _LAYOUTS else ""
    found_by = f", through {', '.join(toolkit.found_by)}" if verbose else ""
    return f"nvcc {toolkit.version or 'unknown'}, {nvrtc}  {toolkit.root}{layout}{found_by}"


def _describe_home(facts: Facts) -> str:
    home = facts.extension_tools.home
    if not home:
        return "none that torch would find"
    source = _HOME_SOURCES.get(home.source, "as set" if home.source == "CUDA_HOME" else f"from {home.source}")
    leads_to = f"nvcc {home.toolkit.version or 'unknown'}" if home.toolkit else "no nvcc"
    if home.toolkit and not home.is_toolkit_root:
        leads_to += f" of {home.toolkit.root}"
    if facts.torch_has_cuda or home.is_explicit:
        return f"{home.path} ({source}), with {leads_to}"
    return f"not set; a CUDA build of torch would take {home.path} ({source})"


def _describe_compiler(chosen: ChosenCompiler) -> str:
    compiler = chosen.compiler
    state = str(compiler) if compiler.version else "broken" if compiler.path else "not found"
    return f"{state}  {compiler.path or compiler.name}{f' (set by {chosen.variable})' if chosen.variable else ''}"


def _describe_gpus(facts: Facts) -> Iterator[str]:
    for _, group in itertools.groupby(facts.driver.gpus, key=lambda gpu: gpu.name):
        gpu, *others = group
        count = f"{len(others) + 1} x " if others else ""
        memory = f", {gpu.memory_bytes / 2**30:.0f} GiB" if gpu.memory_bytes else ""
        yield f"{count}{gpu.name}, sm_{gpu.sm}{memory}"
