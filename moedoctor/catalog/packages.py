"""Names of packages: extensions with known habits, and which package holds a given header, library or module."""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class KnownPackage:
    title: str
    compiled: str | None = None
    """The top-level compiled module that it cannot do without. None where all are optional or built on first use."""
    entry: str | None = None
    """A submodule that loads the compiled module, where the package itself may not."""
    gpu_library: str | None = None
    """A library that the compiled module names unless its build fell back to the CPU."""


KNOWN_PACKAGES = {
    "tutel": KnownPackage("Tutel", "tutel_custom_kernel", "tutel.impls.jit_compiler", "libnvrtc"),
    "fmoe": KnownPackage("FastMoE", "fmoe_cuda"),
    "colossalai": KnownPackage("ColossalAI"),
    "deepspeed": KnownPackage("DeepSpeed"),
    "megablocks": KnownPackage("MegaBlocks", "megablocks_ops"),
    "flash_attn": KnownPackage("flash-attn", entry="flash_attn.flash_attn_interface"),
    "apex": KnownPackage("apex"),
}

# Compiled modules that lie beside these packages in some releases or builds only.
OPTIONAL_COMPILED = {
    "flash_attn": ("flash_attn_2_cuda", "flash_attn_cuda"),
    "apex": ("amp_C", "apex_C", "fused_layer_norm_cuda"),
}

# The names that people know, where they are not the ones to import.
IMPORT_NAMES = {"fastmoe": "fmoe", "flash-attention": "flash_attn"}


def compiled_names(package: str) -> tuple[str, ...]:
    known = KNOWN_PACKAGES.get(package)
    return (*([known.compiled] if known and known.compiled else []), *OPTIONAL_COMPILED.get(package, ()))


def package_of(compiled: str) -> KnownPackage | None:
    return next((known for package, known in KNOWN_PACKAGES.items() if compiled in compiled_names(package)), None)


# conda-forge's package for a CUDA header or library, by the start of its name. The first that fits is taken.
_CONDA_PACKAGES = {
    r"(cublas|cusparse(?!Lt)|cusolver|curand|cufft|cufile|nvjpeg)": r"lib\1-dev",
    r"(nccl|cudnn)": r"\1",
    r"nvrtc": "cuda-nvrtc-dev",
    r"nvml|nvidia-ml": "cuda-nvml-dev",
    r"nvtx3/|nvToolsExt": "cuda-nvtx-dev",
    r"cuda_profiler_api|cudaProfiler": "cuda-profiler-api",
    r"(cub|thrust|cuda|nv)/": "cuda-cccl",
    r"cuda$": "cuda-driver-dev",
    r"cuda(rt|devrt|_runtime|_fp|_bf|\.h)": "cuda-cudart-dev",
}


def conda_package(name: str) -> str | None:
    """Return conda-forge's package for a header such as "cusparse.h", or for a library such as "cusparse"."""
    matches = ((re.match(pattern, name), package) for pattern, package in _CONDA_PACKAGES.items())
    return next((match.expand(package) for match, package in matches if match), None)


# Import names that extensions often need and do not declare, with their names on PyPI.
DISTRIBUTIONS = {
    **{name: name for name in ("einops", "ninja", "numpy", "packaging", "psutil", "pybind11", "setuptools", "wheel")},
    **{"CMake": "cmake", "Cython": "Cython", "distutils": "setuptools", "tree": "dm-tree", "yaml": "PyYAML"},
}

# Libraries of other software that extensions link, by the start of their names: its name, and its packages on Debian
# and on conda-forge.
SYSTEM_LIBRARIES = {
    r"lib(av(util|codec|format|device|filter)|sw(scale|resample))\.": ("FFmpeg", "ffmpeg", "ffmpeg"),
    r"libsox\.": ("SoX", "libsox-dev", "sox"),
    r"libsndfile\.": ("libsndfile", "libsndfile1", "libsndfile"),
    r"lib(E?GL|OpenGL)\.": ("OpenGL", "libgl1 libegl1", "libgl libegl"),
    r"libaio\.": ("libaio", "libaio-dev", "libaio"),
    r"libnuma\.": ("libnuma", "libnuma1", "libnuma"),
    r"lib(ibverbs|rdmacm|mlx5)\.": ("rdma-core", "rdma-core", "rdma-core"),
    r"libmpi(_cxx)?\.so\.40": ("Open MPI", "libopenmpi-dev", "openmpi"),
    r"libgomp\.": ("gcc's OpenMP", "libgomp1", "libgomp"),
}
