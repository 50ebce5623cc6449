"""A damaged installation: an edited torch, a ninja that does not build, left-overs, folders and memory."""

from __future__ import annotations

import re
from collections.abc import Iterator

from moedoctor.actions import ByHand, Delete, Install, MakeFolder, PrependPath, SetVariable, UnsetVariable
from moedoctor.catalog.compatibility import ptx_isa
from moedoctor.facts import Facts
from moedoctor.findings import Finding, Fix, Severity
from moedoctor.probes.binaries.leftovers import OldBuild
from moedoctor.probes.machine.resources import Folder
from moedoctor.remedies.packages import install
from moedoctor.remedies.shell import link_into_store
from moedoctor.remedies.torch import reinstall_torch

_MIB = 1 << 20
_FULL, _NEARLY_FULL = 32 * _MIB, 512 * _MIB
_BYTES_PER_JOB = 2 << 30  # A file that includes torch/extension.h takes from this to twice as much.


def edited_torch(facts: Facts) -> Iterator[Finding]:
    extension = facts.torch.cpp_extension if facts.torch else None
    if not extension:
        return
    differs = (f"{extension.path} differs from torch's RECORD.",) if extension.modified else ()
    if extension.no_op_line:
        summary = f"torch was edited to run `ninja {extension.no_op_flag}`, so its builds compile nothing"
        evidence = (f"{extension.path}:{extension.no_op_line}", *differs)
        yield Finding("ninja.no-op", "error", summary, evidence, (reinstall_torch(facts, alone=True),))
    elif differs:
        summary = "torch's cpp_extension.py was edited after it was installed"
        yield Finding("torch.modified", "warning", summary, differs, (reinstall_torch(facts, alone=True),))


def overwritten_torch(facts: Facts) -> Iterator[Finding]:
    if not (facts.torch and (records := facts.torch.other_records)):
        return
    summary = f"torch {facts.torch.version} was installed over another release, which was not removed"
    effect = "pip may take that release for the installed one, and some of its files may be left in the package."
    remove = ByHand.run("rm", "-r", *records)
    afresh = Fix(f"If not, remove {facts.torch.path} too, and install torch again.")
    fixes = (Fix("If torch works, remove the old record.", remove), afresh)
    yield Finding("torch.modified", "warning", summary, (*map(str, records), effect), fixes)


def builder(facts: Facts) -> Iterator[Finding]:
    """Report damage to the parts of torch that only builds use: its headers and its cpp_extension module."""
    extension = facts.torch.cpp_extension if facts.torch else None
    is_needed = facts.project or (facts.torch_has_cuda and facts.extension_tools.toolkit)
    severity: Severity = "error" if is_needed else "warning"
    if extension and not extension.has_headers:
        summary, evidence = (
            "Some or all of torch's C++ headers were removed, so extensions do not compile",
            f"They belong in {extension.path.parents[1] / 'include'}.",
        )
        yield Finding("torch.modified", severity, summary, (evidence,), (reinstall_torch(facts, alone=True),))
    if not (extension and facts.torch_import and (error := facts.torch_import.builder_error)):
        return
    summary = "torch.utils.cpp_extension does not import, so no extension builds"
    if "pkg_resources" in error:
        # setuptools 70 dropped the part of it that torch uses up to 2.1.
        fix = Fix("Install a setuptools that this torch works with.", install(facts, "setuptools<70"))
    elif re.search("setuptools|distutils", error):
        fix = Fix("Install setuptools.", Install(facts.python.installer, ("setuptools",), ("--upgrade",)))
    else:
        yield Finding("torch.import-failed", severity, summary, (error,), (reinstall_torch(facts),))
        return
    yield Finding("python.dependency-missing", severity, summary, (error,), (fix,))


def ninja(facts: Facts) -> Iterator[Finding]:
    if not facts.resources:
        return
    found = facts.resources.ninja
    if not found.off_path:
        activate = PrependPath("PATH", facts.python.executable.parent)
        fix = Fix("Install it.", install(facts, "ninja", again=True), activate)
    elif found.off_path.parent == facts.python.executable.parent:
        fix = Fix(f"Use {found.off_path}.", PrependPath("PATH", found.off_path.parent))
    else:
        # Its whole folder would bring another Python or compiler to the front.
        fix = Fix(f"Use {found.off_path}.", *link_into_store(facts, found.off_path, "ninja", "PATH"))
    if found.timed_out:
        yield Finding("probe.failed", "error", f"{found.path} hangs", (found.problem or "",), (fix,))
    elif found.problem:
        yield Finding("ninja.missing", "error", f"{found.path} does not work", (found.problem,), (fix,))
    elif found.does_nothing:
        yield Finding("ninja.no-op", "error", f"{found.path} reports success and builds nothing", fixes=(fix,))
    elif not found.path and facts.torch:
        evidence = ("torch's just-in-time builds stop, and its others compile one file at a time.",)
        yield Finding("ninja.missing", "warning", "ninja is not on PATH", evidence, (fix,))


