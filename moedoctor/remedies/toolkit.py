"""Choosing, completing and downloading the CUDA toolkit that torch builds with."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.version import Version

from moedoctor.actions import (
    Action,
    ByHand,
    CondaInstall,
    FetchToolkit,
    Install,
    Installer,
    PrependPath,
    Provide,
    SetVariable,
)
from moedoctor.catalog.compatibility import CUDA_FOR_GLIBC, release, toolkit_to_fetch
from moedoctor.catalog.judge import Setup, newest_compiler
from moedoctor.catalog.packages import conda_package
from moedoctor.catalog.variables import FLAG_VARIABLES, INCLUDE_VARIABLES
from moedoctor.findings import Fix
from moedoctor.remedies.from_log import Values, advises, cuda_pin, general_remedy, setup_from_log
from moedoctor.remedies.shell import prepend_expression

if TYPE_CHECKING:
    from moedoctor.facts import Facts
    from moedoctor.probes.machine.toolkit import Toolkit

NEEDS_CONDA = " This needs conda, mamba or micromamba on PATH."
AS_SYSTEM_HEADERS = "Have the toolkit's headers read as system headers, where nvcc allows the difference."


def at_hand(facts: Facts, *, with_present: bool) -> list[Toolkit]:
    """The sound toolkits. conda's and PyPI's need more than CUDA_HOME, so they yield to a plain one of their major."""
    taken = facts.extension_tools.toolkit
    sound = [each for each in facts.toolkits if each.version and not each.defect]
    others = [each for each in sound if not (taken and each.nvcc == taken.nvcc)]
    usable = [each for each in sound if each not in others] * with_present + others
    plain = {each.version.major for each in usable if each.version and each.layout not in ("conda", "wheel")}
    return [
        each
        for each in usable
        if each.layout not in ("conda", "wheel") or not (each.version and each.version.major in plain)
    ]


def use_toolkit(version: Version, after: Setup, facts: Facts | None, present: Sequence[Toolkit]) -> tuple[Fix, ...]:
    """The ways to get this toolkit, best first."""
    if facts and (toolkit := next((each for each in present if each.version == version), None)):
        actions: list[Action] = [SetVariable("CUDA_HOME", toolkit.root)]
        if after.torch_cuda and toolkit.layout == "conda" and (headers := unseen_headers(facts, toolkit)):
            actions.append(PrependPath("CPATH", headers))
        # A loaded module also sets the search paths, which CUDA_HOME alone would leave at the other toolkit.
        module_is_wrong = any(each.loaded and each.release.major != version.major for each in facts.host.cuda_modules)
        use = Fix(f"Use the toolkit with nvcc {version}.", *actions)
        return (*_load_module(facts, version), use) if module_is_wrong else (use,)
    if version != toolkit_to_fetch(after.torch_cuda or version, after.gpus, after.glibc):
        fix = Fix(f"Install CUDA {version} from NVIDIA, and set CUDA_HOME to it.", Provide("toolkit", str(version)))
    elif facts and not after.torch_cuda:
        fix = Fix("Fetch a toolkit into moecore's store.", ByHand("moedoctor build --fetch-toolkit"))
    else:
        summary = f"Fetch CUDA {version} into moecore's store, without root, and use it in this shell."
        summary += NEEDS_CONDA * (version.major == 12 and not (facts and facts.host.conda))
        fix = Fix(summary, FetchToolkit(str(facts.python.executable) if facts else None))
    return (*(_load_module(facts, after.torch_cuda or version) if facts else ()), fix)


def _load_module(facts: Facts, wanted: Version) -> tuple[Fix, ...]:
    """The cluster's module nearest to this CUDA, in place of any that is loaded."""
    modules = facts.host.cuda_modules
    if not (fitting := [each for each in modules if not each.loaded and each.release.major == wanted.major]):
        return ()
    best = min(fitting, key=lambda each: abs(each.release.minor - wanted.minor))
    steps = [*(("unload", each.name) for each in modules if each.loaded), ("load", best.name)]
    script = " && ".join(shlex.join(["module", *step]) for step in steps)
    return (Fix(f"Load the cluster's CUDA {best.release}.", ByHand(script)),)


def unseen_headers(facts: Facts, toolkit: Toolkit) -> Path | None:
    """The toolkit's headers, unless a variable shows them to the C++ compiler, as conda's activation does."""
    folder = toolkit.include_dirs[0]
    values = (facts.python.torch_variable(name, facts.variables) for name in (*FLAG_VARIABLES, *INCLUDE_VARIABLES))
    return None if any(str(folder) in value for value in values if value) else folder


