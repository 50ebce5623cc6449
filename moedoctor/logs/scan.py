"""One pass over a log, which notes each known wording and each clue to the circumstances."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Literal

from moedoctor.logs.clues import CIRCUMSTANCES, VERSIONS
from moedoctor.logs.signatures import SIGNATURES
from moedoctor.logs.signatures.entry import Signature
from moedoctor.logs.text import Block
from moedoctor.logs.wording import Wording

Tone = Literal["error", "warning", "info"]

MOST_SIGHTINGS = 300
"""Different ones, of each wording. This bounds the memory."""
MOST_MATCHES = 5000
"""Of each wording, with repeats. This bounds the time. Past either limit, only a new cause is looked for."""
_CLUES_IN_A_BLOCK = 10
_MOST_FRAMES = 2000

_TAKERS: dict[str, list[Signature]] = {}
for _entry in SIGNATURES:
    for _pattern in _entry.wordings:
        _TAKERS.setdefault(_pattern, []).append(_entry)
_RANK = {pattern: rank for rank, pattern in enumerate(_TAKERS)}
_CIRCUMSTANCES_OF: dict[str, set[str]] = {}
for _name, _patterns in CIRCUMSTANCES.items():
    for _pattern in _patterns:
        _CIRCUMSTANCES_OF.setdefault(_pattern, set()).add(_name)

_DIGITS = b"0123456789"
_LABEL = re.compile(
    rb"(?P<info>(?<![-\w./\\])(?:info|debug)\b(?![/\\])|dlerror|dso_loader)"
    rb"|(?P<warning>warning\b|\bwarn\b|\[w\d* |\bw\d{4} |stream_executor)"
    rb"|(?P<error>(?<!dl)error ?:|exception:|error while|error response|cmake error|\[error\]"
    rb"|\b(?<!error\? )error \d|traceback|fatal|failed:)"
)
_LEAD = 300
_LABEL_REACH = 45
_EXCUSE = re.compile(rb"fail|unable|not |n't|cannot|skip|disabl|ignor|caught|fall|missing|cuda initialization")
# Tracebacks and compilers show source code, and with it messages that were never printed.
_IN_SOURCE = re.compile(
    rb"(?:raise [\w.]+|\w(?<![a-z]error)(?<!exception)(?<!warning)(?<!dlopen))"  # Not the repr of an exception.
    rb"\( ?(?:\d+ )?(?:[^'(),]{1,60}, )?f?'[^')]*(?:' (?:\d+ )?f?'[^')]*)*$"
)

# People who advise or wonder use a tool's words too.
_IN_PROSE = re.compile(
    rb"\b(?:if|whether|unless|try|tried|think|guess|maybe|perhaps|sure|(?:check|ensure|sure|verify|and) that)"
    rb" (?:the |your |my )?$"
)

# A frame of a traceback, as Python, IPython and pytest write it.
_FRAME = re.compile(rb"\.py(?:'?, line \d|:\d+:? in | in [\w<])")
_INSTALLED = re.compile(rb"(?:-packages|\.egg)[/\\]+(\w+)[/\\]")
_INSTALLED_LIBRARY = re.compile(r"-packages[/\\]+(\w+)(?![\w-])\S*\.(?:so|pyd)\S* $")
_FRAME_REACH = 500


@dataclass
class Sighting:
    pattern: str
    position: tuple[int, int]
    length: int
    line: int
    quote: str
    values: dict[str, str]
    """The wording's named groups."""
    tone: Tone
    """How the nearest label before it rates it."""
    origin: str
    """`library` or `program`, for whose code the nearest frame of a traceback shows. Without one it is empty."""
    package: str
    """The installed package whose compiled file is named just before it, if any."""
    count: int = 1

    def signature(self, circumstances: set[str]) -> Signature | None:
        here = {*circumstances, self.origin}
        return next((entry for entry in _TAKERS[self.pattern] if entry.fits(self.values, here)), None)

    def touches(self, other: Sighting) -> bool:
        (block, start), (other_block, other_start) = self.position, other.position
        return block == other_block and start <= other_start + other.length and other_start <= start + self.length


