"""`moedoctor build`, from the request to a stored library."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from packaging.version import Version

from moedoctor import store
from moedoctor.actions import ByHand
from moedoctor.findings import Finding, Fix
from moedoctor.kernels import compiling
from moedoctor.kernels.manifest import Manifest, changed, hash_each
from moedoctor.kernels.recipe import Recipe, plan
from moedoctor.probes.machine.driver import Driver, probe_driver
from moedoctor.probes.machine.python import read_torch
from moedoctor.system import archs
from moedoctor.system.progress import Reporter
from moedoctor.system.workspace import Workspace
from moedoctor.toolchain import fetch
from moedoctor.toolchain.choice import Choice, Preferences, as_warning, choose
from moedoctor.toolchain.failure import BuildFailed, storage_finding


@dataclass(frozen=True)
class Request:
    archs: tuple[str, ...] = ()
    cuda_home: Path | None = None
    cxx: str | None = None
    fetch_toolkit: Literal["always", "if-needed"] | None = None
    replay: Manifest | None = None
    glibc: str | None = None
    """The oldest glibc on which the library must load. By default it need load only on this machine."""
    source_dir: Path = field(default_factory=store.source_dir)
    home: Path = field(default_factory=store.home)


@dataclass(frozen=True)
class Result:
    findings: tuple[Finding, ...]
    build: store.Build | None = None
    """None if a finding is an error."""
    cached: bool = False
    wheel: Path | None = None


def build_kernels(request: Request, reporter: Reporter | None = None, driver: Driver | None = None) -> Result:
    """`driver` is by default this machine's."""
    if sys.platform != "linux":
        summary = f"The kernels can be built on Linux only, and this is {sys.platform}"
        return Result((Finding("platform.unsupported", "error", summary),))
    reporter = reporter or Reporter()
    driver = driver or probe_driver()
    warnings: list[Finding] = []
    try:
        with Workspace(request.home, lambda: reporter.working("Waiting for another build in this store")) as workspace:
            build, cached = _build(request, driver, workspace, reporter, warnings)
    except BuildFailed as failure:
        return Result((*failure.findings, *warnings))
    except OSError as error:
        if finding := storage_finding(error, request.home):
            return Result((finding, *warnings))
        raise
    warnings += [each for each in _unserved_gpus(build, driver) if each.id not in {known.id for known in warnings}]
    return Result(tuple(warnings), build, cached)


def _build(
    request: Request, driver: Driver, workspace: Workspace, reporter: Reporter, warnings: list[Finding]
) -> tuple[store.Build, bool]:
    sources = _read_sources(request)
    if driver.problem:
        warnings.append(Finding("probe.failed", "warning", "The driver did not answer", (driver.problem,)))
    requested = request.replay.target.archs if request.replay else request.archs
    wanted = archs.choose(requested, [gpu.capability for gpu in driver.gpus], os.getenv("TORCH_CUDA_ARCH_LIST", ""))
    if any(finding.severity == "error" for finding in wanted.findings):
        raise BuildFailed(*wanted.findings)
    warnings += wanted.findings
    reporter.note(
        "archs", f"{', '.join(wanted.archs)}, with PTX ({'as recorded' if request.replay else wanted.reason})"
    )

    choice = _choose_toolchain(request, wanted.archs, driver, workspace, reporter)
    reporter.note("toolchain", str(choice.toolchain))
    reporter.note("why", choice.reason)
    recipe = plan(choice.toolchain, wanted.archs, sources)
    warnings += (*choice.findings, *_shared_runtime(recipe))
    if request.replay:
        return _replay(request.replay, recipe, workspace, reporter), False
    build, cached = compiling.make(recipe, workspace, reporter.progress)
    with contextlib.suppress(OSError):  # The store may be read-only.
        os.utime(build.library.parent)  # moecore takes the newest, which must be the one last asked for.
    return build, cached


def _read_sources(request: Request) -> Mapping[str, bytes]:
    sources = store.read_sources(request.source_dir)
    if not any(name.endswith(".cu") for name in sources):
        summary = f"The kernels' sources are missing from {request.source_dir}"
        raise BuildFailed(Finding("build.source-error", "error", summary, fixes=(Fix("Install moecore again."),)))
    if request.replay and (names := changed(request.replay.sources, hash_each(sources))):
        summary = "The manifest records other sources than those installed"
        fix = Fix("Install the release or commit of moecore that the manifest was made from.")
        raise BuildFailed(Finding("build.not-reproduced", "error", summary, (f"Differ: {', '.join(names)}",), (fix,)))
    return sources


