"""One way in which a tool says something: a regular expression over flat text.

Case does not matter, a space stands for any white space, and `'` for any quotation mark. A wording needs some
literal text outside all groups, its cue, and is tried only where that occurs: this keeps the search linear and quick.
A wording that begins with `RAISED` needs no cue, because it is tried only where an error's message begins.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property

from moedoctor.logs.text import REACH, Block, letter_runs

RAISED = r"(?: \w{1,20}:)?(?: [^: ]{0,40}[^:. ]){0,12}? [('\[-]{0,2}"
"""The first words of an exception, an #error or a CMake error. Further on, it may be a person who writes."""
ANYWHERE_IN_MESSAGE = RAISED + r".{0,200}?"

_TOKEN = re.compile(r"(\(\?(?::|P<\w+>)|\\.|\[(?:\\.|[^]\\])+\]|[\w ',:=/-]+(?![?*+{])|.)([?*+]\??|\{[\d,]+\}\??)?")
_ATOM = r"\\.|\[(?:\\.|[^]\\])+\]|[^()\\[]"
_GROUP = rf"\((?:{_ATOM}|\((?:{_ATOM})*\))*\)"
_LOOK_AROUND = re.compile(rf"\(\?<?[!=](?:{_ATOM}|{_GROUP})*\)")
_SHORTEST_OPENING = 6
_LOOK_BACK = 300


class Wording:
    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.is_raised = pattern.startswith(RAISED)
        runs, self._first_space = _literal_runs(pattern.removeprefix(RAISED))
        # A wording that opens with its cue needs no look back.
        opens = len(runs.get(0, b"")) >= _SHORTEST_OPENING
        self._cue_at = 0 if opens else max(runs, key=lambda at: len(runs[at]), default=0)
        self.cue = runs.get(self._cue_at, b"")
        self._literals = sorted(runs.values(), key=len, reverse=True)
        self._words = {word for run in self._literals for word in letter_runs(b"x" + run + b"x")[1:-1]}
        self._word_parts = sorted(set(letter_runs(b" ".join(self._literals))) - self._words, key=len, reverse=True)

    @cached_property
    def regex(self) -> re.Pattern[bytes]:
        return _compile(self.pattern)

    @cached_property
    def _from_cue(self) -> re.Pattern[bytes]:
        """The rest of the wording. It begins with literal text, for which `re` searches quickly."""
        return _compile(self.pattern[self._cue_at :])

    def may_occur(self, block: Block) -> bool:
        """Test for the wording's literal text, which spares compiling and searching for nearly all of them."""
        if self.is_raised:
            return bool(block.messages) and all(literal in block.messages for literal in self._literals)
        return (
            self._words <= block.words
            and all(map(block.has_word_part, self._word_parts))
            and all(literal in block.folded for literal in self._literals)
        )

    def find(self, block: Block) -> Iterator[re.Match[bytes]]:
        """Yield the matches whose cue begins in the block."""
        if self.is_raised:
            yield from filter(None, (self.regex.match(block.folded, *span) for span in block.message_spans))
        elif self._cue_at:
            yield from self._around_cues(block)
        else:
            yield from (match for match in self.regex.finditer(block.folded, block.start) if match.start() < block.end)

    def _around_cues(self, block: Block) -> Iterator[re.Match[bytes]]:
        text, at, floor = block.folded, block.start, 0
        while (rest := self._from_cue.search(text, at)) and (cue := rest.start()) < block.end:
            at, start = cue + 1, max(floor, cue - _LOOK_BACK)
            if self._cue_at <= self._first_space:  # The match begins in the cue's own word.
                start = max(start, text.rfind(b" ", start, cue) + 1)
            # What follows the cue is known to match, so the search need not go much further.
            for match in self.regex.finditer(text, start, min(rest.end() + _LOOK_BACK, cue + REACH)):
                if match.start() <= cue < match.end():
                    at = floor = match.end()
                    yield match
                if match.end() > cue:
                    break


def _compile(pattern: str) -> re.Pattern[bytes]:
    return re.compile(re.sub(r"(\\.|\(\?P)|[A-Z]", lambda found: found[1] or found[0].lower(), pattern).encode())


def _literal_runs(pattern: str) -> tuple[dict[int, bytes], int]:
    """Return the stretches of text that every match holds, by their offset, and the offset of the first space."""
    runs: dict[int, bytes] = {}
    run_start, first_space, depth = 0, len(pattern), 0
    # A look-around becomes an empty group of the same length.
    for found in _TOKEN.finditer(_LOOK_AROUND.sub(lambda look: "(" + "^" * (len(look[0]) - 2) + ")", pattern)):
        token, repeat = found.groups()
        if token == "|" and not depth:
            raise ValueError(f"Write each alternative as a wording of its own: {pattern}")
        if found.start() < first_space and _may_be_space(token):
            first_space = found.start()
        is_literal = not token[1].isalnum() if token[0] == "\\" else token[0] not in ".^$()["
        if is_literal and not depth and not repeat:
            runs[run_start] = runs.get(run_start, b"") + (token[1:] if token[0] == "\\" else token).lower().encode()
        else:
            run_start = found.end()
        depth += (token[0] == "(") - (token == ")")
    return runs, first_space


def _may_be_space(token: str) -> bool:
    if token.startswith("["):
        return token.startswith("[^") != (" " in token or r"\s" in token)
    return " " in token or token in (".", r"\s", r"\W", r"\D")
