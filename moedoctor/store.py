"""Where builds of moecore's kernels are kept, and how one is found. Imports nothing heavy and writes nothing.

A build is a folder `builds/KEY` that holds the library and its manifest. The library also ends in a seal, which
says what it was built for and carries a checksum, so that a copy made without the manifest can be verified too.
A platform wheel of moecore carries one more build, in `moecore/prebuilt`.
"""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import platform
import struct
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

LIBRARY_NAME = "libmoecore.so"
MANIFEST_NAME = "manifest.json"
PREBUILT_FOLDER = "moecore/prebuilt"
SCHEMA = 1
OLDEST_CAPABILITY = (8, 0)

_INSTALLED_IN = Path(__file__).resolve().parent.parent
_SOURCE_SUFFIXES = (".cu", ".cuh", ".h")
_SEAL_MAGIC = b"moecore seal"
_SEAL_FOOTER = struct.Struct(f"<I32s{len(_SEAL_MAGIC)}s")  # length of the JSON before it, SHA-256, magic


class BuildUnavailable(RuntimeError):
    """No library can be loaded. `command` is the cure, or None where no build can help."""

    def __init__(self, reason: str, command: str | None, finding_id: str) -> None:
        super().__init__(reason, command, finding_id)
        self.reason = reason
        self.command = command
        self.finding_id = finding_id

    def __str__(self) -> str:
        return f"{self.reason}. Run: {self.command}" if self.command else self.reason


@dataclass(frozen=True)
class Target:
    """What a library was built from and for. Every arch is there as native code and as PTX."""

    source_hash: str
    archs: tuple[str, ...]
    processor: str
    glibc: str  # the oldest that can load it
    cuda: str | None = None  # the toolkit's version; the first manifests of format 1 lack it

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Target:
        """Read a manifest or a seal; raise ValueError if it is neither."""
        try:
            if record["schema"] != SCHEMA:
                raise ValueError(f"its format is {record['schema']!r}, and this release reads format {SCHEMA}")
            archs, cuda = tuple(record["archs"]), record.get("cuda")
            target = cls(str(record["source_hash"]), archs, str(record["processor"]), record["glibc"], cuda)
            _version(target.glibc)
            _version(cuda or "0")
            min(map(arch_capability, target.archs))
        except KeyError as error:
            raise ValueError(f"it has no {error} entry") from error
        except (TypeError, AttributeError) as error:
            raise ValueError("an entry has the wrong type") from error
        return target

    def as_record(self) -> dict[str, Any]:
        known = {name: value for name, value in asdict(self).items() if value is not None}
        return {"schema": SCHEMA, **known, "archs": list(self.archs)}


@dataclass(frozen=True)
class Build:
    library: Path
    sha256: str
    target: Target

    @property
    def archs(self) -> tuple[str, ...]:
        return self.target.archs


def home() -> Path:
    if named := os.environ.get("MOECORE_HOME"):
        return Path(named).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("moecore")


def source_dir() -> Path:
    """The kernels' sources, in an installed moecore, in a moedoctor that was installed alone, or in a checkout."""
    installed = (_INSTALLED_IN / package / "csrc" for package in ("moecore", "moedoctor"))
    return next(filter(Path.is_dir, installed), _INSTALLED_IN / "csrc")


def read_sources(folder: Path) -> dict[str, bytes]:
    """Every source and header by relative path, without the hidden files that editors leave."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.suffix in _SOURCE_SUFFIXES)
    names = sorted(path.as_posix() for path in paths if not any(part.startswith(".") for part in path.parts))
    return {name: (folder / name).read_bytes() for name in names}


def hash_sources(sources: Mapping[str, bytes]) -> str:
    listing = {name: hashlib.sha256(content).hexdigest() for name, content in sources.items()}
    return hashlib.sha256(json.dumps(listing, sort_keys=True).encode()).hexdigest()


def arch_name(capability: tuple[int, int]) -> str:
    return f"sm_{capability[0]}{capability[1]}"


def arch_capability(arch: str) -> tuple[int, int]:
    return divmod(int(arch.removeprefix("sm_")), 10)


def is_native(archs: Iterable[str], capability: tuple[int, int]) -> bool:
    return any((capability[0], 0) <= arch_capability(arch) <= capability for arch in archs)


def glibc_shortfall(needed: str) -> str | None:
    present = platform.libc_ver()[1]
    if present and _version(present) >= _version(needed):
        return None
    return f"needs glibc {needed}, and this machine has {present or 'none'}"


def seal(image: bytes, target: Target) -> bytes:
    """Append the seal to a linked library. The loader ignores what follows an ELF file's last section."""
    record = json.dumps(target.as_record(), sort_keys=True).encode()
    return image + record + _SEAL_FOOTER.pack(len(record), hashlib.sha256(image + record).digest(), _SEAL_MAGIC)