def _choose_toolchain(
    request: Request, wanted: tuple[str, ...], driver: Driver, workspace: Workspace, reporter: Reporter
) -> Choice:
    preferences = Preferences(
        request.cuda_home, request.cxx, fetch.fetched_toolkits(request.home), torch_cuda=_torch_cuda()
    )
    if request.replay:
        preferences = _with_recorded(preferences, request.replay.toolchain)
    trial = functools.partial(compiling.trial, archs=wanted, workspace=workspace, glibc=request.glibc)
    passed_over: tuple[Finding, ...] = ()
    if request.fetch_toolkit != "always":
        reporter.working("Choosing a toolchain")
        try:
            return choose(preferences, driver, trial)
        except BuildFailed as failure:
            if not request.fetch_toolkit or failure.findings[0].id.startswith(("fs.", "ninja.", "compiler.missing")):
                raise
            passed_over = tuple(map(as_warning, failure.findings))

    download = fetch.pick(driver, preferences.torch_cuda, wanted, has_conda=fetch.find_conda() is not None)
    root = fetch.fetch(download, workspace, lambda: reporter.working(f"Fetching CUDA {download.cuda}"))
    reporter.working("Trying the fetched toolkit")
    choice = choose(replace(preferences, cuda_home=root), driver, trial)
    reason = choice.reason.replace("as asked", "fetched into the store", 1)
    return Choice(choice.toolchain, reason, (*passed_over, *choice.findings))


def _with_recorded(preferences: Preferences, recorded: Mapping[str, str]) -> Preferences:
    """A manifest may come from anyone, so a program that it names is run only if it is named like a compiler."""
    roots = [Path(recorded["cuda_home"])] if os.path.isdir(recorded["cuda_home"]) else []
    is_compiler = "++" in Path(recorded["cxx"]).name and shutil.which(recorded["cxx"])
    return replace(
        preferences,
        extra_roots=(*preferences.extra_roots, *roots),
        extra_compilers=(recorded["cxx"],) if is_compiler else (),
        versions=(recorded["cuda"], recorded["compiler"]),
    )


def _torch_cuda() -> Version | None:
    spec = importlib.util.find_spec("torch")
    return read_torch(Path(spec.origin).parent).cuda if spec and spec.origin else None


def _shared_runtime(recipe: Recipe) -> Iterator[Finding]:
    if "libstdc++.a" not in recipe.toolchain.parts:
        summary = "The compiler has no static libstdc++, so the library will need libstdc++.so.6 where it runs"
        fix = Fix("Install it (libstdc++-static on Fedora and RHEL), and build again.")
        yield Finding("link.library-missing", "warning", summary, fixes=(fix,))


def _unserved_gpus(build: store.Build, driver: Driver) -> Iterator[Finding]:
    for capability in sorted({gpu.capability for gpu in driver.gpus if gpu.capability >= store.OLDEST_CAPABILITY}):
        wanted = store.Wanted(build.target.source_hash, capability, str(driver.cuda) if driver.cuda else None)
        try:
            wanted.check(Path("This build"), build.target)
        except store.BuildUnavailable as error:
            fix = Fix("Build for that GPU.", ByHand(f"moedoctor build --arch {store.arch_name(capability)}"))
            yield Finding(error.finding_id, "warning", error.reason, fixes=(fix,))


def _replay(recorded: Manifest, recipe: Recipe, workspace: Workspace, reporter: Reporter) -> store.Build:
    seals_cuda = recorded.target.cuda is not None
    library, rebuilt, _ = compiling.compile_library(recipe, workspace, reporter.progress, None, seals_cuda=seals_cuda)
    if rebuilt.sha256 == recorded.sha256:
        return compiling.publish(library, rebuilt, workspace)
    evidence = (f"SHA-256: recorded {recorded.sha256}, now {rebuilt.sha256}", *recorded.differences(rebuilt))
    toolchain = f"CUDA {recorded.toolchain['cuda']} and {recorded.toolchain['compiler']}"
    fix = Fix(f"Name the recorded toolchain, {toolchain}, with --cuda-home and --cxx.")
    raise BuildFailed(Finding("build.not-reproduced", "error", "The rebuilt library differs", evidence, (fix,)))
