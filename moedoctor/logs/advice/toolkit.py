"""Advice on the toolkit, NCCL, architectures and the torch that goes with them."""

from __future__ import annotations

import re
from collections.abc import Iterator

from packaging.version import Version

from moedoctor.catalog import releases
from moedoctor.catalog.compatibility import (
    CUDA_FOR_GLIBC,
    CUDA_FOR_STANDARD,
)
from moedoctor.findings import Fix
from moedoctor.fixes import (
    conda_create,
    conda_install,
    export,
    pip_command,
    torch_index,
)
from moedoctor.logs.advice.registry import Values, advises, remedy
from moedoctor.logs.advice.values import cuda_pin, feature_named, newest_compilers

# What a source needs in place of a name that is gone.
_EDITS = {
    "Deprecated": "pass tensor.scalar_type() to AT_DISPATCH in place of tensor.type()",
    "AT_CHECK": "replace AT_CHECK with TORCH_CHECK",
    r"D?CHECK_[A-Z]{2}": "write TORCH_CHECK_EQ for CHECK_EQ, and so on",
    "THCudaCheck": "replace THCudaCheck with C10_CUDA_CHECK",
    "THCCeilDiv": "replace THCCeilDiv with at::ceil_div, from <ATen/ceil_div.h>",
    r"THC/THC\.h": "include <ATen/cuda/CUDAContext.h> in place of <THC/THC.h>, and port the THC calls",
    r"(FLT|DBL)_\w+": "add `#include <cfloat>`",
    "thrust": "include the Thrust header of each function, such as <thrust/execution_policy.h> for thrust::device",
}


def torch_for(cuda: str, *, runs_newer_minor: bool = True) -> Iterator[Fix]:
    """The wheels of this CUDA, else of the nearest one of its major version."""
    wanted = Version(cuda)
    same_major = [known for known in releases.TORCH_WHEELS if Version(known).major == wanted.major]
    fitting = [known for known in same_major if Version(known) <= wanted] or same_major[: int(runs_newer_minor)]
    if fitting:
        first, last = releases.TORCH_WHEELS[fitting[-1]]
        index = torch_index("cu" + fitting[-1].replace(".", ""))
        span = f"{first} to {last}" if last else f"{first} or later"
        summary = f"Install a torch built for CUDA {fitting[-1]} (torch {span})."
        yield Fix(summary, pip_command("install", "--force-reinstall", "torch", *index))


def _toolkit(cuda: str) -> Fix:
    if Version(cuda).major < 12:
        return Fix(f"Install torch's CUDA {cuda} from NVIDIA, and set CUDA_HOME to it.")
    command = conda_create(f"cuda-{cuda}", f"cuda-toolkit={cuda}")
    return Fix(f"Install torch's CUDA {cuda}, which needs no root, and set CUDA_HOME to that environment.", command)


@advises("toolkit.missing")
def _any_toolkit(values: Values) -> Iterator[Fix]:
    yield Fix("If a toolkit is installed, set CUDA_HOME to its root and put its bin folder on PATH.")
    if "torch_cuda" in values:
        yield _toolkit(values["torch_cuda"])
    else:
        yield Fix("Install the toolkit of torch's CUDA version.", 'python -c "import torch; print(torch.version.cuda)"')


@advises("toolkit.bad-home")
def _home(values: Values) -> Iterator[Fix]:
    root = values.get("name", "").removesuffix("/bin/nvcc")
    if ":" in root and (folder := next((part for part in root.split(":") if part.startswith("/")), None)):
        yield Fix("CUDA_HOME names one folder, not a list: drop the colon.", export(CUDA_HOME=folder))


@advises("toolkit.torch-mismatch")
def _same_cuda(values: Values) -> Iterator[Fix]:
    if "torch_cuda" in values:
        yield _toolkit(values["torch_cuda"])
    if "cuda" in values:
        yield from torch_for(values["cuda"])


@advises("toolkit.too-old")
def _newer_toolkit(values: Values) -> Iterator[Fix]:
    feature = feature_named(values)
    needed = (
        values.get("needed") or CUDA_FOR_STANDARD.get(int(values.get("standard", 0))) or (feature and feature.since)
    )
    if needed:
        yield Fix(f"Set CUDA_HOME to CUDA {needed} or later, with a torch built for the same major version.")


@advises("toolkit.too-new", "torch.api-removed")
def _older_release(values: Values) -> Iterator[Fix]:
    edits = (edit for name, edit in _EDITS.items() if re.fullmatch(name, values.get("name", "")))
    if edit := next(edits, None):
        yield Fix(f"In the project's source, {edit}.")
    name = re.sub(r"^THC/.*", "THCState", values.get("name", ""))  # The catalog knows each feature by one of its names.
    feature = feature_named({"name": re.sub(r"^texture(Reference)?$", "cudaBindTexture", name)})
    if feature and feature.removed:
        yield Fix("Use a newer release of the project.")
        yield Fix(f"Use a {feature.product} before {feature.removed}, which removed {feature.title}.")
    elif edit:
        yield Fix("Use a newer release of the project, or the versions that it was written for.")
    elif "cccl" in values:
        yield Fix("Use a release of the project that supports CUDA 13.")
        yield Fix("Use a CUDA 12 toolkit, with a torch built for it.")


