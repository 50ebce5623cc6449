"""From the output of a failed step of moedoctor's own builds to one finding."""

from __future__ import annotations

import re

from moedoctor.actions import ByHand, SetVariable
from moedoctor.findings import Finding, Fix
from moedoctor.logs import explain
from moedoctor.toolchain.failure import FETCH_FIX, MOVE_STORE

_COMPILER_FIX = Fix("Name a host compiler that this toolkit supports, with --cxx.")

# `explain` advises on torch's builds, whose variables this one ignores. Keys are ids, or their first parts.
_OWN_FIXES = {
    "fs": (MOVE_STORE,),
    "build.out-of-memory": (Fix("Run one compiler at a time.", SetVariable("MAX_JOBS", "1")),),
    "arch": (FETCH_FIX, Fix("Build for an older one: later GPUs run its PTX.", ByHand("moedoctor build --arch sm_90"))),
    "compiler": (_COMPILER_FIX, FETCH_FIX),
    "toolkit": (FETCH_FIX,),
    "link": (FETCH_FIX,),
}
_NO_CAUSE = ("log.unrecognised", "build.source-error")


def name_cause(log: str, otherwise: Finding) -> Finding:
    """Name the cause if the log shows a known one, else use `otherwise`. The evidence is the first error."""
    found = next((finding for finding in explain(log) if finding.severity == "error"), None)
    last_lines = tuple(line[:500] for line in log.strip().splitlines()[-3:])
    evidence = (re.sub(r"^line \d+: ", "", found.evidence[0]),) if found else last_lines
    if not found or found.id in _NO_CAUSE:
        return Finding(otherwise.id, "error", otherwise.summary, evidence, otherwise.fixes)
    fixes = _OWN_FIXES.get(found.id) or _OWN_FIXES.get(found.id.partition(".")[0], found.fixes)
    return Finding(found.id, "error", found.summary, evidence, fixes)
