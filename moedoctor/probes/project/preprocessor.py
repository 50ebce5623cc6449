"""Follow `#if` through C, C++ and CUDA source as far as it can be decided. Nothing is compiled or expanded."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from moedoctor.system.syntax import parse_python

Macros = Mapping[str, int | None]
"""A macro's value, or None if it is known to be undefined. Of one that is absent, nothing is known."""

Truth = bool | None
"""None stands for "cannot tell"."""

LONGEST_LINE = 2000

# A comment or a string need not be closed, or each start of one would be followed to the end of the file.
_COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|/\*.*?(?:\*/|\Z)|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])'""", re.S)
_DIRECTIVE = re.compile(r"\s*#\s*(\w+)\s*(.*)")
_OTHER_PLATFORM = re.compile(r"(^|_)(HIP|HIPCC|ROCM|WIN32|WIN64|MSC_VER|APPLE|MUSA|CUDACC_RTC)(_|$)")
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


def both(*values: Any) -> Truth:
    return False if any(each is not None and not each for each in values) else None if None in values else True


def either(*values: Any) -> Truth:
    return negation(both(*map(negation, values)))


def negation(value: Any) -> Truth:
    return None if value is None else not value


class _Branches:
    """The conditions that are open at a line of a file."""

    def __init__(self) -> None:
        self._open: list[tuple[Truth, Truth]] = []  # for each: the state outside it; whether a branch was taken so far
        self.state: Truth = True

    def open(self, taken: Truth) -> None:
        self._open.append((self.state, taken))
        self.state = both(self.state, taken)

    def otherwise(self, taken: Truth) -> None:
        if self._open:
            outside, earlier = self._open.pop()
            self._open.append((outside, either(earlier, taken)))
            self.state = both(outside, negation(earlier), taken)

    def close(self) -> None:
        if self._open:
            self.state = self._open.pop()[0]


def evaluate(node: ast.expr, leaf: Callable[[ast.expr], Any]) -> Any:
    """The value of logic and arithmetic over what `leaf` knows, or None."""
    match node:
        case ast.Constant(value=value):
            return value
        case ast.BoolOp(op=op, values=values):
            return (both if isinstance(op, ast.And) else either)(*(evaluate(each, leaf) for each in values))
        case ast.UnaryOp(op=ast.Not() | ast.Invert(), operand=operand):
            return negation(evaluate(operand, leaf))
        case ast.Compare(left=a, ops=[op], comparators=[b]) | ast.BinOp(left=a, op=op, right=b) if (
            type(op) in _OPERATORS
        ):
            left, right = evaluate(a, leaf), evaluate(b, leaf)
            numbers = isinstance(left, int) and isinstance(right, int)
            words = isinstance(left, str) and isinstance(right, str) and isinstance(op, ast.Eq | ast.NotEq)
            return _OPERATORS[type(op)](left, right) if numbers or words else None
    return leaf(node)


def live_lines(source: str, macros: Macros) -> Iterator[tuple[int, str, bool]]:
    """Each line that may be compiled, without comments: its number, its text, and whether it certainly is."""
    source = _COMMENT_OR_LITERAL.sub(lambda m: m[0] if m[0][0] != "/" else " " + "\n" * m[0].count("\n"), source)
    known, defined = dict(macros), set(re.findall(r"#[ \t]*define[ \t]+(\w+)", source))
    branches = _Branches()
    pending = ""
    for number, line in enumerate(source.split("\n"), 1):
        line, pending = (pending + line)[:LONGEST_LINE], ""
        if line.endswith("\\") and line.lstrip().startswith("#"):
            pending = line[:-1]
            continue
        directive = _DIRECTIVE.match(line)
        word, rest = (directive[1], directive[2].strip()) if directive else ("", "")
        if word == "ifndef" and rest not in known and rest in defined:
            branches.open(True)  # An include guard, or a default.
        elif word in ("if", "ifdef", "ifndef"):
            condition = {"if": rest, "ifdef": f"defined({rest})", "ifndef": f"!defined({rest})"}[word]
            branches.open(_decide(condition, known))
        elif word in ("elif", "else"):
            branches.otherwise(word == "else" or _decide(rest, known))
        elif word == "endif":
            branches.close()
        elif branches.state is not False and line.strip():
            if word in ("define", "undef"):
                _note(word, rest, branches.state, known)
            yield number, line, branches.state is True


def _note(word: str, rest: str, state: Truth, known: dict[str, int | None]) -> None:
    name, *value = rest.split(None, 1) or [""]
    known.pop(name, None)
    if state and word == "undef":
        known[name] = None
    elif state and (not value or re.fullmatch("[0-9]{1,9}", value[0])):
        known[name] = int(value[0]) if value else 1


def _decide(condition: str, macros: Macros) -> Truth:
    def leaf(node: ast.expr) -> int | None:
        match node:
            case ast.Call(func=ast.Name(id="defined"), args=[ast.Name(id=name)]):
                return macros[name] is not None if name in macros else False if _OTHER_PLATFORM.search(name) else None
            case ast.Name(id=name):
                return macros[name] or 0 if name in macros else 0 if _OTHER_PLATFORM.search(name) else None
            case ast.Call(func=ast.Name(id="NCCL_VERSION"), args=[*parts]) if len(parts) == 3:
                numbers = [evaluate(part, leaf) for part in parts]
                return nccl_code(*numbers) if all(isinstance(each, int) for each in numbers) else None
        return None

    # Python's ~ binds as tightly as C's !, which `not` does not.
    text = re.sub(r"!(?!=)", "~", condition).replace("&&", " and ").replace("||", " or ")
    text = re.sub(r"\b([0-9]+)[uUlL]+\b", r"\1", re.sub(r"\bdefined\s+(\w+)", r"defined(\1)", text))
    try:
        value = evaluate(parse_python(text.strip(), mode="eval").body, leaf)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return None if value is None else bool(value)


def nccl_code(major: int, minor: int, patch: int) -> int:
    return major * (1000 if (major, minor) < (2, 9) else 10000) + minor * 100 + patch
