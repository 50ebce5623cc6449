"""Repair the list of GPU architectures in a command of nvcc."""

from __future__ import annotations

import re
from dataclasses import dataclass

from moedoctor.extensions.wrapper.records import Settings

_OPTION = re.compile(r"(--?(?:(gencode|generate-code)|arch|gpu-architecture|code|gpu-code))(?:=(.*))?")


@dataclass(frozen=True)
class Entry:
    """One -gencode, or the -arch and -code of a command together."""

    words: tuple[str, ...]

    @property
    def numbers(self) -> set[int]:
        return set(map(int, re.findall(r"(?:sm|compute|lto)_([0-9]+)", " ".join(self.words))))

    @property
    def native(self) -> list[str]:
        """The machine code that it asks for, as in "80" and "90a"."""
        return re.findall(r"(?:sm|lto)_([0-9]+[af]?)", " ".join(self.words))


def split(arguments: list[str]) -> tuple[list[str], list[Entry]]:
    """Separate a command's list of architectures from its other arguments."""
    others: list[str] = []
    entries: list[Entry] = []
    plain: list[str] = []
    words = iter(arguments)
    for word in words:
        if word.startswith("-X") and "=" not in word:  # The next word is for another program.
            others += [word, next(words, "")]
        elif option := _OPTION.fullmatch(word):
            own = (word,) if option[3] else (word, next(words, ""))
            entries += [Entry(own)] if option[2] else []
            plain += () if option[2] else own
        else:
            others.append(word)
    return others, [*entries, *([Entry(tuple(plain))] if plain else [])]


def without_unknown(entries: list[Entry], settings: Settings) -> tuple[list[Entry], list[int]]:
    """Return the entries that this nvcc accepts, and the architectures that it does not know."""
    unknown = {number for entry in entries for number in entry.numbers} - set(settings.nvcc_archs)
    unknown = unknown if settings.nvcc_archs else set()
    # "native" is the builder's GPU, or with none nvcc's old default. The targets stand for it.
    kept = [entry for entry in entries if not entry.numbers & unknown and not entry.words[-1].endswith("native")]
    return kept, sorted(unknown)


def lacking(entries: list[Entry], settings: Settings) -> list[str]:
    """The targets that the entries make no machine code for."""
    native = [code for entry in entries for code in entry.native]
    # Code for sm_90a alone is written for that GPU, and would compile to empty kernels for another.
    is_special = bool(native) and not any(map(str.isdecimal, native))
    if is_special or any(re.search(r"\ball(-major)?$", entry.words[-1]) for entry in entries):
        return []
    return [target for target in settings.targets if not any(_serves(code, target) for code in native)]


def with_targets(entries: list[Entry], added: list[str], settings: Settings) -> list[Entry]:
    """Add machine code for these targets, and PTX for the newest of them that later GPUs can run."""
    if added and settings.only_targets:
        entries = [each for each in entries if any(_serves(code, t) for code in each.native for t in settings.targets)]
    portable = [target for target in added if target.isdecimal()][-1:]
    codes = [*((each, "sm") for each in added), *((each, "compute") for each in portable)]
    return [*entries, *(Entry((f"-gencode=arch=compute_{target},code={kind}_{target}",)) for target, kind in codes)]


def _serves(code: str, target: str) -> bool:
    built, wanted = int(code.rstrip("af")), int(target.rstrip("af"))
    return built == wanted or (not code.endswith("a") and built // 10 == wanted // 10 and built < wanted)
