"""Download a consistently pinned CUDA toolkit into the store. No environment of the user's is changed."""

from __future__ import annotations

import importlib.util
import os
import platform
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from moedoctor.actions import ByHand
from moedoctor.catalog.compatibility import FETCHABLE, toolkit_to_fetch
from moedoctor.findings import Finding, Fix
from moedoctor.probes.machine.driver import Driver
from moedoctor.probes.machine.host import find_conda
from moedoctor.store import arch_capability
from moedoctor.system.process import run_logged
from moedoctor.system.workspace import Workspace
from moedoctor.toolchain.failure import BuildFailed, disk_full

_COMPLETE = ".complete"


@dataclass(frozen=True)
class Download:
    cuda: str
    source: str
    """"pypi" or "conda"."""
    packages: tuple[str, ...]
    gcc: int | None = None
    """Set where this is a host compiler alone, and `cuda` is empty."""

    def __str__(self) -> str:
        return f"gcc {self.gcc}" if self.gcc else f"CUDA {self.cuda}"

    def folder(self, home: Path) -> Path:
        if self.gcc:
            return home / "compilers" / f"gcc-{self.gcc}-{platform.machine()}"
        return home / "toolkits" / f"cuda-{self.cuda}-{self.source}-{platform.machine()}"


def fetched_toolkits(home: Path) -> tuple[Path, ...]:
    """Return the store's toolkits for this processor whose download was completed."""
    markers = home.glob(f"toolkits/*-{platform.machine()}/{_COMPLETE}")
    return tuple(sorted((marker.parent for marker in markers), reverse=True))


def fetched_compilers(home: Path) -> tuple[str, ...]:
    markers = sorted(home.glob(f"compilers/*-{platform.machine()}/{_COMPLETE}"))
    return tuple(str(path) for marker in markers for path in marker.parent.glob("bin/*-conda-linux-gnu-g++"))


def pick_compiler() -> Download:
    """Choose gcc 11: every nvcc from 11.7 on accepts it, it has C++20, and it asks little of torch's libstdc++."""
    return Download("", "conda", (f"gxx_{_conda_platform()}=11", f"sysroot_{_conda_platform()}=2.17"), gcc=11)


def pick_for_torch(torch_cuda: Version, gpus: Sequence[int] = ()) -> Download:
    """A toolkit of torch's major version that knows these GPUs, as near to torch's minor version as is on offer."""
    if download := _download(torch_cuda, gpus):
        return download
    summary = f"torch has CUDA {torch_cuda}, and only CUDA 12 and 13 can be fetched"
    fix = Fix(f"Install a CUDA {torch_cuda.major} toolkit, and name it with --cuda-home.")
    raise BuildFailed(Finding("toolkit.fetch-failed", "error", summary, fixes=(fix,)))


def pick(driver: Driver, torch_cuda: Version | None, archs: Sequence[str], *, has_conda: bool) -> Download:
    """A toolkit that the driver can run. PyPI has a whole nvcc for CUDA 13 only."""
    if driver.cuda and driver.cuda.major < 12:
        summary = f"Driver {driver.version} supports CUDA up to {driver.cuda}, and the kernels need 12.0 or later"
        raise BuildFailed(Finding("driver.too-old", "error", summary, fixes=(Fix("Install driver 525 or later."),)))
    limit = driver.cuda or (torch_cuda if has_conda else None)
    gpus = [10 * major + minor for major, minor in map(arch_capability, archs)]
    # A minor version no newer than the driver's, so that the driver can load its PTX too.
    download = _download(max(limit, Version("12.0")) if limit and limit.major < 13 else Version("13.0"), gpus)
    assert download
    return download


def _download(cuda: Version, gpus: Sequence[int]) -> Download | None:
    if not (toolkit := toolkit_to_fetch(cuda, gpus, Version(platform.libc_ver()[1] or "0"))):
        return None
    return (_from_conda if toolkit.major == 12 else _from_pypi)(FETCHABLE[str(toolkit)])


def _conda_platform() -> str:
    return "linux-aarch64" if platform.machine() == "aarch64" else "linux-64"


