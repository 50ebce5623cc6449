"""What earlier builds left behind: objects in a build folder, and torch's just-in-time caches with their locks."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from moedoctor.probes.binaries.binary import Undefined, cuda_major, undefined_torch_symbols
from moedoctor.probes.binaries.loader import Loader
from moedoctor.probes.machine.python import Python
from moedoctor.system.elf import BadElf, read_symbols
from moedoctor.system.fatbin import read_gpu_code
from moedoctor.system.files import matching, read_text, real
from moedoctor.system.trees import walk

_MOST_FILES = 200


@dataclass(frozen=True)
class OldBuild:
    folder: Path
    torch: Path | None = None
    nvcc: Path | None = None
    """These two are what its build.ninja names."""
    other_torch: bool = False
    cuda_major: int | None = None
    ptx_isa: tuple[int, int] | None = None
    undefined_torch: tuple[Undefined, ...] = ()
    older_than_torch: bool = False
    generated: tuple[Path, ...] = ()
    """Its objects and libraries, which are all that a fix may delete."""


@dataclass(frozen=True)
class JitCache:
    root: Path
    builds: tuple[OldBuild, ...] = ()
    locks: tuple[Path, ...] = ()
    """Those that no process on this machine has open."""


def jit_root(python: Python, env: Mapping[str, str] = os.environ) -> Path:
    if named := env.get("TORCH_EXTENSIONS_DIR"):
        return Path(named).absolute()
    root = Path(env.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch_extensions")
    torch = python.torch
    if not (torch and python.version) or (torch.version and torch.version.release < (1, 10)):
        return root
    accelerator = f"cu{torch.cuda.major}{torch.cuda.minor}" if torch.cuda else "cpu"
    stem = f"py{python.version.major}{python.version.minor}"
    # Only later releases add the interpreter's ABI flags.
    flagged = root / f"{stem}{python.abi_flags}_{accelerator}"
    return flagged if os.path.isdir(flagged) else root / f"{stem}_{accelerator}"


def probe_jit_cache(python: Python, loader: Loader, env: Mapping[str, str] = os.environ) -> JitCache:
    root = jit_root(python, env)
    locks = matching(root, "*/lock")
    held = set(_open_files()) if locks else set()
    builds = (inspect_build(folder, _jit_products(folder), python, loader) for folder in matching(root, "*"))
    return JitCache(root, tuple(filter(None, builds)), tuple(lock for lock in locks if str(real(lock)) not in held))


def _jit_products(folder: Path) -> list[Path]:
    """TORCH_EXTENSIONS_DIR may hold other things too. torch names a module after its folder, and builds with ninja."""
    if os.path.isfile(folder / "build.ninja"):
        return matching(folder, "*.so", "*.o")
    return [path for path in matching(folder, "*.so") if path.stem.partition("_v")[0] == folder.name.partition("_v")[0]]


def compiled_files(build: Path) -> list[Path]:
    """The objects and libraries that setuptools, or a ninja that ran in `build` itself, has left there."""
    found = matching(build, "*.o", "*.so") if os.path.isfile(build / "build.ninja") else []
    for pattern, suffix in (("temp.*", ".o"), ("lib.*", ".so")):
        folders = (folder for folder in matching(build, pattern) if not folder.is_symlink())
        found += (path for folder in folders for path in walk(folder) if path.suffix == suffix)
    return found


def inspect_build(folder: Path, products: Sequence[Path], python: Python, loader: Loader) -> OldBuild | None:
    """What the objects and libraries `products` in `folder` were made with. None if there are none."""
    generated = tuple(filter(os.path.isfile, products))
    if not (products := generated[:_MOST_FILES]):
        return None
    recipe = "\n".join(map(read_text, matching(folder, "build.ninja", "temp*/build.ninja")))
    torch = re.search(r"(?:-I|-isystem )'?(/(?:(?! -)[^'\n])*?/torch)/include\b", recipe)
    nvcc = re.search(r"(?m)^nvcc = (?:\S*ccache )?(/.+)$", recipe)
    defined: set[str] = set()
    wanted: set[str] = set()
    majors: list[int] = []
    isas = []
    for path in products:
        with contextlib.suppress(BadElf):  # A compiler that was killed leaves half a file, which is made again.
            symbols = read_symbols(path)
            defined |= symbols.defined
            wanted |= symbols.undefined
            majors += filter(None, map(cuda_major, loader.read(path).needed))
            isas += [code.ptx_isa for code in read_gpu_code(path) if code.ptx_isa]
    installed = python.torch.path / "version.py" if python.torch else None
    made = min(map(os.path.getmtime, products))
    return OldBuild(
        folder=folder,
        generated=generated,
        torch=real(torch[1]) if torch else None,
        nvcc=real(nvcc[1].strip()) if nvcc else None,
        other_torch=bool(torch and python.torch and real(torch[1]) != real(python.torch.path)),
        cuda_major=min(majors, default=None),
        ptx_isa=min(isas, default=None),
        undefined_torch=undefined_torch_symbols(wanted - defined, loader),
        older_than_torch=bool(installed and os.path.exists(installed) and made < os.path.getmtime(installed)),
    )


def _open_files() -> Iterator[str]:
    for link in matching("/proc", "[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            yield os.readlink(link)
