"""The one way to print: as text for people, or as one JSON object.

Paths and tool output are never read as markup, and cannot send control codes to the terminal.
"""

from __future__ import annotations

import dataclasses
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import click
from packaging.version import Version
from rich.console import Console
from rich.text import Text

from moedoctor.findings import Finding, Fix, exit_status
from moedoctor.system.redaction import redact, redact_all

JSON_SCHEMA = 1
_WIDTH = 80

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")

_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold blue"}


def printable(text: str) -> str:
    """Hide secrets, and spell out control characters, direction overrides and undecodable bytes."""
    return _spelt_out(redact(text))


def print_document(text: str) -> None:
    """Print Markdown whose values are redacted already. Doing that again, or wrapping it, could break its markup."""
    encoding = console().encoding
    click.echo(_spelt_out(text).encode(encoding, "backslashreplace").decode(encoding))


def _spelt_out(text: str) -> str:
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1]
        for character in text.replace("\r\n", "\n").expandtabs(4)
    )


def console(*, stderr: bool = False) -> Console:
    """A console that shows strings as they are, and leaves the breaking of lines to `say`."""
    plain = bool(os.environ.get("NO_COLOR"))
    return Console(
        stderr=stderr,
        force_jupyter=False,
        markup=False,
        emoji=False,
        highlight=False,
        soft_wrap=True,
        color_system=None if plain else "auto",
    )


def say(*parts: str | tuple[str, str], indent: int = 0, hang: int = 0, wrap: bool = True, stderr: bool = False) -> None:
    """Print a line made of strings and (string, style) pairs.

    It is wrapped between words, to 80 columns or a narrower terminal. `hang` indents the further lines by more.
    """
    target = console(stderr=stderr)
    text = Text()
    for part in parts:
        words, style = (part, "") if isinstance(part, str) else part
        text.append(printable(words).encode(target.encoding, "backslashreplace").decode(target.encoding), style)
    width = min(target.width, _WIDTH) if target.is_terminal else _WIDTH
    for line in text.split("\n", allow_blank=True):
        breaks = _line_breaks(line.plain, width - indent, hang) if wrap else []
        for number, piece in enumerate(line.divide(breaks)):
            piece.rstrip()
            target.print(Text(" " * (indent + hang * bool(number)) * bool(piece.plain)) + piece)


def _line_breaks(line: str, width: int, hang: int) -> list[int]:
    """Where new lines begin. A word that is too long for any line, such as a path, stays whole."""
    breaks: list[int] = []
    for word in re.finditer(r"\S+", line):
        start, room = (breaks[-1], width - hang) if breaks else (0, width)
        if word.end() - start > room and word.start() > start + hang * (not breaks):
            breaks.append(word.start())
    return breaks


def say_command(command: str, *, indent: int, stderr: bool = False) -> None:
    """Print a command on one line, however long, so that it survives being copied."""
    say((command, "cyan"), indent=indent, wrap=False, stderr=stderr)


def print_rows(rows: Iterable[tuple[str, str | tuple[str, str]]], *, indent: int = 0) -> None:
    """Print labels and values in two columns."""
    rows = list(rows)
    width = max((len(label) for label, _ in rows), default=0)
    for label, value in rows:
        say((label.ljust(width + 2), "bold"), value, indent=indent, hang=width + 2)


def print_findings(findings: Iterable[Finding], *, stderr: bool = False) -> None:
    """Print each finding after an empty line."""
    for finding in findings:
        say(stderr=stderr)
        heading = (finding.severity, _SEVERITY_STYLES[finding.severity])
        say(heading, (f" [{finding.id}] ", "dim"), (finding.summary, "bold"), hang=2, stderr=stderr)
        for evidence in finding.evidence:
            say(evidence, indent=2, hang=2, stderr=stderr)
        _print_consequences(finding, indent=2, stderr=stderr)
        for number, fix in enumerate(finding.fixes):
            say(("Or: " if number else "Fix: ", "bold green"), fix.summary, indent=2, hang=2, stderr=stderr)
            if fix.command:
                say_command(fix.command, indent=6, stderr=stderr)


def _print_consequences(finding: Finding, *, indent: int, stderr: bool) -> None:
    for consequence in finding.consequences:
        say("Leads to", (f" [{consequence.id}] ", "dim"), consequence.summary, indent=indent, hang=2, stderr=stderr)
        for evidence in consequence.evidence[:1]:
            say(evidence, indent=indent + 2, hang=2, stderr=stderr)
        _print_consequences(consequence, indent=indent + 2, stderr=stderr)


def print_json(findings: Iterable[Finding], **extra: Any) -> None:
    """Print the report object. `extra` may hold dataclasses, paths and versions."""
    report = json.dumps({"schema": JSON_SCHEMA, "findings": list(findings), **extra}, default=_to_json)
    click.echo(json.dumps(redact_all(json.loads(report)), indent=2))


def _to_json(value: object) -> object:
    if isinstance(value, Fix):
        steps = [
            {"kind": type(each).__name__, "safety": each.safety, "command": each.command} for each in value.actions
        ]
        return {"summary": value.summary, "command": value.command, **({"actions": steps} if steps else {})}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, os.PathLike | Version):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def finish(findings: Sequence[Finding], *, as_json: bool, **extra: Any) -> NoReturn:
    """Print the findings and exit with their status. `extra` holds the command's own JSON keys."""
    if as_json:
        print_json(findings, **extra)
    else:
        print_findings(findings)
    sys.exit(exit_status(findings))
