"""From sightings to findings: which are causes, which follow from them, and which are noise."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch

from moedoctor.catalog.explanations import EXPLANATIONS
from moedoctor.findings import Finding, Fix, Severity
from moedoctor.logs import versions
from moedoctor.logs.scan import Seen, Sighting
from moedoctor.logs.signatures.entry import Role, Signature
from moedoctor.logs.signatures.failures import (
    BUILD_ENDS,
    COMPILE_ERROR,
    NOISE,
    PROGRAM_ERROR,
    SUCCESS,
    VAGUE,
)
from moedoctor.logs.signatures.importing import HIDDEN_BY_CHECKOUT, PRESENT_BUT_BROKEN
from moedoctor.logs.signatures.messages import NO_HEADER
from moedoctor.remedies import fixes_for

UNKNOWN = "log.unrecognised"
_MOST_QUOTES = 3

_CONFLICT, _UNDEFINED = "python.version-conflict", "link.symbol-undefined"
_BROKEN_BUILD = ("build.stopped", "ninja.no-op", "extension.*")
_LIKELY_CAUSES = (
    "compiler.known-bug",
    "compiler.too-new",
    "toolkit.inconsistent",
    "toolkit.too-new",
    "toolkit.too-old",
    "torch.api-removed",
    "torch.too-old",
)
_ANY_COMPILE_ERROR = (UNKNOWN, "build.source-error")
_BROKEN_COMPILE = (*_BROKEN_BUILD, *_LIKELY_CAUSES, *_ANY_COMPILE_ERROR, _UNDEFINED, "build.source-missing")
_BROKEN_PACKAGE = ("python.dependency-missing", "python.import-failed", _CONFLICT)
_BROKEN_IMPORT = ("extension.*", *_BROKEN_PACKAGE, "build.stale", "loader.library-missing", _UNDEFINED)
_AT_RUN_TIME = ("extension.*", "driver.*", "loader.*")
_OFTEN_OPTIONAL = ("loader.library-missing", "loader.torch-not-imported", "torch.*", "fs.*", "install.*")

# The symptoms that each kind of cause accounts for. The first key that fits the id counts.
_SYMPTOMS = {
    "build.stale": (*_BROKEN_IMPORT, "build.stopped"),
    "driver.*": (*_AT_RUN_TIME, "build.stopped"),
    "torch.cpu-only": (*_BROKEN_COMPILE, *_AT_RUN_TIME),
    "arch.not-in-binary": ("arch.unsupported",),
    "loader.*": (*_BROKEN_IMPORT, "build.stopped"),
    "abi.*": (*_BROKEN_IMPORT, "build.stopped"),
    "python.shadowed": _BROKEN_IMPORT,
    "python.dependency-missing": ("build.stopped", "extension.*"),
    _CONFLICT: (*_BROKEN_PACKAGE, "build.stopped", "extension.*"),
    "install.*": ("install.*", "python.dependency-missing", "build.stopped", "extension.*"),
    "toolkit.too-old": (*_BROKEN_COMPILE, "build.stale", "arch.unsupported"),
    "arch.*": (*_BROKEN_COMPILE, "build.stale", "arch.unsupported"),
    "torch.too-old": (*_BROKEN_COMPILE, *_BROKEN_PACKAGE, "build.stale"),
    "torch.api-removed": (*_BROKEN_COMPILE, "python.import-failed", _CONFLICT, "build.stale"),
    "extension.*": ("extension.*", "build.stopped", "build.stale", "loader.library-missing"),
    "*": (*_BROKEN_COMPILE, "build.stale"),
}
# Faults that are causes on their own, but follow from these where both show.
_EFFECTS = {
    "build.stale": ("abi.*", "loader.library-missing", "arch.not-in-binary", "ninja.missing"),
    "build.isolation": ("toolkit.torch-mismatch", "torch.missing", "abi.*"),
    "build.no-arch": ("driver.missing", "driver.no-gpu"),
    "build.out-of-memory": ("compiler.known-bug",),
    "compiler.too-old": ("compiler.cxx-standard", "compiler.known-bug", "torch.api-removed"),
    "compiler.too-new": ("compiler.known-bug", "toolkit.glibc-conflict"),
    "torch.too-old": ("torch.api-removed",),
    "compiler.cxx-standard": ("torch.api-removed",),
    "driver.missing": ("driver.no-gpu",),
    "driver.mismatch": ("driver.*", "build.no-arch"),
    "driver.too-old": ("driver.no-gpu", "driver.unusable", "build.no-arch"),
    "fs.no-space": ("compiler.known-bug",),
    "fs.path-too-long": ("install.download-failed", "build.source-missing", "link.library-missing", "ninja.no-op"),
    "install.download-failed": ("build.source-missing",),
    "link.library-missing": ("torch.cpu-only",),
    "loader.wrong-library": ("driver.too-old", "driver.no-gpu", "abi.*"),
    "toolkit.bad-home": ("toolkit.missing", "toolkit.headers-missing"),
    "toolkit.missing": ("toolkit.bad-home", "toolkit.headers-missing"),
    "toolkit.too-old": ("arch.unsupported", "build.no-arch"),
    "torch.cpu-only": ("toolkit.missing",),
}
# With no cause in sight, the first of these symptoms is the nearest to one.
_NEAREST = (
    ("compiler.too-new", "torch.too-old"),
    _LIKELY_CAUSES,
    ("build.source-missing", "python.headers-missing"),
    _ANY_COMPILE_ERROR,
    ("ninja.no-op",),
    ("install.download-failed", "install.not-found"),
    ("python.shadowed",),
    ("python.dependency-missing",),
    ("extension.degraded",),
    (_UNDEFINED,),
    ("extension.not-built", _CONFLICT, "arch.unsupported"),
    ("build.stale", "driver.no-gpu", "loader.library-missing", "python.import-failed"),
)


@dataclass
class _Fault:
    signature: Signature
    role: Role
    sightings: list[Sighting]
    consequences: list[_Fault] = field(default_factory=list)
    severity: Severity = "error"

    @property
    def id(self) -> str:
        return self.signature.id

    @property
    def position(self) -> tuple[int, int]:
        return self.sightings[0].position

    @property
    def only_warns(self) -> bool:
        """torch warns of the driver and the GPU at every start, also in a build that needs neither."""
        about_gpu = self.id.startswith(("driver.", "arch.not-in-binary"))
        return about_gpu and all(sighting.tone != "error" for sighting in self.sightings)


def diagnose(seen: Seen, path: str | None) -> tuple[list[Finding], list[dict[str, str]], str | None]:
    """Return the findings, the values of each, and the line of the program's own error if that is all there is."""
    faults = _faults(seen)
    program_error, success = faults.pop((PROGRAM_ERROR, "cause"), None), faults.pop((SUCCESS, "cause"), None)
    errors = faults.pop((UNKNOWN, "hint"), None)
    causes, symptoms, hints = ([f for f in faults.values() if f.role == role] for role in ("cause", "symptom", "hint"))
    # A hint does not outrank a cause that the log states, unless that is a known effect of it.
    causes += [
        hint
        for hint in hints
        if any(_leads_to(hint, cause) and hint.position < cause.position for cause in causes)
        or (not causes and symptoms and _accounts_for(hint, min(symptoms, key=_distance)))
    ]
    if success:  # What came before a happy end did no harm, unless it is of a kind that is known to.
        end = success.sightings[-1].position
        errors = errors if errors and (symptoms or errors.sightings[-1].position > end) else None
        causes = [cause for cause in causes if symptoms or not cause.only_warns or cause.position > end]
    roots = _fold(sorted(causes, key=lambda fault: (fault.only_warns, fault.position)), symptoms, errors)
    if roots:
        roots[0].signature = versions.refine(roots[0].signature, _values(roots[0], seen))
    if not roots and program_error:
        return [], [], _cite(program_error.sightings[0])
    roots = roots or _without_a_cause(errors, [hint for hint in hints if _stands_alone(hint, success)])
    known = [_values(root, seen) | ({"log": path} if path else {}) for root in roots]
    findings = [_finding(root, seen, fixes_for(root.id, each)) for root, each in zip(roots, known, strict=True)]
    return findings, known, None


