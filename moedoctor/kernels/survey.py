"""moecore's kernels: the toolchain that `moedoctor build` would choose, and the builds that moecore would load."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from moedoctor import store
from moedoctor.facts import Kernels, KernelTrial, StoredBuild
from moedoctor.findings import Finding
from moedoctor.kernels import compiling
from moedoctor.probes.machine.driver import Driver
from moedoctor.probes.machine.python import Torch
from moedoctor.system import archs
from moedoctor.system.process import TRIAL_TIMEOUT
from moedoctor.system.workspace import Workspace
from moedoctor.toolchain import fetch
from moedoctor.toolchain.choice import Preferences, choose
from moedoctor.toolchain.failure import BuildFailed, storage_finding
from moedoctor.toolchain.pair import Toolchain


class _StoreBusy(Exception):
    pass


def stored_toolkits() -> tuple[Path, ...]:
    try:
        return fetch.fetched_toolkits(store.home())
    except OSError:
        return ()  # `probe_kernels` reports a store that cannot be read.


def probe_kernels(
    driver: Driver,
    torch: Torch | None,
    compiles: Callable[[Toolchain, Sequence[str]], bool],
    *,
    requested: Sequence[str] = (),
    quick: bool = False,
) -> Kernels:
    """`compiles` says whether a toolchain is already known to compile for some architectures.

    `quick` only looks in the store.
    """
    capabilities = sorted({gpu.capability for gpu in driver.gpus})
    builds = tuple(_look_up(each, driver) for each in capabilities) or (_look_up(None, driver),)
    if quick:
        return Kernels(builds=builds)
    chosen = archs.choose(requested, capabilities, os.getenv("TORCH_CUDA_ARCH_LIST", ""))
    if refusal := next((each for each in chosen.findings if each.severity == "error"), None):
        return Kernels(None, refusal, builds=builds)
    trials: list[KernelTrial] = []

    def trial(toolchain: Toolchain) -> Finding | None:
        failure = _trial(toolchain, chosen.archs, link_only=compiles(toolchain, chosen.archs))
        trials.append(KernelTrial(toolchain.nvcc, toolchain.cxx, failure))
        if failure and failure.id == "probe.failed":
            raise BuildFailed(failure)  # Each further pair might hang as long.
        return failure

    try:
        choice = choose(
            Preferences(extra_roots=stored_toolkits(), torch_cuda=torch.cuda if torch else None), driver, trial
        )
    except BuildFailed as failure:
        return Kernels(None, failure.findings[0], tuple(trials), builds)
    return Kernels(choice.toolchain, None, tuple(trials), builds)


def _trial(toolchain: Toolchain, wanted: tuple[str, ...], *, link_only: bool) -> Finding | None:
    """In the store, which remembers a pass for later checks and builds; elsewhere while a build holds its lock."""

    def give_up() -> None:
        raise _StoreBusy

    try:
        with Workspace(store.home(), give_up) as workspace:
            return compiling.trial(toolchain, wanted, workspace, TRIAL_TIMEOUT, link_only=link_only)
    except _StoreBusy:
        with tempfile.TemporaryDirectory() as folder, Workspace(Path(folder)) as workspace:
            return compiling.trial(toolchain, wanted, workspace, TRIAL_TIMEOUT, link_only=link_only)
    except OSError as error:
        if finding := storage_finding(error, store.home()):
            return finding
        raise


def _look_up(capability: tuple[int, int] | None, driver: Driver) -> StoredBuild:
    try:
        return StoredBuild(
            capability, store.find(capability, lambda: str(driver.cuda) if driver.cuda else None).library
        )
    except store.BuildUnavailable as error:
        return StoredBuild(capability, problem=str(error))
