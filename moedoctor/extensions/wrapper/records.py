"""What `install` tells the wrapper, and what the wrapper records for `install`."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

SETTINGS_VARIABLE = "MOEDOCTOR_BUILD"


@dataclass(frozen=True)
class Settings:
    copy: str
    """The copy of the source, outside which nothing is edited."""
    records: str
    programs: str
    """The folder of the wrapper's own programs."""
    repairs: bool
    jobs: int
    torch_headers: str
    torch_standard: int
    cuda_include: str = ""
    targets: list[str] = field(default_factory=list)
    """As in "80" and "90a"."""
    nvcc_archs: list[int] = field(default_factory=list)
    only_targets: bool = False
    """Whether the user has named the targets, so that code for other GPUs would only take time."""
    nvcc_flags: list[str] = field(default_factory=list)
    """To add to every command of nvcc."""
    launcher: str | None = None
    """ccache or sccache."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))


@dataclass(frozen=True)
class Record:
    """One object that was compiled or linked, or one source file that was edited."""

    file: str
    source: str = ""
    by_nvcc: bool = False
    repairs: list[list[str]] = field(default_factory=list)
    """Each is a kind and a sentence."""
    refusal: str = ""
    """The error with which the source refused an architecture that was added to its list."""
    original: str = ""
    edited: str = ""
    """These two are the checksums of an edited file, before and after."""

    def write(self, folder: str) -> None:
        path = _path(folder, self.file)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(path)


def read_records(folder: str | Path) -> Iterator[Record]:
    """Yield the records that still hold: those of objects that exist, and of edits that are still in place."""
    for path in sorted(Path(folder).glob("*.json")):
        record = Record(**json.loads(path.read_bytes()))
        if os.path.isfile(record.file) and (not record.edited or checksum(record.file) == record.edited):
            yield record


def checksum(path: str | Path) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _path(folder: str, file: str) -> Path:
    return Path(folder, hashlib.sha256(os.fsencode(file)).hexdigest()[:24] + ".json")