@advises("torch.too-old")
def _newer_torch(values: Values) -> Iterator[Fix]:
    if "needed" in values:
        yield remedy("torch.too-old", pip_command("install", f"torch>={values['needed']}"))


@advises("nccl.version")
def _newer_nccl(values: Values) -> Iterator[Fix]:
    if (feature := feature_named(values)) and feature.since:
        yield Fix(f"Use NCCL {feature.since} or later, for the headers and for the library.")
    yield remedy("nccl.version")


@advises("toolkit.glibc-conflict")
def _toolkit_for_glibc(values: Values) -> Iterator[Fix]:
    command = 'export CPLUS_INCLUDE_PATH="$CUDA_HOME/include${CPLUS_INCLUDE_PATH:+:$CPLUS_INCLUDE_PATH}"'
    yield Fix("Have the toolkit's headers read as system headers, where nvcc allows the difference.", command)
    if "name" in values:
        glibc = "2.42" if values["name"].startswith("rsqrt") else "2.41"
        yield Fix(f"This is glibc {glibc} or later: use CUDA {CUDA_FOR_GLIBC[glibc]} or later.")
    gcc, _ = newest_compilers(values)
    compiler = f"gxx_linux-64={gcc}" if gcc else "gxx_linux-64"
    yield Fix("Use conda-forge's gcc with older glibc headers.", conda_install(compiler, "sysroot_linux-64=2.28"))


@advises("toolkit.headers-missing")
def _headers(values: Values) -> Iterator[Fix]:
    folder, _, name = values.get("name", "").rpartition("/")
    if re.match(r"(nv|cuda|cub|thrust)\b", folder):
        command = 'export CPATH="$CUDA_HOME/include/cccl:$CUDA_HOME/include${CPATH:+:$CPATH}"'
        yield Fix("Point the build at the toolkit's CCCL, which CUDA 13 keeps in include/cccl.", command)
        yield Fix("If the toolkit has no CCCL, install it.", conda_install("cuda-cccl", *cuda_pin(values)))
    elif name.startswith("cudnn"):
        yield Fix("cuDNN is not part of the toolkit. Use the copy that came with torch.", _from_wheel("cudnn", "CPATH"))
    elif library := re.match("cu(?:blas|sparse|solver|rand|fft)", name):
        yield remedy("toolkit.headers-missing", conda_install(f"lib{library[0]}-dev", *cuda_pin(values)))
    elif name.startswith("cuda"):
        yield Fix("Point the build at the toolkit's headers.", 'export CPATH="$CUDA_HOME/include${CPATH:+:$CPATH}"')
        yield remedy("toolkit.headers-missing")


def _from_wheel(package: str, variable: str) -> str:
    folder = f"$(python -c 'import nvidia.{package} as p; print(list(p.__path__)[0])')/include"
    return f'export {variable}="{folder}${{{variable}:+:${variable}}}"'


@advises("nccl.headers-missing")
def _nccl(values: Values) -> Iterator[Fix]:
    yield Fix("Build against the NCCL that came with torch.", _from_wheel("nccl", "CPATH"))
    yield Fix("Install NCCL with its headers.", conda_install("nccl"))


@advises("arch.unsupported")
def _arch(values: Values) -> Iterator[Fix]:
    if "nvrtc" in values:
        yield Fix("Use a torch and a toolkit of a CUDA that knows this GPU: the NVRTC that loads comes with them.")
    if lowest := re.search(r"(\d+)(\d)(a?)", values.get("lowest", "")):
        listed = f"{lowest[1]}.{lowest[2]}{lowest[3]}"
        yield Fix(f"Build only for GPUs of {lowest[0]} or later.", export(TORCH_CUDA_ARCH_LIST=listed))
    arch = re.sub(r"compute_|sm_|\.|\+PTX", "", values.get("arch", ""))
    if first := releases.FIRST_CUDA.get(arch) or releases.FIRST_CUDA.get(arch.rstrip("a")):
        yield Fix(f"sm_{arch} needs CUDA {first} or later, in the toolkit and in torch.")
        yield Fix("Name an older architecture in TORCH_CUDA_ARCH_LIST, with +PTX: later GPUs run its PTX.")
    elif last := releases.LAST_CUDA.get(arch):
        yield Fix(f"Take sm_{arch} out of TORCH_CUDA_ARCH_LIST or the project's flags.")
        yield Fix(f"If that is your GPU, use CUDA {last} or earlier.")
    elif not (lowest or "nvrtc" in values):
        command = "nvidia-smi --query-gpu=name,compute_cap --format=csv"
        yield Fix("Put only your GPU's number in TORCH_CUDA_ARCH_LIST, and rebuild. This shows it:", command)
        yield Fix("If that is the one refused, use a release of the project, torch and toolkit that supports it.")


@advises("build.no-arch")
def _arch_list(values: Values) -> Iterator[Fix]:
    yield Fix("Name the GPUs that will run the code; 8.0 is an A100.", export(TORCH_CUDA_ARCH_LIST="8.0+PTX"))


@advises("toolkit.inconsistent")
def _whole_toolkit(values: Values) -> Iterator[Fix]:
    yield remedy("toolkit.inconsistent")
    if cuda := values.get("torch_cuda"):
        yield _toolkit(cuda)


@advises("torch.cpu-only")
def _cuda_torch(values: Values) -> Iterator[Fix]:
    if "cuda" in values:
        yield from torch_for(values["cuda"])
