"""The CUDA toolkit that torch would take."""

from __future__ import annotations

from collections.abc import Iterator

from moedoctor.actions import ByHand, PrependPath, UnsetVariable
from moedoctor.facts import Facts
from moedoctor.findings import Finding, Fix
from moedoctor.probes.machine.toolkit import Toolkit
from moedoctor.probes.machine.torch_tools import CudaHome
from moedoctor.remedies.packages import install
from moedoctor.remedies.toolkit import repair, unseen_headers
from moedoctor.remedies.versions import make_build_fit, switch_toolkit


def home(facts: Facts) -> Iterator[Finding]:
    chosen = facts.extension_tools.home
    if chosen and chosen.nvcc_is_locked and (chosen.is_explicit or facts.torch_has_cuda):
        nvcc = chosen.path / "bin" / "nvcc"
        fix = Fix("As the toolkit's owner, let it run.", ByHand.run("chmod", "a+rx", nvcc))
        yield Finding("fs.permission", "error", f"This user may not run {nvcc}", fixes=(fix,))
    elif chosen and chosen.is_explicit and not chosen.toolkit:
        lack = f"{chosen.path} has no bin/nvcc." if chosen.exists else f"{chosen.path} does not exist."
        yield _bad_home(facts, chosen, lack)
    elif not any(toolkit.version for toolkit in facts.toolkits) and not facts.extension_tools.toolkit:
        yield _no_toolkit(facts)
    elif chosen and chosen.toolkit:
        # A CPU-only torch infers nothing, so only a home that the user set can be wrong.
        if chosen.is_explicit or facts.torch_has_cuda:
            yield from _home_with_nvcc(facts, chosen, chosen.toolkit)
    elif facts.torch_has_cuda and chosen:
        yield _bad_home(facts, chosen, f"{chosen.path} has no bin/nvcc.")
    elif facts.torch_has_cuda and facts.variables.get("CUDA_PATH") == "":
        summary = "CUDA_PATH is set to nothing, which ends torch's search for a toolkit"
        fixes = (*switch_toolkit(facts), Fix("Let torch search.", UnsetVariable("CUDA_PATH")))
        yield Finding("toolkit.bad-home", "error", summary, fixes=fixes)
    elif facts.torch_has_cuda:
        evidence = ("CUDA_HOME is not set, nvcc is not on PATH, and there is no /usr/local/cuda.",)
        yield Finding("toolkit.missing", "warning", "torch finds no CUDA toolkit", evidence, switch_toolkit(facts))


def named_nvcc(facts: Facts) -> Iterator[Finding]:
    """Report a PYTORCH_NVCC that is absent, or does not match the headers, which still come from CUDA_HOME."""
    tools, command = facts.extension_tools, facts.python.torch_variable("PYTORCH_NVCC", facts.variables)
    if command is None or not facts.torch_has_cuda:
        return
    evidence, fixes = (
        (f"PYTORCH_NVCC={command}",),
        (Fix("Let torch take CUDA_HOME's nvcc.", UnsetVariable("PYTORCH_NVCC")),),
    )
    named = next((each.version for each in facts.toolkits if "PYTORCH_NVCC" in each.found_by), None)
    taken = tools.toolkit.version if tools.toolkit else None
    if tools.named_nvcc_is_absent:
        yield Finding("toolkit.missing", "error", "PYTORCH_NVCC names no program, and torch runs it", evidence, fixes)
    elif named and taken and named.major != taken.major:
        summary = f"PYTORCH_NVCC is nvcc {named}, and the headers in CUDA_HOME are from {taken}"
        yield Finding("toolkit.inconsistent", "error", summary, evidence, fixes)


def _no_toolkit(facts: Facts) -> Finding:
    evidence = ("Nothing can be compiled for the GPU. Code that is already built needs no toolkit.",)
    fixes = switch_toolkit(facts)
    if facts.host.container:
        fixes += (Fix("Start from a -devel image. NVIDIA's and PyTorch's -runtime images have no nvcc."),)
    return Finding("toolkit.missing", "warning", "No CUDA toolkit with a working nvcc was found", evidence, fixes)


