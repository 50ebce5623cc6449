"""Changes to the environment, which can be applied to a child or written for a shell."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

from moedoctor.extensions.keys import extensions_folder


@dataclass(frozen=True)
class Variables:
    assigned: Mapping[str, str] = field(default_factory=dict)
    prepended: Mapping[str, str] = field(default_factory=dict)
    """These go in front of what the user has."""
    removed: tuple[str, ...] = ()

    def applied(self) -> dict[str, str]:
        env = {name: value for name, value in plain_environment().items() if name not in self.removed}
        for name, value in self.prepended.items():
            env[name] = _separator(name).join(filter(None, (value, env.get(name))))
        return env | dict(self.assigned)

    def script(self) -> str:
        """For any POSIX shell. It leaves no empty entry in a list, which would mean the working directory."""
        lines = [f"export {name}={shlex.quote(value)}" for name, value in self.assigned.items()]
        lines += (
            f'export {name}={shlex.quote(value)}"${{{name}:+{_separator(name)}${name}}}"'
            for name, value in self.prepended.items()
        )
        return "\n".join([*lines, *(f"unset {name}" for name in self.removed)])


def plain_environment() -> dict[str, str]:
    """The user's variables, without what an earlier `eval "$(moedoctor env)"` pointed at the store."""
    env, ours = {}, str(extensions_folder())
    for name, value in os.environ.items():
        if ours not in value or name in ("PWD", "OLDPWD"):
            env[name] = value
        elif name.endswith("PATH") and (kept := [entry for entry in value.split(":") if ours not in entry]):
            env[name] = ":".join(kept)
        elif name == "LDFLAGS":
            env[name] = shlex.join(word for word in shlex.split(value) if ours not in word)
    return env


def _separator(name: str) -> str:
    return " " if name.endswith("FLAGS") else ":"