@dataclass
class Seen:
    sightings: list[Sighting] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    circumstances: set[str] = field(default_factory=set)
    floods: set[str] = field(default_factory=set)
    """The wordings that came too often to be counted."""
    frames: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The files that tracebacks run through, in lower case, with the position where each first shows."""
    is_empty: bool = True

    def runs_inside(self, package: str, *, installed: bool, before: tuple[int, int]) -> bool:
        """Tell whether a traceback runs through an installed copy of the package, or else through its sources."""
        folder = package.partition(".")[0].lower().replace("-", "_")
        paths = (path for path, position in self.frames.items() if position < before and f"/{folder}/" in f"/{path}")
        return any((folder.encode() in _INSTALLED.findall(path.encode())) == installed for path in paths)


class _Tally:
    """The sightings of one wording."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.known: dict[object, Sighting] = {}
        self.is_flood = False
        self._matches = 0
        self._awaited = [entry for entry in _TAKERS[pattern] if entry.name and entry.role == "cause"]

    @property
    def is_done(self) -> bool:
        return self.is_flood and not self._awaited

    def take(self, matches: Iterable[re.Match[bytes]], block: Block, index: int) -> None:
        matches = iter(matches)
        while not self.is_flood and (match := next(matches, None)):
            self._note(match, block, index)
            self._matches += 1
            self.is_flood = self._matches >= MOST_MATCHES or len(self.known) >= MOST_SIGHTINGS
        if self.is_flood and self._awaited:
            rest = list(matches)  # A flood has millions, so no Python code runs for each.
            names = map(block.flat.__getitem__, itertools.starmap(slice, map(methodcaller("span", "name"), rest)))
            by_name = dict(zip(names, rest, strict=True))
            for name in filter(_any_name(*self._awaited).fullmatch, by_name):
                if fitting := [entry for entry in self._awaited if _any_name(entry).fullmatch(name)]:
                    self._note(by_name[name], block, index)
                    self._awaited.remove(fitting[0])

    def _note(self, match: re.Match[bytes], block: Block, index: int) -> None:
        lead = block.folded[max(match.start() - _LEAD, 0) : match.start()]
        unclosed = lead.rpartition(b")")[2]
        if _IN_PROSE.search(lead[-24:]) or (b"(" in unclosed and b"'" in unclosed and _IN_SOURCE.search(unclosed)):
            return
        named = (name for name, value in match.groupdict().items() if value and name != "quote")
        values = {name: block.flat[slice(*match.span(name))] for name in named}
        subject = tuple(values.items()) or block.folded[match.start() : match.end() + 40].translate(None, _DIGITS)
        tone = "error" if ("error", subject) in self.known else _tone(lead, match[0])
        if earlier := self.known.get((tone, subject)):
            earlier.count += 1
            return
        start, end = match.span("quote" if "quote" in match.re.groupindex else 0)
        quote = block.quote(start, end)
        origin = _origin(block.folded[max(start - _FRAME_REACH, 0) : start])
        library = _INSTALLED_LIBRARY.search(block.flat, max(start - _LEAD, 0), start)
        self.known[tone, subject] = Sighting(
            self.pattern, (index, start), end - start, *quote, values, tone, origin, library[1] if library else ""
        )


@functools.cache
def _any_name(*entries: Signature) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{entry.name})" for entry in entries))


@functools.cache
def _wordings() -> list[Wording]:
    patterns = itertools.chain(_TAKERS, *VERSIONS.values(), *CIRCUMSTANCES.values())
    return [Wording(pattern) for pattern in dict.fromkeys(patterns)]


def scan(blocks: Iterable[Block]) -> Seen:
    seen = Seen()
    tallies: dict[str, _Tally] = {}
    values: dict[str, set[str]] = {pattern: set() for patterns in VERSIONS.values() for pattern in patterns}
    frames_left = _MOST_FRAMES
    for index, block in enumerate(blocks):
        seen.is_empty = False
        for path, offset in itertools.islice(_frames(block.folded), frames_left):
            seen.frames.setdefault(path.decode().replace("\\", "/"), (index, offset))
            frames_left -= 1
        for wording in _wordings():
            pattern = wording.pattern
            is_sought = pattern in _TAKERS and not (pattern in tallies and tallies[pattern].is_done)
            is_version = pattern in values and len(values[pattern]) < 2
            is_clue = pattern in _CIRCUMSTANCES_OF and not _CIRCUMSTANCES_OF[pattern] <= seen.circumstances
            if not ((is_sought or is_version or is_clue) and wording.may_occur(block)):
                continue
            if is_sought:
                tallies[pattern] = tallies.get(pattern) or _Tally(pattern)
                tallies[pattern].take(wording.find(block), block, index)
            if is_version:
                matches = itertools.islice(wording.find(block), _CLUES_IN_A_BLOCK)
                values[pattern].update(match[1].decode() for match in matches)
            if is_clue and any(wording.find(block)):
                seen.circumstances |= _CIRCUMSTANCES_OF[pattern]
    everything = (sighting for tally in tallies.values() for sighting in tally.known.values())
    seen.sightings = sorted(everything, key=lambda sighting: (sighting.position, _RANK[sighting.pattern]))
    seen.floods = {pattern for pattern, tally in tallies.items() if tally.is_flood}
    for name, patterns in VERSIONS.items():
        best = next((values[pattern] for pattern in patterns if values[pattern]), set())
        if len(best) == 1:  # Of two toolkits in one log, either might be the wrong one to advise on.
            seen.versions[name] = re.sub(r"^(\d\d)(\d)$", r"\1.\2", best.pop())  # cu118 is 11.8.
    return seen


def _frames(folded: bytes) -> Iterator[tuple[bytes, int]]:
    for frame in _FRAME.finditer(folded):
        yield folded[max(frame.start() - _LEAD, 0) : frame.start()].rpartition(b" ")[2].lstrip(b"'"), frame.start()


def _origin(lead: bytes) -> str:
    paths = [path for path, _ in _frames(lead)]
    if not paths:
        return ""
    package = _INSTALLED.search(paths[-1])
    # torch only passes on the arguments that the program gave to a module.
    return "library" if package and package[1] != b"torch" else "program"


def _tone(lead: bytes, message: bytes) -> Tone:
    """A label may be that of an earlier line, so it counts only from close by, or if it leads up to a failure."""
    for label in reversed(list(_LABEL.finditer(lead + message[:40]))):
        between = lead[label.end() :]
        if label["error"]:
            break
        if len(between) <= _LABEL_REACH or _EXCUSE.search(between):
            return "info" if label["info"] else "warning"
    return "error"
