"""What each release of CUDA and gcc has and needs. An installed file or a trial compile outranks these tables."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from packaging.version import Version

OLDEST_TORCH_FOR_MOECORE = Version("2.6")

# The oldest driver that runs code from each CUDA major version.
# https://docs.nvidia.com/deploy/cuda-compatibility/minor-version-compatibility.html
OLDEST_DRIVER = {10: "440.33", 11: "450.80.02", 12: "525.60.13", 13: "580"}

# The next two map "from this release on" to the oldest major version of gcc.
GCC_FOR_NVCC = {"11.0": 5, "11.4": 6}
# torch's headers need C++17 from 2.1, refuse gcc 8 from 2.2.2 (pytorch/pytorch#120126), and need C++20 from 2.14.
GCC_FOR_TORCH_HEADERS = {"1.8": 5, "2.1": 7, "2.2.2": 9, "2.14": 11}


parse_version = functools.cache(Version)
"""The search reads the same few entries of these tables thousands of times."""


def oldest_gcc(table: Mapping[str, int], version: Version | None) -> int:
    """Return the oldest major version of gcc that `table` allows for this release, or 0 if that is not known."""
    reached = (gcc for since, gcc in table.items() if version and version.release >= parse_version(since).release)
    return max(reached, default=0)


# The newest (gcc, clang) of each toolkit, for one whose host_config.h cannot be read. From nixpkgs' and Spack's tables.
NEWEST_COMPILERS = {
    "10.0": (7, 6), "10.1": (8, 8), "10.2": (8, 8),
    "11.0": (9, 9), "11.1": (10, 10), "11.2": (10, 11), "11.3": (10, 11), "11.4": (11, 12), "11.5": (11, 12),
    "11.6": (11, 13), "11.7": (11, 13), "11.8": (11, 14),
    "12.0": (12, 14), "12.1": (12, 15), "12.2": (12, 16), "12.3": (12, 16), "12.4": (13, 17), "12.5": (13, 17),
    "12.6": (13, 18), "12.8": (14, 19), "12.9": (14, 19),
    "13.0": (15, 20), "13.1": (15, 21), "13.2": (15, 21), "13.3": (15, 21), "13.4": (16, 22), "13.5": (16, 22),
}  # fmt: skip

# The oldest toolkit for each -std, from CMake's Modules/Compiler/NVIDIA.cmake.
CUDA_FOR_STANDARD = {17: Version("11.0"), 20: Version("12.0"), 23: Version("13.3")}

# "From this glibc on" to the oldest toolkit whose maths headers agree with it (NVIDIA/cuda-samples#378).
CUDA_FOR_GLIBC = {"2.41": Version("13.0"), "2.42": Version("13.2")}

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

# The toolkits that can be fetched, each with its exact release. PyPI has a whole nvcc from CUDA 13 on, and
# conda-forge from 12.
FETCHABLE = {
    **{f"12.{minor}": f"12.{minor}" for minor in (0, 1, 2, 4, 6, 8, 9)},
    **{"13.0": "13.0.3", "13.2": "13.2.1", "13.4": "13.4.1"},
}

# Jetson's GPUs. With each, the CUDA from which torch lets the code of a desktop GPU run on it; None for never.
# `DEVICE_REQUIREMENT` in torch/cuda/__init__.py, and pytorch/pytorch#186285.
JETSON = {53: None, 62: None, 72: Version("13.2"), 87: Version("13.2"), 101: None}


def toolkit_to_fetch(cuda: Version, gpus: Iterable[int] = (), glibc: Version | None = None) -> Version | None:
    """The release of `cuda`'s major version that is nearest to it, knows these GPUs and agrees with this glibc."""
    offered = [each for each in map(Version, FETCHABLE) if each.major == cuda.major]
    needs = [Version(FIRST_CUDA.get(str(sm), "0")) for sm in gpus]
    needs += [oldest for since, oldest in CUDA_FOR_GLIBC.items() if glibc and glibc >= parse_version(since)]
    oldest = max((each for each in needs if each.major == cuda.major), default=Version("0"))
    offered = [each for each in offered if each >= oldest]
    return max((each for each in offered if each <= cuda), default=min(offered, default=None))


def release(version: Version) -> str:
    """Return the major and minor version, such as "12.4" for 12.4.131."""
    return f"{version.major}.{version.minor}"


def ptx_isa(cuda: Version) -> tuple[int, int] | None:
    """The newest PTX that this CUDA writes and that its driver reads; None past the known releases."""
    if release(cuda) not in NEWEST_COMPILERS:
        return None
    irregular = {"10.0": (6, 3), "10.1": (6, 4), "10.2": (6, 5), "12.6": (8, 5), "12.8": (8, 7), "12.9": (8, 8)}
    return irregular.get(release(cuda), (cuda.major - 4, cuda.minor))
