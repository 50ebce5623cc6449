"""Read ELF files without loading them.

The tables are unpacked here because torch's libraries hold 100,000 symbols, on which pyelftools spends many seconds.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_MAGIC = b"\x7fELF"
_LITTLE_ENDIAN_64 = b"\x02\x01"
_PROCESSORS = {3: "i386", 21: "ppc64le", 40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv64"}
_SYMTAB, _DYNAMIC, _DYNSYM, _VERDEF, _VERNEED = 2, 6, 11, 0x6FFFFFFD, 0x6FFFFFFE
NEEDED, _SONAME, _RPATH, _RUNPATH = 1, 14, 15, 29
_LOCAL, _GLOBAL = 0, 1
_WEAK_VERSION = 2


class BadElf(ValueError):
    """The file cannot be read as ELF. The message follows its name: "is cut short"."""


@dataclass(frozen=True)
class Elf:
    path: Path
    processor: str
    soname: str | None = None
    needed: tuple[str, ...] = ()
    rpath: tuple[str, ...] = ()
    runpath: tuple[str, ...] = ()
    versions_needed: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By library: {"libc.so.6": ("GLIBC_2.34",)}."""
    versions_defined: tuple[str, ...] = ()


class Symbols(NamedTuple):
    defined: frozenset[str]
    undefined: frozenset[str]
    """Without the weak ones, which may stay undefined."""


class _Section(NamedTuple):
    name: int
    kind: int
    offset: int
    size: int
    link: int
    info: int


class Image:
    """An open 64-bit little-endian file."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        table, count, self._names = struct.unpack_from("<Q12xHH", data, 40)
        self.sections = [_Section(*struct.unpack_from("<II16xQQII16x", data, table + 64 * i)) for i in range(count)]

    def text(self, table: int, offset: int) -> str:
        start = self.sections[table].offset + offset
        return os.fsdecode(self.data[start : self.data.find(b"\0", start)])

    def of_kind(self, kind: int) -> list[_Section]:
        return [section for section in self.sections if section.kind == kind]

    def named(self, *names: str) -> list[_Section]:
        return [section for section in self.sections if self.text(self._names, section.name) in names]

    def rows(self, section: _Section, layout: str) -> Iterator[tuple[int, ...]]:
        return struct.iter_unpack(layout, self.data[section.offset : section.offset + section.size])

    def dynamic(self, wanted: int) -> list[str]:
        """The strings that the dynamic section has under a tag."""
        rows = ((section.link, *row) for section in self.of_kind(_DYNAMIC) for row in self.rows(section, "<qQ"))
        return [self.text(table, value) for table, tag, value in rows if tag == wanted]

    def chain(self, start: int, count: int, layout: str) -> Iterator[tuple[int, ...]]:
        """Walk a linked list whose records end in the distance to the next. Yields each one's offset and fields."""
        for _ in range(count):
            *fields, step = struct.unpack_from(layout, self.data, start)
            yield start, *fields
            if not step:
                return
            start += step


@contextlib.contextmanager
def open_image(path: str | Path) -> Iterator[Image]:
    """Map an ELF file into memory. Raises BadElf, also for damage that is met while it is open."""
    try:
        if _header(path)[4:6] != _LITTLE_ENDIAN_64:
            raise BadElf("is not a 64-bit little-endian file")
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield Image(data)
    except OSError as error:
        raise BadElf(f"cannot be read ({error.strerror})") from error
    except (struct.error, IndexError, OverflowError) as error:
        raise BadElf("is cut short or damaged") from error


def read_elf(path: str | Path) -> Elf:
    """Read the dynamic section and symbol versions; of a 32-bit or big-endian file, only its processor.

    Raises BadElf.
    """
    header = _header(path)
    number = int.from_bytes(header[18:20], "little")
    processor = _PROCESSORS.get(number, f"processor {number}")
    if header[4:6] != _LITTLE_ENDIAN_64:
        return Elf(Path(path), f"{processor} (not 64-bit little-endian)")
    with open_image(path) as image:
        tags = {tag: image.dynamic(tag) for tag in (NEEDED, _SONAME, _RPATH, _RUNPATH)}
        versions_needed = {
            image.text(section.link, library): tuple(
                image.text(section.link, name)
                for _, flags, name in image.chain(start + first, count, "<4xH2xII")
                if not flags & _WEAK_VERSION
            )
            for section in image.of_kind(_VERNEED)
            for start, count, library, first in image.chain(section.offset, section.info, "<2xHIII")
        }
        versions_defined = tuple(
            image.text(section.link, struct.unpack_from("<I", image.data, start + first)[0])
            for section in image.of_kind(_VERDEF)
            for start, first in image.chain(section.offset, section.info, "<12xII")
        )
    return Elf(
        path=Path(path),
        processor=processor,
        soname=next(iter(tags[_SONAME]), None),
        needed=tuple(tags[NEEDED]),
        rpath=tuple(entry for value in tags[_RPATH] if value for entry in value.split(":")),
        runpath=tuple(entry for value in tags[_RUNPATH] if value for entry in value.split(":")),
        versions_needed=versions_needed,
        versions_defined=versions_defined,
    )


def read_soname(path: str | Path) -> str | None:
    try:
        return read_elf(path).soname
    except BadElf:
        return None


def read_symbols(path: str | Path) -> Symbols:
    """The dynamic symbols of a library or program, or the external ones of an object file. Raises BadElf."""
    defined, undefined = set(), set()
    with open_image(path) as image:
        for section in image.of_kind(_DYNSYM) or image.of_kind(_SYMTAB):
            table = image.sections[section.link]
            names = image.data[table.offset : table.offset + table.size].decode("latin-1")
            for name, info, home in image.rows(section, "<IBxH16x"):
                if home and info >> 4 != _LOCAL:
                    defined.add(names[name : names.find("\0", name)])
                elif info >> 4 == _GLOBAL:
                    undefined.add(names[name : names.find("\0", name)])
    return Symbols(frozenset(defined), frozenset(undefined))


def demangle(symbol: str) -> str:
    """A C++ symbol as it is written in source; any other, or any on a machine without libstdc++, as it is."""
    if not symbol.startswith("_Z"):
        return symbol
    try:
        translate = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except (OSError, AttributeError):
        return symbol
    translate.restype = ctypes.c_void_p
    if not (address := translate(symbol.encode("latin-1", "replace"), None, None, None)):
        return symbol
    readable = ctypes.string_at(address).decode("latin-1")
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return readable


def _header(path: str | Path) -> bytes:
    if os.path.exists(path) and not os.path.isfile(path):
        raise BadElf("is not a regular file")
    try:
        with open(path, "rb") as file:
            header = file.read(64)
    except OSError as error:
        raise BadElf(f"cannot be read ({error.strerror})") from error
    if not header.startswith(_MAGIC):
        raise BadElf("is not an ELF file" if header else "is empty")
    if len(header) < 64:
        raise BadElf("is cut short or damaged")
    return header
