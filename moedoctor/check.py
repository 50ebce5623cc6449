"""`moedoctor check`: gather the facts of an environment, and judge them."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from moedoctor import store
from moedoctor.catalog.packages import IMPORT_NAMES, KNOWN_PACKAGES, compiled_names
from moedoctor.catalog.variables import FLAG_VARIABLES, INCLUDE_VARIABLES, NVCC_FLAG_VARIABLES
from moedoctor.facts import Facts, LoggedFailure, Request
from moedoctor.findings import Finding, Fix
from moedoctor.kernels.survey import probe_kernels, stored_toolkits
from moedoctor.probes.binaries.inventory import take_inventory
from moedoctor.probes.binaries.leftovers import probe_jit_cache
from moedoctor.probes.binaries.loader import Loader, loader_with_torch
from moedoctor.probes.binaries.module import Module, probe_module
from moedoctor.probes.machine.compiler import Compiler, find_compilers
from moedoctor.probes.machine.cuda_libraries import probe_runtime
from moedoctor.probes.machine.driver import examine_driver
from moedoctor.probes.machine.host import probe_host
from moedoctor.probes.machine.python import (
    Python,
    TorchImport,
    active_environment,
    find_copies,
    import_torch,
    probe_python,
)
from moedoctor.probes.machine.resources import probe_resources
from moedoctor.probes.machine.search_paths import probe_search_paths, wheel_roots
from moedoctor.probes.machine.toolkit import Toolkit, find_toolkits
from moedoctor.probes.machine.torch_tools import ExtensionTools, predict_extension_tools
from moedoctor.probes.project.survey import probe_project
from moedoctor.rules import diagnose
from moedoctor.rules.goals import commands_that_cure
from moedoctor.rules.works import Works, what_works
from moedoctor.system.files import matching, real
from moedoctor.system.process import remembering_hangs, setting, threads, without_each
from moedoctor.toolchain.pair import Toolchain
from moedoctor.toolchain.trial import ExtensionTrial, try_extension
from moedoctor.toolchain.variable_search import find_passing_variables, is_plain_failure

# Facts are printed, so they hold these variables and no others: the rest may be secrets.
_RECORDED_VARIABLES = (
    *FLAG_VARIABLES,
    *INCLUDE_VARIABLES,
    "CC",
    "CONDA_PREFIX",
    "CUDA_HOME",
    "CUDA_PATH",
    "CUDA_VISIBLE_DEVICES",
    "LDFLAGS",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "LIBRARY_PATH",
    "LOADEDMODULES",
    "MAX_JOBS",
    "MOECORE_HOME",
    "NVCC_CCBIN",
    "PATH",
    "PYTHONPATH",
    "PYTORCH_NVCC",
    "TMPDIR",
    "TORCH_CUDA_ARCH_LIST",
    "TORCH_DONT_CHECK_COMPILER_ABI",
    "TORCH_EXTENSIONS_DIR",
    "TORCH_NO_COMPILER_WRAPPER",
)


_PACKAGE_FILE = re.compile(r'-packages/(\w+(?:/\w+)*)(?:(\.py", line [0-9]+, in <module>)|\.py"|[\w.-]*\.so\b)')
_OF_IMPORTS = ("abi.", "loader.", "python.", "extension.", "link.symbol", "torch.api", "arch.not-in-binary", "log.")


@dataclass(frozen=True)
class Report:
    facts: Facts
    findings: list[Finding]

    @property
    def works(self) -> Works:
        return what_works(self.facts, self.findings)

    @property
    def cures(self) -> list[Fix]:
        """The commands of moedoctor that would deal with these findings."""
        return commands_that_cure(self.facts, self.findings)


def examine(executable: str | Path, request: Request) -> Report:
    facts = gather_facts(executable, request)
    return Report(facts, diagnose(facts))


def import_name(text: str) -> str:
    """The name to import for what a user calls a package. Raises ValueError."""
    name = IMPORT_NAMES.get(text.lower(), text.replace("-", "_"))
    if not all(map(str.isidentifier, name.split("."))):
        raise ValueError(f"{text!r} is not a name that Python can import")
    return name


def other_active_environment(python: Python) -> Path | None:
    """The venv or conda environment that the user's shell has activated, unless it is this interpreter's."""
    active = active_environment()
    return active if active and python.prefix and real(active) != real(python.prefix) else None


def read_failure(file: BinaryIO) -> LoggedFailure:
    """Read a log. Raises ValueError, with words that follow "The log"."""
    from moedoctor import logs  # Slow to import, and few checks have a log.

    report = logs.read(file)
    tail = report.tail
    if report.is_empty:
        raise ValueError("is empty. Errors go to stderr: capture them with `2>&1`")
    path = os.path.abspath(name) if os.path.isfile(name := str(getattr(file, "name", ""))) else None
    error = "".join(re.findall(r"\b\w*Error: .*", tail)[-1:])[:2000]
    findings = tuple(report.findings)
    if not findings and report.program_error:
        findings = (Finding("log.unrecognised", "error", "The program itself failed", (report.program_error,)),)
    is_build = re.search(r"setup\.py|cpp_extension|ninja: |nvcc ", tail)
    if is_build or not (findings and findings[0].id.startswith(_OF_IMPORTS)):
        return LoggedFailure(findings, error=error, path=path)
    # A module that was being imported can be imported again. Of any other file, only its package can.
    names = (
        name.removesuffix("/__init__").removesuffix("/__main__").replace("/", ".") if importing else name.split("/")[0]
        for name, importing in _PACKAGE_FILE.findall(tail)
    )
    modules = [each for each in dict.fromkeys(names) if each.partition(".")[0] not in ("torch", "pip", "nvidia")]
    missing = re.findall(r"No module named '(\w+)", error)
    last_frame = "".join(re.findall(r'File ".*', tail)[-1:]).rstrip()
    at_import = "-packages/" in last_frame and last_frame.endswith("<module>") and "__main__" not in last_frame
    return LoggedFailure(findings, tuple(modules), tuple(missing), error, path, at_import)


def _named_in_log(log: LoggedFailure, python: Python) -> tuple[str, ...]:
    """What to import to see the failure again: the package that it began in, and the one that it ended in."""
    installed = [each for each in log.modules if python.copies.get(each.partition(".")[0])]
    return tuple(dict.fromkeys([*installed[:1], *installed[-1:], *log.missing]))


@contextlib.contextmanager
def _off_the_import_path(project: Path | None) -> Iterator[None]:
    """Within this, child interpreters import nothing from the working directory, nor from `project` by PYTHONPATH."""
    changes = {}
    if project:
        entries = os.environ.get("PYTHONPATH", "").split(":")
        kept = (entry for entry in entries if entry and not real(entry).is_relative_to(real(project)))
        changes = {"PYTHONSAFEPATH": "1", "PYTHONPATH": ":".join(kept)}
    with setting(changes):
        yield


def gather_facts(executable: str | Path = sys.executable, request: Request | None = None) -> Facts:
    """Run every probe. They run side by side, so that tools which hang use up their time limits together."""
    request = request or Request()
    quick = request.quick
    logged = (*request.log.modules, *request.log.missing) if request.log else ()
    named = [name.partition(".")[0] for name in (*request.modules, *request.also_imported, *logged)]
    if not quick:
        with contextlib.suppress(OSError):  # It is reported with the other folders.
            store.home().mkdir(parents=True, exist_ok=True)
    with _off_the_import_path(request.project), remembering_hangs(), threads() as pool:
        driver = pool.submit(examine_driver, start_cuda=not quick)
        tools = pool.submit(predict_extension_tools)
        packages = [*named, *([] if request.modules else KNOWN_PACKAGES)]
        wanted = ["moecore", *packages, *(name for package in packages for name in compiled_names(package))]
        python = probe_python(executable, packages=wanted)
        if request.log:
            request = replace(request, modules=(*request.modules, *_named_in_log(request.log, python)))
        torch_import = pool.submit(_import_torch, python, request) if python.torch and not quick else None
        toolkits = pool.submit(find_toolkits, sys_path=python.sys_path, extra_roots=stored_toolkits())
        compilers = pool.submit(lambda: _compilers(toolkits.result()))
        resources = pool.submit(probe_resources, python)
        search = pool.submit(lambda: probe_search_paths(python, tools.result()))
        loader = loader_with_torch(python.executable, python.torch.path if python.torch else None)
        tries = not quick and request.is_about_builds
        trial = pool.submit(lambda: _trial(python, tools.result(), loader, compilers.result)) if tries else None

        def compiles(toolchain: Toolchain, archs: Sequence[str]) -> bool:
            """moecore's kernels usually take the tools of the trial extension, so one compile can serve for both."""
            tried = trial.result() if trial and _trial_uses(toolchain, archs, tools.result()) else None
            return bool(tried and tried.nvcc_passed)

        only_stored = quick or request.for_fix
        kernels = pool.submit(
            lambda: probe_kernels(driver.result(), python.torch, compiles, requested=request.archs, quick=only_stored)
        )
        inventory = take_inventory(python)
        others = [] if request.modules else [*KNOWN_PACKAGES, *inventory.compiled]
        located = _with_copies_of(others, python)
        imported = (*request.modules, *request.also_imported)

        def examine_module(name: str) -> Module:
            timeout = request.import_timeout if name in imported and not quick else None
            module = probe_module(name, located, loader, asked=name in imported, import_timeout=timeout)
            return module.with_off_path_libraries(_library_dirs(python, toolkits.result()))

        names = dict.fromkeys([*request.modules, *filter(located.copies.get, (*request.also_imported, *others))])
        modules = pool.map(examine_module, () if python.problem else names)
        runtime = probe_runtime(python, loader, search.result())
        project = None
        if request.project:
            nccl = runtime.nccl_header or runtime.bundled_nccl
            project = probe_project(
                request.project, python, tools.result(), search.result(), loader, nccl.version if nccl else None
            )
        return Facts(
            host=probe_host(),
            variables={name: os.environ[name] for name in _RECORDED_VARIABLES if name in os.environ},
            python=located,
            torch_import=torch_import.result() if torch_import else None,
            toolkits=toolkits.result(),
            compilers=compilers.result(),
            extension_tools=tools.result(),
            driver=driver.result(),
            kernels=kernels.result(),
            request=request,
            search=search.result(),
            runtime=runtime,
            trial=trial.result() if trial else None,
            resources=resources.result(),
            jit_cache=probe_jit_cache(python, loader) if python.torch else None,
            modules=tuple(each for each in modules if each.asked or each.name in KNOWN_PACKAGES or each.uses_gpu),
            project=project,
            home=store.home(),
            packages=inventory,
        )


