"""Carry out a recipe in the store: the trial compile, and the library itself."""

from __future__ import annotations

import platform
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from moedoctor import store
from moedoctor.findings import Finding
from moedoctor.kernels.cache import Cache, files_read
from moedoctor.kernels.manifest import Manifest
from moedoctor.kernels.recipe import Recipe, lay_out, plan
from moedoctor.kernels.runner import run_ninja
from moedoctor.logs.failure import name_cause
from moedoctor.system.elf import read_elf
from moedoctor.system.process import Outcome
from moedoctor.system.workspace import Workspace
from moedoctor.toolchain.failure import FETCH_FIX, BuildFailed, disk_full
from moedoctor.toolchain.pair import Toolchain

OnProgress = Callable[[str, int, int], None]
"""Is told the step that ended, how many have, and how many there are."""

# A compiler that cannot write often blames something else, and deletes its files on the way out.
_NEARLY_FULL = 64 << 20
_TRIAL_TIMEOUT = 180.0
_TRIAL_SOURCE = b"""\
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#ifndef __CUDA_ARCH__  // nvcc has one front end for all passes.
#include <algorithm>
#endif

__global__ void convert(const __half* from, __nv_bfloat16* to) { *to = __float2bfloat16(__half2float(*from)); }

extern "C" int moecore_trial() {
    convert<<<1, 1>>>(nullptr, nullptr);
    return cudaGetLastError();
}
"""


def trial(
    toolchain: Toolchain,
    archs: Sequence[str],
    workspace: Workspace,
    timeout: float = _TRIAL_TIMEOUT,
    glibc: str | None = None,
    *,
    link_only: bool = False,
) -> Finding | None:
    """Compile and link one small kernel as the real ones will be. A pass is remembered.

    The result must load with `glibc`, or by default on this machine. `link_only` leaves out the kernel, which takes
    nearly all of the time.
    """
    recipe = plan(toolchain, archs, {} if link_only else {f"trial{glibc or ''}.cu": _TRIAL_SOURCE})
    cache = Cache(workspace, recipe)
    if cache.get(None):
        return None
    folder = workspace.scratch()
    if cache.get(None):  # Another process tried it while this one waited for the lock.
        return None
    lay_out(recipe, folder)
    log = run_ninja(recipe, recipe.units, folder, timeout=timeout)
    if log.timed_out:
        return Finding("probe.failed", "error", f"A trial compile did not finish in {timeout:g} s")
    if not log.ok:
        unknown = Finding("toolchain.trial-failed", "error", "The toolkit and the compiler fail a trial compile")
        return _explain(log, unknown, workspace)
    # conda's compilers bring a glibc of their own to link against.
    needed = _oldest_glibc(folder / store.LIBRARY_NAME)
    too_new = glibc and Version(needed) > Version(glibc) and f"needs glibc {needed}, and a wheel may need only {glibc}"
    if shortfall := too_new or store.glibc_shortfall(needed):
        return Finding("loader.glibc-too-old", "error", f"What this compiler links {shortfall}", fixes=(FETCH_FIX,))
    cache.put(None, b"passed", [name for unit in recipe.units for name in files_read(unit, folder)])
    return None


def make(recipe: Recipe, workspace: Workspace, on_progress: OnProgress) -> tuple[store.Build, bool]:
    """Returns the stored build, and whether it was there already."""
    cache = Cache(workspace, recipe)
    build = _stored(cache, workspace)
    if build is None:
        workspace.lock()
        build = _stored(cache, workspace)
    if build is not None:
        return build, True
    library, manifest, inputs = compile_library(recipe, workspace, on_progress, cache)
    build = publish(library, manifest, workspace)
    cache.put(None, build.sha256.encode(), inputs)
    return build, False


