"""The record of a build: enough to make it again, and to say what differs when that fails."""

from __future__ import annotations

import hashlib
import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moedoctor.kernels.recipe import Recipe
from moedoctor.store import Target
from moedoctor.system import archs

_LARGEST_MANIFEST = 1 << 20


@dataclass(frozen=True)
class Manifest:
    target: Target
    sha256: str
    sources: Mapping[str, str]
    """The SHA-256 of each file."""
    toolchain: Mapping[str, str]
    """The versions `cuda` and `compiler`, then the paths `cuda_home` and `cxx`."""
    tools: Mapping[str, str]
    """The SHA-256 of each program and archive."""
    commands: Mapping[str, str]

    @classmethod
    def of(cls, recipe: Recipe, target: Target, library: bytes) -> Manifest:
        used = recipe.toolchain
        toolchain = {
            "cuda": str(used.cuda_version),
            "compiler": f"{used.cxx_family} {used.cxx_version}",
            "cuda_home": str(used.root),
            "cxx": str(used.cxx),
        }
        tools = hash_each({name: path.read_bytes() for name, path in used.parts.items()})
        commands = {unit.source: shlex.join(unit.command) for unit in recipe.units} | {"link": shlex.join(recipe.link)}
        return cls(target, hashlib.sha256(library).hexdigest(), hash_each(recipe.sources), toolchain, tools, commands)

    @classmethod
    def read(cls, path: Path) -> Manifest:
        """Raises ValueError, with the cause, for a file that is not a manifest."""
        with path.open("rb") as file:
            content = file.read(_LARGEST_MANIFEST + 1)
        if len(content) > _LARGEST_MANIFEST:
            raise ValueError("it is far larger than any manifest")
        record = json.loads(content)
        target = Target.from_record(record)
        if tuple(arch for word in target.archs for arch in archs.parse(word)) != target.archs:
            raise ValueError(f"its archs, {list(target.archs)}, are not of the form sm_80")
        if not isinstance(record.get("sha256"), str):
            raise ValueError("it has no 'sha256' entry")
        tables = [_table(record, key) for key in ("sources", "toolchain", "tools", "commands")]
        if lacking := {"cuda", "compiler", "cuda_home", "cxx"} - set(record["toolchain"]):
            raise ValueError(f"its 'toolchain' entry lacks {', '.join(sorted(lacking))}")
        return cls(target, record["sha256"], *tables)

    def to_json(self) -> bytes:
        own = {key: value for key, value in vars(self).items() if key != "target"}
        return json.dumps(self.target.as_record() | own, indent=2).encode() + b"\n"

    def differences(self, rebuilt: Manifest) -> list[str]:
        """What may explain two hashes. Paths cannot."""
        pairs = [(key, self.toolchain[key], rebuilt.toolchain[key]) for key in ("cuda", "compiler")]
        pairs += [(key, getattr(self.target, key), getattr(rebuilt.target, key)) for key in ("processor", "glibc")]
        lines = [f"{key}: recorded {recorded}, now {now}" for key, recorded, now in pairs if recorded != now]
        for label, names in (
            ("tools", changed(self.tools, rebuilt.tools)),
            ("commands", changed(self.commands, rebuilt.commands)),
        ):
            if names:
                lines.append(f"{label} that differ: {', '.join(names)}")
        return lines


def hash_each(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def changed(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*old, *new} if old.get(name) != new.get(name))


def _table(record: Mapping[str, Any], key: str) -> dict[str, str]:
    table = record.get(key)
    if not isinstance(table, dict) or not all(isinstance(value, str) for value in table.values()):
        raise ValueError(f"its {key!r} entry is missing or is not a table of strings")
    return table
