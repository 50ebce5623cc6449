"""Replace a name that torch or CUDA has removed by its exact equivalent, in the copy of the source."""

from __future__ import annotations

import fcntl
import os
import re
from dataclasses import dataclass
from pathlib import Path

from moedoctor.extensions.wrapper.records import Record, Settings, checksum, read_records

_SOURCE_FILE = re.compile(r"""(?m)(?:^|from )([^\n:()]+\.(?:cuh?|[ch](?:pp|xx)?|cc|inl|inc))[:(][0-9]""")


@dataclass(frozen=True)
class Rename:
    old: str
    new: str
    pattern: str
    replacement: str
    symptom: str
    """What an error must say, so that a project which defines the old name itself is left alone."""


def _name(old: str, new: str) -> Rename:
    return Rename(old, new, rf"\b{old}\b", new, rf"error.*['\"]{old.rpartition('::')[2]}['\"]")


def _header(old: str, new: str) -> Rename:
    return Rename(old, new, rf"(?<=[<\"]){re.escape(old)}(?=[>\"])", new, rf"error: '?{re.escape(old)}")


RENAMES = (
    _name("AT_CHECK", "TORCH_CHECK"),
    _name("AT_WARN", "TORCH_WARN"),
    _name("THCudaCheck", "C10_CUDA_CHECK"),
    _name("at::IntList", "at::IntArrayRef"),
    _name("c10::optional", "std::optional"),
    _name("c10::nullopt", "std::nullopt"),
    _name("c10::make_optional", "std::make_optional"),
    _name("c10::string_view", "std::string_view"),
    _name("c10::variant", "std::variant"),
    _name("cudaThreadSynchronize", "cudaDeviceSynchronize"),
    _header("THC/THCAtomics.cuh", "ATen/cuda/Atomic.cuh"),
    _header("ATen/CUDAGeneratorImpl.h", "ATen/cuda/CUDAGeneratorImpl.h"),
    Rename(
        "type() in AT_DISPATCH",
        "scalar_type()",
        r"(\bAT_DISPATCH_\w+\s*\([^\";{]*?(?:\.|->))type\(\)(?=\s*,)",
        r"\1scalar_type()",
        r"error.*DeprecatedTypeProperties",
    ),
    Rename(
        "data<T>()",
        "data_ptr<T>()",
        r"((?:\.|->)(?:template\s+)?)data(?=<[\w:\s]+>\(\))",
        r"\1data_ptr",
        r"error.*\n.*(\.|->)data<",
    ),
)


def rename(errors: str, started: float, settings: Settings) -> bool:
    """Edit the project's files that the errors name. Return whether one has changed since the time `started`."""
    called_for = [each for each in RENAMES if re.search(each.symptom, errors)]
    paths = {Path(os.path.realpath(name.strip())) for name in _SOURCE_FILE.findall(errors)} if called_for else set()
    own = [path for path in paths if path.is_relative_to(settings.copy) and path.is_file()]
    with open(Path(settings.records, ".lock"), "w") as lock:
        # Several compilers may fail in one header at once.
        fcntl.flock(lock, fcntl.LOCK_EX)
        was_edited = any(path.stat().st_mtime > started for path in own)
        return any([_edit(path, called_for, settings) for path in own]) or was_edited  # noqa: C419


def _edit(path: Path, renames: list[Rename], settings: Settings) -> bool:
    text, repairs = path.read_bytes().decode("latin-1"), []
    for each in renames:
        text, count = re.subn(each.pattern, each.replacement, text)
        repairs += [["rename", f"Replaced {each.old} with {each.new}"]] if count else []
    if repairs:
        earlier = next((each for each in read_records(settings.records) if each.file == str(path)), None)
        original, repairs = (earlier.original, earlier.repairs + repairs) if earlier else (checksum(path), repairs)
        draft = path.with_name(f".{path.name}.part")
        draft.write_bytes(text.encode("latin-1"))
        draft.replace(path)
        Record(str(path), str(path), repairs=repairs, original=original, edited=checksum(path)).write(settings.records)
    return bool(repairs)
