"""Fixes that several rules offer, made exact by the facts."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from moedoctor.catalog.compatibility import TORCH_INDEX
from moedoctor.facts import Facts
from moedoctor.findings import Fix
from moedoctor.fixes import export, pip_command, prepend, torch_index


def pip(facts: Facts, *arguments: str) -> str:
    return pip_command(*arguments, python=facts.python.executable)


def check_again(facts: Facts, *arguments: str) -> str:
    return shlex.join(["moedoctor", "check", "--python", str(facts.python.executable), *arguments])


def link_into_store(facts: Facts, target: Path, name: str, variable: str) -> str:
    """Put one file on a search path under `name`, without its neighbours."""
    folder = facts.home / "links" / target.name.replace(".so.", "-")
    link = shlex.join(["ln", "-sf", str(target), str(folder / name)])
    return f"mkdir -p {shlex.quote(str(folder))} && {link} && {prepend(variable, folder)}"


def show_pyconfig(facts: Facts) -> list[str]:
    """The command, if one is needed, with which conda's compilers find all of Debian's Python headers."""
    if not (headers := facts.python.multiarch_headers):
        return []
    folder = facts.home / "links" / headers.name
    inner = shlex.quote(str(folder / headers.parent.name))
    return [f"mkdir -p {inner} && ln -sf {shlex.quote(str(headers))} {inner} && {prepend('CPATH', folder)}"]


def drop_from_list(facts: Facts, variable: str, folder: Path) -> str | None:
    """The command that takes `folder` out of a colon-separated variable; None if it is not spelt so there."""
    entries = facts.variables.get(variable, "").split(":")
    kept = [entry for entry in entries if Path(entry).absolute() != folder]
    if kept == entries:
        return None
    return export(**{variable: ":".join(kept)}) if any(kept) else f"unset {variable}"


def install_torch(facts: Facts, cuda_major: int | None = None, *, replace: bool = True) -> Fix:
    """Install a torch for this CUDA, by default the newest that the driver runs."""
    if cuda_major is None and facts.driver.cuda:
        cuda_major = min(facts.driver.cuda.major, max(TORCH_INDEX))
    arguments = ["install", *(["--force-reinstall"] if replace else []), "torch"]
    if cuda_major is None:
        return Fix("Install a CUDA build of torch.", pip(facts, *arguments))
    summary = f"Install a torch built for CUDA {cuda_major}."
    if cuda_major not in TORCH_INDEX:
        return Fix(summary)
    return Fix(summary, pip(facts, *arguments, *torch_index(TORCH_INDEX[cuda_major])))


def reinstall_torch(facts: Facts, *, alone: bool = False) -> Fix:
    version = facts.torch.version if facts.torch else None
    arguments = ["install", "--force-reinstall", *(["--no-deps"] if alone else [])]
    arguments.append(f"torch=={version.public}" if version else "torch")
    if version and version.local and re.fullmatch("cpu|cu[0-9]+", version.local):
        arguments += torch_index(version.local)
    return Fix("Install torch again." if alone else "Install it again, with its dependencies.", pip(facts, *arguments))


def some(names: Sequence[str], most: int = 4) -> str:
    """The start of a list that may be long."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
