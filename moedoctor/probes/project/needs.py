"""What a source tree needs in order to build, as far as its text shows, and where it says so."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

# These reach torch through C, so neither its C++ standard nor its string ABI binds their users.
STABLE_TORCH_HEADERS = ("torch/csrc/stable/", "torch/headeronly/", "torch/csrc/inductor/aoti_torch/c/")


@dataclass(frozen=True)
class Use:
    name: str
    where: str
    """A file, relative to the root, and a line."""
    certain: bool = True
    """False below a condition that cannot be decided, and in a file that may not be compiled."""


@dataclass(frozen=True)
class Needs:
    """Except for the standards, each name stands once, at its first certain use."""

    units: tuple[Path, ...] = ()
    """The files that may be compiled."""
    has_build: bool = False
    """Whether a script or a build file sets out to compile any of them."""
    requires_cuda: bool = False
    """Whether a .cu file, or a file that includes CUDA's headers, is certain to be compiled."""
    cuda_headers: tuple[Use, ...] = ()
    """With NCCL's, and with those that the torch headers in use include."""
    torch_headers: tuple[Use, ...] = ()
    submodule_headers: tuple[Use, ...] = ()
    """Those that begin with the name of an empty git submodule, as "cutlass/cutlass.h" does."""
    features: tuple[Use, ...] = ()
    """Each name is a product and a title from the catalog: "CUDA bfloat16"."""
    libraries: tuple[Use, ...] = ()
    """As `-l` takes them."""
    standards: tuple[Use, ...] = ()
    """The -std that wins in each list of flags, as in "17"."""
    abi_flags: tuple[Use, ...] = ()
    cuda_paths: tuple[Use, ...] = ()
    """Hard-coded paths into /usr/local/cuda."""
    include_dirs: tuple[Path, ...] = ()
    lib_dirs: tuple[Path, ...] = ()
    archs: tuple[Use, ...] = ()
    """The code that it asks for, as in "sm_80" and "compute_80"; "any" where the build works some out."""
    arch_lookalikes: tuple[Use, ...] = ()
    """Flags for nvcc with "arch" in them, such as -march=native, after which torch passes no architecture."""
    absent_units: tuple[Use, ...] = ()
    """Sources that setup.py lists, and that are nowhere in the tree."""
    unread: tuple[str, ...] = ()
    """What should have been read and could not be, each with the reason."""
    other_build_files: tuple[str, ...] = ()
    """The files of CMake, Make and meson, which are never read."""

    @property
    def has_kernels(self) -> bool:
        return any(unit.suffix == ".cu" for unit in self.units)

    @property
    def names_archs(self) -> bool:
        """Whether it may pass architectures to nvcc itself, so that torch adds none."""
        return bool(self.archs or self.other_build_files)