def jit_cache(facts: Facts) -> Iterator[Finding]:
    cache, extension = facts.jit_cache, facts.torch.cpp_extension if facts.torch else None
    if not cache:
        return
    if cache.locks and extension and extension.lock_is_a_file:
        summary = "A killed just-in-time build left its lock, and the next one will wait for ever"
        evidence = (*map(str, cache.locks), "No process on this machine has it open.")
        fix = Fix("Unless another machine is building there, remove it.", Delete(cache.locks))
        yield Finding("build.stale-lock", "error", summary, evidence, (fix,))
    for build in cache.builds:
        yield from stale_build(facts, build, is_cache=True)


def stale_build(facts: Facts, build: OldBuild, *, is_cache: bool = False) -> Iterator[Finding]:
    torch, toolkit = facts.torch, facts.extension_tools.toolkit
    cuda = toolkit.version if toolkit else None
    proof = [f"This torch has no {each.readable[:200]}." for each in build.undefined_torch[:1]]
    if cuda and build.cuda_major not in (None, cuda.major):
        proof.append(f"It is linked to CUDA {build.cuda_major}, and the toolkit is {cuda}.")
    elif cuda and build.ptx_isa and ptx_isa(cuda) not in (None, build.ptx_isa):
        proof.append(f"Its PTX is not from nvcc {cuda}.")
    signs = []
    if torch and build.torch and build.other_torch:
        signs.append(f"It was built against {build.torch}.")
    elif build.older_than_torch and not is_cache:
        signs.append("It is older than the installed torch.")
    home = facts.extension_tools.home
    if toolkit and home and build.nvcc and build.nvcc != toolkit.nvcc and not build.nvcc.is_relative_to(home.path):
        signs.append(f"It was built by {build.nvcc}.")
    if proof or signs:
        # Several environments may share a cache, and each rebuilds there when its commands differ.
        severity: Severity = "error" if proof and not (is_cache and signs) else "warning"
        summary = f"{build.folder} holds objects from another torch or toolkit"
        fix = Fix("Delete what was compiled there, so that the next build starts afresh.", Delete(build.generated))
        yield Finding("build.stale", severity, summary, (*proof, *signs), (fix,))


def folders(facts: Facts) -> Iterator[Finding]:
    listed = facts.resources.folders if facts.resources else ()
    sound = [each for each in listed if not each.problem and (each.free_bytes or _NEARLY_FULL) >= _NEARLY_FULL]
    sound = [each for each in sound if each.free_bytes != 0]
    for folder in listed:
        # A store that is only read is a supported way to share builds, and few programs build just in time.
        matters = folder.variable == "TMPDIR" or (
            folder.variable in facts.variables and folder.variable != "MOECORE_HOME"
        )
        if folder.problem:
            summary = f"The folder for {folder.purpose}, {folder.path}, cannot be used"
            fix = _move(facts, folder, sound)
            yield Finding("fs.permission", "error" if matters else "warning", summary, (folder.problem,), (fix,))
        elif folder.free_bytes is not None and folder.free_bytes < _NEARLY_FULL:
            summary = f"The folder for {folder.purpose}, {folder.path}, has room for {folder.free_bytes // _MIB} MiB"
            severity: Severity = "error" if folder.free_bytes < _FULL else "warning"
            yield Finding("fs.no-space", severity, summary, fixes=(_move(facts, folder, sound),))


def _move(facts: Facts, folder: Folder, sound: list[Folder]) -> Fix:
    if folder.variable in facts.variables:
        return Fix("Go back to the default, or name another folder.", UnsetVariable(folder.variable))
    if not sound:
        return Fix(f"Set {folder.variable} to a folder of your own that has room.")
    place = sound[0].path / f"{folder.variable.lower()}-{facts.host.user_id}"
    return Fix("Use another folder.", MakeFolder(place), SetVariable(folder.variable, place))


def memory(facts: Facts) -> Iterator[Finding]:
    resources, project = facts.resources, facts.project
    if not (resources and resources.memory_bytes and facts.torch):
        return
    fitting = max(resources.memory_bytes // _BYTES_PER_JOB, 1)
    jobs = resources.jobs or 1 << 20  # To ninja, 0 means no limit.
    jobs = min(jobs, len(project.needs.units)) if project else jobs
    if jobs > fitting:
        is_set = facts.variables.get("MAX_JOBS", "").isdecimal()
        summary = (
            f"torch starts {jobs if resources.jobs else 'all'} compilers at once, and the memory holds about {fitting}"
        )
        evidence = (f"This process may use {resources.memory_bytes / 2**30:.0f} GiB, and each can take 2 or more.",)
        fix = Fix("Run fewer.", SetVariable("MAX_JOBS", str(fitting)))
        yield Finding("build.out-of-memory", "warning" if is_set or project else "info", summary, evidence, (fix,))
