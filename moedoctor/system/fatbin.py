"""The GPU code inside a library or object file. NVIDIA does not publish this layout: it was read off nvcc's output."""

from __future__ import annotations

import functools
import mmap
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from moedoctor.system.elf import open_image

_MAGIC = struct.pack("<IH", 0xBA55ED50, 1)
_CONTAINER = struct.Struct("<6xHQ")  # the sizes of the header and of the entries
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")  # kind, the sizes of header and payload, version, architecture, flags
_KINDS: dict[int, Literal["ptx", "cubin"]] = {1: "ptx", 2: "cubin"}
_SUFFIX_FLAGS = {0x100000: "a", 0x200000: "f"}


@dataclass(frozen=True, order=True)
class GpuCode:
    kind: Literal["cubin", "ptx"]
    sm: int
    suffix: str = ""
    ptx_isa: tuple[int, int] | None = None

    @staticmethod
    @functools.cache
    def from_names(names: tuple[str, ...]) -> tuple[GpuCode, ...]:
        """Parse names such as "sm_90a" and "compute_90", and pass over any other."""
        found = filter(None, (re.fullmatch(r"(sm|compute)_([0-9]+)([af]?)", name) for name in names))
        return tuple(GpuCode("cubin" if match[1] == "sm" else "ptx", int(match[2]), match[3]) for match in found)

    def __str__(self) -> str:
        return f"{'sm' if self.kind == 'cubin' else 'compute'}_{self.sm}{self.suffix}"

    def runs_on(self, sm: int) -> bool:
        """Return whether this code runs on that GPU. PTX also needs a driver that knows `ptx_isa`."""
        if self.suffix == "a":
            return sm == self.sm
        within_major = self.kind == "cubin" or self.suffix == "f"
        return sm >= self.sm and (not within_major or sm // 10 == self.sm // 10)


def read_gpu_code(path: str | Path) -> tuple[GpuCode, ...]:
    """List the native code and PTX in a file, each kind once. Raises BadElf."""
    with open_image(path) as image:
        sections = image.named(".nv_fatbin", "__nv_relfatbin")
        found = {code for each in sections for code in _codes(image.data, each.offset, each.offset + each.size)}
    return tuple(sorted(found))


def _codes(data: mmap.mmap, position: int, end: int) -> Iterator[GpuCode]:
    while (position := data.find(_MAGIC, position, end)) >= 0:
        header_size, size = _CONTAINER.unpack_from(data, position)
        entry = position + max(header_size, _CONTAINER.size)
        position = min(entry + size, end)
        while entry + _ENTRY.size <= position:
            kind, header_size, size, minor, major, sm, flags = _ENTRY.unpack_from(data, entry)
            if kind in _KINDS:
                suffix = next((letter for flag, letter in _SUFFIX_FLAGS.items() if flags & flag), "")
                yield GpuCode(_KINDS[kind], sm, suffix, (major, minor) if _KINDS[kind] == "ptx" else None)
            entry += max(header_size, _ENTRY.size) + size
