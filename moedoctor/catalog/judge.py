"""The one judge of whether a Python, torch, toolkit, compiler, driver and GPU fit together."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from moedoctor.catalog import compatibility as tables
from moedoctor.catalog.compatibility import parse_version
from moedoctor.catalog.known_bugs import KNOWN_BUGS, KnownBug
from moedoctor.system.fatbin import GpuCode

Part = Literal["python", "torch", "toolkit", "compiler", "cxx", "driver", "gpu", "glibc"]


class HostCompiler(NamedTuple):
    family: str
    """"gcc", "clang" or "other"."""
    version: Version
    torch_takes_it_for: str | None = None
    """torch tells clang from gcc by the program's name. None means that it gets the family right."""

    def __str__(self) -> str:
        return f"{self.family} {self.version}"


@dataclass(frozen=True)
class Setup:
    """What is known of a machine. A part that is unknown or absent is None or empty, and conflicts with nothing."""

    python: Version | None = None
    torch: Version | None = None
    torch_cuda: Version | None = None
    torch_archs: tuple[str, ...] = ()
    """The GPU code in torch, as in "sm_90" and "compute_90"."""
    toolkit: Version | None = None
    compiler: HostCompiler | None = None
    """The one that nvcc runs."""
    cxx: HostCompiler | None = None
    """The one that torch runs on .cpp files."""
    driver: Version | None = None
    """The newest CUDA that the driver knows."""
    gpus: tuple[int, ...] = ()
    """As in 90 for sm_90."""
    targets: tuple[str, ...] | None = None
    """What nvcc is asked to compile for, as in "90a". None leaves the choice to torch, which goes by the GPUs."""
    glibc: Version | None = None
    processor: str = "x86_64"

    # Read from installed files, which outrank the tables.
    newest_compilers: tuple[int | None, int | None] = (None, None)
    """The last gcc and clang that the toolkit's host_config.h accepts."""
    standard: int | None = None
    """The -std that torch passes."""
    torch_refuses: tuple[tuple[str, str, str], ...] = ()
    """torch's own table: ("gcc", "11.7", "12.0") refuses gcc 12.0 and later with CUDA 11.7."""
    pybind11: tuple[int, int] | None = None

    # What the code to be built asks for, each as a version specifier such as ">=12.0".
    wanted_torch: str = ""
    wanted_toolkit: str = ""
    wanted_gcc: str = ""


@dataclass(frozen=True)
class Conflict:
    id: str
    """The id of the finding that reports it."""
    summary: str
    parts: tuple[Part, ...]
    bug: KnownBug | None = None


def judge(setup: Setup) -> list[Conflict]:
    """Every way in which the known parts do not fit. The list is empty for a machine that should work."""
    checks = (_driver, _torch_code, _toolkit, _compilers, _known_bugs, _wants)
    return [conflict for check in checks for conflict in check(setup)]


def newest_compiler(setup: Setup, family: str) -> int | None:
    """The last major version of this family that the toolkit accepts."""
    listed = tables.NEWEST_COMPILERS.get(tables.release(setup.toolkit) if setup.toolkit else "", (None, None))
    gcc, clang = (read or known for read, known in zip(setup.newest_compilers, listed, strict=True))
    return {"gcc": gcc, "clang": clang}.get(family)


def _runs(driver: Version, cuda: Version) -> bool:
    """From CUDA 11 on, a driver runs native code from every toolkit of its own major version."""
    return cuda.major <= driver.major if driver.major >= 11 else cuda.release[:2] <= driver.release[:2]


def _driver(setup: Setup) -> Iterator[Conflict]:
    if not (driver := setup.driver):
        return
    if setup.torch_cuda and not _runs(driver, setup.torch_cuda):
        limit = driver.major if driver.major >= 11 else driver
        summary = f"torch is built for CUDA {setup.torch_cuda}, and the driver runs only CUDA {limit}"
        yield Conflict("driver.too-old", summary, ("torch", "driver"))
    if setup.toolkit and not _runs(driver, setup.toolkit):
        summary = f"The driver cannot run what nvcc {setup.toolkit} builds"
        yield Conflict("driver.too-old", summary, ("toolkit", "driver"))


def _torch_code(setup: Setup) -> Iterator[Conflict]:
    codes = GpuCode.from_names(setup.torch_archs)
    for sm in setup.gpus if codes else ():
        since = tables.JETSON.get(sm, parse_version("0"))
        takes_desktop_code = since and all(each >= since for each in (setup.torch_cuda, setup.driver) if each)
        if not any(each.runs_on(sm) and (takes_desktop_code or each.sm == sm or each.kind == "ptx") for each in codes):
            yield Conflict("arch.not-in-binary", f"torch {setup.torch} has no code for sm_{sm}", ("torch", "gpu"))


