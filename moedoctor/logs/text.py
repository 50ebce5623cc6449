"""A log as blocks of flat text, in which line breaks, wrapping, colours and line prefixes make no difference."""

from __future__ import annotations

import bisect
import itertools
import re
import string
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property

from moedoctor.logs.saved import unwrap_json_lines, unwrap_notebook

BLOCK_SIZE = 1 << 18
REACH = 1500
"""How far a wording may extend from its cue, and so how much of its neighbours a block holds."""
_TERMINAL_WIDTHS = range(60, 400)
_QUOTE_MARGIN = 200
_QUOTE_LEAD = 25

_BEFORE_A_NOUN = ("this", "the", " an", "following", "same", "my", "new", "no", "of")
NOT_PROSE = "".join(f"(?<!{word} error)" for word in _BEFORE_A_NOUN)
"""Put after "error", this tells a tool's label from a person's "I get this error:"."""

# Each kind is searched for apart, so that a flood of compile errors hides no exception.
_MESSAGE_LABELS = tuple(
    re.compile(label)
    for label in (
        rb"error:(?<=\werror:)",
        rf"error(?<!\werror){NOT_PROSE}:".encode(),
        rb"exception:",
        rb"\(message\):",
        rb"#error",
        rb"assertion failed(?: with|:)",
        rb"what\(\):",
    )
)
_NEXT_MESSAGE = re.compile(rb"warning(?::|\])|\binfo\]")
_MOST_MESSAGES = 12
_MESSAGE_LENGTH = 500

# The second form is what is left of a colour code whose escape byte a browser or a CI page has replaced.
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|[(][B0])")
_SPELT_COLOUR = re.compile(
    r"(?:\^\[|\\x1b|\\033|\\u001b|[\ufffd\u241b])?\[(?:[\d;]{1,12}m|m(?![a-z]{2,12}[]/.])|K(?!\w*]))"
)
_HTML_STYLE = re.compile(r"</?(?:b|br|code|font|pre|span)(?:\s[^<>]{0,200})?>")
# Those of torchrun, of Ray and vLLM, and of syslog cannot be mistaken, so they go even where newlines were lost.
# Each has a quick test first.
_PLAIN_PREFIXES = (
    (re.compile(r"\]:"), re.compile(r"\[(?:rank|default) ?\d+\]:")),
    (re.compile(r"pid="), re.compile(r"\([\w:.-]{1,40} pid=\d+[^)\n]{0,40}\)")),
    (re.compile(r"\[\d\d+\]:"), re.compile(r"[A-Z][a-z]{2} [ \d]\d [\d:]{8} [\w.-]{1,64} [\w.@-]{1,64}\[\d+\]:")),
)
_PREFIX = r"""(?![\r\n])(?:[ \t]{0,40}(?![ \t])(?:
        \[(?:rank|default)\ ?\d+\] | \[\d+,\d+\]<std(?:out|err)>: | \d{1,4}:(?=\ )    # torchrun, mpirun, srun
      | ERROR\ \d\d-\d\d\ [\d:]{8}\ (?:\[?[\w./]{1,60}:\d+\])?
      | E\d{4}\ [\d:.]{8,15}\ (?:\d+\ )?[\w./-]{1,120}:\d+\]                        # torch's logger
      | \#\d+(?=\ ) | \d+\.\d{1,3}(?=\ ) | =>(?=\ ) | [\w.-]{1,40}[-_]\d+\ +\|      # Docker
      | \[pod/[\w./-]{1,200}\] | (?:\d{1,3}(?:\.\d{1,3}){3}|(?:node|worker|gpu)-?\d+):(?=\ )  # kubectl, pdsh
      | \[?(?:\d{4}-\d\d-\d\d[T\ ]|[A-Z][a-z]{2}\ \d\d\ )?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?
      | DEBUG(?=\ (?!\d+-\d|[:|-]\ ))                                              # uv -v
      | >(?=[\ \n])
    )){1,12}"""
