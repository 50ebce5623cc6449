"""Explain a failed build, and quote the project's own line where the evidence points to one."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from moedoctor.findings import Finding
from moedoctor.logs import explain
from moedoctor.system.files import read_text

_PLACE = re.compile(r"""([^\s"':(]+\.(?:cuh?|[ch](?:pp|xx)?|cc|py))(?:[:(]|", line )([0-9]+)""")
_SOURCE_FAULTS = ("build.source-error", "torch.api-removed", "compiler.cxx-standard", "python.dependency-missing")


def explain_failure(log: str) -> list[Finding]:
    """At least one error."""
    findings = explain(log)
    if any(finding.severity == "error" for finding in findings):
        return findings
    last_lines = tuple(line.strip()[:300] for line in log.strip().splitlines()[-6:])
    errors = tuple(line.strip()[:300] for line in re.findall(r"(?m)^\s*\w*(?:Error|Exception)\b.*", log)[:1])
    places = tuple(re.findall(r'File "[^"]*setup\.py", line [0-9]+', log)[-1:])
    return [Finding("log.unrecognised", "error", "The build failed", (*errors, *places) or last_lines), *findings]


def with_quote(finding: Finding, project: Path) -> Finding:
    """`project` is the folder that was built. A place in an installed copy of one of its files counts too."""
    for name, number in _PLACE.findall("\n".join(finding.evidence)):
        path = Path(os.path.normpath(project / name.rpartition("site-packages/")[2]))
        lines = read_text(path, limit=1 << 23).split("\n") if path.is_relative_to(project) else []
        if line := "".join(lines[int(number) - 1 : int(number)]).strip():
            lead = "The fault is in the project's own code" if finding.id in _SOURCE_FAULTS else "In the project"
            quote = f"{lead}, {path.relative_to(project)}:{number}: {line[:200]}"
            return replace(finding, evidence=(*finding.evidence, quote))
    return finding