def verify(library: Path) -> Build:
    """Check a library against its seal, without loading it: loading a truncated one kills the process."""

    def damaged(how: str) -> BuildUnavailable:
        return BuildUnavailable(f"{library} {how}", "moedoctor build", "build.damaged")

    if not os.path.isfile(library):
        raise BuildUnavailable(f"{library} is missing or is not a file", "moedoctor build", "extension.not-built")
    try:
        content = library.read_bytes()
    except OSError as error:
        raise BuildUnavailable(f"{library} cannot be read: {error.strerror}", None, "fs.permission") from error
    if len(content) < _SEAL_FOOTER.size or not content.endswith(_SEAL_MAGIC):
        raise damaged(f"is truncated, altered, or not made by moedoctor build ({len(content)} bytes, and no seal)")
    body = memoryview(content)[: -_SEAL_FOOTER.size]
    record_size, digest, _ = _SEAL_FOOTER.unpack_from(content, len(body))
    if hashlib.sha256(body).digest() != digest:
        raise damaged("is corrupt: its content does not match its checksum")
    try:
        target = Target.from_record(json.loads(bytes(body[-record_size:])))
    except ValueError as error:
        raise damaged(f"has a seal that cannot be read: {error}") from error
    return Build(library, hashlib.sha256(content).hexdigest(), target)