_PREFIX_AFTER = {end: re.compile(re.escape(end) + _PREFIX, re.VERBOSE) for end in "\n\r"}
# Frames of pip, uv and rich; stray bytes; a web page's escapes; and gcc's and Windows' words in a Chinese locale.
_SPELLINGS = {
    **dict.fromkeys("│┃├╰─▶×", " "),  # noqa: RUF001
    **dict.fromkeys("\ufeff\ufffd\u200b\0", ""),
    **{"&lt;": "<", "&gt;": ">", "&quot;": '"', "&apos;": "'", "&#39;": "'", "&nbsp;": " ", "%20": " "},
    "致命错误：": "fatal error: ",  # noqa: RUF001
    "错误：": "error: ",  # noqa: RUF001
    "找不到指定的模块": "The specified module could not be found",
    "找不到指定的程序": "The specified procedure could not be found",
    "动态链接库(DLL)初始化例程失败": "A dynamic link library (DLL) initialization routine failed",
}
_FOLD = bytes.maketrans(b'"`' + string.ascii_uppercase.encode(), b"''" + string.ascii_lowercase.encode())
_SPACES = {code: " " for code in range(128) if chr(code).isspace()}
_LETTERS_ONLY = bytes(byte if chr(byte) in string.ascii_lowercase else 32 for byte in range(256))


def letter_runs(folded: bytes) -> list[bytes]:
    return folded.translate(_LETTERS_ONLY).split()


