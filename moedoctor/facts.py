"""Everything that the rules may know, gathered once. A new probe adds one field here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from moedoctor.catalog.compatibility import OLDEST_TORCH_FOR_MOECORE
from moedoctor.kernels.survey import Kernels
from moedoctor.probes.binaries.leftovers import JitCache
from moedoctor.probes.binaries.module import Module
from moedoctor.probes.machine.compiler import Compiler
from moedoctor.probes.machine.cuda_libraries import Runtime
from moedoctor.probes.machine.driver import Driver
from moedoctor.probes.machine.environment_modules import CudaModule
from moedoctor.probes.machine.python import Python, Torch, TorchImport
from moedoctor.probes.machine.resources import Resources
from moedoctor.probes.machine.search_paths import SearchPaths
from moedoctor.probes.machine.toolkit import NVCC_FLAG_VARIABLES, Toolkit
from moedoctor.probes.machine.torch_tools import ExtensionTools
from moedoctor.probes.project.survey import Project
from moedoctor.system.process import IMPORT_TIMEOUT
from moedoctor.toolchain.trial import ExtensionTrial

FLAG_VARIABLES = ("CXX", "CXXFLAGS", "CFLAGS", "CPPFLAGS", *NVCC_FLAG_VARIABLES, "NVCC_FLAGS", "NVCCFLAGS", "CUDAFLAGS")
INCLUDE_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "CUDA_INC_PATH")


@dataclass(frozen=True)
class Request:
    """What the user asked to have examined."""

    modules: tuple[str, ...] = ()
    project: Path | None = None
    archs: tuple[str, ...] = ()
    """As in "sm_90"."""
    quick: bool = False
    """Import nothing and compile nothing."""
    import_timeout: float = IMPORT_TIMEOUT


@dataclass(frozen=True)
class Host:
    system: str
    processor: str
    glibc: str | None
    wsl: bool = False
    container: bool = False
    user_id: int = 0
    windows_libcuda: Path | None = None
    """Under WSL, the one that Windows' driver provides."""
    cuda_modules: tuple[CudaModule, ...] = ()
    address_space: int | None = None
    """In bytes, where `ulimit -v` limits it."""
    conda: str | None = None
    """How to start conda, mamba or micromamba."""
    has_apt: bool = False


@dataclass(frozen=True)
class Facts:
    host: Host
    variables: Mapping[str, str]
    python: Python
    torch_import: TorchImport | None
    """None where there is no torch to import, or the check is quick."""
    toolkits: tuple[Toolkit, ...]
    compilers: tuple[Compiler, ...]
    extension_tools: ExtensionTools
    driver: Driver
    kernels: Kernels
    request: Request = field(default_factory=Request)
    search: SearchPaths = field(default_factory=SearchPaths)
    runtime: Runtime = field(default_factory=Runtime)
    trial: ExtensionTrial | None = None
    """None where the check is quick, or a tool is plainly missing."""
    resources: Resources | None = None
    jit_cache: JitCache | None = None
    modules: tuple[Module, ...] = ()
    project: Project | None = None
    home: Path = Path()
    """moecore's store."""

    @property
    def torch(self) -> Torch | None:
        return self.python.torch

    @property
    def torch_has_cuda(self) -> bool:
        return bool(self.torch and self.torch.cuda)

    @property
    def torch_imports(self) -> bool:
        return bool(self.torch_import and not self.torch_import.error)

    @property
    def torch_suits_moecore(self) -> bool:
        version = self.torch.version if self.torch else None
        return version is None or version.release >= OLDEST_TORCH_FOR_MOECORE.release

    @property
    def torch_cxx11_abi(self) -> bool | None:
        if self.torch_import and self.torch_imports:
            return self.torch_import.cxx11_abi
        return self.torch.cxx11_abi if self.torch else None

    @property
    def torch_archs(self) -> tuple[str, ...]:
        return tuple((self.torch_import and self.torch_import.archs) or (self.torch.archs if self.torch else ()))

    @property
    def target_sms(self) -> tuple[int, ...]:
        """The GPUs that code must run on: those asked for, else those present."""
        asked = [int(arch.removeprefix("sm_")) for arch in self.request.archs]
        return tuple(sorted(set(asked or [gpu.sm for gpu in self.driver.gpus])))