def driver_cuda() -> str | None:
    """The newest CUDA version that the driver supports, or None without a driver. This does not initialise CUDA."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return None if failed or not version.value else f"{version.value // 1000}.{version.value % 1000 // 10}"


def find(capability: tuple[int, int] | None, driver: Callable[[], str | None] = driver_cuda) -> Build:
    """Return the verified library for a GPU of this compute capability, or raise BuildUnavailable.

    $MOECORE_LIBRARY names one outright. Otherwise the store comes before the library that moecore's wheel carries.
    In the store, native code comes before PTX, and then the newest.

    Args:
        capability: None, for a machine without a GPU, accepts any architecture and any CUDA version.
        driver: tells the newest CUDA version that the driver supports, as in "12.4".
    """
    if sys.platform != "linux":
        raise BuildUnavailable(f"the kernels need Linux, and this is {sys.platform}", None, "platform.unsupported")
    if capability is not None and capability < OLDEST_CAPABILITY:
        reason = f"the kernels need {arch_name(OLDEST_CAPABILITY)} or later, and this GPU is {arch_name(capability)}"
        raise BuildUnavailable(reason, None, "arch.unsupported")
    wanted = Wanted(hash_sources(read_sources(source_dir())), capability, driver() if capability else None)
    named = os.environ.get("MOECORE_LIBRARY")
    try:
        return wanted.take(Path(named).expanduser().absolute()) if named else _stored_or_prebuilt(wanted)
    except BuildUnavailable as error:
        cure = "moedoctor build" + (f" --arch {arch_name(capability)}" if capability else "")
        cure += " --fetch-toolkit=if-needed" if error.finding_id == "driver.too-old" else ""
        reason = f"MOECORE_LIBRARY: {error.reason}" if named else error.reason
        cure = f"unset MOECORE_LIBRARY; {cure}" if named else cure
        raise BuildUnavailable(reason, error.command and cure, error.finding_id) from None


@dataclass(frozen=True)
class Wanted:
    """What a library must fit: the installed sources, the GPU and its driver."""

    source_hash: str
    capability: tuple[int, int] | None
    driver_cuda: str | None

    def take(self, library: Path) -> Build:
        build = verify(library)
        self.check(library, build.target)
        return build

    def check(self, library: Path, target: Target) -> None:
        """Raise BuildUnavailable, with the reason, unless a library for `target` fits."""

        def refuse(finding_id: str, why: str) -> NoReturn:
            raise BuildUnavailable(f"{library} {why}", "moedoctor build", finding_id)

        if target.source_hash != self.source_hash:
            hashes = f"{target.source_hash[:12]}, and the installed ones are {self.source_hash[:12]}"
            refuse("build.stale", f"is stale: it was built from sources {hashes}")
        if target.processor != platform.machine():
            refuse("loader.wrong-library", f"is for another processor: {target.processor}, not {platform.machine()}")
        if shortfall := glibc_shortfall(target.glibc):
            refuse("loader.glibc-too-old", shortfall)
        if self.capability is None:
            return
        gpu = arch_name(self.capability)
        if all(arch_capability(arch) > self.capability for arch in target.archs):
            refuse("arch.not-in-binary", f"is for another GPU: it holds {', '.join(target.archs)}, and this is {gpu}")
        if target.cuda and self.driver_cuda:
            built, supported = _version(target.cuda), _version(self.driver_cuda)
            limit = f"and the driver supports CUDA up to {self.driver_cuda}"
            # Native code runs on any driver of its major version. PTX needs one at least as new as the toolkit.
            if built[0] > supported[0]:
                refuse("driver.too-old", f"was built with CUDA {target.cuda}, {limit}")
            if built > supported and not is_native(target.archs, self.capability):
                refuse("driver.too-old", f"has only the PTX of CUDA {target.cuda} for {gpu}, {limit}")


def _stored_or_prebuilt(wanted: Wanted) -> Build:
    prebuilt = _INSTALLED_IN / PREBUILT_FOLDER / LIBRARY_NAME
    try:
        return _search(home(), wanted)
    except BuildUnavailable:
        if not prebuilt.exists():
            raise
    return wanted.take(prebuilt)


def _search(store: Path, wanted: Wanted) -> Build:
    fitting: list[tuple[Path, Target]] = []
    refusals: list[BuildUnavailable] = []
    for folder in _newest_first(store / "builds"):
        try:
            target = _stored_target(folder)
            wanted.check(folder / LIBRARY_NAME, target)
        except BuildUnavailable as error:
            refusals.append(error)
        else:
            fitting.append((folder / LIBRARY_NAME, target))

    # A damaged native build is reported, rather than silently replaced by slower PTX.
    native = [each for each in fitting if wanted.capability and is_native(each[1].archs, wanted.capability)]
    failures = []
    for library, target in native or fitting:
        try:
            build = verify(library)
        except BuildUnavailable as error:
            failures.append(error)
            continue
        if build.target == target:
            return build
        reason = f"{library} is not the library that its manifest describes"
        failures.append(BuildUnavailable(reason, "moedoctor build", "build.damaged"))

    # Stale builds pile up over the releases, so any other reason says more.
    refusals.sort(key=lambda refusal: refusal.finding_id == "build.stale")
    missing = f"the kernels are missing: there is no build in {store}"
    raise next(iter(failures + refusals), BuildUnavailable(missing, "moedoctor build", "extension.not-built"))


def _newest_first(builds: Path) -> list[Path]:
    try:
        with os.scandir(builds) as entries:
            folders = [entry for entry in entries if entry.is_dir()]
        return [Path(entry.path) for entry in sorted(folders, key=lambda entry: -entry.stat().st_mtime_ns)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise BuildUnavailable(f"{builds} cannot be read: {error.strerror}", None, "fs.permission") from error


def _stored_target(folder: Path) -> Target:
    try:
        return Target.from_record(json.loads((folder / MANIFEST_NAME).read_bytes()))
    except (OSError, ValueError):
        return verify(folder / LIBRARY_NAME).target


def _version(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split(".")[:2])
