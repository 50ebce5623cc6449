"""Would torch build an extension with this toolchain, and would the extension load?"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from moedoctor.catalog.judge import HostCompiler, Setup, judge
from moedoctor.extensions.targets import NAME_ANOTHER, Targets
from moedoctor.findings import Finding, Fix
from moedoctor.logs.failure import name_cause
from moedoctor.probes.binaries.loader import Loader
from moedoctor.probes.machine.python import Python, Torch
from moedoctor.probes.machine.torch_tools import ExtensionTools
from moedoctor.toolchain.failure import FETCH_FIX
from moedoctor.toolchain.pair import Toolchain
from moedoctor.toolchain.trial import try_extension

OTHER_COMPILER = Fix("Name another host compiler with --cxx.")


def refusal_by_torch(toolchain: Toolchain, torch: Torch) -> Finding | None:
    """What the judge knows, and a trial without torch's headers cannot show."""
    compiler, builder = HostCompiler(toolchain.cxx_family, toolchain.cxx_version), torch.cpp_extension
    setup = Setup(torch=torch.version, torch_cuda=toolchain.cuda_version, toolkit=toolchain.cuda_version)
    setup = replace(setup, compiler=compiler, cxx=compiler, targets=())
    if builder:
        setup = replace(setup, torch_refuses=builder.refused_compilers, pybind11=builder.pybind11)
    for conflict in judge(setup):
        if "torch" in conflict.parts or (conflict.bug and not conflict.bug.signature):
            evidence = (f"The error is in {conflict.bug.symptom}.",) if conflict.bug else ()
            return Finding(conflict.id, "error", conflict.summary, evidence, (OTHER_COMPILER, FETCH_FIX))
    return None


def failed_trial(
    python: Python, loader: Loader, targets: Targets, tools: ExtensionTools, env: Mapping[str, str]
) -> Finding | None:
    """Compile, link and load a tiny extension under `env`. A pass is remembered."""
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
