"""Actions on the user's variables that many subjects share."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from moedoctor.actions import Action, ByHand, Link, PrependPath, SetVariable, UnsetVariable
from moedoctor.system.redaction import shell_value

if TYPE_CHECKING:
    from moedoctor.facts import Facts


def check_again(facts: Facts, *arguments: str) -> ByHand:
    return ByHand.run("moedoctor", "check", "--python", facts.python.executable, *arguments)


def set_flags(facts: Facts, variable: str, flags: str) -> SetVariable:
    """Change a list of compiler flags without repeating any that may be a secret."""
    return SetVariable(variable, flags, shell_value(variable, flags, facts.variables))


def link_into_store(facts: Facts, target: Path, name: str, variable: str) -> tuple[Action, ...]:
    """Put one file on a search path under `name`, without its neighbours."""
    folder = facts.home / "links" / target.name.replace(".so.", "-")
    return Link(target, folder / name), PrependPath(variable, folder)


def drop_from_list(facts: Facts, variable: str, folder: Path) -> tuple[Action, ...]:
    """Take `folder` out of a colon-separated variable. There is no action if it is not spelt so there."""
    entries = facts.variables.get(variable, "").split(":")
    kept = [entry for entry in entries if Path(entry).absolute() != folder]
    if kept == entries:
        return ()
    return (SetVariable(variable, ":".join(kept)) if any(kept) else UnsetVariable(variable),)


def prepend_expression(variable: str, expression: str) -> ByHand:
    """For a folder that only the user's shell can work out, such as "$CUDA_HOME/include". Never pass a log's text."""
    return ByHand(f'export {variable}="{expression}${{{variable}:+:${variable}}}"')
