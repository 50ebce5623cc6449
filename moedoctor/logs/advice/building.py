"""Advice on pip, ninja, the linker and Python's part in a build."""

from __future__ import annotations

import re
from collections.abc import Iterator

from moedoctor.catalog import releases
from moedoctor.catalog.releases import conda_package
from moedoctor.findings import Fix
from moedoctor.fixes import (
    PYTHON_WITH_HEADERS,
    conda_install,
    debian_python_headers,
    export,
    pip_command,
)
from moedoctor.logs.advice.registry import Values, advises, remedy
from moedoctor.logs.advice.values import cuda_pin


@advises("build.out-of-memory")
def _fewer_jobs(values: Values) -> Iterator[Fix]:
    yield remedy("build.out-of-memory", export(MAX_JOBS="2"))


@advises("build.stale")
def _clean(values: Values) -> Iterator[Fix]:
    yield Fix("Remove the project's build folder, or its folder under ~/.cache/torch_extensions, and build again.")


@advises("link.library-missing")
def _library_path(values: Values) -> Iterator[Fix]:
    name = values.get("name", "")
    if name == "cuda":
        command = 'export LIBRARY_PATH="$CUDA_HOME/lib64/stubs:$CUDA_HOME/lib/stubs${LIBRARY_PATH:+:$LIBRARY_PATH}"'
        yield Fix("Link against the toolkit's stub of the driver. Keep it off LD_LIBRARY_PATH.", command)
    elif re.fullmatch(r"cudart(_static)?|cudadevrt|nvrtc|cu(blas(Lt)?|sparse|solver|rand|fft)", name):
        command = 'export LIBRARY_PATH="$CUDA_HOME/lib64:$CUDA_HOME/lib${LIBRARY_PATH:+:$LIBRARY_PATH}"'
        yield Fix("Name both of the toolkit's library folders: conda's toolkit has lib and no lib64.", command)
        package = str(conda_package(name))
        yield Fix(f"If lib{name} is in neither, install it.", conda_install(package, *cuda_pin(values)))
    elif name in ("nccl", "cudnn"):
        summary = f"Install lib{name}.so, and add its folder to LIBRARY_PATH. torch's copy has only a versioned name."
        yield Fix(summary, conda_install(name, *cuda_pin(values)))


@advises("python.headers-missing")
def _python_headers(values: Values) -> Iterator[Fix]:
    yield PYTHON_WITH_HEADERS
    yield debian_python_headers(values.get("python", "3"))


@advises("python.dependency-missing")
def _dependency(values: Values) -> Iterator[Fix]:
    # An import name need not be the package's name on PyPI, where anyone may have taken it.
    if distribution := releases.DISTRIBUTIONS.get(values.get("name", "").replace("cmake", "CMake")):
        bound = f">={values['needed']}" if "needed" in values else ""
        then = ", then build with --no-build-isolation: an isolated build does not see it" * ("isolated" in values)
        yield Fix(f"Install it with the same interpreter{then}.", pip_command("install", distribution + bound))
    elif "isolated" in values:
        yield Fix("Install that package, then build with --no-build-isolation: an isolated build does not see it.")


@advises("build.isolation")
def _no_isolation(values: Values) -> Iterator[Fix]:
    yield Fix(
        "Install torch first. Then, in the project's folder or with its name for the dot:",
        pip_command("install", "--no-build-isolation", "."),
    )
    yield Fix("With uv, pass the same flag, or list the package under no-build-isolation-package in [tool.uv].")


@advises("ninja.missing")
def _ninja(values: Values) -> Iterator[Fix]:
    yield Fix("Install ninja, and activate the environment so that it is on PATH.", pip_command("install", "ninja"))


@advises("log.unrecognised")
def _whole_log(values: Values) -> Iterator[Fix]:
    if "cut" in values:
        yield Fix("Explain the whole output, with stderr (`2>&1`) and with `pip install -v`.")
    elif re.fullmatch(r"torch/\w+\.h|ATen/ATen\.h", values.get("name", "")):
        command = "python -c 'from torch.utils.cpp_extension import include_paths; print(include_paths())'"
        yield Fix("Build with torch's CppExtension or CUDAExtension, or pass torch's folders with -I.", command)
    elif re.match(r"(cutlass|cute|glm|Eigen|fmt|ck|\S*third_?party)/", values.get("name", "")):
        yield Fix("Projects often keep this library in a git submodule.", "git submodule update --init --recursive")


@advises("ninja.no-op")
def _unedited_torch(values: Values) -> Iterator[Fix]:
    yield Fix(
        "If `ninja -v` was changed to `ninja --version` in torch/utils/cpp_extension.py, that only hid a compile "
        "error. Install the same torch again with `--force-reinstall --no-deps`, rebuild, and explain that output."
    )


@advises("build.stale-lock")
def _lock(values: Values) -> Iterator[Fix]:
    command = 'find "${TORCH_EXTENSIONS_DIR:-$HOME/.cache/torch_extensions}" -name lock'
    yield Fix("Make sure that no build is running, then delete the extension's lock. This lists them:", command)
