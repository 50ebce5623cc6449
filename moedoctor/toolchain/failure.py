"""From a failed step's output to a finding."""

from __future__ import annotations

import errno
import re
from pathlib import Path

from moedoctor.findings import Finding, Fix


class BuildFailed(Exception):
    """The build cannot go on. The findings come root cause first."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__("\n".join(line for finding in findings for line in (finding.summary, *finding.evidence)))
        self.findings = findings


FETCH_FIX = Fix("Let moedoctor fetch a toolkit into its own store.", "moedoctor build --fetch-toolkit")
_MOVE_FIX = Fix("Keep the store elsewhere, here and where moecore runs.", "export MOECORE_HOME=/another/folder")
_COMPILER_FIX = Fix("Name a host compiler that this toolkit supports.", "moedoctor build --cxx /path/to/g++")

# `explain` advises on torch's builds, whose variables this one ignores. Keys are ids, or their first parts.
_OWN_FIXES = {
    "fs": (_MOVE_FIX,),
    "build.out-of-memory": (Fix("Run one compiler at a time.", "MAX_JOBS=1 moedoctor build"),),
    "arch": (FETCH_FIX, Fix("Build for an older one: later GPUs run its PTX.", "moedoctor build --arch sm_90")),
    "compiler": (_COMPILER_FIX, FETCH_FIX),
    "toolkit": (FETCH_FIX,),
    "link": (FETCH_FIX,),
}
_NO_CAUSE = ("log.unrecognised", "build.source-error")


def diagnose(log: str, otherwise: Finding) -> Finding:
    """Name the cause if the log shows a known one, else use `otherwise`. The evidence is the first error."""
    from moedoctor.logs import explain  # Only a failure needs it, and `check` imports this module.

    found = next((finding for finding in explain(log) if finding.severity == "error"), None)
    last_lines = tuple(line[:500] for line in log.strip().splitlines()[-3:])
    evidence = (re.sub(r"^line \d+: ", "", found.evidence[0]),) if found else last_lines
    if not found or found.id in _NO_CAUSE:
        return Finding(otherwise.id, "error", otherwise.summary, evidence, otherwise.fixes)
    fixes = _OWN_FIXES.get(found.id) or _OWN_FIXES.get(found.id.partition(".")[0], found.fixes)
    return Finding(found.id, "error", found.summary, evidence, fixes)


def storage_finding(error: OSError, store: Path) -> Finding | None:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return disk_full(store, str(error))
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
        return Finding("fs.permission", "error", f"The store {store} cannot be written", (str(error),), (_MOVE_FIX,))
    return None


def disk_full(store: Path, *evidence: str) -> Finding:
    return Finding("fs.no-space", "error", f"The disk of {store} is full", evidence, (_MOVE_FIX,))