def _from_pypi(release: str) -> Download:
    # Only this package pins the parts to one another: alone, nvcc's wheel takes a compiler back end too new for it.
    return Download(release, "pypi", (f"cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]=={release}",))


def _from_conda(release: str) -> Download:
    """Describe conda-forge's toolkit, which brings a gcc that suits it and C headers old enough for any machine."""
    sysroot = f"sysroot_{_conda_platform()}"
    packages = (f"cuda-version={release}", f"cuda-nvcc={release}", "cuda-cudart-dev", "cuda-cccl", f"{sysroot}=2.17")
    return Download(release, "conda", packages)


def fetch(download: Download, workspace: Workspace, on_start: Callable[[], None] = lambda: None) -> Path:
    """Download into the store unless it is there already, and return its folder. Raises BuildFailed."""
    folder = download.folder(workspace.home)
    if (folder / _COMPLETE).exists():
        return folder
    command = _conda_command(download, folder) if download.source == "conda" else _pip_command(download, folder)
    scratch = workspace.scratch()
    if (folder / _COMPLETE).exists():  # Another process fetched it while this one waited for the lock.
        return folder

    # conda writes the prefix into the files, so the toolkit is made in place and marked when it is whole.
    on_start()
    shutil.rmtree(folder, ignore_errors=True)
    folder.parent.mkdir(exist_ok=True)
    own = {"TMPDIR": str(scratch), "CONDA_REGISTER_ENVS": "false"}
    # These describe the user's environment. Index and proxy settings are kept.
    foreign = ("PIP_CONSTRAINT", "PIP_PREFIX", "PIP_REQUIRE_VIRTUALENV", "UV_CONSTRAINT")
    try:
        log = run_logged(command, scratch, {k: v for k, v in os.environ.items() if k not in foreign} | own)
        if not log.ok:
            fix = Fix("Check the network and the installer's settings, or name a toolkit with --cuda-home.")
            lines = log.output.strip().splitlines()
            errors = [line for line in lines if re.match(r"(?i)\s*(error|critical)", line)]
            quoted = (line[:500] for line in errors[:2] or lines[-3:])
            evidence = (shlex.join(command), *quoted, workspace.keep_log(log.output))
            if re.search("No space left on device|Disk quota exceeded", log.output):
                raise BuildFailed(disk_full(workspace.home, *evidence))
            summary = f"{download} could not be fetched"
            raise BuildFailed(Finding("toolkit.fetch-failed", "error", summary, evidence, (fix,)))
        workspace.write(folder / _COMPLETE, "\n".join((*download.packages, "")).encode())
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


def _pip_command(download: Download, folder: Path) -> list[str]:
    options = ["--target", str(folder), "--only-binary", ":all:", *download.packages]
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "install", "--no-user", "--no-input", "--no-compile", *options]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--python", sys.executable, *options]
    fix = Fix("Add pip to this environment.", ByHand.run(sys.executable, "-m", "ensurepip"))
    raise BuildFailed(Finding("toolkit.fetch-failed", "error", "Fetching needs pip or uv", fixes=(fix,)))


def _conda_command(download: Download, folder: Path) -> list[str]:
    if conda := find_conda():
        channel = ["--override-channels", "--channel", "conda-forge"]
        return [os.path.abspath(conda), "create", "--yes", "--prefix", str(folder), *channel, *download.packages]
    summary = f"{download} cannot be fetched without conda, mamba or micromamba"
    fix = Fix("Put micromamba on PATH: it is one file, and needs no root.")
    if download.gcc:
        raise BuildFailed(Finding("toolkit.fetch-failed", "error", summary, fixes=(fix,)))
    evidence = "A driver older than 580, or a torch for CUDA 12, needs CUDA 12. PyPI has a whole nvcc for 13 only."
    fixes = (fix, Fix("Install driver 580 or later and, for other projects' extensions, a torch for CUDA 13."))
    raise BuildFailed(Finding("toolkit.fetch-failed", "error", summary, (evidence,), fixes))