def _trial_uses(toolchain: Toolchain, archs: Sequence[str], tools: ExtensionTools) -> bool:
    """Whether torch takes this toolchain too, with no variable that alters it, and its nvcc knows `archs`."""
    host = tools.nvcc_host.compiler
    return (
        tools.toolkit is not None
        and tools.toolkit.nvcc == toolchain.nvcc
        and (host.family, host.version) == (toolchain.cxx_family, toolchain.cxx_version)
        and host.path is not None
        and real(host.path).parent == real(toolchain.cxx).parent
        and not host.is_condas  # Only a whole trial shows whether its glibc is newer than this machine's.
        and not any(map(os.environ.get, ("PYTORCH_NVCC", *NVCC_FLAG_VARIABLES, *INCLUDE_VARIABLES)))
        and set(archs) <= set(tools.nvcc_archs)
    )


def _with_copies_of(names: Sequence[str], python: Python) -> Python:
    """Ask the interpreter where it finds these packages too."""
    if python.problem or not (
        new := [name for name in names if name not in python.copies and name not in KNOWN_PACKAGES]
    ):
        return python
    return replace(python, copies={**find_copies(python, new), **python.copies})


def _compilers(toolkits: Sequence[Toolkit]) -> tuple[Compiler, ...]:
    """Find the host compilers, including those that a fix or `--fetch-toolkit` put into the store."""
    stored = matching(store.home(), "conda/gcc-*/bin", f"compilers/*-{platform.machine()}/bin")
    return find_compilers(extra_dirs=[*(each.root / "bin" for each in toolkits), *stored])


