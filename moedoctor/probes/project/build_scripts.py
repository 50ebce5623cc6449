"""Read what a setup.py, or another script that builds an extension, passes to the compiler. It is never run."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from moedoctor.probes.project.preprocessor import Truth, both, evaluate, negation
from moedoctor.probes.project.script_strings import composed_strings

_OTHER_PLATFORM = re.compile(r"(?i)(^|_)(rocm|hip|windows|darwin|macos|npu|xpu|musa)(_|$)")
_ROLES = {
    "library": re.compile(r"(^|_)(libraries|libs)$"),
    "macro": re.compile(r"macros$"),
    "include_dir": re.compile(r"include_(dirs|paths)$"),
    "library_dir": re.compile(r"lib(rary)?_(dirs|paths)$"),
    "source": re.compile(r"(^|_)(sources|srcs|source_files)$"),
    "arch_list": re.compile(r"environ\[.torch_cuda_arch_list.\]$"),
    "nvcc_flag": re.compile(r"nvcc"),
}
_WHOLE_NAMES = ("library", "source", "arch_list")
_FOLDER_FLAGS = {"-I": "include_dir", "-L": "library_dir"}
_LOOKS = (ast.Call, ast.Compare)
_PLATFORM = {"platform": "linux", "system": "Linux", "name": "posix"}


@dataclass(frozen=True)
class Literal:
    text: str
    line: int
    certain: bool
    """False below a condition that cannot be decided."""
    role: str | None = None
    """What the list that it goes into is named for: one of the keys of `_ROLES`. With "computed_" before a folder's
    role, the text is the name of a value from which the script works out such a folder."""
    group: int = 0
    """The same for the items of one list."""
    is_fallback: bool = False
    """It is the default of a look-up, or one of several alternatives."""
    is_likely: bool = True
    """Certain, or below plain switches such as `if use_cuda`, which are taken to be on. A look at the machine or at
    the command line may go either way."""
    is_whole: bool = True
    """False if the script joins to it a value that is not known."""


def read_literals(source: str | bytes, env: Mapping[str, str]) -> list[Literal]:
    """The strings of a script, without those in branches that Linux and these variables do not take.

    Raises SyntaxError.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(source)
    switches: dict[str, Any] = {}
    doubtful: set[int] = set()
    joins = (node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr | ast.BinOp))
    fragments = {part for node in joins for part in ast.iter_child_nodes(node)}
    composed = composed_strings(tree)

    def leaf(node: ast.expr) -> Any:
        match node:
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *default]) if ast.unparse(
                function
            ).endswith(("environ.get", "getenv")):
                return env.get(name, (evaluate(default[0], leaf) if default else ""))
            case ast.Call(func=ast.Name(id="int" | "bool"), args=[argument]):
                value = evaluate(argument, leaf)
                return int(value) if re.fullmatch("[0-9]{1,9}", str(value)) else None
            case ast.Attribute(value=ast.Name(), attr=name) | ast.Call(func=ast.Attribute(attr=name), args=[]) if (
                name in _PLATFORM and ast.unparse(node) in ("sys.platform", "os.name", "platform.system()")
            ):
                return _PLATFORM[name]
            case (
                ast.Name(id=name)
                | ast.Attribute(attr=name)
                | ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name))
            ):
                return False if _OTHER_PLATFORM.search(name) else switches.get(name)
        return None

    def walk(node: ast.AST, state: Truth, role: str | None, group: int, fallback: bool) -> Iterator[Literal]:
        children: list[tuple[Any, Truth]] = [(child, state) for child in ast.iter_child_nodes(node)]
        own_roles: dict[ast.AST, str | None] = {}
        is_likely = id(node) not in doubtful
        match node:
            case ast.Constant(value=str(text)):
                is_whole = node not in fragments
                yield Literal(text, node.lineno, state is True, role, group or id(node), fallback, is_likely, is_whole)
            case ast.Name(id=name, ctx=ast.Load()) | ast.Attribute(attr=name) if role in _FOLDER_FLAGS.values():
                yield Literal(name, node.lineno, False, f"computed_{role}")
            case ast.expr() if id(node) in composed:
                for text in composed[id(node)]:
                    yield Literal(text, node.lineno, state is True, role, group or id(node), fallback, is_likely)
                return
            case ast.Expr(value=ast.Constant()) | ast.Raise() | ast.Assert() | ast.Compare():
                return
            case ast.If(test=test) | ast.IfExp(test=test):
                taken = evaluate(test, leaf)
                if taken is None and isinstance(node, ast.If) and [type(each) for each in node.orelse] == [ast.Raise]:
                    taken = True  # The build goes on in no other way.
                is_main = "__name__" in ast.unparse(test)
                if taken is None and not is_main and any(isinstance(each, _LOOKS) for each in ast.walk(test)):
                    doubtful.update(id(each) for each in ast.walk(node))
                taken = True if is_main else taken
                arms = ((node.body, both(state, taken)), (node.orelse, both(state, negation(taken))))
                children = [(each, truth) for arm, truth in arms for each in (arm if isinstance(arm, list) else [arm])]
            case ast.Assign(targets=[target]) | ast.AugAssign(target=target) | ast.AnnAssign(target=target):
                role = _role(ast.unparse(target))
                if isinstance(target, ast.Name):
                    is_plain = state and isinstance(node, ast.Assign)
                    switches[target.id] = evaluate(node.value, leaf) if is_plain and node.value else None
            case ast.keyword(arg=str(name)):
                role = _role(name)
            case ast.Call(func=ast.Attribute(value=receiver, attr="append" | "extend" | "insert")):
                role = _role(ast.unparse(receiver))
            case ast.Call(func=ast.Attribute(attr="setdefault"), args=[ast.Constant(value="TORCH_CUDA_ARCH_LIST"), _]):
                role, children = "arch_list", [] if "TORCH_CUDA_ARCH_LIST" in env else children
            case ast.Call(func=function, args=[_, sources, *_]) if ast.unparse(function).endswith("Extension"):
                role, own_roles = None, {sources: "source"}
            case ast.Call(func=function):
                role = role if role in ("include_dir", "library_dir") else None
                fallback = fallback or ast.unparse(function).endswith((".get", "getenv", "exists", "isdir", "isfile"))
            case ast.BoolOp():
                fallback = True
            case (
                ast.JoinedStr(values=[ast.Constant(value=str(start)), *_])
                | ast.BinOp(left=ast.Constant(value=str(start)))
            ) if start[:2] in _FOLDER_FLAGS:
                role = _FOLDER_FLAGS[start[:2]]
            case ast.JoinedStr() | ast.BinOp(op=ast.Mod()) | ast.Subscript() | ast.Dict() if role in _WHOLE_NAMES:
                role = None
            case ast.Dict() if not any(getattr(key, "value", None) == "nvcc" for key in node.keys):
                fallback = True
            case ast.Dict(keys=keys, values=values):
                own_roles = {
                    value: "nvcc_flag" if getattr(key, "value", None) == "nvcc" else None
                    for key, value in zip(keys, values, strict=True)
                }
            case ast.List() | ast.Tuple():
                group = id(node)
        for child, truth in children:
            if truth is not False:
                yield from walk(child, truth, own_roles.get(child, role), group, fallback)

    return list(walk(tree, True, None, 0, False))


def _role(name: str) -> str | None:
    return next((role for role, pattern in _ROLES.items() if pattern.search(name.lower())), None)
