"""Advice on the build's own machinery, and on the edits that a project's source needs."""

from __future__ import annotations

import re
from collections.abc import Iterator

from moedoctor.actions import ByHand, Install, Installer, SetVariable
from moedoctor.findings import Fix
from moedoctor.remedies.from_log import Values, advises, feature_named, general_remedy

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


@advises("toolkit.too-new", "torch.api-removed")
def _port_the_source(values: Values) -> Iterator[Fix]:
    name = values.get("name", "")
    if "stub" in values:
        flag = SetVariable("NVCC_APPEND_FLAGS", "-static-global-template-stub=false")
        yield Fix("Have nvcc keep the stubs visible, and rebuild from a clean build folder.", flag)
    if edit := next((edit for pattern, edit in _EDITS.items() if re.fullmatch(pattern, name)), None):
        yield Fix(f"In the project's source, {edit}.")
    # The catalog knows each feature by one of its names.
    feature = feature_named(re.sub(r"^texture(Reference)?$", "cudaBindTexture", re.sub(r"^THC/.*", "THCState", name)))
    if feature and feature.removed:
        yield Fix("Use a newer release of the project.")
        yield Fix(f"Use a {feature.product} before {feature.removed}, which removed {feature.title}.")
    elif edit:
        yield Fix("Use a newer release of the project, or the versions that it was written for.")
    elif "cccl" in values:
        yield Fix("Use a release of the project that supports CUDA 13.")
        yield Fix("Use a CUDA 12 toolkit, with a torch built for it.")


@advises("build.out-of-memory")
def _fewer_jobs(values: Values) -> Iterator[Fix]:
    yield general_remedy("build.out-of-memory", SetVariable("MAX_JOBS", "2"))


@advises("build.stale")
def _clean(values: Values) -> Iterator[Fix]:
    yield Fix("Delete the objects in the project's build folder, or under ~/.cache/torch_extensions, and build again.")


@advises("build.isolation")
def _no_isolation(values: Values) -> Iterator[Fix]:
    install = ByHand("python -m pip install --no-build-isolation .")
    yield Fix("Install torch first. Then, in the project's folder or with its name for the dot:", install)
    yield Fix("With uv, pass the same flag, or list the package under no-build-isolation-package in [tool.uv].")


@advises("ninja.missing")
def _ninja(values: Values) -> Iterator[Fix]:
    yield Fix("Install ninja, and activate the environment so that it is on PATH.", Install(Installer(), ("ninja",)))


@advises("log.unrecognised")
def _whole_log(values: Values) -> Iterator[Fix]:
    if "cut" in values:
        yield Fix("Explain the whole output, with stderr (`2>&1`) and with `pip install -v`.")
    elif re.fullmatch(r"torch/\w+\.h|ATen/ATen\.h", values.get("name", "")):
        show = ByHand("python -c 'from torch.utils.cpp_extension import include_paths; print(include_paths())'")
        yield Fix("Build with torch's CppExtension or CUDAExtension, or pass torch's folders with -I.", show)
    if "log" in values:
        check = ByHand.run("moedoctor", "check", "--log", values["log"])
        yield Fix("Start from this line, not the last. On the machine that wrote the log, look for the cause:", check)


@advises("link.symbol-undefined")
def _definition(values: Values) -> Iterator[Fix]:
    if "nvshmem" in values.get("name", ""):
        yield Fix("Use the NVSHMEM that the project asks for, built with the features that it names, such as IBGDA.")
    elif "windows" in values and "data_ptr<long>" in values.get("name", ""):
        yield Fix("Write int64_t for long in the project's source: on Windows, long has 32 bits.")
    elif package := values.get("package"):
        yield Fix(f"Install another release of {package}, one that is made for the libraries that you have.")
    yield general_remedy("link.symbol-undefined")


@advises("ninja.no-op")
def _unedited_torch(values: Values) -> Iterator[Fix]:
    yield Fix(
        "If `ninja -v` was changed to `ninja --version` in torch/utils/cpp_extension.py, that only hid a compile "
        "error. Install the same torch again with `--force-reinstall --no-deps`, rebuild, and explain that output."
    )


@advises("build.stale-lock")
def _lock(values: Values) -> Iterator[Fix]:
    show = ByHand('find "${TORCH_EXTENSIONS_DIR:-$HOME/.cache/torch_extensions}" -name lock')
    yield Fix("Make sure that no build is running, then delete the extension's lock. This lists them:", show)
