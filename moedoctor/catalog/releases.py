"""What each release of CUDA, torch and gcc has and needs, for advice about a machine that cannot be examined."""

from __future__ import annotations

import re

# The first and last torch with an official wheel for each CUDA; None where wheels are still made.
# pytorch/pytorch RELEASE.md, and https://pytorch.org/get-started/previous-versions/
TORCH_WHEELS = {
    "10.2": ("1.5", "1.12"),
    "11.1": ("1.8", "1.10"),
    "11.3": ("1.10", "1.12"),
    "11.6": ("1.12", "1.13"),
    "11.7": ("1.13", "2.0"),
    "11.8": ("2.0", "2.7"),
    "12.1": ("2.1", "2.5"),
    "12.4": ("2.4", "2.6"),
    "12.6": ("2.6", None),
    "12.8": ("2.7", "2.11"),
    "13.0": ("2.9", None),
}

# The first toolkit that knows an architecture, and the last. JuliaGPU/CUDA.jl, CUDACore/src/compatibility.jl
FIRST_CUDA = {
    **{"75": "10.0", "80": "11.0", "86": "11.1", "87": "11.4", "89": "11.8", "90": "11.8", "90a": "12.0"},
    **{"100": "12.8", "120": "12.8", "103": "12.9", "121": "12.9", "100f": "12.9", "120f": "12.9"},
    **{"88": "13.0", "110": "13.0", "107": "13.4"},
}
LAST_CUDA = {
    **{"30": "10.2", "32": "10.2", "35": "11.8", "37": "11.8"},
    **dict.fromkeys(("50", "52", "53", "60", "61", "62", "70", "72", "101"), "12.9"),
}

# The first gcc that takes each -std under that name and has the most of it.
GCC_FOR_STANDARD = {"14": 5, "17": 7, "20": 10, "23": 11}
# The first whose __cplusplus then has that standard's value, which torch's headers test.
GCC_FOR_STANDARD_MACRO = {**GCC_FOR_STANDARD, "20": 11, "23": 14}

# The gcc whose libstdc++ first has each symbol version. https://gcc.gnu.org/onlinedocs/libstdc++/manual/abi.html
GCC_FOR_SYMBOL_VERSION = {
    **{f"GLIBCXX_3.4.{n}": gcc for n, gcc in enumerate((5, 5, 6, 7, 7, 8, 9, 9, 10, 11, 12, 13, 13, 14, 15), 20)},
    **{f"CXXABI_1.3.{n}": gcc for n, gcc in enumerate((5, 5, 6, 7, 9, 11, 13, 14), 8)},
}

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
    """`name` is as in "cusparse.h", or "cusparse" for the library."""
    matches = ((re.match(pattern, name), package) for pattern, package in _CONDA_PACKAGES.items())
    return next((match.expand(package) for match, package in matches if match), None)


# Import names that extensions often need and do not declare, with their names on PyPI.
DISTRIBUTIONS = {
    **{name: name for name in ("einops", "ninja", "numpy", "packaging", "psutil", "pybind11", "setuptools", "wheel")},
    **{"CMake": "cmake", "Cython": "Cython", "distutils": "setuptools", "tree": "dm-tree", "yaml": "PyYAML"},
}
