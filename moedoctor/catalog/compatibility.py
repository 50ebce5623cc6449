"""Compatibility tables. They are the fallback: what an installed file or a trial compile says outranks them."""

from __future__ import annotations

from collections.abc import Mapping

from packaging.version import Version

OLDEST_TORCH_FOR_MOECORE = Version("2.6")

# The oldest driver that runs code from each CUDA major version.
# https://docs.nvidia.com/deploy/cuda-compatibility/minor-version-compatibility.html
OLDEST_DRIVER = {11: "450.80.02", 12: "525.60.13", 13: "580"}

# For each CUDA major version, a folder of https://download.pytorch.org/whl/ that has many torch releases.
TORCH_INDEX = {11: "cu118", 12: "cu126", 13: "cu130"}

# The next two map "from this release on" to the oldest major version of gcc.
GCC_FOR_NVCC = {"11.0": 5, "11.4": 6}
# torch's headers need C++17 from 2.1, refuse gcc 8 from 2.2.2 (pytorch/pytorch#120126), and need C++20 from 2.14.
GCC_FOR_TORCH_HEADERS = {"1.8": 5, "2.1": 7, "2.2.2": 9, "2.14": 11}


def oldest_gcc(table: Mapping[str, int], version: Version | None) -> int:
    """0 where nothing is known."""
    reached = (gcc for since, gcc in table.items() if version and version.release >= Version(since).release)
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


def release(version: Version) -> str:
    """12.4 for 12.4.131."""
    return f"{version.major}.{version.minor}"


def ptx_isa(cuda: Version) -> tuple[int, int] | None:
    """The newest PTX that this CUDA writes and that its driver reads; None past the known releases."""
    if release(cuda) not in NEWEST_COMPILERS:
        return None
    irregular = {"10.0": (6, 3), "10.1": (6, 4), "10.2": (6, 5), "12.6": (8, 5), "12.8": (8, 7), "12.9": (8, 8)}
    return irregular.get(release(cuda), (cuda.major - 4, cuda.minor))