def add_parts(facts: Facts, files: Sequence[str]) -> Action | None:
    """The action that adds these headers or libraries to torch's toolkit, if that is conda's."""
    toolkit, packages = facts.extension_tools.toolkit, [*dict.fromkeys(map(conda_package, files))]
    if not (
        toolkit and toolkit.version and toolkit.layout == "conda" and toolkit.version.major >= 12 and all(packages)
    ):
        return None
    pin = f"cuda-version={release(toolkit.version)}"
    return CondaInstall((*filter(None, packages), pin), facts.host.conda or "conda", toolkit.root)


def repair(facts: Facts, toolkit: Toolkit) -> tuple[Fix, ...]:
    """Make a toolkit whole, if it is conda's, or NVIDIA's wheels in this interpreter's own environment."""
    if not toolkit.runtime_version and (action := add_parts(facts, ["cuda_runtime.h", "cuda/std"])):
        return (Fix("Install them.", action),)
    prefix, version = facts.python.prefix, toolkit.version
    if not (toolkit.layout == "wheel" and version and prefix and toolkit.root.is_relative_to(prefix)):
        return ()
    whole = f"cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]=={release(version)}.*"
    return (Fix("Install all its parts from one release.", Install(facts.python.installer, (whole,))),)


@advises("toolkit.bad-home")
def _one_folder(values: Values) -> Iterator[Fix]:
    root = values.get("name", "").removesuffix("/bin/nvcc")
    if ":" in root and (folder := next((part for part in root.split(":") if part.startswith("/")), None)):
        yield Fix("CUDA_HOME names one folder, not a list: drop the colon.", SetVariable("CUDA_HOME", folder))


@advises("toolkit.glibc-conflict")
def _toolkit_for_glibc(values: Values) -> Iterator[Fix]:
    yield Fix(AS_SYSTEM_HEADERS, prepend_expression("CPLUS_INCLUDE_PATH", "$CUDA_HOME/include"))
    if "name" in values:
        glibc = "2.42" if values["name"].startswith("rsqrt") else "2.41"
        yield Fix(f"This is glibc {glibc} or later: use CUDA {CUDA_FOR_GLIBC[glibc]} or later.")
    gcc = newest_compiler(setup_from_log(values), "gcc")
    packages = (f"gxx_linux-64={gcc}" if gcc else "gxx_linux-64", "sysroot_linux-64=2.28")
    yield Fix("Use conda-forge's gcc with older glibc headers.", CondaInstall(packages))


@advises("toolkit.headers-missing")
def _headers(values: Values) -> Iterator[Fix]:
    folder, _, name = values.get("name", "").rpartition("/")
    if re.match(r"(nv|cuda|cub|thrust)\b", folder):
        show = prepend_expression("CPATH", "$CUDA_HOME/include/cccl:$CUDA_HOME/include")
        yield Fix("Point the build at the toolkit's CCCL, which CUDA 13 keeps in include/cccl.", show)
        yield Fix("If the toolkit has no CCCL, install it.", CondaInstall(("cuda-cccl", *cuda_pin(values))))
    elif name.startswith("nvshmem"):
        install = Install(Installer(), (f"nvidia-nvshmem-cu{values.get('cuda', '12').partition('.')[0]}",))
        yield Fix("NVSHMEM is not part of the toolkit. Install it whole, and name its folder in NVSHMEM_DIR.", install)
    elif folder in ("infiniband", "rdma"):
        install_rdma = ByHand("sudo apt-get install libibverbs-dev librdmacm-dev", needs_root=True)
        yield Fix("Install the headers of rdma-core. On Debian and Ubuntu:", install_rdma)
    elif name.startswith("cudnn"):
        yield Fix("cuDNN is not part of the toolkit. Use the copy that came with torch.", _headers_of_wheel("cudnn"))
    elif library := re.match("cu(?:blas|sparse|solver|rand|fft)", name):
        yield general_remedy("toolkit.headers-missing", CondaInstall((f"lib{library[0]}-dev", *cuda_pin(values))))
    elif name.startswith("cuda"):
        yield Fix("Point the build at the toolkit's headers.", prepend_expression("CPATH", "$CUDA_HOME/include"))
        yield general_remedy("toolkit.headers-missing")


@advises("nccl.headers-missing")
def _nccl_headers(values: Values) -> Iterator[Fix]:
    yield Fix("Build against the NCCL that came with torch.", _headers_of_wheel("nccl"))
    yield Fix("Install NCCL with its headers.", CondaInstall(("nccl",)))


def _headers_of_wheel(package: str) -> Action:
    return prepend_expression(
        "CPATH", f"$(python -c 'import nvidia.{package} as p; print(list(p.__path__)[0])')/include"
    )
