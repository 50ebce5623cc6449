"""Print docs/reference.md from the docstrings of moecore's public names and the help of the commands."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import click

import moecore
import moedoctor
from moecore.checkpoint.__main__ import main as checkpoint
from moecore.compat import __main__ as compat
from moedoctor.cli import main

_INTRODUCTION = """\
<!-- Generated: python docs/reference.py > docs/reference.md -->

# Reference

Every public name and command. The [other pages](../README.md#documentation) show them at work.

In shapes, T is the number of tokens, H their width, I the width inside an expert, E the number of experts and K the
experts per token. S is a number of rows, N and C are the rows and columns of a matrix, and R is an adapter's rank.
"""


def _call(name: str, value: Any) -> str:
    signature = inspect.signature(value)
    parameters = [each.replace(annotation=each.empty) for key, each in signature.parameters.items() if key != "self"]
    return textwrap.fill(f"{name}{inspect.Signature(parameters)}", 112, subsequent_indent="    ")


def _entry(path: str, value: Any) -> str:
    return f"### `{path}`\n\n```text\n{_call(path.rpartition('.')[2], value)}\n\n{inspect.getdoc(value)}\n```\n"


def _methods(kind: type) -> list[str]:
    """Its own public ones that have a docstring."""
    members = {name: getattr(kind, name) for name in vars(kind) if not name.startswith("_")}
    return [name for name, member in members.items() if inspect.isroutine(member) and member.__doc__]


def _names() -> Iterator[str]:
    modules = moecore, moecore.hf, moecore.parallel, moecore.compat, moedoctor
    for module in modules:
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                yield _entry(f"{module.__name__}.{name}", value)
                for method in _methods(value) if inspect.isclass(value) else ():
                    yield _entry(f"{module.__name__}.{name}.{method}", getattr(value, method))


def _spelling(option: click.Option) -> str:
    names = ", ".join(option.opts + option.secondary_opts)
    return names if option.is_flag else f"{names} {option.metavar or option.type.name.upper()}"


def _commands(group: click.Group, path: str) -> Iterator[str]:
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from _commands(command, f"{path} {name}")
        elif command is not None:
            arguments = [each.human_readable_name for each in command.params if isinstance(each, click.Argument)]
            about = inspect.cleandoc(command.help or "").replace("\b\n", "")
            options = [each for each in command.params if isinstance(each, click.Option) and not each.hidden]
            rows = [f"| `{_spelling(each)}` | {each.help} |\n" for each in options]
            table = "".join(["\n| Option | Meaning |\n|---|---|\n", *rows]) if rows else ""
            yield f"### `{' '.join([path, name, *arguments])}`\n\n```text\n{about}\n```\n{table}"


def page() -> str:
    commands = [*_commands(main, "moedoctor"), *_commands(checkpoint, "python -m moecore.checkpoint")]
    commands.append(f"### `python -m moecore.compat`\n\n```text\n{compat.__doc__}```\n")
    return "\n".join([_INTRODUCTION, "## Python\n", *_names(), "## Commands\n", *commands])


if __name__ == "__main__":
    print(page(), end="")