def _import_torch(python: Python, request: Request) -> TorchImport:
    """After a failure, try without each thing that can replace torch's libraries or packages."""
    attempt = import_torch(python, timeout=request.import_timeout)
    if attempt.error and not attempt.timed_out:
        others = without_each("LD_PRELOAD", "LD_LIBRARY_PATH", "PYTHONPATH")
        if python.user_site:
            others["the user site"] = {**os.environ, "PYTHONNOUSERSITE": "1"}
        for suspect, env in others.items():
            if not import_torch(python, timeout=request.import_timeout, env=env).error:
                return replace(attempt, works_without=suspect)
    return attempt


def _trial(
    python: Python, tools: ExtensionTools, loader: Loader, compilers: Callable[[], Sequence[Compiler]]
) -> ExtensionTrial | None:
    def passes(env: Mapping[str, str]) -> bool:
        other_loader = loader_with_torch(python.executable, python.torch.path if python.torch else None, env)
        other = _try_extension(python, predict_extension_tools(env), other_loader, env)
        return other is not None and not other.failed_step

    trial = _try_extension(python, tools, loader, os.environ)
    if not (trial and trial.failed_step) or trial.timed_out:
        return trial
    from moedoctor.logs.failure import name_cause  # Slow to import, and only a failure needs it.

    trial = replace(trial, named_cause=name_cause(trial.output, Finding("toolchain.trial-failed", "error", "")))
    if is_plain_failure(trial, python, tools):
        return trial
    return replace(trial, passes_with=find_passing_variables(trial, passes, tools, compilers(), os.environ))


def _try_extension(
    python: Python, tools: ExtensionTools, loader: Loader, env: Mapping[str, str]
) -> ExtensionTrial | None:
    toolkit = tools.toolkit
    cuda_is_broken = toolkit and not (toolkit.version and tools.nvcc_host.compiler.version)
    if python.problem or not tools.cxx.compiler.version or cuda_is_broken:
        return None
    extension = python.torch.cpp_extension if python.torch else None
    standard = (extension and extension.standard) or (
        14 if toolkit and toolkit.version and toolkit.version.major < 11 else 17
    )
    first = [each.path for name, each in loader.loaded.items() if name.startswith(("libstdc++.", "libcudart."))]
    return try_extension(python, tools, standard, [path for path in first if path], env)


def _library_dirs(python: Python, toolkits: tuple[Toolkit, ...]) -> list[Path]:
    """Where a library that the loader does not find may be."""
    prefixes = [*wheel_roots(python), *(Path(each) for each in (python.prefix, os.environ.get("CONDA_PREFIX")) if each)]
    linked = map(Path, filter(None, os.environ.get("LIBRARY_PATH", "").split(":")))
    folders = [*(prefix / "lib" for prefix in prefixes), *(folder for each in toolkits for folder in each.lib_dirs)]
    return [*folders, *(folder for folder in linked if folder.name != "stubs")]
