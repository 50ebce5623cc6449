"""What every command reports: findings, each with its evidence and its fixes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from moedoctor.actions import SAFETIES, Action, Safety

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True, init=False)
class Fix:
    """A sentence for the user, and the actions that carry it out. One without actions is left to a person."""

    summary: str
    actions: tuple[Action, ...]

    def __init__(self, summary: str, *actions: Action) -> None:
        object.__setattr__(self, "summary", summary)
        object.__setattr__(self, "actions", actions)

    @property
    def safety(self) -> Safety:
        """The safety level of its most invasive action."""
        return max((action.safety for action in self.actions), key=SAFETIES.index, default="person")

    @property
    def command(self) -> str | None:
        """The actions as one line to paste into a shell, up to the first that has no command."""
        lines: list[str] = []
        for action in self.actions:
            if action.command is None:
                break
            # One `export` may set several variables, but sees none of their new values.
            is_distinct = bool(lines) and f" {getattr(action, 'name', '')}=" not in lines[-1]
            if is_distinct and lines[-1].startswith("export ") and action.command.startswith("export "):
                lines[-1] += action.command.removeprefix("export")
            else:
                lines.append(action.command)
        return " && ".join(lines) or None


@dataclass(frozen=True)
class Finding:
    id: str
    severity: Severity
    summary: str
    evidence: tuple[str, ...] = ()
    fixes: tuple[Fix, ...] = ()
    """Least invasive first."""
    consequences: tuple[Finding, ...] = ()
    """What merely follows from this finding, and goes away with it."""


def exit_status(findings: Iterable[Finding]) -> int:
    return int(any(finding.severity == "error" or exit_status(finding.consequences) for finding in findings))


def first_few(names: Sequence[str], most: int = 4) -> str:
    """The start of a list that may be long, as in "a, b and 3 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
