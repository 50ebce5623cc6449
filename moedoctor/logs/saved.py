"""The text of a log, whichever way it was saved: as UTF-8 or UTF-16, in a notebook, or as lines of JSON."""

from __future__ import annotations

import codecs
import io
import itertools
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

SIZE_LIMIT = 10**9
_READ_SIZE = 1 << 18
_SAMPLE = 4096
_NOTEBOOK = re.compile(r'\s*\{\s*"(?:cells|metadata|nbformat)"\s*:')
# The second form is a line of output that was copied from a notebook's file.
_JSON_LINE = re.compile(r'^(?:\{ ?".*\}|[ \t]*".*\\n",?)\r?$\n?', re.MULTILINE)


class UnreadableLog(ValueError):
    """The message completes the sentence "The log ..."."""


def decode(stream: io.BufferedIOBase | io.RawIOBase) -> Iterator[str]:
    """Yield the stream's text in pieces, or raise `UnreadableLog`."""
    chunks = _chunks(stream)
    head = next(chunks, b"")
    pieces = codecs.iterdecode(itertools.chain([head], chunks), json.detect_encoding(head), errors="replace")
    first = next(pieces, "")
    sample = first[:_SAMPLE]
    if sum(not (each.isprintable() or each in "\a\b\t\n\r\x1b") for each in sample) > max(8, len(sample) // 20):
        raise UnreadableLog("is binary, not text. If it is compressed, unpack it first")
    return itertools.chain([first], pieces)


def _chunks(stream: io.BufferedIOBase | io.RawIOBase) -> Iterator[bytes]:
    too_large = UnreadableLog("is larger than 1 GB. Pass the part with the failure, as with `tail -c 100M`")
    with suppress(io.UnsupportedOperation):
        status = os.fstat(stream.fileno())
        if stat.S_ISREG(status.st_mode) and status.st_size > SIZE_LIMIT:
            raise too_large
    size = 0
    while data := stream.read(_READ_SIZE):
        size += len(data)
        if size > SIZE_LIMIT:
            raise too_large
        yield data


def unwrap_notebook(pieces: Iterable[str]) -> Iterable[str]:
    """Replace a notebook by the output of its cells. Any other text passes through."""
    pieces = iter(pieces)
    head = "".join(itertools.islice(pieces, 2))
    if not _NOTEBOOK.match(head):
        return itertools.chain([head], pieces)
    whole = head + "".join(pieces)
    try:
        outputs = [output for cell in json.loads(whole)["cells"] for output in cell.get("outputs", ())]
        return [_printed(output) for output in outputs]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return [whole]  # One that was cut short is still read line by line.


def _printed(output: dict[str, str | list[str]]) -> str:
    if output["output_type"] == "error":
        return "\n".join(output["traceback"] or [f"{output['ename']}: {output['evalue']}"]) + "\n"
    shown = output.get("data")
    if isinstance(shown, dict):
        return "".join(shown.get("text/plain", "")) + "\n"
    return "".join(output.get("text", ""))


def unwrap_json_lines(text: str) -> str:
    """Replace each line of JSON, as Docker and structured loggers write them, by the text in it."""
    return _JSON_LINE.sub(_text_of_line, text) if '"' in text else text


def _text_of_line(line: re.Match[str]) -> str:
    try:
        record = json.loads(line[0].rstrip().removesuffix(","))
    except (ValueError, RecursionError):
        return line[0]
    if isinstance(record, str):
        return record
    if isinstance(record.get("log"), str):
        return str(record["log"])  # Docker keeps the line feed, and cuts a long line into several records.
    return " ".join(str(value).rstrip("\n") for value in record.values()) + "\n"
