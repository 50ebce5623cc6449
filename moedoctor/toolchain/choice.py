"""Choose, from all that the machine has, a toolkit and a compiler that really work together."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from moedoctor.actions import UnsetVariable
from moedoctor.catalog.judge import Setup, judge, newest_compiler
from moedoctor.findings import Finding, Fix
from moedoctor.probes.machine.compiler import Compiler, describe_compiler, find_compilers
from moedoctor.probes.machine.driver import Driver
from moedoctor.probes.machine.toolkit import Toolkit, describe_toolkit, find_toolkits
from moedoctor.toolchain.failure import FETCH_FIX, BuildFailed
from moedoctor.toolchain.pair import Toolchain, tool_environment

OLDEST_CUDA = Version("12.0")

Trial = Callable[[Toolchain], Finding | None]
"""Tries a toolchain, and says what is wrong with it."""

_INSTALL_COMPILER = Fix("Install g++ with the system's package manager, or name one with --cxx.")
# No other compiler can cure these.
_TOOLKIT_FAULTS = ("toolkit.inconsistent", "toolkit.headers-missing", "arch.unsupported")


@dataclass(frozen=True)
class Preferences:
    cuda_home: Path | None = None
    cxx: str | None = None
    """These two are obeyed, or the choice fails."""
    extra_roots: tuple[Path, ...] = ()
    extra_compilers: tuple[str, ...] = ()
    """More to choose from."""
    torch_cuda: Version | None = None
    versions: tuple[str, str] | None = None
    """A CUDA version and a compiler, such as "13.0.88" and "gcc 12.2.0", to take before any other."""
    match_torch: bool = False
    """Take only a toolkit of `torch_cuda`'s major version, however old, as an extension that links to torch must."""
    sys_path: tuple[Path, ...] | None = None
    """Where to look for NVIDIA's wheels, if not on this interpreter's path."""


@dataclass(frozen=True)
class Choice:
    toolchain: Toolchain
    reason: str
    findings: tuple[Finding, ...]
    """Warnings about what was worked around."""


def choose(preferences: Preferences, driver: Driver, trial: Trial) -> Choice:
    """The first pair to pass `trial`, starting with what the user pointed to. Raises BuildFailed if none does."""
    rejected = [] if preferences.cuda_home else list(_bad_homes())
    toolkits = _toolkits(preferences, driver)
    compilers = working_compilers(preferences, toolkits)
    if not preferences.cxx and (named := os.environ.get("CXX")) and (problem := describe_compiler(named).problem):
        rejected.append(Finding("compiler.missing", "error", f"CXX={named} is not a working C++ compiler", (problem,)))
    if not toolkits:
        places = "Looked in CUDA_HOME, on PATH, in conda's and Python's packages, in /usr/local and in /opt."
        missing = Finding("toolkit.missing", "error", "No CUDA toolkit was found", (places,), (FETCH_FIX,))
        raise BuildFailed(missing, *map(as_warning, rejected))

    for toolkit in toolkits:
        if refusal := _refuse_toolkit(toolkit, preferences, driver):
            rejected.append(refusal)
            continue
        faults: list[Finding] = []
        for compiler in compilers:
            toolchain = _pair(toolkit, compiler)
            fault = _refuse_compiler(toolkit, compiler) or trial(toolchain)
            if fault is None:
                # Passing over a system compiler for the toolkit's own is routine, unless the user named it.
                rejected += faults[:1] if os.environ.get("CXX") else []
                warnings = (*map(as_warning, rejected), *_driver_warnings(toolchain, driver))
                return Choice(toolchain, _reason(toolkit, preferences, driver, faults), warnings)
            faults.append(replace(fault, evidence=(f"Tried {toolchain}", *fault.evidence)))
            if fault.id.startswith("fs."):
                raise BuildFailed(faults[-1])
            if fault.id in _TOOLKIT_FAULTS:
                faults = faults[-1:]
                break
        rejected += faults
    raise BuildFailed(*rejected)


def _bad_homes() -> Iterator[Finding]:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if (value := os.environ.get(variable)) and not os.access(Path(value, "bin", "nvcc"), os.X_OK):
            yield _bad_home(f"{variable}={value}", Path(value), Fix("Unset it.", UnsetVariable(variable)))


def _bad_home(naming: str, root: Path, fix: Fix) -> Finding:
    evidence = f"{root} has no bin/nvcc to run" if os.path.isdir(root) else f"There is no folder {root}"
    return Finding("toolkit.bad-home", "error", f"{naming} is not the root of a CUDA toolkit", (evidence,), (fix,))


def _toolkits(preferences: Preferences, driver: Driver) -> list[Toolkit]:
    if preferences.cuda_home:
        if toolkit := describe_toolkit(preferences.cuda_home):
            return [toolkit]
        fix = Fix("Name the folder that holds bin/nvcc, or leave the option out.")
        raise BuildFailed(_bad_home(f"--cuda-home {preferences.cuda_home}", preferences.cuda_home, fix))

    def rank(toolkit: Toolkit) -> tuple[bool, bool]:
        recorded = preferences.versions is not None and str(toolkit.version) == preferences.versions[0]
        return not recorded, _newer_than_torch(toolkit, preferences, driver)

    return sorted(find_toolkits(sys_path=preferences.sys_path, extra_roots=preferences.extra_roots), key=rank)


