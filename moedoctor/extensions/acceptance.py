"""Would torch build an extension with this toolchain, and would the extension load?"""

from __future__ import annotations

from collections.abc import Mapping

from moedoctor.catalog.compatibility import GCC_FOR_TORCH_HEADERS, oldest_gcc
from moedoctor.catalog.known_bugs import KNOWN_BUGS
from moedoctor.extensions.targets import NAME_ANOTHER, Targets
from moedoctor.findings import Finding, Fix
from moedoctor.logs.failure import name_cause
from moedoctor.probes.binaries.loader import Loader
from moedoctor.probes.machine.python import Python, Torch
from moedoctor.probes.machine.torch_tools import predict_extension_tools
from moedoctor.toolchain.failure import FETCH_FIX
from moedoctor.toolchain.pair import Toolchain
from moedoctor.toolchain.trial import try_extension

OTHER_COMPILER = Fix("Name another host compiler with --cxx.")


def refusal_by_torch(toolchain: Toolchain, torch: Torch) -> Finding | None:
    """What a trial without torch's headers cannot show."""
    cuda, version, family = toolchain.cuda_version, toolchain.cxx_version, toolchain.cxx_family
    compiler, fixes = f"{family} {version}", (OTHER_COMPILER, FETCH_FIX)
    if family == "gcc" and version.major < (oldest := oldest_gcc(GCC_FOR_TORCH_HEADERS, torch.version)):
        summary = f"{compiler} is too old for torch {torch.version}, which needs gcc {oldest} or later"
        return Finding("compiler.too-old", "error", summary, fixes=fixes)
    if not (extension := torch.cpp_extension):
        return None
    if (limit := extension.refuses_from(family, cuda)) and version >= limit:
        summary = f"{compiler} is too new for torch, which wants less than {limit} with CUDA {cuda}"
        return Finding("compiler.too-new", "error", summary, fixes=fixes)
    for bug in KNOWN_BUGS if family == "gcc" else ():
        if not bug.signature and bug.affects(cuda, version, torch.version, extension.pybind11):
            summary = f"nvcc {cuda} and {compiler} cannot compile the headers of torch {torch.version}"
            return Finding(bug.finding_id, "error", summary, (f"The error is in {bug.symptom}.",), fixes)
    return None


def failed_trial(python: Python, loader: Loader, targets: Targets, env: Mapping[str, str]) -> Finding | None:
    """Compile, link and load a tiny extension under `env`. A pass is remembered."""
    tools = predict_extension_tools(env)
    if tools.toolkit and tools.nvcc_archs and (unknown := [a for a in targets.for_nvcc if a not in tools.nvcc_archs]):
        summary = f"nvcc {tools.toolkit.version} cannot build for {', '.join(unknown)} ({targets.reason})"
        return Finding("arch.unsupported", "error", summary, fixes=(NAME_ANOTHER,))
    extension = python.torch.cpp_extension if python.torch else None
    first = [each.path for name, each in loader.loaded.items() if name.startswith(("libstdc++.", "libcudart."))]
    trial = try_extension(python, tools, (extension and extension.standard) or 17, [*filter(None, first)], env)
    if not trial.failed_step:
        return None
    summary = f"A trial extension fails at the step {trial.failed_step!r}"
    found = name_cause(trial.output, Finding("toolchain.trial-failed", "error", summary))
    fixes = found.fixes if found.id.startswith("fs.") else (OTHER_COMPILER, FETCH_FIX)
    return Finding(found.id, "error", found.summary, found.evidence, fixes)
