"""All that can be told of one compiled file without loading it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from moedoctor import store
from moedoctor.probes.binaries.loader import Library, Loader
from moedoctor.system.cache import CacheEntry
from moedoctor.system.elf import BadElf, demangle
from moedoctor.system.fatbin import GpuCode, read_gpu_code

TORCH_LIBRARY = re.compile(r"lib(c10|torch)(_cpu|_cuda(_c\w+)?|_python|_hip)?\.so")

_TORCH_SYMBOL = re.compile(r"_Z(T[VIS]|T[hv][n0-9_]+)?N[KRO]*(3c10|4c10d|2at|5torch|6caffe2)|aoti_torch_|torch_|THP")
_NCCL_SYMBOL = re.compile(r"p?nccl[A-Z]")
_CACHE_FORMAT = 1
_ABI_TAG = "B5cxx11"
_OLD_STRING = re.compile(r"std::(string\b|basic_string<|list<|basic_[io]?stringstream<)")
# From CUDA 11 on, the SONAMEs of these begin with the toolkit's major version. A wheel's own copy has a hash too.
_CUDA_SONAME = re.compile(r"lib(?:cudart|nvrtc|cublas|cublasLt)(?:[-.][0-9a-f]{8})?\.so\.([0-9]+)")


@dataclass(frozen=True)
class Undefined:
    symbol: str
    readable: str
    cxx11_abi: bool | None = None
    """The string ABI that the symbol gives away, if any."""


@dataclass(frozen=True)
class Binary:
    path: Path
    problem: str | None = None
    """Why it cannot be read, as words that follow its name."""
    readable: bool = True
    processor: str | None = None
    is_extension: bool = False
    """Whether Python can import it, as opposed to a plain library."""
    libraries: tuple[Library, ...] = ()
    undefined_torch: tuple[Undefined, ...] = ()
    undefined_nccl: tuple[str, ...] = ()
    undefined_other: tuple[str, ...] = ()
    """Of an extension that was not imported: what else it uses that nothing in the process or its package defines."""
    gpu_code: tuple[GpuCode, ...] = ()
    loads_nvrtc_ptx: bool = False
    """It asks NVRTC for PTX and never for native code, so the driver must know that PTX."""

    @property
    def links_torch(self) -> bool:
        return any(TORCH_LIBRARY.fullmatch(library.name) for library in self.libraries)

    @property
    def cuda_libraries(self) -> tuple[tuple[int, str], ...]:
        """The CUDA libraries that the file links directly, as pairs of CUDA major version and SONAME."""
        own = (library.name for library in self.libraries if library.needed_by == self.path)
        return tuple((major, name) for name in own if (major := cuda_major(name)))


def cuda_major(soname: str) -> int | None:
    match = _CUDA_SONAME.match(soname)
    return int(match[1]) if match else None


def inspect_binary(path: Path, loader: Loader) -> Binary:
    """Describe a shared library as it would load into the process that `loader` stands for. Never raises BadElf."""
    try:
        elf, libraries = loader.read(path), loader.resolve(path)
        # Reading the symbols of torch takes longer than all the rest, so what they show is kept.
        inputs = [path, *(each.path for each in (*libraries, *loader.loaded.values()) if each.path)]
        entry = CacheEntry(store.home(), ["binary", _CACHE_FORMAT, inputs, [each.name for each in libraries]])
        if not (found := entry.get()):
            found = json.dumps(_read_contents(path, libraries, loader)).encode(), []
            entry.put(found[0], inputs)
        is_extension, of_torch, of_nccl, codes, loads_nvrtc_ptx = json.loads(found[0])
        return Binary(
            path=path,
            processor=elf.processor,
            is_extension=is_extension,
            libraries=libraries,
            undefined_torch=tuple(Undefined(*each) for each in of_torch),
            undefined_nccl=tuple(of_nccl),
            gpu_code=tuple(GpuCode(kind, sm, suffix, isa and tuple(isa)) for kind, sm, suffix, isa in codes),
            loads_nvrtc_ptx=loads_nvrtc_ptx,
        )
    except BadElf as error:
        return Binary(path, problem=str(error), readable=os.access(path, os.R_OK) or not os.path.exists(path))


def _read_contents(path: Path, libraries: Sequence[Library], loader: Loader) -> list[object]:
    symbols = loader.symbols(path)
    # With a library missing, its symbols are too, and say nothing more.
    whole = all(library.path and not library.problem for library in libraries if _may_define(library))
    wanted = symbols.undefined if whole else frozenset()
    has_nccl = any("nccl" in name for name in (*loader.loaded, *loader.read(path).needed))
    return [
        f"PyInit_{path.name.partition('.')[0]}" in symbols.defined,
        [*map(astuple, undefined_torch_symbols(wanted, loader, libraries))],
        loader.undefined(filter(_NCCL_SYMBOL.match, wanted), libraries) if has_nccl else (),
        [*map(astuple, read_gpu_code(path))],
        "nvrtcGetPTX" in symbols.undefined and "nvrtcGetCUBIN" not in symbols.undefined,
    ]


def undefined_torch_symbols(
    wanted: Iterable[str], loader: Loader, libraries: Sequence[Library] = ()
) -> tuple[Undefined, ...]:
    """Those of torch's symbols in `wanted` that the loaded torch lacks. Empty if no torch is loaded."""
    torch = [each for name, each in loader.loaded.items() if TORCH_LIBRARY.fullmatch(name)]
    missing = loader.undefined(filter(_TORCH_SYMBOL.match, wanted), [*torch, *libraries]) if torch else ()
    found = []
    for symbol in missing:
        readable = demangle(symbol)
        # A function that only returns a string differs between the ABIs by a tag alone, which follows its name.
        tagged = {symbol[:end] + _ABI_TAG + symbol[end:] for end in range(len(symbol))}
        is_old = len(loader.undefined(tagged, torch)) < len(tagged) or _OLD_STRING.search(readable)
        found.append(Undefined(symbol, readable, True if "cxx11" in symbol else False if is_old else None))
    return tuple(found)


def with_other_undefined(package: Sequence[Binary], loader: Loader) -> tuple[Binary, ...]:
    """Fill in `undefined_other` for the files of one package."""
    if loader.not_found or loader.undefined(["Py_IsInitialized"]):
        return tuple(package)
    # The package's code may load any of its other files first, for all to see.
    shared = [library for each in package for library in (Library("", each.path, each.path), *each.libraries)]

    def undefined(binary: Binary) -> tuple[str, ...]:
        if not (binary.is_extension and all(library.path and not library.problem for library in binary.libraries)):
            return ()
        wanted = loader.symbols(binary.path).undefined
        wanted -= {*binary.undefined_nccl, *filter(_TORCH_SYMBOL.match, wanted)}
        return tuple(map(demangle, loader.undefined(loader.undefined(wanted, binary.libraries), shared)))

    return tuple(replace(binary, undefined_other=undefined(binary)) for binary in package)


def _may_define(library: Library) -> bool:
    """Return whether this library could define symbols of torch or NCCL. CUDA's own libraries never do."""
    return not re.match(r"lib(cu|nv)", library.name)
