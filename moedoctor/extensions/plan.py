"""The plan: a toolchain that suits the user's torch, and the variables that make a build take it."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from moedoctor import store
from moedoctor.catalog.judge import Setup
from moedoctor.extensions import cuda_home, toolchain_checks
from moedoctor.extensions.keys import extensions_folder, short_hash, stamp
from moedoctor.extensions.links import publish_links
from moedoctor.extensions.packages import lend_packages
from moedoctor.extensions.targets import Targets, choose_targets
from moedoctor.extensions.variables import Variables, plain_environment
from moedoctor.findings import Finding, Fix
from moedoctor.probes.binaries.loader import loader_with_torch
from moedoctor.probes.machine.compiler import Compiler, describe_compiler
from moedoctor.probes.machine.driver import Driver, probe_driver
from moedoctor.probes.machine.python import Python, Torch, choose_interpreter, probe_python
from moedoctor.probes.machine.search_paths import wheel_roots
from moedoctor.probes.machine.toolkit import Toolkit, find_toolkits
from moedoctor.probes.machine.torch_tools import predict_extension_tools
from moedoctor.remedies.versions import make_fit
from moedoctor.system.files import distinct_folders, matching
from moedoctor.system.jobs import GIB, job_count
from moedoctor.system.progress import Reporter
from moedoctor.system.workspace import Workspace
from moedoctor.toolchain import fetch
from moedoctor.toolchain.choice import Preferences, as_warning, choose, working_compilers
from moedoctor.toolchain.failure import FETCH_FIX, BuildFailed
from moedoctor.toolchain.ninja import ninja_program
from moedoctor.toolchain.pair import Toolchain, tool_environment

# nvcc takes about this much for a file that includes torch's headers.
_BYTES_PER_JOB = 3 * GIB
_JIT_FOLDER = re.compile(r"torch[^/]*-[0-9a-f]{12}")


@dataclass(frozen=True)
class Options:
    python: str | None = None
    archs: tuple[str, ...] = ()
    cuda_home: Path | None = None
    cxx: str | None = None
    fetch_toolkit: bool = False


@dataclass(frozen=True)
class Plan:
    python: Python
    torch: Torch
    driver: Driver
    targets: Targets
    compiler: Compiler | None = None
    """None where nothing is to be compiled."""
    toolkit: Toolkit | None = None
    cuda_home: Path | None = None
    """These two are None also for a torch without CUDA on a machine without a toolkit that works."""
    variables: Variables = field(default_factory=Variables)
    key: str = ""
    """Changes with torch, Python and the toolchain. Nothing compiled is shared between keys."""
    nvcc_archs: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()

    def rows(self) -> Iterator[tuple[str, str]]:
        yield "python", f"{self.python.version} ({self.python.executable})"
        yield "torch", f"{self.torch.version} ({self.torch.path})"
        yield "toolkit", f"CUDA {self.toolkit.version} ({self.toolkit.root})" if self.toolkit else "none"
        yield "compiler", f"{self.compiler} ({self.compiler.path})" if self.compiler else "none"
        if self.cuda_home:
            yield "archs", f"{self.targets.arch_list} ({self.targets.reason})"
            yield "libcuda", str(self.driver.libcuda or "a stub, for linking only: there is no driver")
        yield "jobs", self.variables.assigned["MAX_JOBS"]

    def summary(self) -> dict[str, object]:
        """For JSON reports and manifests."""
        toolkit = self.toolkit
        return {
            "python": {"version": str(self.python.version), "path": str(self.python.executable)},
            "torch": {"version": str(self.torch.version), "path": str(self.torch.path)},
            "toolkit": {"version": str(toolkit.version), "path": str(toolkit.root)} if toolkit else None,
            "compiler": {"version": str(self.compiler), "path": str(self.compiler.path)} if self.compiler else None,
            "driver": self.driver.version,
            "archs": self.targets.for_nvcc,
            "set": dict(self.variables.assigned),
            "prepend": dict(self.variables.prepended),
            "unset": self.variables.removed,
        }


class Planner:
    """Examines the interpreter, its torch and the driver, and plans for them. Raises BuildFailed.

    `fetched_in` is the store to take earlier downloads from, if not the present one.
    """

    def __init__(self, options: Options, fetched_in: Path | None = None) -> None:
        if sys.platform != "linux":
            summary = f"Extensions can be built on Linux only, and this is {sys.platform}"
            raise BuildFailed(Finding("platform.unsupported", "error", summary))
        self.options, self.fetched_in = options, fetched_in or store.home()
        self.python = probe_python(
            options.python or choose_interpreter(), packages=["setuptools"], env=plain_environment()
        )
        self.torch = _usable_torch(self.python)
        self.driver = probe_driver(load_cuda=True)
        if self.driver.libcuda and not self.driver.cuda:  # A stub on the loader's path is no driver.
            self.driver = replace(self.driver, libcuda=None)
        self.targets = choose_targets(options.archs, self.driver, self.torch)

    def without_toolchain(self) -> Plan:
        """A plan for what needs no compiling."""
        return Plan(self.python, self.torch, self.driver, self.targets)

    def plan(self, reporter: Reporter) -> Plan:
        reporter.working("Choosing a toolchain")
        tried: list[fetch.Download] = []
        while True:
            try:
                return self._choose()
            except BuildFailed as failure:
                download = self._next_download(failure, tried)
                if not (download and self.options.fetch_toolkit):
                    raise BuildFailed(*self._advised(failure.findings, download)) from failure
            tried.append(download)
            reporter.working(f"Fetching {download}")
            with Workspace(store.home()) as workspace:
                fetch.fetch(download, workspace)

    def _choose(self) -> Plan:
        preferences = Preferences(
            self.options.cuda_home,
            self.options.cxx,
            fetch.fetched_toolkits(self.fetched_in),
            fetch.fetched_compilers(self.fetched_in),
            self.torch.cuda,
            match_torch=True,
            sys_path=self.python.sys_path,
        )
        loader = loader_with_torch(self.python.executable, self.torch.path)
        plans: dict[Toolchain, Plan] = {}

        def trial(toolchain: Toolchain) -> Finding | None:
            if refusal := toolchain_checks.refusal_by_torch(toolchain, self.torch):
                return refusal
            toolkit = find_toolkits({**tool_environment(), "CUDACXX": str(toolchain.nvcc)}, sys_path=())[0]
            try:
                plan = self._lay_out(describe_compiler(toolchain.cxx), toolkit, toolchain)
            except BuildFailed as failure:  # Another compiler may do better.
                return failure.findings[0]
            tools = predict_extension_tools(env := plan.variables.applied())
            plans[toolchain] = replace(plan, nvcc_archs=tools.nvcc_archs)
            return toolchain_checks.failed_trial(self.python, loader, self.targets, tools, env)

        try:
            choice = choose(preferences, self.driver, trial)
        except BuildFailed as failure:
            wants_cuda = self.torch.cuda or self.options.fetch_toolkit or self.options.cuda_home
            if wants_cuda or failure.findings[0].id.startswith("fs."):
                raise
            warnings = (*map(as_warning, failure.findings), *self._warnings())
            return replace(self._lay_out(working_compilers(preferences)[0]), findings=warnings)
        # Toolkits for another torch are routine, unless the user pointed to one.
        pointed_to = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
        findings = [each for each in choice.findings if pointed_to or each.id != "toolkit.torch-mismatch"]
        return replace(plans[choice.toolchain], findings=(*findings, *self._warnings()))

    def _advised(self, findings: Sequence[Finding], download: fetch.Download | None) -> Iterator[Finding]:
        """Say once how to get a toolchain. The choice of one offers --fetch-toolkit whether or not that can help."""
        advice: tuple[Fix, ...] = ()
        if download:
            needs = "" if download.source == "pypi" or fetch.find_conda() else " It needs conda, mamba or micromamba."
            advice = (Fix(f"Add --fetch-toolkit, and moedoctor fetches {download} into its own store.{needs}"),)
        elif findings[0].id.startswith("toolkit.") and not self.options.cuda_home:
            setup = Setup(self.python.version, self.torch.version, self.torch.cuda, driver=self.driver.cuda)
            advice = make_fit(replace(setup, gpus=tuple(gpu.sm for gpu in self.driver.gpus)), replacing=("toolkit",))
        for each in findings:
            if FETCH_FIX in each.fixes or each.id == "compiler.missing":
                each, advice = replace(each, fixes=(*(fix for fix in each.fixes if fix != FETCH_FIX), *advice)), ()
            yield each

    def _next_download(self, failure: BuildFailed, tried: list[fetch.Download]) -> fetch.Download | None:
        """The next download that may help."""
        ids = [finding.id for finding in failure.findings if finding.severity == "error"]
        if any(each.startswith(("fs.", "ninja.")) for each in ids):
            return None
        blames_compiler = any(each.startswith(("compiler.", "loader.", "toolchain.", "toolkit.glibc")) for each in ids)
        if blames_compiler and not self.options.cxx and fetch.pick_compiler() not in tried:
            return fetch.pick_compiler()
        if self.options.cuda_home or (self.options.cxx and "compiler.missing" in ids):
            return None
        try:
            toolkit = fetch.pick_for_torch(self.torch.cuda or Version("13.0"), self.targets.sms)
        except BuildFailed:
            return None
        return None if toolkit in tried else toolkit

    def _warnings(self) -> Iterator[Finding]:
        if not self.torch.cuda:
            summary = f"torch {self.torch.version} has no CUDA, so its CUDAExtension cannot be built"
            yield Finding("torch.cpu-only", "warning", summary, fixes=(Fix("Install a CUDA build of torch."),))
        if self.driver.problem:
            yield Finding("probe.failed", "warning", "The driver did not answer", (self.driver.problem,))
        if re.search(r"[\s:$,]", str(extensions_folder())):
            summary = f"The store's path, {store.home()}, has a character that many builds fail to quote"
            fix = Fix("Set MOECORE_HOME to a folder with a plainer path.")
            yield Finding("toolkit.bad-home", "warning", summary, fixes=(fix,))

    def _lay_out(self, compiler: Compiler, toolkit: Toolkit | None = None, toolchain: Toolchain | None = None) -> Plan:
        assert compiler.path
        ninja = {"ninja": Path(ninja_program())}
        programs = [publish_links(extensions_folder() / "tools" / short_hash(ninja), ninja)]
        if self.options.python or str(self.python.executable) != sys.executable:
            programs.append(self.python.executable.parent)
        # torch gives CC, and not CXX, to nvcc.
        assigned = {"CC": str(compiler.c_path or compiler.path), "CXX": str(compiler.path)}
        lists: dict[str, list[Path]] = {"PATH": programs}
        if not self.python.copies.get("setuptools"):  # torch's builder imports it, and not every torch requires it.
            lists["PYTHONPATH"] = [lend_packages(["setuptools"])]
        run_path, home = [self.torch.path / "lib"], None
        if toolkit and toolkit.version:
            wheels = wheel_roots(self.python, toolkit.version.major)
            home = cuda_home.merge(toolkit, wheels, self.driver.libcuda, compiler.path)
            assigned |= dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT"), str(home))
            assigned |= dict.fromkeys(("NVCC_CCBIN", "CUDAHOSTCXX"), str(compiler.path))
            assigned |= {"CUDACXX": str(home / "bin/nvcc"), "TORCH_CUDA_ARCH_LIST": self.targets.arch_list}
            assigned["CUDAARCHS"] = self.targets.for_cmake
            if self.torch.cuda and not self.driver.gpus:
                # By a wide convention, this keeps a build that sees no GPU from leaving out its kernels.
                assigned["FORCE_CUDA"] = os.environ.get("FORCE_CUDA", "1")
            programs.insert(0, home / "bin")
            lists |= {"CPATH": [home / "include"], "LIBRARY_PATH": matching(home, "lib64", "lib64/stubs")}
            # The real folders, so that a module outlives the merged home, and torch's first, to load what it loads.
            run_path += [
                *(wheel / "lib" for wheel in wheels),
                *(toolkit.lib_dirs if toolkit.layout != "debian" else ()),
            ]
        if compiler.is_condas and (headers := self.python.multiarch_headers):
            links = {f"{headers.parent.name}/{headers.name}": headers}
            lists.setdefault("CPATH", []).append(
                publish_links(extensions_folder() / "tools" / short_hash(links), links)
            )
        lists["CMAKE_PREFIX_PATH"] = [self.torch.path / "share/cmake"]
        lists["LD_RUN_PATH"] = [*distinct_folders(run_path)]
        link_flags = [f"-L{folder}" for folder in lists.get("LIBRARY_PATH", ())]
        link_flags += (f"-Wl,-rpath,{folder}" for folder in lists["LD_RUN_PATH"])
        prepended = {name: ":".join(map(str, folders)) for name, folders in lists.items()}

        parts = toolchain.parts.values() if toolchain else [compiler.path]
        files = [*parts, *matching(self.torch.path, "version.py", "lib/libc10.so", "lib/libtorch_cpu.so")]
        made_from = short_hash([*map(stamp, files)], self.python.version, self.python.abi_flags, home)
        key = f"torch{self.torch.version}-{made_from}"
        assigned |= {"MAX_JOBS": str(job_count(_BYTES_PER_JOB)), "TORCH_EXTENSIONS_DIR": str(_jit_root() / key)}
        assigned["CMAKE_BUILD_PARALLEL_LEVEL"] = assigned["MAX_JOBS"]
        removed = ("PYTORCH_NVCC",) if "PYTORCH_NVCC" in os.environ else ()
        variables = Variables(assigned, prepended | {"LDFLAGS": shlex.join(link_flags)}, removed)
        return Plan(self.python, self.torch, self.driver, self.targets, compiler, toolkit, home, variables, key)


def _jit_root() -> Path:
    """Below the user's own TORCH_EXTENSIONS_DIR, if there is one."""
    if not (named := plain_environment().get("TORCH_EXTENSIONS_DIR")):
        return extensions_folder() / "jit"
    folder = Path(named).absolute()
    return folder.parent if _JIT_FOLDER.fullmatch(folder.name) else folder


def _usable_torch(python: Python) -> Torch:
    if python.problem:
        raise BuildFailed(Finding("probe.failed", "error", "The interpreter does not run", (python.problem,)))
    if not python.torch:
        fix = Fix("Install torch there, or name the interpreter that has it with --python.")
        raise BuildFailed(Finding("torch.missing", "error", f"{python.executable} has no torch", fixes=(fix,)))
    if python.torch.hip:
        summary = f"torch {python.torch.version} is built for ROCm, and moedoctor plans CUDA builds only"
        raise BuildFailed(Finding("platform.unsupported", "error", summary))
    return python.torch
