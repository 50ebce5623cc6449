"""Naming, reading and writing checkpoint files. Nothing that exists is ever replaced."""

from __future__ import annotations

import argparse
import copy
import os
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moecore.compat.checkpoint.layers import CheckpointError, State

_FIELD = re.compile(r"\{(rank|size)(?::(\d*d?))?\}")


def rank_file(pattern: str, rank: int, size: int) -> Path:
    """Other braces in the pattern are part of the name."""
    if "rank" not in (match[1] for match in _FIELD.finditer(pattern)):
        raise CheckpointError(f"{pattern} needs {{rank}} where the files' names differ, as in 'model.{{rank}}.pt'")
    values = {"rank": rank, "size": size}
    return Path(_FIELD.sub(lambda match: format(values[match[1]], match[2] or ""), pattern)).expanduser()


def read(path: Path, trust: bool) -> State:
    try:
        _verify_checksums(path)
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(str(path), "cpu", weights_only=not trust, mmap=zipfile.is_zipfile(path))
    except CheckpointError:
        raise
    except Exception as error:  # A damaged file can raise anything.
        if isinstance(error, pickle.UnpicklingError) and (match := re.search(r"GLOBAL (\S+)", str(error))):
            raise CheckpointError(
                f"{path} holds a {match[1]}, and loading such objects can run code. If you trust the file, pass --trust"
            ) from error
        reason = "it is damaged, or was not written by torch.save"
        if "not in the zipfile format" in str(error):  # Newer releases have no safe reader for any other.
            reason += " in its present format. Loading the old one can run code. If you trust the file, pass --trust"
        reason = str(error) if isinstance(error, ImportError) or getattr(error, "filename", None) else reason
        raise CheckpointError(f"{path} cannot be read: {reason}") from error
    if not isinstance(content, Mapping):
        raise CheckpointError(f"{path} holds a {type(content).__name__}, not a state dict or a dict that has one")
    return content


def _verify_checksums(path: Path) -> None:
    """torch.load checks none of them. A zero means that torch was told not to compute it."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        for entry in (entry for entry in archive.infolist() if entry.CRC):
            try:
                with archive.open(entry) as file:
                    while file.read(2**24):
                        pass
            except zipfile.BadZipFile as error:
                raise CheckpointError(f"{path} is damaged: its part {entry.filename} fails its checksum") from error


def require_new(outputs: list[Path], inputs: list[Path]) -> None:
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise CheckpointError("two of the outputs have the same name")
    for path in outputs:
        if os.path.lexists(path):
            is_input = path.exists() and any(path.samefile(source) for source in inputs)
            raise CheckpointError(f"{path} {'is an input' if is_input else 'exists'}, and is never overwritten")


def write(contents: Mapping[Path, State]) -> None:
    """All are written aside first, so that a full disk leaves no part of a checkpoint."""
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}.partial") for path in contents}
    try:
        for path, content in contents.items():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with drafts[path].open("wb") as file:
                    torch.save(_compact(content), file)
            except (OSError, RuntimeError) as error:
                raise CheckpointError(f"{path} cannot be written: {error}") from error
        for path, draft in drafts.items():
            draft.rename(path)
    finally:
        for draft in filter(os.path.exists, drafts.values()):
            draft.unlink()


def _compact(value: Any) -> Any:
    """torch.save would write the whole storage of a slice."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return value.detach().clone() if value.untyped_storage().nbytes() > value.nbytes else value
    if isinstance(value, dict):
        value = copy.copy(value)
        value.update({key: _compact(item) for key, item in value.items()})
    return value
