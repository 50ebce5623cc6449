"""Everything that the rules may know, gathered once. A new probe adds one field here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from packaging.version import Version

from moedoctor.catalog.compatibility import OLDEST_TORCH_FOR_MOECORE
from moedoctor.catalog.judge import Conflict, Setup, judge
from moedoctor.findings import Finding
from moedoctor.probes.binaries.inventory import Inventory
from moedoctor.probes.binaries.leftovers import JitCache
from moedoctor.probes.binaries.module import Module
from moedoctor.probes.machine.compiler import Compiler
from moedoctor.probes.machine.cuda_libraries import Runtime
from moedoctor.probes.machine.driver import Driver
from moedoctor.probes.machine.host import Host
from moedoctor.probes.machine.python import Python, Torch, TorchImport
from moedoctor.probes.machine.resources import Resources
from moedoctor.probes.machine.search_paths import SearchPaths
from moedoctor.probes.machine.toolkit import Toolkit
from moedoctor.probes.machine.torch_tools import ExtensionTools
from moedoctor.probes.project.survey import Project
from moedoctor.system.process import IMPORT_TIMEOUT
from moedoctor.toolchain.pair import Toolchain
from moedoctor.toolchain.trial import ExtensionTrial


@dataclass(frozen=True)
class LoggedFailure:
    """What a log from this machine says."""

    findings: tuple[Finding, ...]
    modules: tuple[str, ...] = ()
    """The installed packages that a failed import passed through, outermost first."""
    missing: tuple[str, ...] = ()
    """The package that it did not find."""
    error: str = ""
    """Its last exception."""
    path: str | None = None
    at_import: bool = False
    """Whether importing `modules` is all that it takes to reach the line that failed."""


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
    log: LoggedFailure | None = None
    also_imported: tuple[str, ...] = ()
    """Packages to import as those in `modules` are, without narrowing the check to them."""
    for_fix: bool = False
    """Leave out what was not asked about: moecore's kernels and, if only modules are named, the toolchain."""

    @property
    def is_about_builds(self) -> bool:
        return not (self.for_fix and self.modules) or self.project is not None


@dataclass(frozen=True)
class KernelTrial:
    nvcc: Path
    cxx: Path
    failure: Finding | None


@dataclass(frozen=True)
class StoredBuild:
    capability: tuple[int, int] | None
    """The kind of GPU that it was looked up for; None on a machine without one."""
    library: Path | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Kernels:
    toolchain: Toolchain | None = None
    refusal: Finding | None = None
    """Why there is no toolchain."""
    trials: tuple[KernelTrial, ...] = ()
    builds: tuple[StoredBuild, ...] = ()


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
    packages: Inventory = field(default_factory=Inventory)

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

    @cached_property
    def setup(self) -> Setup:
        """The versions of this machine's parts, in the form that the judge takes."""
        torch, tools = self.torch, self.extension_tools
        toolkit, builder, cxx = tools.toolkit, torch.cpp_extension if torch else None, tools.cxx.compiler
        named = "clang" if cxx.name.startswith("clang") else "gcc"
        return Setup(
            python=self.python.version,
            torch=torch.version if torch else None,
            torch_cuda=torch.cuda if torch else None,
            torch_archs=self.torch_archs,
            toolkit=toolkit.version if toolkit else None,
            compiler=tools.nvcc_host.compiler.for_judge if toolkit else None,
            cxx=cxx.for_judge._replace(torch_takes_it_for=named) if cxx.for_judge else None,
            driver=self.driver.cuda,
            gpus=self.target_sms,
            # A list is the user's to correct, and is tried against nvcc itself.
            targets=() if self.variables.get("TORCH_CUDA_ARCH_LIST") else None,
            glibc=Version(self.host.glibc) if self.host.glibc else None,
            processor=self.host.processor,
            newest_compilers=(toolkit.max_gcc, toolkit.max_clang) if toolkit else (None, None),
            standard=builder.standard if builder else None,
            torch_refuses=builder.refused_compilers if builder and self._torch_checks_compilers else (),
            pybind11=builder.pybind11 if builder else None,
        )

    def conflicts(self, *ids: str) -> list[Conflict]:
        """What the judge finds under these finding ids."""
        return [conflict for conflict in judge(self.setup) if conflict.id in ids]

    @property
    def _torch_checks_compilers(self) -> bool:
        version = self.torch.version if self.torch else None
        is_from_source = version and version.pre and version.local  # Such as 2.9.0a0+145a3a7.
        is_off = self.variables.get("TORCH_DONT_CHECK_COMPILER_ABI") in ("ON", "1", "YES", "TRUE", "Y")
        return not (is_from_source or is_off)