class Block:
    """A stretch of the log. Offsets are into `flat` and `folded`, where its own text lies from `start` to `end`."""

    def __init__(self, raw: str, first_line: int) -> None:
        self._first_line = first_line
        self.text = _clean(raw)
        self.flat = _flatten(self.text)
        self.start, self.end = 0, len(self.flat)

    def surround(self, before: str, after: str) -> None:
        self.flat = before + self.flat + after
        self.start, self.end = len(before), len(before) + self.end

    @cached_property
    def folded(self) -> bytes:
        """`flat` in lower-case ASCII, with one kind of quotation mark."""
        return _fold(self.flat)

    @cached_property
    def words(self) -> set[bytes]:
        return set(letter_runs(self.folded))

    @cached_property
    def has_word_part(self) -> Callable[[bytes], bool]:
        """A test for letters within any word. Logs repeat their words, so this searches little text."""
        vocabulary = b" ".join(self.words)
        return cache(lambda part: part in vocabulary)

    @cached_property
    def message_spans(self) -> list[tuple[int, int]]:
        """Where the messages of errors lie. Of a flood, only the first and the last few count.

        Line breaks are unknown here, so a message runs on until a warning begins.
        """
        starts: set[int] = set()
        for label in _MESSAGE_LABELS:
            ends = [match.end() for match in label.finditer(self.folded, self.start, self.end)]
            different = list({self.folded[end : end + _QUOTE_MARGIN]: end for end in reversed(ends)}.values())
            starts.update(different[: _MOST_MESSAGES // 2], different[-_MOST_MESSAGES // 2 :])
        following = {start: _NEXT_MESSAGE.search(self.folded, start, start + REACH) for start in sorted(starts)}
        return [(start, label.start() if label else start + REACH) for start, label in following.items()]

    @cached_property
    def messages(self) -> bytes:
        return b" ".join(self.folded[start : start + _MESSAGE_LENGTH] for start, _ in self.message_spans)

    def quote(self, start: int, end: int) -> tuple[int, str]:
        """The number and text of the line that holds this span. Of a long line, the part around the span."""
        offsets, numbers = self._lines
        first = max(bisect.bisect_right(offsets, start) - 1, 0)
        following = bisect.bisect_left(offsets, end)
        line_start, line_end = min(offsets[first], start), max([*offsets, self.end][following], end)
        left, right = max(line_start, start - _QUOTE_MARGIN), min(line_end, end + _QUOTE_MARGIN)
        if left > line_start:  # The message should stand near the front, after a whole word or two.
            left = self.flat.rfind(" ", left, start - _QUOTE_LEAD) + 1 or left
        shown = "..." * (left > line_start) + self.flat[left:right].strip() + "..." * (right < line_end - 1)
        return numbers[first], shown

    @cached_property
    def _lines(self) -> tuple[list[int], list[int]]:
        offsets, numbers, offset = [], [], self.start
        for number, line in enumerate(self.text.split("\n"), self._first_line):
            for overwritten in line.split("\r"):
                if words := overwritten.split():
                    offsets.append(offset)
                    numbers.append(number)
                    offset += len(" ".join(words)) + 1
        return offsets, numbers


def _flatten(text: str) -> str:
    """Each word with one space after it."""
    if not text.isascii():
        return " ".join([*text.split(), ""])
    flat = text.translate(_SPACES) + " "  # This spares an object for each word.
    while "  " in flat:
        flat = flat.replace("    ", " ").replace("  ", " ")
    return flat.lstrip()


def _clean(raw: str) -> str:
    text = _ESCAPE.sub("", raw)
    if "[" in text and ("[0m" in text or ("[m" in text and "[K" in text)):
        text = _SPELT_COLOUR.sub("", text)
    text = _unbreak(text)
    if "<" in text and "</" in text:
        text = _HTML_STYLE.sub(lambda tag: "\n" * tag[0].count("\n"), text)
    for spelling, plain in _SPELLINGS.items():
        if spelling[0] in text:  # One character is found much faster than several.
            text = text.replace(spelling, plain)
    for sign, prefix in _PLAIN_PREFIXES:
        if sign.search(text):
            text = prefix.sub("", text)
    text = "\n" + text
    for end, prefix in _PREFIX_AFTER.items():
        text = prefix.sub(end, text)
    return text[1:]


def _unbreak(text: str) -> str:
    """Join lines that were cut at a terminal's edge, even inside a word. The line feeds move, so numbers hold."""
    lines = (text.replace("\r\n", "\n") if "\r" in text else text).split("\n")
    lengths = Counter(map(len, lines))
    width = max(lengths)
    # Wrapping between words leaves many lines that are nearly full.
    needed = 3 + 3 * sum(lengths[width - short] for short in range(1, 6))
    if width not in _TERMINAL_WIDTHS or lengths[width] < needed:
        return text
    if lengths[width] > 100 * (len(lines) - lengths[width]):  # Cut lines leave remainders. These are a table's rows.
        return text
    sample = itertools.islice((line for line in lines if len(line) == width), 100 + 10 * needed)
    full = "\n".join(sample).encode(errors="replace")
    if len(set(full.translate(None, string.digits.encode()).split(b"\n"))) < needed:
        return text
    joined, owed = [], 0
    for line in lines:
        owed += 1
        if len(line) != width:
            line, owed = line + "\n" * owed, 0
        joined.append(line)
    return "".join(joined)


def _fold(text: str) -> bytes:
    for mark in "‘’“”«»":  # noqa: RUF001
        text = text.replace(mark, "'")
    return text.encode("ascii", "replace").translate(_FOLD)


def blocks(pieces: Iterable[str]) -> Iterator[Block]:
    before, waiting = "", None
    for block in itertools.chain(_bare_blocks(pieces), [None]):
        if waiting:
            waiting.surround(before, block.flat[:REACH] if block else "")
            before = waiting.flat[: waiting.end][-REACH:]
            yield waiting
        waiting = block


def _bare_blocks(pieces: Iterable[str]) -> Iterator[Block]:
    """Carriage returns end lines only in a log without line feeds. Elsewhere they redraw a progress line."""
    feeds = returns = 0
    for raw in map(unwrap_json_lines, _cut(unwrap_notebook(pieces))):
        if feeds or "\n" in raw.rstrip("\n"):
            block = Block(raw, feeds + 1)
        else:
            block = Block(raw.replace("\r", "\n"), returns + 1)
            returns += raw.count("\r")
        if block.flat:
            yield block
        feeds += raw.count("\n")


def _cut(pieces: Iterable[str]) -> Iterator[str]:
    """Stretches of about BLOCK_SIZE that end with a line or, inside an enormous line, with a word."""
    held: list[str] = []
    size = 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size > BLOCK_SIZE:
            text, start = "".join(held), 0
            while len(text) - start > BLOCK_SIZE:
                half, limit = start + BLOCK_SIZE // 2, start + BLOCK_SIZE
                end = next(filter(None, (text.rfind(mark, half, limit) + 1 for mark in "\n\r ")), limit)
                yield text[start:end]
                start = end
            held, size = [text[start:]], len(text) - start
    yield "".join(held)
