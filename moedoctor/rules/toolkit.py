"""The CUDA toolkit that torch would take."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path

from moedoctor.facts import FLAG_VARIABLES, INCLUDE_VARIABLES, Facts
from moedoctor.findings import Finding, Fix
from moedoctor.fixes import export, prepend
from moedoctor.probes.machine.toolkit import Toolkit
from moedoctor.probes.machine.torch_tools import CudaHome
from moedoctor.rules import downloads
from moedoctor.rules.fixes import install_torch, pip


def home(facts: Facts) -> Iterator[Finding]:
    chosen = facts.extension_tools.home
    if chosen and chosen.nvcc_is_locked and (chosen.is_explicit or facts.torch_has_cuda):
        nvcc = chosen.path / "bin" / "nvcc"
        fix = Fix("As the toolkit's owner, let it run.", shlex.join(["chmod", "a+rx", str(nvcc)]))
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
        fixes = (*switch_toolkit(facts), Fix("Let torch search.", "unset CUDA_PATH"))
        yield Finding("toolkit.bad-home", "error", summary, fixes=fixes)
    elif facts.torch_has_cuda:
        evidence = ("CUDA_HOME is not set, nvcc is not on PATH, and there is no /usr/local/cuda.",)
        yield Finding("toolkit.missing", "warning", "torch finds no CUDA toolkit", evidence, switch_toolkit(facts))


def named_nvcc(facts: Facts) -> Iterator[Finding]:
    """PYTORCH_NVCC replaces only the program. The headers and the runtime still come from CUDA_HOME."""
    tools, command = facts.extension_tools, facts.python.torch_variable("PYTORCH_NVCC", facts.variables)
    if command is None or not facts.torch_has_cuda:
        return
    evidence, fixes = (f"PYTORCH_NVCC={command}",), (Fix("Let torch take CUDA_HOME's nvcc.", "unset PYTORCH_NVCC"),)
    named = next((each.version for each in facts.toolkits if "PYTORCH_NVCC" in each.found_by), None)
    taken = tools.toolkit.version if tools.toolkit else None
    if tools.named_nvcc_is_absent:
        yield Finding("toolkit.missing", "error", "PYTORCH_NVCC names no program, and torch runs it", evidence, fixes)
    elif named and taken and named.major != taken.major:
        summary = f"PYTORCH_NVCC is nvcc {named}, and the headers in CUDA_HOME are from {taken}"
        yield Finding("toolkit.inconsistent", "error", summary, evidence, fixes)


def _no_toolkit(facts: Facts) -> Finding:
    evidence = ("Nothing can be compiled for the GPU. Code that is already built needs no toolkit.",)
    fixes = (*_load_module(facts), downloads.toolkit_for_torch(facts))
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
    elif chosen.is_toolkit_root and _has_torchs_major(facts, toolkit) and (headers := _unseen_headers(facts, toolkit)):
        yield Finding(
            "toolkit.headers-missing",
            "error",
            f"torch looks for CUDA's headers in {chosen.path / 'include'}, where they are not",
            (f"This toolkit keeps them in {headers}.",),
            (Fix("Show them to the C++ compiler.", prepend("CPATH", headers)),),
        )


def _has_torchs_major(facts: Facts, toolkit: Toolkit) -> bool:
    cuda = facts.torch.cuda if facts.torch else None
    return bool(cuda and toolkit.version and cuda.major == toolkit.version.major)


def _unseen_headers(facts: Facts, toolkit: Toolkit) -> Path | None:
    """The toolkit's headers, unless a variable shows them to the C++ compiler, as conda's activation does."""
    folder = toolkit.include_dirs[0]
    values = (facts.python.torch_variable(name, facts.variables) for name in (*FLAG_VARIABLES, *INCLUDE_VARIABLES))
    return None if any(str(folder) in value for value in values if value) else folder


def _bad_home(facts: Facts, chosen: CudaHome, evidence: str) -> Finding:
    if chosen.is_explicit:
        summary = f"{chosen.source} is {chosen.path}, which is not the root of a CUDA toolkit"
    else:
        summary = f"torch takes {chosen.path} as CUDA_HOME, which is not the root of a CUDA toolkit"
    why = {"PATH": ("torch goes two levels up from the nvcc on PATH.",), "default": ("That is torch's last resort.",)}
    fixes = switch_toolkit(facts, may_keep=True)
    if chosen.is_explicit and not facts.toolkits:
        fixes = (Fix("There is no toolkit for it to name.", f"unset {chosen.source}"), *fixes)
    return Finding("toolkit.bad-home", "error", summary, (*why.get(chosen.source, ()), evidence), fixes)


def parts(facts: Facts) -> Iterator[Finding]:
    """A fault in a toolkit that torch does not take breaks no build yet, so it is only a warning."""
    taken = facts.extension_tools.toolkit
    for toolkit in facts.toolkits:
        if fault := _fault(toolkit):
            finding_id, summary, evidence = fault
            if taken and toolkit.nvcc == taken.nvcc:
                fixes = (*_repair(facts, toolkit), *switch_toolkit(facts))
                yield Finding(finding_id, "error", summary, (evidence,), fixes)
            else:
                yield Finding(finding_id, "warning", summary, (evidence, "torch does not take this toolkit."))


def _repair(facts: Facts, toolkit: Toolkit) -> tuple[Fix, ...]:
    """For conda's packages, and for NVIDIA's wheels in this interpreter's own environment."""
    if not toolkit.runtime_version and (command := downloads.toolkit_parts(facts, ["cuda_runtime.h", "cuda/std"])):
        return (Fix("Install them.", command),)
    prefix, version = facts.python.prefix, toolkit.version
    if not (toolkit.layout == "wheel" and version and prefix and toolkit.root.is_relative_to(prefix)):
        return ()
    whole = f"cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]=={version.major}.{version.minor}.*"
    return (Fix("Install all its parts from one release.", pip(facts, "install", whole)),)