def _newer_than_torch(toolkit: Toolkit, preferences: Preferences, driver: Driver) -> bool:
    """Return whether, with no driver to ask, the toolkit is of a later major version than torch's CUDA."""
    if driver.cuda or not preferences.torch_cuda or not toolkit.version:
        return False
    return toolkit.version.major > preferences.torch_cuda.major


def working_compilers(preferences: Preferences, toolkits: Sequence[Toolkit] = ()) -> list[Compiler]:
    """Return the host compilers that work, best first. Raises BuildFailed if there is none."""
    if preferences.cxx:
        found = [describe_compiler(preferences.cxx, tool_environment())]
    else:
        found = list(find_compilers(extra_dirs=[each.root / "bin" for each in toolkits if each.layout == "conda"]))
        found += map(describe_compiler, preferences.extra_compilers)
    working = [compiler for compiler in found if compiler.version and compiler.family != "other"]
    if not working:
        summary = (
            f"--cxx {preferences.cxx} is not a working gcc or clang" if preferences.cxx else "No C++ compiler was found"
        )
        evidence = tuple(compiler.problem or f"{compiler.path} is neither gcc nor clang" for compiler in found)
        raise BuildFailed(Finding("compiler.missing", "error", summary, evidence, (_INSTALL_COMPILER,)))
    return sorted(working, key=lambda compiler: not preferences.versions or str(compiler) != preferences.versions[1])


def _pair(toolkit: Toolkit, compiler: Compiler) -> Toolchain:
    assert toolkit.version and compiler.path and compiler.version
    return Toolchain(toolkit.nvcc, toolkit.version, compiler.path, compiler.family, compiler.version)


def _refuse_toolkit(toolkit: Toolkit, preferences: Preferences, driver: Driver) -> Finding | None:
    def refuse(finding_id: str, why: str, *evidence: str) -> Finding:
        return Finding(finding_id, "error", f"The toolkit at {toolkit.root} {why}", evidence, (FETCH_FIX,))

    if toolkit.version is None:
        return refuse("toolkit.inconsistent", "has an nvcc that does not run", toolkit.problem or "")
    if preferences.match_torch and preferences.torch_cuda:
        conflicts = judge(Setup(torch_cuda=preferences.torch_cuda, toolkit=toolkit.version))
        why = f"is CUDA {toolkit.version}, and torch has CUDA {preferences.torch_cuda}"
        return refuse(conflicts[0].id, why) if conflicts else None
    if toolkit.version < OLDEST_CUDA:
        return refuse("toolkit.too-old", f"is CUDA {toolkit.version}, and the kernels need {OLDEST_CUDA} or later")
    if not preferences.cuda_home and judge(Setup(toolkit=toolkit.version, driver=driver.cuda)):
        return refuse("driver.too-old", f"is CUDA {toolkit.version}, which the driver cannot run", _limit(driver))
    return None


def _refuse_compiler(toolkit: Toolkit, compiler: Compiler) -> Finding | None:
    """Refuse a compiler that is too new for the toolkit. The judge's other conflicts are left to the trial."""
    limits = (toolkit.max_gcc, toolkit.max_clang)
    setup = Setup(toolkit=toolkit.version, compiler=compiler.for_judge, newest_compilers=limits)
    for conflict in judge(setup):
        if conflict.id == "compiler.too-new":
            newest = f"{compiler.family} {newest_compiler(setup, compiler.family)}"
            fix = Fix(f"Install {newest} or older, and name it with --cxx if it is not on PATH.")
            return Finding(conflict.id, "error", conflict.summary, fixes=(fix, FETCH_FIX))
    return None


def _driver_warnings(toolchain: Toolchain, driver: Driver) -> Iterator[Finding]:
    for conflict in judge(Setup(toolkit=toolchain.cuda_version, driver=driver.cuda)):
        summary = f"This machine's driver cannot run a build made with CUDA {toolchain.cuda_version}"
        yield Finding(conflict.id, "warning", summary, (_limit(driver),), (FETCH_FIX,))


def _limit(driver: Driver) -> str:
    return f"Driver {driver.version} supports CUDA up to {driver.cuda}"


def as_warning(finding: Finding) -> Finding:
    """Turn a fault that was worked around into a warning, without the advice to fetch a toolkit."""
    return replace(finding, severity="warning", fixes=() if FETCH_FIX in finding.fixes else finding.fixes)


def _reason(toolkit: Toolkit, preferences: Preferences, driver: Driver, faults: Sequence[Finding]) -> str:
    reasons = [f"found through {toolkit.found_by[0]}" if toolkit.found_by else "as asked", "passed a trial compile"]
    assert toolkit.version
    if driver.cuda:
        if toolkit.version.major <= driver.cuda.major:
            reasons.append(f"driver {driver.version} can run it")
    elif preferences.torch_cuda:
        relation = "newer than" if _newer_than_torch(toolkit, preferences, driver) else "no newer than"
        reasons.append(f"no driver to ask, and its major version is {relation} torch's CUDA {preferences.torch_cuda}")
    else:
        reasons.append("no driver to ask")
    return "; ".join([*reasons, *(f"passed over a compiler: {fault.summary}" for fault in faults)])
