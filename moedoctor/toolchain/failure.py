"""The error that stops a build, and the findings that every kind of build shares."""

from __future__ import annotations

import errno
from pathlib import Path

from moedoctor.actions import ByHand
from moedoctor.findings import Finding, Fix


class BuildFailed(Exception):
    """The build cannot go on. The findings come root cause first."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__("\n".join(line for finding in findings for line in (finding.summary, *finding.evidence)))
        self.findings = findings


FETCH_FIX = Fix("Let moedoctor fetch a toolkit into its own store.", ByHand("moedoctor build --fetch-toolkit"))
MOVE_STORE = Fix("Set MOECORE_HOME to another folder, here and where moecore runs.")


def storage_finding(error: OSError, store: Path) -> Finding | None:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return disk_full(store, str(error))
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
        return Finding("fs.permission", "error", f"The store {store} cannot be written", (str(error),), (MOVE_STORE,))
    return None


def disk_full(store: Path, *evidence: str) -> Finding:
    return Finding("fs.no-space", "error", f"The disk of {store} is full", evidence, (MOVE_STORE,))