def _home_with_nvcc(facts: Facts, chosen: CudaHome, toolkit: Toolkit) -> Iterator[Finding]:
    nvcc = chosen.path / "bin" / "nvcc"
    if chosen.nvcc_is_bare_link:
        yield _bad_home(facts, chosen, f"{nvcc} is a link to {toolkit.nvcc}, which cannot find its parts from there.")
    elif chosen.has_headers or not toolkit.runtime_version or toolkit.layout == "debian":
        return  # Debian's headers are where every compiler looks.
    elif not chosen.is_toolkit_root and toolkit.include_dirs[0] not in facts.search.include_dirs:
        yield _bad_home(facts, chosen, f"{nvcc} only starts {toolkit.nvcc}, and {chosen.path} has no CUDA headers.")
    elif chosen.is_toolkit_root and _has_torchs_major(facts, toolkit) and (headers := unseen_headers(facts, toolkit)):
        yield Finding(
            "toolkit.headers-missing",
            "error",
            f"torch looks for CUDA's headers in {chosen.path / 'include'}, where they are not",
            (f"This toolkit keeps them in {headers}.",),
            (Fix("Show them to the C++ compiler.", PrependPath("CPATH", headers)),),
        )


def _has_torchs_major(facts: Facts, toolkit: Toolkit) -> bool:
    cuda = facts.torch.cuda if facts.torch else None
    return bool(cuda and toolkit.version and cuda.major == toolkit.version.major)


def _bad_home(facts: Facts, chosen: CudaHome, evidence: str) -> Finding:
    if chosen.is_explicit:
        summary = f"{chosen.source} is {chosen.path}, which is not the root of a CUDA toolkit"
    else:
        summary = f"torch takes {chosen.path} as CUDA_HOME, which is not the root of a CUDA toolkit"
    why = {"PATH": ("torch goes two levels up from the nvcc on PATH.",), "default": ("That is torch's last resort.",)}
    fixes = switch_toolkit(facts, may_keep=True)
    if chosen.is_explicit and not facts.toolkits:
        fixes = (Fix("There is no toolkit for it to name.", UnsetVariable(chosen.source)), *fixes)
    return Finding("toolkit.bad-home", "error", summary, (*why.get(chosen.source, ()), evidence), fixes)


def parts(facts: Facts) -> Iterator[Finding]:
    """Report defects within each toolkit. In one that torch does not take, a defect is only a warning."""
    taken = facts.extension_tools.toolkit
    for toolkit in facts.toolkits:
        if fault := toolkit.defect:
            finding_id, summary, evidence = fault
            if taken and toolkit.nvcc == taken.nvcc:
                fixes = (*repair(facts, toolkit), *switch_toolkit(facts))
                yield Finding(finding_id, "error", summary, (evidence,), fixes)
            else:
                yield Finding(finding_id, "warning", summary, (evidence, "torch does not take this toolkit."))


def against_torch(facts: Facts) -> Iterator[Finding]:
    toolkit, torch = facts.extension_tools.toolkit, facts.torch
    if (
        not (toolkit and toolkit.version and torch and torch.cuda)
        or toolkit.version.release[:2] == torch.cuda.release[:2]
    ):
        return
    summary = f"torch is built for CUDA {torch.cuda}, and the nvcc that it takes is {toolkit.version}"
    builder = torch.cpp_extension
    old = builder and builder.compares_through_setuptools and facts.python.old_pkg_resources
    is_tolerated = not facts.conflicts("toolkit.torch-mismatch")
    if is_tolerated and old:
        why = f"With the old {old}, this torch stops at any difference."
        fix = Fix("Install a setuptools that replaces it.", install(facts, "setuptools>=49.4,<70", again=True))
        yield Finding("toolkit.torch-mismatch", "error", summary, (why,), (fix,))
    elif is_tolerated:
        evidence = ("torch warns of this and builds all the same. It rarely matters.",)
        yield Finding("toolkit.torch-mismatch", "info", summary, evidence)
    else:
        yield Finding(
            "toolkit.torch-mismatch",
            "error",
            summary,
            (f"nvcc is {toolkit.nvcc}.", "torch refuses to build extensions across major versions. moecore does not."),
            make_build_fit(facts),
        )
