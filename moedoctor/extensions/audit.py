"""Distrust a build that reported success: read its log and its wheel before anything is installed."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from moedoctor.extensions.build import Build
from moedoctor.extensions.keys import extensions_folder
from moedoctor.extensions.plan import Plan
from moedoctor.extensions.portable import local_version
from moedoctor.extensions.predictions import facts_with_plan
from moedoctor.extensions.variables import plain_environment
from moedoctor.extensions.wheel import MANIFEST_NAME, Wheel
from moedoctor.findings import Finding, Fix, Severity, first_few
from moedoctor.logs import explain
from moedoctor.probes.binaries.binary import Binary, inspect_binary
from moedoctor.probes.binaries.loader import Loader, loader_with_torch
from moedoctor.probes.project.needs import Needs
from moedoctor.rules.binary import DRIVER_LIBRARIES, load_faults, run_faults
from moedoctor.system.elf import BadElf, demangle

ALLOW = Fix("If that is what you want, add --allow-degraded.")
_CORRECT = Fix("Correct the project's build, and install again: only what changed is compiled.")
_FROM_SOURCE = Fix("Install it from its source, so that it is built for this environment.")
_CUDA_NAME = re.compile(r"lib(cu(?!rl|ps)|nv|nccl|c10_cuda|torch_cuda)|_*cuda[A-Z]|cu(blas|sparse|dnn)?[A-Z]|nvrtc")


class Audit:
    """`build` is None for a wheel that was built elsewhere."""

    def __init__(self, wheel: Wheel, plan: Plan, build: Build | None = None) -> None:
        self._wheel, self.plan, self._build = wheel, plan, build
        self._facts = facts_with_plan(plan, build.project if build else None)
        self.loader = loader_with_torch(plan.python.executable, plan.torch.path, plain_environment())
        _load_neighbours(wheel, plan, self.loader)
        self.binaries = [inspect_binary(path, self.loader) for path in wheel.libraries]
        self._sound = [binary for binary in self.binaries if not binary.problem]

    @property
    def needs_driver(self) -> bool:
        """Whether it needs the driver's libraries, and they are not here."""
        return any(each.name in DRIVER_LIBRARIES and not each.path for b in self.binaries for each in b.libraries)

    @property
    def _compiles_at_first_use(self) -> bool:
        return not self.binaries and any(name.endswith((".cu", ".cpp")) for name in self._wheel.files)

    def faults(self) -> Iterator[Finding]:
        """What no flag allows: a file that cannot load."""
        own = {path.name for path in self._wheel.libraries}
        rebuild = _CORRECT if self._build else _FROM_SOURCE
        bound_to, here = self._wheel.version.partition("+")[2], local_version(self.plan.torch)
        if (
            self.binaries
            and (self._wheel.about / MANIFEST_NAME).exists()
            and not bound_to.endswith(str(Version(f"0+{here}").local))
        ):
            summary = f"{self._wheel.name} is built for {bound_to}, and this environment has {here}"
            yield Finding("abi.torch-mismatch", "error", summary, fixes=(rebuild,))
            return
        for binary in self.binaries:
            # The driver's absence is no fault of the build. The import settles what depends on the installed place.
            libraries = [each for each in binary.libraries if each.path or each.name not in (*DRIVER_LIBRARIES, *own)]
            judged = replace(binary, libraries=tuple(libraries))
            found = [*load_faults(self._facts, judged, rebuild, {}), *run_faults(self._facts, judged, rebuild)]
            yield from found
            if not binary.problem:
                yield from self._run_path(binary)
                if not found and all(each.path or each.name in DRIVER_LIBRARIES for each in binary.libraries):
                    yield from self._undefined(binary)

    def shortfalls(self) -> Iterator[Finding]:
        """What --allow-degraded allows: a wheel that loads, and does less than its source can."""
        needs = self._facts.project.needs if self._facts.project else Needs()
        log = self._build.output if self._build else ""
        logged = explain(log) if log else []
        admitted = [each for each in _with_consequences(logged) if each.id == "extension.degraded"]
        evidence = [line for each in admitted for line in each.evidence[:1]]
        evidence += [line.strip() for line in re.findall(r"(?m)^\s*FAILED: .*", log)[:1]]
        lacks = self._lacks(needs) if needs.has_build and not self._compiles_at_first_use else None
        if evidence or lacks:
            causes = [each for each in logged if each.id != "extension.degraded" and each.severity == "error"]
            yield from (replace(cause, consequences=()) for cause in causes)
            summary, reason = lacks or ("The build met a failure, and went on without a part", None)
            yield Finding("extension.degraded", "error", summary, (*filter(None, [reason]), *evidence), (ALLOW,))
        yield from self._architectures()
        if self._compiles_at_first_use:
            fix = Fix("Start the program that uses it under the same plan, with `moedoctor run --` before its command.")
            summary = f"{self._wheel.name} holds sources and no compiled module, so it may compile at first use"
            yield Finding("extension.not-built", "warning", summary, fixes=(fix,))

    def _architectures(self) -> Iterator[Finding]:
        """Each binary must hold machine code for each target, unless it is the special one for another target."""
        targets = self.plan.targets
        if targets.is_default and not self._build:
            return
        fixes = (Fix("Name the architectures in the project's own way, or those that it has with --arch."), ALLOW)
        with_code = [binary for binary in self.binaries if binary.gpu_code]
        for binary in with_code:
            is_special = all(code.suffix for code in binary.gpu_code)
            codes = [code for each in (with_code if is_special else [binary]) for code in each.gpu_code]
            if missing := [sm for sm in targets.sms if not any(c.kind == "cubin" and c.runs_on(sm) for c in codes)]:
                has_ptx = all(any(code.runs_on(sm) for code in codes) for sm in missing)
                names = ", ".join(f"sm_{sm}" for sm in missing)
                summary = f"{binary.path.name} has {'only PTX' if has_ptx else 'no code'} for {names}"
                holds = f"It holds {', '.join(dict.fromkeys(map(str, binary.gpu_code)))}."
                severity: Severity = "warning" if has_ptx and not targets.are_asked else "error"
                yield Finding("arch.not-in-binary", severity, summary, (holds,), fixes if severity == "error" else ())
        for record in [each for each in (self._build.records if self._build else ()) if each.refusal][:1]:
            names, _, error = record.refusal.partition(": ")
            summary = f"{Path(record.source).name} does not compile for {names}, which the project does not list"
            yield Finding("arch.not-in-binary", "error", summary, (error,), fixes)

    def _lacks(self, needs: Needs) -> tuple[str, str] | None:
        names = [name for binary in self._sound for name in self._names(binary)]
        has_kernels = any(binary.gpu_code for binary in self.binaries)
        if needs.units and not self.binaries:
            return "The wheel has no compiled module", f"The source has {needs.units[0].name}."
        if needs.has_kernels and not has_kernels:
            kernels = [unit.name for unit in needs.units if unit.suffix == ".cu"]
            return "The wheel has no GPU code", f"The source has {first_few(kernels)}."
        uses = [use for use in (*needs.libraries, *needs.cuda_headers) if use.certain]
        if any(use.certain for use in needs.cuda_headers) and not has_kernels and not any(map(_CUDA_NAME.match, names)):
            first = next(use for use in needs.cuda_headers if use.certain)
            return "The wheel was built without CUDA", f"The source uses {first.name} at {first.where}."
        nccl = next((use for use in uses if use.name == "nccl"), None)
        if nccl and not any("nccl" in name.lower() for name in names):
            return "The wheel was built without NCCL", f"The source links to it at {nccl.where}."
        return None

    def _names(self, binary: Binary) -> Sequence[str]:
        symbols = self.loader.symbols(binary.path)
        return [*self.loader.read(binary.path).needed, *symbols.undefined, *symbols.defined]

    def _run_path(self, binary: Binary) -> Iterator[Finding]:
        elf = self.loader.read(binary.path)
        if stubs := [entry for entry in (*elf.rpath, *elf.runpath) if Path(entry).name == "stubs"]:
            summary = f"{binary.path.name} has a folder of stubs on its run-time path, where they would hide the driver"
            yield Finding("loader.wrong-library", "error", summary, (stubs[0],), (_CORRECT,))
        for each in binary.libraries:
            if each.path and each.path.is_relative_to(extensions_folder() / "work"):
                summary = f"{binary.path.name} needs {each.name}, which is only in the build folder"
                yield Finding("loader.library-missing", "error", summary, (str(each.path),), (_CORRECT,))

    def _undefined(self, binary: Binary) -> Iterator[Finding]:
        if not (binary.is_extension or binary.links_torch):
            return
        wanted = self.loader.symbols(binary.path).undefined
        wanted -= {name for other in self._sound for name in self.loader.symbols(other.path).defined}
        elsewhere = "_?Py|cu[A-Z]|nvml" if self.needs_driver else "_?Py"
        if missing := self.loader.undefined((n for n in wanted if not re.match(elsewhere, n)), binary.libraries):
            summary = f"{binary.path.name} uses symbols that nothing defines"
            evidence = (f"Undefined: {first_few([demangle(name)[:200] for name in missing])}",)
            fix = Fix("The project's build leaves out a source file or a library. Add it, and install again.")
            yield Finding("build.source-error", "error", summary, evidence, (fix,))


def _load_neighbours(wheel: Wheel, plan: Plan, loader: Loader) -> None:
    """Load what the wheel's libraries will find through $ORIGIN in other packages, once they are installed."""
    sites = [entry for entry in plan.python.sys_path if entry.name.endswith("-packages")]
    for path in wheel.libraries:
        with contextlib.suppress(BadElf):
            elf, folder = loader.read(path), path.parent.relative_to(wheel.unpacked)
            entries = (
                re.sub(r"^\$\{?ORIGIN\}?", ".", entry) for entry in (*elf.rpath, *elf.runpath) if "ORIGIN" in entry
            )
            for place in (os.path.normpath(folder / entry / name) for entry in entries for name in elf.needed):
                if not (wheel.unpacked / place).exists() and Path(place).name not in loader.loaded:
                    for found in [site / place for site in sites if (site / place).exists()][:1]:
                        loader.load(found, "RUNPATH")


def _with_consequences(findings: Iterable[Finding]) -> Iterator[Finding]:
    for finding in findings:
        yield finding
        yield from _with_consequences(finding.consequences)