def _faults(seen: Seen) -> dict[tuple[str, Role], _Fault]:
    """Sightings grouped by id and role, in the log's order."""
    faults: dict[tuple[str, Role], _Fault] = {}
    for sighting in seen.sightings:
        taker = _signature(sighting, seen)
        if not taker or taker.id == NOISE:
            continue
        role = taker.role
        if taker.may_be_harmless and sighting.tone != "error":
            if sighting.tone == "info" or (role != "cause" and not taker.id.startswith("extension.")):
                continue
            role = "hint"
        faults.setdefault((taker.id, role), _Fault(taker, role, [])).sightings.append(sighting)
    return {key: fault for key, fault in faults.items() if fault.role != "hint" or (fault.id, "cause") not in faults}


def _signature(sighting: Sighting, seen: Seen) -> Signature | None:
    """Return the sighting's signature, corrected by the folders that the tracebacks before it run through."""
    signature = sighting.signature(seen.circumstances)
    if not signature or signature.id not in ("python.dependency-missing", "torch.missing", "extension.not-built"):
        return signature
    name = "torch" if signature.id == "torch.missing" else sighting.values.get("name", "")
    is_installed = seen.runs_inside(name, installed=True, before=sighting.position)
    if signature.id != "extension.not-built":
        return PRESENT_BUT_BROKEN if is_installed and "needed" not in sighting.values else signature
    is_hidden = _is_in_checkout(sighting, seen) and (is_installed or "installed" in seen.circumstances)
    return HIDDEN_BY_CHECKOUT if is_hidden else signature


