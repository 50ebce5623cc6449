"""The compilers' command lines that a plain `make` would run. Neither make nor a $(shell) is ever started."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from moedoctor.probes.project.build_files.words import (
    GPU_SWITCH,
    UNKNOWN,
    Command,
    Word,
    assigned,
    splice,
    text_of,
    under,
)
from moedoctor.probes.project.preprocessor import Branches, Truth, both, negation
from moedoctor.system.files import matching, read_source, real

NAMES = ("GNUmakefile", "makefile", "Makefile")

_BUILT_IN = {"CC": "cc", "CXX": "g++", "MAKE": "make"}
_ASSIGNMENT = re.compile(r"(?:(?:export|override)\s+)*([\w.-]+)\s*(::?=|[?+!]?=)\s*(.*)")
_CONDITION = re.compile(r"(else\s+)?if(n?)(eq|def)\b\s*(.*)")
_COMPILER = re.compile(r"(.*[/-])?(nvcc|g\+\+|gcc|cc|c\+\+|clang(\+\+)?|mpic(c|xx))(-[0-9.]+)?|.*\0")
_MOST_STEPS = 200_000


@dataclass(frozen=True)
class _Assignment:
    operator: str
    value: Word | list[Word]
    """Still to be expanded, or expanded already."""
    state: Truth


@dataclass
class _Rule:
    targets: list[str]
    needs: list[Word]
    state: Truth
    recipe: list[Word] = field(default_factory=list)


def read_makefile(path: Path, readable: Collection[Path], env: Mapping[str, str]) -> list[Command]:
    """Those of the first target and of `all`. Includes and `make -C` are followed into `readable` files."""
    reader = _Reader(path.parent, readable, env)
    reader.read(path, True)
    return list(reader.commands())


class _Reader:
    def __init__(self, folder: Path, readable: Collection[Path], env: Mapping[str, str]) -> None:
        self.folder, self.env = folder, {**_BUILT_IN, **env, "CURDIR": str(folder), "PWD": str(folder)}
        self.unread = set(readable)
        self.assignments: dict[str, list[_Assignment]] = defaultdict(list)
        self.automatic: dict[str, list[Word]] = {}
        self.rules: list[_Rule] = []
        self.steps = 0

    def read(self, path: Path, reached: Truth) -> None:
        if path not in self.unread:
            return
        self.unread.remove(path)
        branches, rule = Branches(), None
        for line in _lines(path):
            state, text = both(reached, branches.state), line.text.strip()
            if line.text.startswith("\t") and rule:
                rule.recipe += [] if state is False else under(state, [replace(line, text=text.lstrip("@+-"))])
            elif condition := _CONDITION.fullmatch(text):
                truth = self.condition(condition[3], condition[4])
                (branches.otherwise if condition[1] else branches.open)(negation(truth) if condition[2] else truth)
            elif text == "else":
                branches.otherwise(True)
            elif text in ("endif", "endef"):
                branches.close()
            elif text.startswith("define "):
                self.assign(text.split()[1], "!=", line, state)
                branches.open(False)
            elif state is False:
                continue
            elif assignment := _ASSIGNMENT.fullmatch(text):
                self.assign(assignment[1], assignment[2], replace(line, text=assignment[3]), state)
                rule = None
            elif include := re.match(r"[-s]?include\s+(.*)", text):
                for name in self.expand(Word(include[1])):
                    self.read(real(self.folder / name.text.replace(UNKNOWN, "?")), state)
            elif len(sides := _split(text, ":")) > 1:
                needs = "" if "=" in re.sub(r"\$\(.*\)|\$\{.*\}", "", text) else sides[-1]
                targets = [word.text for word in self.expand(Word(sides[0]))]
                # A static pattern rule names its pattern in the middle.
                targets = sides[1].split() if len(sides) == 3 and sides[1] else targets
                self.rules.append(rule := _Rule(targets, self.expand(replace(line, text=needs)), state))

    def assign(self, name: str, operator: str, value: Word, state: Truth) -> None:
        if state is False or (operator == "?=" and name in self.env):
            return
        earlier = self.assignments[name]
        if operator == "?=" and earlier:
            state = False if any(each.state for each in earlier) else None
        if operator == "!=" or (GPU_SWITCH.fullmatch(name) and value.text == "0"):
            value = Word(UNKNOWN)
        value = replace(value, default_of=name) if operator == "?=" else value
        if state is not False:
            earlier.append(_Assignment(operator, self.expand(value) if operator.startswith(":") else value, state))

    def value(self, name: str) -> list[Word]:
        words = self.automatic.get(name) or [Word(each) for each in self.env.get(name, "").split()]
        for each in self.assignments.get(name, ()):
            new = self.expand(each.value) if isinstance(each.value, Word) else each.value
            words = assigned(words, [*words, *new] if each.operator == "+=" else new, each.state)
            words = words or ([] if each.state else [Word(UNKNOWN)])
        return words

    def expand(self, line: Word) -> list[Word]:
        self.steps += 1
        if self.steps > _MOST_STEPS:
            raise ValueError("its variables grow without end")
        return splice(self.pieces(line), line)

    def pieces(self, line: Word) -> Iterator[str | list[Word]]:
        text = re.sub(r"`[^`]*`|\$\$\w*", UNKNOWN, line.text)
        while (start := text.find("$")) >= 0:
            yield text[:start]
            if text[start + 1 : start + 2] in ("(", "{"):
                inner = _split(text[start + 2 :], ")}")[0]
                text = text[start + 3 + len(inner) :]
            else:
                inner, text = text[start + 1 : start + 2], text[start + 2 :]
            yield self.reference(inner, line)
        yield text

    def reference(self, inner: str, line: Word) -> list[Word]:
        def words(text: str) -> list[Word]:
            return self.expand(replace(line, text=text))

        def text(argument: str) -> str:
            return "".join(word.text for word in words(argument))

        if substitution := re.fullmatch(r"([\w.-]+):([^=]*)=(.*)", inner):
            name, old, new = substitution.groups()
            stem = "" if "%" in old else "%"
            return _substitute(self.value(name), stem + text(old), stem + text(new))
        function, _, rest = inner.partition(" ")
        match function, _split(rest, ","):
            case _, [""]:
                return self.value(function) if "$" not in function else [Word(UNKNOWN)]
            case "strip" | "sort", [items]:
                return words(items)
            case "wildcard", [items]:
                patterns = words(items)
                if any(UNKNOWN in each.text for each in patterns):
                    return [Word(UNKNOWN)]
                found = ((each, path) for each in patterns for path in matching(self.folder, each.text))
                return [replace(each, text=os.path.relpath(path, self.folder)) for each, path in found]
            case "patsubst", [old, new, items]:
                return _substitute(words(items), text(old), text(new))
            case "addprefix", [prefix, items]:
                return _substitute(words(items), "%", text(prefix) + "%")
            case "addsuffix", [suffix, items]:
                return _substitute(words(items), "%", "%" + text(suffix))
        return [Word(UNKNOWN)]

    def condition(self, kind: str, arguments: str) -> Truth:
        if kind == "def":
            return None if (value := text_of(self.value(arguments))) is None else bool(value)
        sides = (
            _split(arguments[1:-1], ",") if arguments.startswith("(") else re.findall(r"""["'](.*?)["']""", arguments)
        )
        texts = [text_of(self.expand(Word(side))) for side in sides]
        return texts[0] == texts[1] if len(texts) == 2 and None not in texts else None

    def commands(self) -> Iterator[Command]:
        goals = [each for rule in self.rules for each in rule.targets[:1] if not re.match(r"\.[^/]*$|.*%", each)]
        pending = [*(self.value(".DEFAULT_GOAL") or map(Word, goals[:1])), Word("all")]
        done = set()
        while pending and self.steps < _MOST_STEPS:
            target = pending.pop()
            if target.text in done:
                continue
            done.add(target.text)
            for rule, stem in self.rules_for(target.text):
                state = both(rule.state, target.certain or None)
                needs = under(state, (replace(each, text=each.text.replace("%", stem)) for each in rule.needs))
                pending += needs if len(target.text) < 1000 else []
                self.automatic = {"@": [target], "*": [Word(stem)], "<": needs[:1], "^": needs, "+": needs}
                for line in rule.recipe:
                    yield from self.run(under(state and line.certain, self.expand(line)))

    def rules_for(self, target: str) -> list[tuple[_Rule, str]]:
        named = [(rule, "") for rule in self.rules if target in rule.targets]
        if any(rule.recipe for rule, _ in named):
            return named
        for rule in self.rules:
            for stem in filter(None, (_stem(pattern, target) for pattern in rule.targets if pattern.count("%") == 1)):
                if all(self.may_exist(each.text.replace("%", stem)) for each in rule.needs[:1]) and rule.recipe:
                    return [*named, (rule, stem)]
        return named

    def may_exist(self, name: str) -> bool:
        places = ["", *(each for word in self.value("VPATH") for each in word.text.split(":"))]
        return (
            UNKNOWN in name or name.endswith(".o") or any(os.path.exists(self.folder / each / name) for each in places)
        )

    def run(self, line: Sequence[Word]) -> Iterator[Command]:
        words = [replace(word, text=word.text.replace('"', "").replace("'", "")) for word in line]
        texts = [word.text for word in words]
        if texts[:2] == ["make", "-C"] and texts[2:] and UNKNOWN not in texts[2]:
            path = next(filter(self.unread.__contains__, (real(self.folder / texts[2] / name) for name in NAMES)), None)
            given = dict(text.split("=", 1) for text in texts if "=" in text)
            for command in read_makefile(path, self.unread, {**self.env, **given}) if path else ():
                yield replace(command, words=tuple(under(words[2].certain, command.words)))
        elif any(map(_COMPILER.fullmatch, texts[:2])) and {"-o", "-c"} & set(texts):
            made = {Path(each).name.partition(".")[0] for rule in self.rules for each in rule.targets}
            # nvcc knows where the driver's stub is.
            found = {*(f"-l{name[3:]}" for name in made), *(["-lcuda"] if "nvcc" in "".join(texts[:2]) else [])}
            yield Command(self.folder, tuple(word for word in words if word.text not in found))


def _lines(path: Path) -> Iterator[Word]:
    """Continued lines are joined, and stand at the first."""
    number = 1
    for line in re.split(r"(?<!\\)\n", read_source(path)):
        text = re.sub(r"(?<!\\)#.*", "", line.replace("\\\n", " ")).rstrip()
        if text:
            yield Word(text, path, number)
        number += line.count("\n") + 1


def _split(text: str, separators: str) -> list[str]:
    """At each separator that is outside brackets."""
    parts, depth = [""], 0
    for character in text:
        if character in separators and depth <= 0:
            parts.append("")
        else:
            depth += (character in "({") - (character in ")}")
            parts[-1] += character
    return parts


def _stem(pattern: str, text: str) -> str | None:
    start, _, end = pattern.partition("%")
    fits = text.startswith(start) and text.endswith(end) and len(text) > len(start + end)
    return text[len(start) : len(text) - len(end)] if fits else None


def _substitute(words: Sequence[Word], old: str, new: str) -> list[Word]:
    stems = ((word, _stem(old, word.text)) for word in words)
    return [replace(word, text=new.replace("%", stem, 1)) if stem else word for word, stem in stems]
