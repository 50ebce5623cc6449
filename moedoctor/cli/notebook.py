"""The result of `moedoctor.diagnose()`."""

from __future__ import annotations

import contextlib
import html
import io

from moedoctor.check import Report
from moedoctor.cli.check import print_report
from moedoctor.findings import exit_status
from moedoctor.system.process import setting


class Diagnosis:
    """What `moedoctor check` found. It prints as that command's report, in a terminal and in a notebook."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self.findings, self.facts, self.works = report.findings, report.facts, report.works

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return not exit_status(self.findings)

    def __repr__(self) -> str:
        # A notebook's kernel sets FORCE_COLOR.
        with setting({"NO_COLOR": "1"}), contextlib.redirect_stdout(io.StringIO()) as text:
            print_report(self._report)
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"
