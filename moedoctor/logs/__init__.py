"""From a build or import log to findings: text -> sightings of known wordings -> causes -> advice."""

from __future__ import annotations

import io
import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from moedoctor.findings import Finding
from moedoctor.logs import causes, saved, text
from moedoctor.logs.saved import UnreadableLog
from moedoctor.logs.scan import scan

__all__ = ["Report", "UnreadableLog", "explain", "read"]

Log = os.PathLike[str] | BinaryIO | Iterable[str]


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    versions: dict[str, str]
    """What the log says of the machine that it came from."""
    program_error: str | None
    """The quoted line, if the program failed in a way that is no fault of its environment."""
    is_empty: bool
    values: list[dict[str, str]]
    """For each finding, what the log says of it, such as the `name` of what is missing and its `package`."""
    tail: str
    """About the last megabyte, as plain text."""


def explain(log: Log) -> list[Finding]:
    """The faults that a log shows, root cause first; none for a sound or empty log.

    `log` is a `Path`, a binary stream, lines with or without their line ends, or the whole text as one string.
    A file or stream that is not text, or is too large, raises `UnreadableLog`.
    """
    return read(log).findings


def read(log: Log, path: str | None = None) -> Report:
    """`path` is the name by which a fix may pass the log to another command."""
    if isinstance(log, os.PathLike):
        with open(log, "rb") as stream:
            return read(stream, path)
    if isinstance(log, io.BufferedIOBase | io.RawIOBase):
        pieces = saved.decode(log)
    else:
        lines: Iterable[str] = [log] if isinstance(log, str) else log  # type: ignore[assignment]
        pieces = (line if line.endswith("\n") else line + "\n" for line in lines)
    last: deque[str] = deque(maxlen=4)

    def blocks() -> Iterator[text.Block]:
        for block in text.blocks(pieces):
            last.append(block.text)
            yield block

    seen = scan(blocks())
    findings, values, program_error = causes.diagnose(seen, path)
    return Report(findings, seen.versions, program_error, seen.is_empty, values, "".join(last))