def _toolkit(setup: Setup) -> Iterator[Conflict]:
    if not (toolkit := setup.toolkit):
        return
    if setup.torch_cuda and setup.torch_cuda.major != toolkit.major:
        summary = f"torch is built for CUDA {setup.torch_cuda}, and the nvcc that it takes is {toolkit}"
        yield Conflict("toolkit.torch-mismatch", summary, ("torch", "toolkit"))
    if setup.torch_cuda and toolkit < tables.CUDA_FOR_STANDARD.get(setup.standard or 0, toolkit):
        summary = f"nvcc {toolkit} does not know torch's -std=c++{setup.standard}"
        yield Conflict("compiler.cxx-standard", summary, ("torch", "toolkit"))
    targets = setup.targets
    if targets is None:
        # torch builds for a GPU that is newer than all of its own code as if it were the newest that it has.
        newest = max((each.sm for each in GpuCode.from_names(setup.torch_archs) if each.kind == "cubin"), default=0)
        targets = tuple(str(min(sm, newest)) for sm in setup.gpus)
    for target in targets:
        first = tables.FIRST_CUDA.get(target) or tables.FIRST_CUDA.get(target.rstrip("af"), "0")
        if (
            not parse_version(first).release
            <= toolkit.release[:2]
            <= parse_version(tables.LAST_CUDA.get(target, "99")).release
        ):
            yield Conflict("arch.unsupported", f"nvcc {toolkit} cannot compile for sm_{target}", ("toolkit", "gpu"))


def _compilers(setup: Setup) -> Iterator[Conflict]:
    host, cxx, toolkit = setup.compiler, setup.cxx, setup.toolkit
    if host and (newest := newest_compiler(setup, host.family)) and host.version.major > newest:
        summary = f"{host} is too new for nvcc {toolkit}, which takes {host.family} up to {newest}"
        yield Conflict("compiler.too-new", summary, ("compiler", "toolkit"))
    for family, cuda, limit in setup.torch_refuses if toolkit and setup.torch_cuda else ():
        is_its_row = (
            cxx and toolkit and (family, cuda) == (cxx.torch_takes_it_for or cxx.family, tables.release(toolkit))
        )
        if cxx and is_its_row and cxx.version >= Version(limit):
            summary = f"{cxx} is too new for torch, which wants less than {limit} with CUDA {toolkit}"
            yield Conflict("compiler.too-new", summary, ("cxx", "torch"))

    for_headers = tables.oldest_gcc(tables.GCC_FOR_TORCH_HEADERS, setup.torch)
    # nvcc drops a standard that its host lacks, but gcc itself stops. Every gcc since 5 takes -std=c++17.
    for_flag = tables.GCC_FOR_STANDARD.get(str(setup.standard), 0) if (setup.standard or 0) > 17 else 0
    floors: list[tuple[HostCompiler | None, int, str, tuple[Part, ...]]] = [
        (cxx, max(for_headers, for_flag), f"torch {setup.torch}", ("cxx", "torch")),
        (host, for_headers if setup.torch_cuda else 0, f"torch {setup.torch}", ("compiler", "torch")),
        (host, tables.oldest_gcc(tables.GCC_FOR_NVCC, toolkit), f"nvcc {toolkit}", ("compiler", "toolkit")),
    ]
    for compiler, oldest, user, parts in floors:
        if compiler and compiler.family == "gcc" and compiler.version.major < oldest:
            summary = f"{compiler} is too old for {user}, which needs gcc {oldest} or later"
            yield Conflict("compiler.too-old", summary, parts)
            return


def _known_bugs(setup: Setup) -> Iterator[Conflict]:
    if setup.toolkit and setup.compiler and setup.compiler.family == "gcc":
        for bug in KNOWN_BUGS:
            if bug.affects(setup.toolkit, setup.compiler.version, setup.torch, setup.pybind11):
                summary = f"nvcc {setup.toolkit} and {setup.compiler} are known to fail together"
                yield Conflict(bug.finding_id, summary, ("compiler", "toolkit"), bug)


def _wants(setup: Setup) -> Iterator[Conflict]:
    gcc = setup.compiler.version if setup.compiler and setup.compiler.family == "gcc" else None
    rows: tuple[tuple[Part, str, Version | None, str, str], ...] = (
        ("torch", "torch", setup.torch, setup.wanted_torch, "torch.api-removed"),
        ("toolkit", "CUDA", setup.toolkit, setup.wanted_toolkit, "toolkit.too-new"),
        ("compiler", "gcc", gcc, setup.wanted_gcc, "compiler.too-new"),
    )
    for part, name, version, wanted, too_new in rows:
        for bound in SpecifierSet(wanted) if wanted and version else ():
            if version and version.base_version not in bound:
                finding_id = f"{part}.too-old" if bound.operator.startswith(">") else too_new
                yield Conflict(finding_id, f"The code needs {name} {wanted}, and this is {version}", (part,))
