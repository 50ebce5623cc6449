"""The strings that a build script puts together from its own constants, as in f"sm_{number}"."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

Known = Mapping[str, int | str]


def composed_strings(tree: ast.AST) -> dict[int, list[str]]:
    """By the id of each such expression, all that it becomes: one text, or one for each round of a plain loop."""
    assigned = {
        node.targets[0].id: node.value
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
    }
    bindings = _bindings(tree)
    constants = {name: each for name, node in assigned.items() if bindings[name] == 1 for each in _plain([node])}
    texts = _composed(tree, [constants])
    for loop, name, values in _plain_loops(tree, assigned):
        texts = _composed(loop, [{**constants, name: value} for value in values]) | texts
    return texts


def _bindings(scope: ast.AST) -> Counter[str]:
    nodes = list(ast.walk(scope))
    names = [each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]
    names += [each.arg for each in nodes if isinstance(each, ast.arg)]
    return Counter([*names, *(each.asname or each.name for each in nodes if isinstance(each, ast.alias))])


def _plain(nodes: list[Any]) -> list[int | str]:
    """Empty unless all are constants."""
    values = [each.value for each in nodes if isinstance(each, ast.Constant) and isinstance(each.value, int | str)]
    return values if len(values) == len(nodes) else []


def _plain_loops(tree: ast.AST, assigned: Mapping[str, ast.expr]) -> Iterator[tuple[ast.AST, str, list[int | str]]]:
    mentions = Counter(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
    for loop in ast.walk(tree):
        match loop:
            case (
                ast.For(target=ast.Name(id=name), iter=source)
                | ast.ListComp(generators=[ast.comprehension(target=ast.Name(id=name), iter=source, ifs=[])])
            ):
                # A list that is named anywhere else may be changed there.
                if isinstance(source, ast.Name) and mentions[source.id] == 2:
                    source = assigned.get(source.id, source)
                has_branches = any(isinstance(each, ast.If | ast.IfExp) for each in ast.walk(loop))
                if not has_branches and _bindings(loop)[name] == 1 and (values := _plain(getattr(source, "elts", []))):
                    yield loop, name, values


def _composed(scope: ast.AST, rounds: list[Known]) -> dict[int, list[str]]:
    nodes = (each for each in ast.walk(scope) if isinstance(each, ast.JoinedStr | ast.BinOp | ast.Call))
    values = {id(node): [_value(node, known) for known in rounds] for node in nodes}
    return {key: [*map(str, found)] for key, found in values.items() if all(isinstance(each, str) for each in found)}


def _value(node: ast.expr, known: Known) -> int | str | None:
    match node:
        case ast.Constant(value=int(value) | str(value)):
            return value
        case ast.Name(id=name):
            return known.get(name)
        case ast.FormattedValue(value=inner, conversion=-1, format_spec=None):
            return _value(inner, known)
        case ast.JoinedStr(values=parts):
            return _filled([""] * (len(parts) + 1), parts, known)
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            first, second = _value(left, known), _value(right, known)
            return first + second if isinstance(first, str) and isinstance(second, str) else None
        case ast.BinOp(left=ast.Constant(value=str(template)), op=ast.Mod(), right=right):
            return _filled(re.split("%[sd]", template), getattr(right, "elts", [right]), known)
        case ast.Call(func=ast.Attribute(value=ast.Constant(value=str(template)), attr="format"), keywords=[]):
            return _filled(template.split("{}"), node.args, known)
    return None


def _filled(pieces: list[str], gaps: list[ast.expr], known: Known) -> str | None:
    values = [_value(each, known) for each in gaps]
    if None in values or len(pieces) != len(values) + 1:
        return None
    return "".join(f"{piece}{value}" for piece, value in zip(pieces, [*values, ""], strict=True))
