"""What a source tree needs in order to build, and where it says so."""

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
    """False below a condition that cannot be decided."""
    default_of: str | None = None
    """The environment variable that would take its place."""


@dataclass(frozen=True)
class Needs:
    """Except for the standards, each name stands once, at its first certain use."""

    units: tuple[Path, ...] = ()
    """The files that are compiled."""
    cuda_headers: tuple[Use, ...] = ()
    """With NCCL's, and with those that the torch headers in use include."""
    torch_headers: tuple[Use, ...] = ()
    libraries: tuple[Use, ...] = ()
    """As `-l` takes them."""
    features: tuple[Use, ...] = ()
    """Each name is a product and a title from the catalog: "CUDA bfloat16"."""
    standards: tuple[Use, ...] = ()
    """The -std that wins in each list of flags, as in "17"."""
    abi_flags: tuple[Use, ...] = ()
    cuda_paths: tuple[Use, ...] = ()
    """Hard-coded paths into /usr/local/cuda."""
    include_dirs: tuple[Path, ...] = ()
    lib_dirs: tuple[Path, ...] = ()
    names_archs: bool = False
    """Whether it passes architectures to nvcc itself, so that torch adds none."""
    archs: tuple[Use, ...] = ()
    """The code that it asks for, as in "sm_80" and "compute_80"; "any" where the build works some out."""
    unread: tuple[str, ...] = ()
    """Build scripts that could not be parsed."""
    submodule_headers: tuple[Use, ...] = ()
    """Those that begin with the name of an empty git submodule, as "cutlass/cutlass.h" does."""
    absent_units: tuple[Use, ...] = ()
    """Sources that setup.py lists, and that are nowhere in the tree."""
    kernels_are_optional: bool = False
    """It has a build for the CPU, to which it adds .cu files after a look at the machine."""
    arch_lookalikes: tuple[Use, ...] = ()
    """Flags for nvcc with "arch" in them, such as -march=native, after which torch passes no architecture."""

    @property
    def has_kernels(self) -> bool:
        return any(unit.suffix == ".cu" for unit in self.units)

    @property
    def uses_torchs_cxx(self) -> bool:
        return any(not use.name.startswith(STABLE_TORCH_HEADERS) for use in self.torch_headers)

    @property
    def uses_cuda(self) -> bool:
        return self.has_kernels or any(use.certain for use in self.cuda_headers)

    @property
    def requires_cuda(self) -> bool:
        return (self.has_kernels and not self.kernels_are_optional) or any(use.certain for use in self.cuda_headers)
