"""What the error of an import means, where the module's libraries showed no fault."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from moedoctor.actions import ByHand
from moedoctor.catalog.packages import KNOWN_PACKAGES
from moedoctor.facts import Facts
from moedoctor.findings import Finding, Fix, first_few
from moedoctor.probes.binaries.binary import Binary
from moedoctor.probes.binaries.module import Module
from moedoctor.probes.binaries.module_import import LoadFailure
from moedoctor.remedies.libraries import unload_or_unset
from moedoctor.remedies.packages import after_an_edit, install_by_import_name
from moedoctor.remedies.shell import check_again
from moedoctor.remedies.versions import install_torch
from moedoctor.rules.packages import absent_requirements, conflict_behind

_COMPILED_NAME = re.compile(r"(^|\.)(_C|_ext)(\.|$)|_(C|cuda|kernels?|ext|ops|cpp|backend)$")
_LOADER_ERRORS = {
    r"version `(GLIBCXX|CXXABI)_": "loader.libstdcxx-too-old",
    r"version `GLIBC_": "loader.glibc-too-old",
    r"cannot open shared object file: No such": "loader.library-missing",
    r"Permission denied": "fs.permission",
}
_NO_ADDRESS_SPACE = re.compile("failed to map segment|cannot map zero-fill|MemoryError|annot allocate memory$")
_AMPLE_ADDRESS_SPACE = 32 << 30
_NOT_IN_TORCH = re.compile(
    r"No module named '(torch\.[\w.]+)'|cannot import name '(\w+)' from 'torch[.']"
    r"|module 'torch[\w.]*' has no attribute '(\w+)'"
)


def is_own_compiled(module: Module, name: str) -> bool:
    return name.lower().lstrip("_").startswith(module.package.lower()) and bool(_COMPILED_NAME.search(name))


def load_failure(facts: Facts, binary: Binary, failure: LoadFailure, rebuild: Fix) -> Finding:
    name, evidence = binary.path.name, (failure.error,)
    if variable := failure.loads_without:
        brought = [each for each in binary.libraries if each.found_by == variable]
        fixes = unload_or_unset(facts, variable, brought)
        notes = (*(f"It gets {each.path}." for each in brought[:3]), "It loads without that variable.")
        summary = f"{variable} brings in a library that does not fit {name}"
        return Finding("loader.wrong-library", "error", summary, (*evidence, *notes), fixes)
    if failure.undefined:
        return _undefined(facts, binary, failure.undefined, evidence, rebuild)
    if entry := re.search(r"does not define module export function \(PyInit_(\w+)\)", failure.error):
        summary = f"{name} is not built as the module {entry[1]}"
        fix = Fix("Write PYBIND11_MODULE(TORCH_EXTENSION_NAME, m), build it again, and do not rename the file.")
        library = Fix("If it only registers operators, load it with torch.ops.load_library.")
        return Finding("extension.not-built", "error", summary, evidence, (fix, library))
    if limited := out_of_address_space(facts, name, failure.error):
        return limited
    if "failed to map segment" in failure.error:
        fix = Fix("If its file system is mounted noexec, install it on another.")
        return Finding("fs.permission", "error", f"{name} may not be run from where it lies", evidence, (fix,))
    finding_id = loader_error_id(failure.error) or "python.import-failed"
    return Finding(finding_id, "error", f"{name} does not load", evidence, (rebuild,))


def displaced_by_torch(facts: Facts, binary: Binary, failure: LoadFailure, rebuild: Fix) -> Finding:
    """Explain a file that loads alone but not after torch, whose libraries must have replaced one of its own."""
    found = load_failure(facts, binary, failure, rebuild)
    if not found.id.startswith("link."):
        return found
    summary = f"A library that torch loads takes the place of one that {binary.path.name} needs"
    return Finding("loader.wrong-library", "error", summary, (failure.error,), (rebuild,))


def loader_error_id(error: str) -> str | None:
    return next((finding_id for pattern, finding_id in _LOADER_ERRORS.items() if re.search(pattern, error)), None)


def out_of_address_space(facts: Facts, subject: str, error: str) -> Finding | None:
    limit = facts.host.address_space
    if not (limit and limit < _AMPLE_ADDRESS_SPACE and _NO_ADDRESS_SPACE.search(error)):
        return None
    return address_space_finding(subject, limit, (error,))


def address_space_finding(subject: str, limit: int, evidence: tuple[str, ...]) -> Finding:
    summary = f"{subject} does not fit in the {limit / 2**30:.1f} GiB of address space that `ulimit -v` allows"
    fix = Fix("Lift the limit. If a login node refuses that, use a compute node.", ByHand("ulimit -v unlimited"))
    return Finding("build.out-of-memory", "error", summary, evidence, (fix,))


def foreseen_failure(facts: Facts, module: Module, binary: Binary, rebuild: Fix) -> Iterator[Finding]:
    """Without an import, report the symbols that no library defines, as the import would."""
    if not (symbols := binary.undefined_other):
        return
    evidence = (str(binary.path), f"Undefined: {first_few([each[:200] for each in symbols], 2)}")
    finding = _undefined(facts, binary, symbols[0], evidence, rebuild)
    if finding.id.startswith("link.") and module.package not in KNOWN_PACKAGES:
        doubt = "Python code may load a library that defines it first. A check without --quick tells."
        finding = replace(finding, severity="warning", evidence=(*finding.evidence, doubt))
    yield finding


def _undefined(facts: Facts, binary: Binary, symbol: str, evidence: tuple[str, ...], rebuild: Fix) -> Finding:
    name, needed = binary.path.name, [each.name for each in binary.libraries]
    if re.match("_?Py[A-Z_]", symbol):
        summary = f"{name} is compiled for another Python than {facts.python.version}"
        return Finding("extension.not-built", "error", summary, evidence, (rebuild,))
    if re.match("cu[A-Z]", symbol) and "libcuda.so.1" in needed:
        fixes = (Fix("Upgrade the driver, or build with a toolkit that is no newer than it."),)
        return Finding("driver.too-old", "error", f"{name} calls {symbol}, which the driver lacks", evidence, fixes)
    if library := re.match("(cuda|cublas|cudnn|cusparse|cusolver|cufft|curand|nvrtc|nccl|cu)[A-Z]", symbol):
        stem = {"cu": "cuda", "cuda": "cudart"}.get(library[1], library[1])
        if any(each.startswith(f"lib{stem}.") for each in needed):
            summary = f"{name} calls {symbol}, which the lib{stem} that loads lacks"
            return Finding("loader.wrong-library", "error", summary, evidence, (rebuild,))
        fix = Fix(f"Add {stem} to the libraries in its setup.py, and build it again.")
        summary = f"{name} calls {symbol}, and was linked without -l{stem}"
        return Finding("link.library-missing", "error", summary, evidence, (fix,))
    why = "Its build left out a source file or a library, or a declaration differs from its definition."
    summary = f"{name} uses {symbol[:200]}, which neither it nor its libraries define"
    fix = after_an_edit("Add what defines it to the build's sources or libraries.", rebuild)
    return Finding("link.symbol-undefined", "error", summary, (*evidence, why), (fix,))


def import_failure(facts: Facts, module: Module, rebuild: Fix) -> Finding | None:
    attempt = module.imported
    if not (attempt and attempt.error):
        return None
    evidence = (attempt.error, *([f"It stopped at {attempt.stopped_at}."] if attempt.stopped_at else []))
    if attempt.timed_out:
        longer = check_again(facts, "--module", module.name, "--import-timeout", "300")
        fix = Fix("If it is only slow, wait longer.", longer)
        return Finding("probe.failed", "error", f"Importing {module.name} did not finish", evidence, (fix,))
    missing = (attempt.missing_module or "").partition(".")[0]
    passed = [module.name, *re.findall(r"-packages/(\w+)", attempt.stopped_at or "")]
    if conflict := conflict_behind(facts, attempt.error, passed):
        return replace(conflict, evidence=evidence)
    if facts.torch and module.package != "torch" and (gone := _NOT_IN_TORCH.search(attempt.error)):
        summary = f"{module.name} uses {gone[gone.lastindex or 0]}, which torch {facts.torch.version} does not have"
        fix = Fix(f"Use a release of {module.package} that is written for this torch, or the torch that it asks for.")
        return Finding("torch.api-removed", "error", summary, evidence, (fix,))
    if missing == "torch" and not facts.torch:
        summary = f"{module.name} needs torch, which is not installed"
        return Finding("torch.missing", "error", summary, evidence, install_torch(facts))
    if missing and missing != module.package and not is_own_compiled(module, missing):
        summary = f"{module.name} imports {missing}, which is not installed"
        fix = install_by_import_name(facts, missing, absent_requirements(facts, module))
        if missing != attempt.missing_module:
            summary = f"{module.name} imports {attempt.missing_module}, which the installed {missing} does not have"
            fix = Fix(f"Use releases of {module.package} and {missing} that are written for each other.")
        return Finding("python.dependency-missing", "error", summary, evidence, (fix,))
    see = ByHand.run(facts.python.executable, "-X", "faulthandler", "-c", f"import {module.name}")
    fixes = (Fix("See the whole error.", see), rebuild)
    return Finding("python.import-failed", "error", f"{module.name} does not import", evidence, fixes)
