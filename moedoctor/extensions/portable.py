"""Turn a wheel that was built here into one that works in any environment with the same torch."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from packaging.version import Version

from moedoctor.actions import Install, Installer
from moedoctor.extensions.plan import Plan
from moedoctor.extensions.wheel import MANIFEST_NAME, Wheel
from moedoctor.findings import Finding, Fix
from moedoctor.probes.binaries.loader import Library, Loader
from moedoctor.probes.machine.python import Torch
from moedoctor.system import process
from moedoctor.system.elf import BadElf, read_elf
from moedoctor.system.files import real
from moedoctor.system.wheels import pack_wheel
from moedoctor.toolchain.failure import BuildFailed

# Every machine has its own of these, and a second copy in one process does harm.
_NEVER_BUNDLED = re.compile(
    r"(lib(c|m|dl|rt|pthread|util|stdc\+\+|gcc_s|gomp|cuda|nvidia-ml)|libpython.*|ld-linux.*)\.so"
)


def local_version(torch: Torch) -> str:
    """Name what a module is bound to, as in "torch2.14.1.cu130.cxx11abi1"."""
    cuda = f"cu{torch.cuda.major}{torch.cuda.minor}" if torch.cuda else "cpu"
    abi = "" if torch.cxx11_abi is None else f".cxx11abi{torch.cxx11_abi:d}"
    return f"torch{torch.version.public if torch.version else ''}.{cuda}{abi}"


def make_portable(wheel: Wheel, plan: Plan, loader: Loader, manifest: Mapping[str, object], folder: Path) -> Path:
    """Change the unpacked files, and pack them into a wheel in `folder`. Raises BuildFailed."""
    bundle = wheel.unpacked / f"{wheel.name.replace('-', '_')}.libs"
    needs: dict[Path, Sequence[Library]] = {}
    for name in wheel.files:
        try:
            needs[wheel.unpacked / name] = (
                loader.resolve(wheel.unpacked / name) if _is_elf(wheel.unpacked / name) else ()
            )
        except BadElf:
            continue
    for library in [each for libraries in needs.values() for each in libraries if _is_foreign(each, wheel, plan)]:
        if library.path and not (bundle / library.name).exists():
            bundle.mkdir(exist_ok=True)
            needs[Path(shutil.copyfile(library.path, bundle / library.name))] = loader.resolve(library.path)
    for path, libraries in needs.items():
        if libraries:
            _set_run_path(path, libraries, wheel, plan, bundle)

    old = Version(wheel.version)
    version = Version(f"{old.public}+{'.'.join(filter(None, [old.local, local_version(plan.torch)]))}")
    head, gap, description = (wheel.about / "METADATA").read_text(encoding="utf-8").partition("\n\n")
    head = re.sub(r"(?mi)^Requires-Dist: *torch(?![\w.-]).*\n?", "", head).rstrip("\n")
    pin = f"\nRequires-Dist: torch=={plan.torch.version.public}" if plan.torch.version else ""
    head = re.sub(r"(?m)^Version:.*", f"Version: {version}{pin}", head, count=1)
    (wheel.about / "METADATA").write_text(f"{head}{gap or chr(10)}{description}", encoding="utf-8")
    (wheel.about / MANIFEST_NAME).write_text(json.dumps({**manifest, "version": str(version)}, indent=2) + "\n")
    stem = f"{wheel.about.stem.partition('-')[0]}-{version}"
    for each in (wheel.about, *wheel.unpacked.glob("*.data")):
        each.rename(wheel.unpacked / f"{stem}{each.suffix}")
    return pack_wheel(wheel.unpacked, folder)


def _is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def _in_site(path: Path, plan: Plan) -> Path | None:
    """Where a file of an installed package lies, relative to site-packages."""
    sites = [real(plan.torch.path).parent, *(each for each in plan.python.sys_path if each.name.endswith("-packages"))]
    pairs = ((each, site) for each in (path, real(path)) for site in (plan.torch.path.parent, *sites))
    return next((each.relative_to(site) for each, site in pairs if each.is_relative_to(site)), None)


def _is_foreign(library: Library, wheel: Wheel, plan: Plan) -> bool:
    """Whether only this machine's toolkit or variables provide it, and not torch, a package or the system."""
    if not library.path or library.loaded_before or _NEVER_BUNDLED.match(library.name) or _in_site(library.path, plan):
        return False
    toolkit = plan.toolkit.lib_dirs if plan.toolkit and plan.toolkit.layout != "debian" else ()
    is_systems = library.found_by in ("ld.so.cache", "a default folder")
    is_toolkits = real(library.path.parent) in map(real, toolkit)
    return not library.path.is_relative_to(wheel.unpacked) and (is_toolkits or not is_systems)


def _set_run_path(path: Path, libraries: Sequence[Library], wheel: Wheel, plan: Plan, bundle: Path) -> None:
    elf = read_elf(path)
    installed_at = re.sub(r"^[^/]+\.data/(plat|pure)lib/", "", path.relative_to(wheel.unpacked).as_posix())
    own = {each.name: each.relative_to(wheel.unpacked) for each in (*wheel.libraries, *bundle.glob("*"))}
    old = [*elf.rpath, *elf.runpath]
    entries = [entry for entry in old if entry.startswith(("$ORIGIN", "${ORIGIN}"))]
    for library in (each for each in libraries if each.name in elf.needed):
        if place := own.get(library.name) or (library.path and _in_site(library.path, plan)):
            way = os.path.relpath(f"/{place.parent}", f"/{os.path.dirname(installed_at)}")
            entries.append("$ORIGIN" if way == "." else f"$ORIGIN/{way}")
    if (entries := [*dict.fromkeys(entries)]) == old:
        return
    folders = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if not (patchelf := shutil.which("patchelf", path=folders)):
        fix = Fix("Install it beside moedoctor.", Install(Installer(sys.executable), ("patchelf",)))
        raise BuildFailed(Finding("python.dependency-missing", "error", "patchelf is not installed", fixes=(fix,)))
    change = ["--set-rpath", ":".join(entries)] if entries else ["--remove-rpath"]
    if not (outcome := process.run([patchelf, *change, path], timeout=600)).ok:
        summary = f"The run-time path of {path.name} could not be changed"
        raise BuildFailed(Finding("install.failed", "error", summary, (outcome.describe(),)))