def _is_in_checkout(sighting: Sighting, seen: Seen) -> bool:
    module = sighting.values.get("name", "")
    return "." in module and seen.runs_inside(module, installed=False, before=sighting.position)


def _among(finding_id: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(finding_id, pattern) for pattern in patterns)


def _leads_to(cause: _Fault, effect: _Fault) -> bool:
    return cause.id != effect.id and _among(effect.id, _EFFECTS.get(cause.id, ()))


def _accounts_for(cause: _Fault, symptom: _Fault) -> bool:
    if cause.role == "hint" and cause.signature.may_be_harmless and not _among(symptom.id, _AT_RUN_TIME):
        return False  # An error that was caught stops no build.
    if cause.role == "hint" and cause.id == "compiler.too-old" and symptom.sightings[0].pattern in NO_HEADER:
        return False
    return _among(symptom.id, next(ids for kind, ids in _SYMPTOMS.items() if fnmatch(cause.id, kind)))


def _stands_alone(hint: _Fault, success: _Fault | None) -> bool:
    """Whether it is worth a warning in a log that shows no harm from it."""
    of_cuda = re.search(r"lib(cudart|nvrtc|cublas)\.so", hint.sightings[0].values.get("name", ""))
    is_wanted = of_cuda or "built_for" in hint.sightings[0].values
    return hint.id == "build.stale" or not (success or (_among(hint.id, _OFTEN_OPTIONAL) and not is_wanted))


def _without_a_cause(errors: _Fault | None, hints: list[_Fault]) -> list[_Fault]:
    """An error that says something comes before the warnings, and one that does not after them."""
    warnings = [replace(hint, severity="warning") for hint in hints]
    if not errors:
        return warnings
    unknown = _first_error(errors, [])
    return [*warnings, unknown] if unknown.sightings[0].pattern in VAGUE else [unknown, *warnings]


def _fold(causes: list[_Fault], symptoms: list[_Fault], errors: _Fault | None) -> list[_Fault]:
    roots = list(causes)
    for effect in reversed(causes):
        if cause := next((root for root in roots if _leads_to(root, effect)), None):
            roots.remove(effect)
            if not (cause.id.startswith("compiler.") and _is_cascade(effect)):
                cause.consequences.insert(0, effect)
    symptoms = sorted(symptoms, key=_distance)
    asides = []
    if any(
        symptom.sightings[0].pattern in (*COMPILE_ERROR, *NO_HEADER) for symptom in symptoms
    ):  # A compiler needs neither driver nor GPU.
        asides = [root for root in roots if root.only_warns and not root.consequences]
        roots = [root for root in roots if root not in asides]
    if not roots and symptoms and (hidden := _hidden_by(symptoms, errors)):
        roots.append(hidden)
    roots = [*_from_earlier_builds(symptoms, roots), *roots]
    for symptom in symptoms:
        if cause := next((root for root in roots if _accounts_for(root, symptom)), None):
            if cause.id != symptom.id and not _is_cascade(symptom):
                cause.consequences.append(symptom)
        elif symptom.id != "build.stopped":
            roots.append(symptom)
    return [*roots, *(replace(aside, severity="warning") for aside in asides)]


def _from_earlier_builds(symptoms: list[_Fault], roots: list[_Fault]) -> list[_Fault]:
    """A thread holds several builds. What ended before any stated cause showed does not follow from one."""
    closing = (s for symptom in symptoms for s in symptom.sightings if s.pattern in BUILD_ENDS)
    end = min((sighting.position for sighting in closing), default=None)
    if not end or not roots or any(root.position < end for root in roots):
        return []
    return [symptom for symptom in symptoms if symptom.id in _LIKELY_CAUSES and symptom.position < end][:1]


