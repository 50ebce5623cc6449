"""Every installed package, from its metadata: which of them link torch or CUDA, and which requirements are not met."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from moedoctor import store
from moedoctor.probes.machine.python import Python
from moedoctor.system.cache import CacheEntry, file_stamp
from moedoctor.system.elf import NEEDED, BadElf, open_image
from moedoctor.system.files import matching, read_text

GPU_LIBRARY = re.compile(r"lib(c10|torch|cuda|cublas|cudnn|cufft|curand|cusolver|cusparse|nccl|nvrtc)")

# torch has rules of its own, and the others are the libraries that come with it.
_TORCH_AND_ITS_PARTS = ("torch", "functorch", "torchgen", "triton", "nvidia", "cuda", "cusparselt")


@dataclass(frozen=True)
class Unmet:
    """A package's declared requirement that the environment does not meet."""

    owner: str
    owner_version: str
    name: str
    specifier: str
    installed: str | None
    is_optional: bool = False
    """Whether only one of the owner's extras asks for it."""


@dataclass(frozen=True)
class Inventory:
    versions: Mapping[str, str] = field(default_factory=dict)
    """By canonical name."""
    providers: Mapping[str, str] = field(default_factory=dict)
    """For each name that can be imported, the package that has it."""
    compiled: tuple[str, ...] = ()
    """The names to import of the packages that link torch or CUDA, or may: an editable install lists no files."""
    unmet: tuple[Unmet, ...] = ()


def take_inventory(python: Python) -> Inventory:
    """Read all installed packages. One is read again only when its metadata or a compiled file has changed."""
    entry = CacheEntry(store.home(), ["inventory", python.sys_path])
    known = json.loads(found[0]) if (found := entry.get()) else {}
    records: dict[str, Any] = {}
    for folder in _metadata_folders(python):
        old = known.get(str(folder))
        is_fresh = old and all(file_stamp(path) == stamp for path, stamp in old["stamps"].items())
        records[str(folder)] = old if is_fresh else _read_package(folder)
    if records != known:
        entry.put(json.dumps(records).encode(), ())
    # Of two copies, the first on the import path counts.
    packages = {each["name"]: each for each in reversed(records.values()) if each["name"]}
    versions = {name: each["version"] for name, each in sorted(packages.items())}
    if python.torch and python.torch.version:
        versions["torch"] = str(python.torch.version)
    return Inventory(
        versions,
        {module: name for name, each in packages.items() for module in each["modules"]},
        tuple(sorted({module for each in packages.values() for module in each["compiled"]})),
        tuple(_unmet(packages, versions, python)),
    )


def installed_versions(python: Python) -> dict[str, str]:
    """Return each package's version by its canonical name. This is quick, as it opens no file."""
    names = (folder.stem.split("-") for folder in reversed(_metadata_folders(python)))
    return {canonicalize_name(parts[0]): parts[1] for parts in names if parts[1:]}


def _metadata_folders(python: Python) -> list[Path]:
    return [path for site in python.sys_path for path in matching(site, "*.dist-info", "*.egg-info", "EGG-INFO")]


def _read_package(folder: Path) -> dict[str, Any]:
    header = (read_text(folder / "METADATA", 1 << 17) or read_text(folder / "PKG-INFO", 1 << 17)).partition("\n\n")[0]
    fields = dict(reversed(re.findall(r"(?m)^(Name|Version): *(\S+)", header)))
    record, declared = read_text(folder / "RECORD", limit=1 << 24), read_text(folder / "top_level.txt").split()
    # A pattern that begins with a line break is searched for far faster than one that begins with ^.
    packages = re.findall(r"\n(\w+)/__init__\.py,", f"\n{record}")
    modules = {*packages, *declared, *re.findall(r"\n(\w+)\.(?:py|[^/,]*so),", f"\n{record}")}
    libraries = [line.partition(",")[0] for line in record.splitlines() if ".so," in line]
    if not record or '"editable": true' in read_text(folder / "direct_url.json"):
        compiled = set(declared)
    else:
        compiled = set()
        for name in libraries:
            top = name.partition("/")[0] if "/" in name else packages[0] if packages else name.partition(".")[0]
            if top.isidentifier() and top not in (*compiled, *_TORCH_AND_ITS_PARTS) and _uses_gpu(folder.parent / name):
                compiled.add(top)
    inputs = [folder, folder / "METADATA", folder / "RECORD", *(folder.parent / name for name in libraries)]
    return {
        "name": canonicalize_name(fields.get("Name", "")),
        "version": fields.get("Version", ""),
        "requires": re.findall(r"(?m)^Requires-Dist: *(.+)", header),
        "modules": sorted(modules),
        "compiled": sorted(each for each in compiled if each.isidentifier() and each not in _TORCH_AND_ITS_PARTS),
        "stamps": {str(path): file_stamp(path) for path in inputs},
    }


def _uses_gpu(library: Path) -> bool:
    try:
        with open_image(library) as image:
            return any(map(GPU_LIBRARY.match, image.dynamic(NEEDED))) or bool(image.named(".nv_fatbin"))
    except BadElf:
        return False


def _unmet(packages: Mapping[str, Any], versions: Mapping[str, str], python: Python) -> Iterator[Unmet]:
    full = str(python.version)
    environment = {"python_full_version": full, "python_version": full.rpartition(".")[0]}
    for owner, package in packages.items():
        for line in package["requires"]:
            # Parsing is slow, and most lines belong to extras that are not installed, or name no version.
            name = canonicalize_name(re.split(r"[^\w.-]", line, maxsplit=1)[0])
            extras: Sequence[str] = re.findall(r"""extra *== *["']([^"']*)""", line)
            names_a_version = re.search("[<>=]", line.partition(";")[0])
            if (name in versions and not names_a_version) or (name not in versions and extras):
                continue
            with contextlib.suppress(ValueError):
                # A local label such as +cu121 is judged from the files.
                requirement, installed = Requirement(re.sub(r"(?<=\d)\+[\w.]+", "", line)), versions.get(name)
                if installed and requirement.specifier.contains(_final(installed), prereleases=True):
                    continue
                if not requirement.marker or requirement.marker.evaluate({**environment, "extra": [*extras, ""][0]}):
                    yield Unmet(owner, package["version"], name, str(requirement.specifier), installed, bool(extras))


def _final(version: str) -> str:
    """Return the release that a vendor's build from source stands in for, such as 2.9.0 for 2.9.0a0+145a3a7."""
    return re.sub(r"a0\+.*", "", version)
