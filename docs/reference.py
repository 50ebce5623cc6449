"""Print docs/reference.md from the docstrings of moecore's public names and the help of moedoctor's commands."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import click

import moecore
import moedoctor
from moedoctor.cli import main

_INTRODUCTION = """\
<!-- Generated: python docs/reference.py > docs/reference.md -->

# Reference

Every public name and command. The [other pages](../README.md#documentation) show them at work.
"""


def _call(name: str, value: Any) -> str:
    signature = inspect.signature(value)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return textwrap.fill(f"{name}{inspect.Signature(parameters)}", 112, subsequent_indent="    ")


def _names() -> Iterator[str]:
    modules = moecore, moecore.hf, moecore.parallel, moecore.compat, moedoctor
    for module in modules:
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                about = f"{_call(name, value)}\n\n{inspect.getdoc(value)}"
                yield f"### `{module.__name__}.{name}`\n\n```text\n{about}\n```\n"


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
    return "\n".join([_INTRODUCTION, "## Python\n", *_names(), "## Commands\n", *_commands(main, "moedoctor")])


if __name__ == "__main__":
    print(page(), end="")