def _fault(toolkit: Toolkit) -> tuple[str, str, str] | None:
    """The id, summary and evidence of what is wrong within a toolkit."""
    if not toolkit.version:
        return "probe.failed", f"{toolkit.nvcc} does not tell its version", toolkit.problem or ""
    if not toolkit.runtime_version:
        searched = ", ".join(map(str, toolkit.include_dirs or [toolkit.root / "include"]))
        summary = f"The toolkit at {toolkit.root} has nvcc, but not the CUDA runtime's headers"
        return "toolkit.headers-missing", summary, f"No cuda_runtime_api.h in {searched}."
    if toolkit.runtime_version.major != toolkit.version.major:
        versions = f"nvcc is {toolkit.version}, and the runtime's headers are {toolkit.runtime_version}."
        return "toolkit.inconsistent", f"The toolkit at {toolkit.root} mixes CUDA versions", versions
    if toolkit.nvvm_version and toolkit.nvvm_version.release > toolkit.version.release[:2]:
        versions = f"nvcc is {toolkit.version}, and its ptxas refuses the PTX of nvidia-nvvm {toolkit.nvvm_version}."
        return "toolkit.inconsistent", f"The toolkit at {toolkit.root} mixes CUDA versions", versions
    # Debian's and conda's old layouts share their library folder with other packages.
    if toolkit.nvrtc and toolkit.nvrtc.version.major != toolkit.version.major and toolkit.layout in ("nvidia", "wheel"):
        versions = f"nvcc is {toolkit.version}, and {toolkit.nvrtc.path} is {toolkit.nvrtc.version}."
        return "toolkit.inconsistent", f"The toolkit at {toolkit.root} mixes CUDA versions", versions
    if toolkit.cudart_major not in (None, toolkit.version.major):
        versions = f"nvcc is {toolkit.version}, and its libcudart.so is from CUDA {toolkit.cudart_major}."
        return "toolkit.inconsistent", f"The toolkit at {toolkit.root} mixes CUDA versions", versions
    return None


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
    if toolkit.version.major == torch.cuda.major and old:
        why = f"With the old {old}, this torch stops at any difference."
        fix = Fix(
            "Install a setuptools that replaces it.", pip(facts, "install", "--force-reinstall", "setuptools>=49.4,<70")
        )
        yield Finding("toolkit.torch-mismatch", "error", summary, (why,), (fix,))
    elif toolkit.version.major == torch.cuda.major:
        evidence = ("torch warns of this and builds all the same. It rarely matters.",)
        yield Finding("toolkit.torch-mismatch", "info", summary, evidence)
    else:
        yield Finding(
            "toolkit.torch-mismatch",
            "error",
            summary,
            (f"nvcc is {toolkit.nvcc}.", "torch refuses to build extensions across major versions. moecore does not."),
            (*switch_toolkit(facts), install_torch(facts, toolkit.version.major)),
        )


def switch_toolkit(facts: Facts, *, may_keep: bool = False) -> tuple[Fix, ...]:
    """Point CUDA_HOME at the sound toolkit nearest to torch's CUDA, or install one.

    `may_keep` allows the toolkit that torch's present home leads to.
    """
    wanted = facts.torch.cuda if facts.torch else None
    taken = facts.extension_tools.toolkit
    ranked = []
    for toolkit in facts.toolkits:
        if not toolkit.version or _fault(toolkit) or (wanted and toolkit.version.major != wanted.major):
            continue
        if facts.driver.cuda and not wanted and toolkit.version.major > facts.driver.cuda.major:
            continue
        is_taken = taken is not None and toolkit.nvcc == taken.nvcc
        if may_keep or not is_taken:
            # conda's and PyPI's layouts need more than CUDA_HOME before torch can build with them.
            distance = abs(toolkit.version.minor - wanted.minor) if wanted else 0
            ranked.append(((toolkit.layout in ("conda", "wheel"), distance, not is_taken), toolkit))
    if not ranked:
        return (*_load_module(facts), downloads.toolkit_for_torch(facts))
    _, best = min(ranked, key=lambda pair: pair[0])
    command = export(CUDA_HOME=best.root)
    if wanted and best.layout == "conda" and (headers := _unseen_headers(facts, best)):
        command += prepend("CPATH", headers).removeprefix("export")
    use = Fix(f"Use the toolkit with nvcc {best.version}.", command)
    # A loaded module also sets the search paths, which CUDA_HOME alone would leave at the other toolkit.
    module_is_wrong = wanted and any(
        each.loaded and each.release.major != wanted.major for each in facts.host.cuda_modules
    )
    return (*_load_module(facts), use) if module_is_wrong else (use,)


def _load_module(facts: Facts) -> tuple[Fix, ...]:
    """The cluster's module nearest to torch's CUDA, in place of any that is loaded."""
    wanted = (facts.torch.cuda if facts.torch else None) or facts.driver.cuda
    modules = facts.host.cuda_modules
    fitting = [each for each in modules if wanted and not each.loaded and each.release.major == wanted.major]
    if not (wanted and fitting):
        return ()
    best = min(fitting, key=lambda each: abs(each.release.minor - wanted.minor))
    steps = [*(("unload", each.name) for each in modules if each.loaded), ("load", best.name)]
    command = " && ".join(shlex.join(["module", *step]) for step in steps)
    return (Fix(f"Load the cluster's CUDA {best.release}.", command),)