def _hidden_by(symptoms: list[_Fault], errors: _Fault | None) -> _Fault | None:
    """A module that is missing after a failed build is not the cause, though that is unknown."""
    is_hidden = symptoms[0].id in ("extension.not-built", "build.stopped")
    return _first_error(errors, symptoms) if is_hidden and any(s.id == "build.stopped" for s in symptoms) else None


def _distance(symptom: _Fault) -> tuple[int, tuple[int, int]]:
    return next((rank for rank, ids in enumerate(_NEAREST) if symptom.id in ids), len(_NEAREST)), symptom.position


def _is_cascade(symptom: _Fault) -> bool:
    """A cause's own line and the errors after it also match these, whose ids would then mislead."""
    return symptom.id in (*_LIKELY_CAUSES, *_ANY_COMPILE_ERROR, "ninja.no-op", _UNDEFINED, _CONFLICT)


def _first_error(errors: _Fault | None, symptoms: list[_Fault]) -> _Fault:
    """The first line that says what went wrong; failing that, the first that says only that something did."""
    closing = [sighting for symptom in symptoms for sighting in symptom.sightings]

    def is_closing(sighting: Sighting) -> bool:
        return any(sighting.touches(other) for other in closing)

    candidates = [*(errors.sightings if errors else ()), *closing]
    first = min(candidates, key=lambda s: (s.pattern in VAGUE, is_closing(s), s.position))
    if closing and is_closing(first):
        says = "The build failed, but the log does not hold the error that stopped it"
        return _Fault(Signature(UNKNOWN, says=says), "cause", [replace(first, values={"cut": "yes"})])
    return _Fault(Signature(UNKNOWN), "cause", [first])


def _cite(sighting: Sighting) -> str:
    return f"line {sighting.line}: {sighting.quote}"


def _times(sightings: list[Sighting]) -> int:
    """Two wordings may match one message, which then counts once."""
    counts: list[int] = []
    for before, sighting in zip([None, *sightings], sightings, strict=False):
        same = before and (sighting.touches(before) or (sighting.line, sighting.quote) == (before.line, before.quote))
        counts.append(
            max(sighting.count, counts.pop() if same and before and before.pattern != sighting.pattern else 0)
        )
    return sum(counts)


def _richest(fault: _Fault) -> Sighting:
    """Of the wordings that match the first message, return the first that names its subject."""
    first = fault.sightings[0]
    same = [sighting for sighting in fault.sightings if sighting.touches(first) or sighting.quote == first.quote]
    return max(same, key=lambda sighting: (sighting.pattern not in COMPILE_ERROR, bool(sighting.values)))


def _values(fault: _Fault, seen: Seen) -> dict[str, str]:
    richest = _richest(fault)
    values = {**dict.fromkeys(seen.circumstances, "yes"), **seen.versions}
    if richest.package:
        values["package"] = richest.package
    if fault.id == "extension.not-built" and any(_is_in_checkout(each, seen) for each in fault.sightings):
        values["checkout"] = "yes"
    return values | richest.values


def _finding(fault: _Fault, seen: Seen, fixes: tuple[Fix, ...] = ()) -> Finding:
    """Only a root cause has fixes."""
    richest, values = _richest(fault), _values(fault, seen)
    signature = fault.signature if richest is fault.sightings[0] else _signature(richest, seen) or fault.signature
    try:
        summary = (signature.says or EXPLANATIONS[fault.id].title).format_map(values)
    except KeyError:
        summary = EXPLANATIONS[fault.id].title
    quotes = list({sighting.quote: sighting for sighting in reversed(fault.sightings)}.values())
    quotes.sort(key=lambda sighting: sighting.position)
    if fault.id == "build.stopped":
        quotes = quotes[-1:]  # The line that people search for.
    evidence = [_cite(sighting) for sighting in quotes[: 1 if fault.id in _ANY_COMPILE_ERROR else _MOST_QUOTES]]
    if fixes and (times := _times(fault.sightings)) > len(evidence):
        at_least = "at least " * any(sighting.pattern in seen.floods for sighting in fault.sightings)
        evidence.append(f"Lines of this kind occur {at_least}{times:,} times.")
    return Finding(
        fault.id,
        fault.severity,
        summary,
        tuple(evidence),
        fixes,
        tuple(_finding(consequence, seen) for consequence in fault.consequences),
    )
