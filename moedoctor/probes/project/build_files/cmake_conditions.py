"""Decide CMake's if(), as far as the variables are known."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence

from moedoctor.probes.project.preprocessor import Truth, both, either, negation

Value = Callable[[str], str | None]
"""The text of a variable or an argument; None where it is not known."""

_FALSE = re.compile(r"(?i)|0|OFF|NO|FALSE|N|IGNORE|(.*-)?NOTFOUND")
_TRUE = re.compile(r"(?i)ON|YES|TRUE|Y|[0-9.]+")
_ORDERS = {
    "LESS": operator.lt,
    "GREATER": operator.gt,
    "EQUAL": operator.eq,
    "LESS_EQUAL": operator.le,
    "GREATER_EQUAL": operator.ge,
}


def is_off(text: str) -> bool:
    return bool(_FALSE.fullmatch(text))


def decide(arguments: Sequence[str], expand: Value, variable: Value) -> Truth:
    """`arguments` are as written, with their quotes, and with each parenthesis as one."""

    def operand(argument: str) -> str | None:
        text = expand(argument)
        is_name = text and text.isidentifier() and not argument.startswith('"')
        # A bare word is a variable if there is one, which only its spelling hints at.
        if text and is_name and ((value := variable(text)) is not None or (text.isupper() and text == argument)):
            return value
        return text

    for keyword, combine in (("OR", either), ("AND", both)):
        if len(parts := _split(arguments, keyword)) > 1:
            return combine(*(decide(part, expand, variable) for part in parts))
    match arguments:
        case ["NOT", *rest]:
            return negation(decide(rest, expand, variable))
        case ["(", *inner, ")"]:
            return decide(inner, expand, variable)
        case ["DEFINED", name]:
            is_external = name.startswith("ENV{")
            return bool(expand(f"${name}")) if is_external else True if variable(name) is not None else None
        case [single]:
            text = expand(single)
            if text and not (is_off(text) or _TRUE.fullmatch(text)):
                text = variable(text)
            return None if text is None else not is_off(text)
        case [left, test, right]:
            return _compare(operand(left), test, operand(right))
    return None


def _split(arguments: Sequence[str], keyword: str) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    depth = 0
    for argument in arguments:
        depth += (argument == "(") - (argument == ")")
        if argument == keyword and not depth:
            parts.append([])
        else:
            parts[-1].append(argument)
    return parts


def _compare(left: str | None, test: str, right: str | None) -> Truth:
    if left is None or right is None:
        return None
    if test == "STREQUAL":
        return left == right
    if test == "MATCHES":
        return any(each in left for each in right.split("|")) if re.fullmatch(r"[\w|-]+", right) else None
    order = _ORDERS.get(test.removeprefix("VERSION_"))
    if not (order and all(re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})*", each) for each in (left, right))):
        return None
    return bool(order(*([*map(int, each.split(".")), 0, 0, 0][:4] for each in (left, right))))
