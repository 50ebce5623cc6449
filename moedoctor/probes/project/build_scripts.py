"""List the string literals of a setup.py, or of another script that builds an extension.

The script is never run, and no value is followed through a variable.
"""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from moedoctor.probes.project.preprocessor import evaluate
from moedoctor.system.syntax import parse_python

_OTHER_PLATFORM = re.compile(r"(?i)(^|[_.])(rocm|hip|windows|darwin|macos|mps|metal|npu|xpu|musa)([_.]|$)")
_ON_LINUX = {"sys.platform": "linux", "platform.system": "Linux", "os.name": "posix", "__name__": "__main__"}
_ROLES = {
    "library": re.compile(r"(^|[_.])(libraries|libs)$"),
    "macro": re.compile(r"macros$"),
    "include_dir": re.compile(r"include_(dirs|paths)$"),
    "library_dir": re.compile(r"lib(rary)?_(dirs|paths)$"),
    "source": re.compile(r"(^|[_.])(sources|srcs|source_files)$"),
    "arch_list": re.compile(r"environ\.torch_cuda_arch_list$"),
    "nvcc_flag": re.compile(r"nvcc"),
}
FOLDER_ROLES = {"-I": "include_dir", "-L": "library_dir"}


@dataclass(frozen=True)
class Literal:
    text: str = ""
    line: int = 0
    certain: bool = True
    """False below a condition that cannot be decided."""
    role: str | None = None
    """What the list that it goes into is named for: one of the keys of `_ROLES`. With "computed_" before a folder's
    role, the text is the name of a value from which the script works out such a folder."""
    group: int = 0
    """The same for the items of one list."""
    is_fallback: bool = False
    """It is the default of a look-up, or one of several alternatives."""
    is_whole: bool = True
    """False if the script joins another value to it."""


def read_literals(source: bytes, env: Mapping[str, str]) -> Iterator[Literal]:
    """Yield the strings of a script, without those in branches that Linux and these variables plainly do not take.

    Raises SyntaxError or ValueError, and RecursionError or MemoryError for code that is nested too deeply.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pending: list[tuple[ast.AST, Literal]] = [(parse_python(source), Literal())]
    while pending:
        node, context = pending.pop()
        match node:
            case ast.Constant(value=str(text)):
                yield replace(context, text=text, line=node.lineno, group=context.group or id(node))
            case ast.Name(id=name) | ast.Attribute(attr=name) if context.role in FOLDER_ROLES.values():
                yield Literal(name, node.lineno, False, f"computed_{context.role}")
        pending += reversed(_children(node, context, env))


def _children(node: ast.AST, context: Literal, env: Mapping[str, str]) -> list[tuple[ast.AST, Literal]]:
    """Pair each part of a node with what is known of the strings in it."""
    keeps_role = context.role in FOLDER_ROLES.values()
    match node:
        case ast.Expr(value=ast.Constant()) | ast.Raise() | ast.Assert() | ast.Compare():
            return []
        case ast.If(test=test, body=body, orelse=orelse) | ast.IfExp(test=test, body=body, orelse=orelse):
            taken = evaluate(test, lambda leaf: _value(leaf, env))
            if taken is None and isinstance(orelse, list) and [*map(type, orelse)] == [ast.Raise]:
                taken = True  # The build goes on in no other way.
            context = replace(context, certain=context.certain and taken is not None)
            arms: list[Any] = [body, orelse] if taken is None else [body if taken else orelse]
            return [(each, context) for arm in arms for each in (arm if isinstance(arm, list) else [arm])]
        case ast.ExceptHandler():
            context = replace(context, certain=False)
        case ast.Assign(targets=[target]) | ast.AugAssign(target=target) | ast.AnnAssign(target=target):
            return [(node.value, replace(context, role=_role(_dotted(target))))] if node.value else []
        case ast.keyword(arg=str(name)):
            context = replace(context, role=_role(name))
        case ast.Call(func=ast.Attribute(value=receiver, attr="append" | "extend" | "insert")):
            context = replace(context, role=_role(_dotted(receiver)))
        case ast.Call(func=ast.Attribute(attr="setdefault"), args=[ast.Constant(value="TORCH_CUDA_ARCH_LIST"), value]):
            return [] if "TORCH_CUDA_ARCH_LIST" in env else [(value, replace(context, role="arch_list"))]
        case ast.Call(func=function, args=[_, sources, *_]) if _dotted(function).endswith("Extension"):
            parts = ast.iter_child_nodes(node)
            return [(each, replace(context, role="source" if each is sources else None)) for each in parts]
        case ast.Call(func=function):
            is_fallback = _dotted(function).endswith((".get", "getenv", "exists", "isdir", "isfile"))
            context = replace(context, role=context.role if keeps_role else None, is_fallback=is_fallback)
        case ast.JoinedStr() | ast.BinOp() if strings := _joined_strings(node):
            role = FOLDER_ROLES.get(strings[0][:2]) or (context.role if keeps_role else None)
            context = replace(context, role=role, is_whole=False)
        case ast.Dict(keys=keys, values=values) if "nvcc" in (names := [getattr(key, "value", None) for key in keys]):
            pairs = zip(names, values, strict=True)
            return [(value, replace(context, role="nvcc_flag" if name == "nvcc" else None)) for name, value in pairs]
        case ast.BoolOp() | ast.Dict() | ast.Subscript():
            context = replace(context, role=context.role if keeps_role else None, is_fallback=True)
        case ast.List() | ast.Tuple():
            context = replace(context, group=id(node))
    return [(child, context) for child in ast.iter_child_nodes(node)]


def _joined_strings(node: ast.AST) -> list[str]:
    parts = (child.value for child in ast.iter_child_nodes(node) if isinstance(child, ast.Constant))
    return [part for part in parts if isinstance(part, str)]


def _value(node: ast.expr, env: Mapping[str, str]) -> Any:
    """The value of an environment variable or of a test for the platform. Anything else is unknown, which is None."""
    name = _dotted(node)
    match node:
        case ast.Call(args=[ast.Constant(value=str(variable)), *rest]) if name.endswith(("environ.get", "getenv")):
            default = (rest[0].value if isinstance(rest[0], ast.Constant) else None) if rest else ""
            return env.get(variable, default)
    return False if _OTHER_PLATFORM.search(name) else _ON_LINUX.get(name)


def _dotted(node: ast.expr) -> str:
    """Spell `a.b["c"]` and `a.b.c(x)` as "a.b.c"."""
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=owner, attr=name) | ast.Subscript(value=owner, slice=ast.Constant(value=str(name))):
            return f"{_dotted(owner)}.{name}"
        case ast.Call(func=function):
            return _dotted(function)
    return ""


def _role(name: str) -> str | None:
    return next((role for role, pattern in _ROLES.items() if pattern.search(name.lower())), None)
