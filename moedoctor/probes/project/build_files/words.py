"""The words of a compiler's command line, each with the place that spells it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from moedoctor.probes.project.preprocessor import Truth

UNKNOWN = "\0"
"""Stands in a word for what only running the build would tell."""

GPU_SWITCH = re.compile(r"(?i)(\w*_)?(WITH|USE|ENABLE|BUILD)_(CUDA|GPU)|CUDA|GPU")
"""Whoever asks about a project's CUDA needs may well turn such an option on, so it is never taken as off."""

_MOST_WORDS = 50_000
_LONGEST_WORD = 10_000


@dataclass(frozen=True)
class Word:
    text: str
    file: Path | None = None
    """None for one from the environment."""
    line: int = 0
    certain: bool = True
    default_of: str | None = None
    """The environment variable that would take its place."""


@dataclass(frozen=True)
class Command:
    folder: Path
    """What its relative paths start from."""
    words: tuple[Word, ...]


def splice(pieces: Iterable[str | Sequence[Word]], origin: Word) -> list[Word]:
    """Join text and variables' values into words. `origin` is where the text stands.

    A word that takes in a variable's value is placed at that value, which is the line to change.
    Raises ValueError for variables that multiply without end.
    """
    words: list[Word] = []
    is_open = False
    for piece in pieces:
        parts = [replace(origin, text=part) for part in re.split(r"\s+", piece)] if isinstance(piece, str) else piece
        for index, part in enumerate(parts):
            is_open = is_open and index == 0
            if part.text and is_open:
                last = words.pop()
                place = last if isinstance(piece, str) or last.text.startswith("/") else part
                words.append(replace(place, text=last.text + part.text, certain=last.certain and part.certain))
            elif part.text:
                words.append(part)
            is_open = is_open or bool(part.text)
        if len(words) > _MOST_WORDS or (words and len(words[-1].text) > _LONGEST_WORD):
            raise ValueError("its variables grow without end")
    return words


def under(state: Truth, words: Iterable[Word]) -> list[Word]:
    return [word if state else replace(word, certain=False) for word in words]


def assigned(old: Sequence[Word], new: Sequence[Word], state: Truth) -> list[Word]:
    """A variable's value after an assignment that may not be reached. Only what both values hold stays certain."""
    if state:
        return list(new)
    kept, had = set(new), set(old)
    lost = under(None, (word for word in old if word not in kept))
    return [*lost, *(word if word in had else replace(word, certain=False) for word in new)]


def text_of(words: Sequence[Word]) -> str | None:
    """None unless all of it is known."""
    is_known = all(word.certain and UNKNOWN not in word.text for word in words)
    return " ".join(word.text for word in words) if is_known else None