def compile_library(
    recipe: Recipe, workspace: Workspace, on_progress: OnProgress, cache: Cache | None, *, seals_cuda: bool = True
) -> tuple[bytes, Manifest, set[str]]:
    """Returns the sealed library, its manifest, and the files that the compiler read.

    `seals_cuda` is false to reproduce a library whose seal does not name the toolkit.
    """
    folder = workspace.scratch()
    lay_out(recipe, folder)
    inputs: set[str] = set()
    to_compile = []
    for unit in recipe.units:
        if cache and (entry := cache.get(unit)):
            (folder / unit.object_file).write_bytes(entry[0])
            inputs.update(entry[1])
        else:
            to_compile.append(unit)

    waiting = {unit.source: unit for unit in to_compile}
    steps = len(to_compile) + 1

    def on_step(label: str) -> None:
        # Each object is kept as it arrives, so that a build that fails or is killed need not start over.
        unit = waiting.pop(label, None)
        if cache and unit and (folder / unit.object_file).exists():
            read = files_read(unit, folder)
            cache.put(unit, (folder / unit.object_file).read_bytes(), read)
            inputs.update(read)
        on_progress(label, steps - len(waiting) - (unit is not None), steps)

    on_progress("", 0, steps)
    log = run_ninja(recipe, to_compile, folder, on_step)
    if not log.ok:
        unknown = Finding("build.source-error", "error", "The kernels do not compile")
        raise BuildFailed(_explain(log, unknown, workspace))

    linked, source_hash = folder / store.LIBRARY_NAME, store.hash_sources(recipe.sources)
    cuda = str(recipe.toolchain.cuda_version) if seals_cuda else None
    target = store.Target(source_hash, recipe.archs, platform.machine(), _oldest_glibc(linked), cuda)
    library = store.seal(linked.read_bytes(), target)
    manifest = Manifest.of(recipe, target, library)
    workspace.write(workspace.home / "logs" / f"moecore-{manifest.sha256[:16]}.log", log.output.encode())
    return library, manifest, inputs


def publish(library: bytes, manifest: Manifest, workspace: Workspace) -> store.Build:
    """A new build appears whole or not at all. A process that has loaded an old one keeps its file."""
    folder = _build_folder(workspace, manifest.sha256)
    draft = folder if folder.is_dir() else workspace.scratch()
    workspace.write(draft / store.LIBRARY_NAME, library)
    workspace.write(draft / store.MANIFEST_NAME, manifest.to_json())
    if draft != folder:
        folder.parent.mkdir(exist_ok=True)
        draft.rename(folder)
    return store.verify(folder / store.LIBRARY_NAME)


def _build_folder(workspace: Workspace, sha256: str) -> Path:
    return workspace.home / "builds" / sha256[:16]


def _stored(cache: Cache, workspace: Workspace) -> store.Build | None:
    if not (entry := cache.get(None)):
        return None
    sha256 = entry[0].decode()
    folder = _build_folder(workspace, sha256)
    try:
        build = store.verify(folder / store.LIBRARY_NAME)
        manifest = Manifest.read(folder / store.MANIFEST_NAME)
    except (store.BuildUnavailable, OSError, ValueError):
        return None
    return build if build.target.cuda and build.sha256 == manifest.sha256 == sha256 else None


def _explain(log: Outcome, unknown: Finding, workspace: Workspace) -> Finding:
    finding = name_cause(log.output, unknown)
    free = shutil.disk_usage(workspace.home).free
    if finding.id == "fs.no-space" or (finding.id == unknown.id and free < _NEARLY_FULL):
        finding = disk_full(workspace.home, f"{free >> 20} MiB were free", *finding.evidence)
    return replace(finding, evidence=(*finding.evidence, workspace.keep_log(log.output)))


def _oldest_glibc(library: Path) -> str:
    """The oldest glibc that has every symbol version that the library asks for."""
    names = " ".join(name for names in read_elf(library).versions_needed.values() for name in names)
    versions = re.findall(r"GLIBC_([0-9]+\.[0-9]+)", names.replace("ABI_DT_RELR", "2.36"))
    return max(["2.0", *versions], key=Version)
