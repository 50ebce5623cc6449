"""Print docs/findings.md."""

from __future__ import annotations

from moedoctor.catalog.explanations import EXPLANATIONS

_INTRODUCTION = """\
<!-- Generated: python -m moedoctor.catalog > docs/findings.md -->

# Findings

Every moedoctor command names what it finds by one of these ids. An id keeps its meaning in all later releases.
`moedoctor rules` lists them, and `moedoctor rules ID` explains one.
[check.md](check.md#reading-the-report) describes the severities.
"""


def findings_page() -> str:
    sections = [
        f"## {finding_id}\n\n**{entry.title}.** {entry.cause}\n\n{entry.remedy}\n"
        for finding_id, entry in sorted(EXPLANATIONS.items())
    ]
    return "\n".join([_INTRODUCTION, *sections])


if __name__ == "__main__":
    print(findings_page(), end="")
