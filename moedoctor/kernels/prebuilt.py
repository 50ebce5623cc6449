"""`moedoctor build --wheel`: a wheel of the installed moecore with its kernels inside."""

from __future__ import annotations

import re
import tempfile
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from packaging.version import Version

import moedoctor
from moedoctor import store
from moedoctor.actions import ByHand
from moedoctor.findings import Finding, Fix
from moedoctor.kernels.build import Request, Result, build_kernels
from moedoctor.kernels.manifest import Manifest
from moedoctor.probes.machine.driver import Driver
from moedoctor.system.elf import read_elf
from moedoctor.system.progress import Reporter
from moedoctor.system.wheels import pack_wheel
from moedoctor.toolchain.failure import FETCH_FIX

ARCHS = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")
OLDEST_GLIBC = "2.28"
OLDEST_DRIVER = Driver(version="525", cuda=Version("12.0"))
LARGEST_WHEEL = 100_000_000

_PACKAGES = Path(moedoctor.__file__).parent.parent
_PART_OF_GLIBC = re.compile(r"(lib(c|m|dl|rt|pthread)|ld-linux.*)\.so\.[0-9]")
_NOTICE = """\
This software contains source code provided by NVIDIA Corporation.

{library} is statically linked with the CUDA runtime library
(libcudart_static.a) of NVIDIA's CUDA Toolkit {cuda}.

Copyright (c) NVIDIA Corporation and its affiliates. All rights reserved.

That part is not under the terms of the rest of this package. It is distributed
under the License Agreement for NVIDIA Software Development Kits and its CUDA
Toolkit Supplement, https://docs.nvidia.com/cuda/eula/, and may be used only as
a part of this package and as that agreement allows.
"""


def build_wheel(request: Request, folder: Path, reporter: Reporter) -> Result:
    """Build the kernels for the oldest machine that the wheel serves, not for this one, and pack them in `folder`."""
    try:
        installed = metadata.distribution("moecore")
    except metadata.PackageNotFoundError:
        summary = "The wheel is made from the installed moecore, and moedoctor is installed without it"
        fix = Fix("Run `make wheel` in a clone of moecore.")
        return Result((Finding("python.dependency-missing", "error", summary, fixes=(fix,)),))
    folder.mkdir(parents=True, exist_ok=True)
    reporter.note("for", f"driver {OLDEST_DRIVER.version} and glibc {OLDEST_GLIBC}, or later")
    result = build_kernels(replace(request, archs=request.archs or ARCHS, glibc=OLDEST_GLIBC), reporter, OLDEST_DRIVER)
    if not result.build:
        fetch = Fix(FETCH_FIX.summary, ByHand.run("moedoctor", "build", "--wheel", folder, "--fetch-toolkit"))
        fixed = (
            replace(each, fixes=tuple(fetch if fix == FETCH_FIX else fix for fix in each.fixes))
            for each in result.findings
        )
        return Result(tuple(fixed))
    if fault := _not_portable(result.build):
        return Result((fault,))
    with tempfile.TemporaryDirectory(prefix="moedoctor-") as scratch:
        _lay_out(Path(scratch), installed, request.source_dir, result.build)
        wheel = pack_wheel(Path(scratch), folder.absolute())
    if (size := wheel.stat().st_size) > LARGEST_WHEEL:
        summary = f"The wheel has {size / 1e6:.0f} MB, and package indexes usually take up to 100"
        too_large = Finding("fs.no-space", "warning", summary, fixes=(Fix("Name fewer architectures with --arch."),))
        result = replace(result, findings=(*result.findings, too_large))
    # The toolkits that were passed over are too new or too old only for the machines that the wheel is for.
    findings = tuple(each for each in result.findings if each.id not in ("driver.too-old", "arch.unsupported"))
    return replace(result, findings=findings, cached=False, wheel=wheel)


def _not_portable(build: store.Build) -> Finding | None:
    fixes = (Fix("Add --fetch-toolkit, in place of --cuda-home and --cxx, for a toolchain that suits."),)
    if Version(build.target.cuda or "0").major > 12:
        summary = f"Driver {OLDEST_DRIVER.version} cannot run a library that is built with CUDA {build.target.cuda}"
        return Finding("driver.too-old", "error", summary, fixes=fixes)
    if Version(build.target.glibc) > Version(OLDEST_GLIBC):
        summary = f"The library needs glibc {build.target.glibc}, and a wheel may need only {OLDEST_GLIBC}"
        return Finding("loader.glibc-too-old", "error", summary, fixes=fixes)
    if others := [name for name in read_elf(build.library).needed if not _PART_OF_GLIBC.fullmatch(name)]:
        summary = f"The library needs {', '.join(others)}, which other machines may lack"
        return Finding("loader.library-missing", "error", summary, fixes=fixes)
    return None


def _lay_out(tree: Path, installed: metadata.Distribution, sources: Path, build: store.Build) -> None:
    files = {f"moecore/csrc/{name}": content for name, content in store.read_sources(sources).items()}
    for package in ("moecore", "moedoctor"):
        paths = (path for path in (_PACKAGES / package).rglob("*") if path.suffix in (".py", ".pyi", ".typed"))
        files |= {path.relative_to(_PACKAGES).as_posix(): path.read_bytes() for path in paths}

    manifest = Manifest.read(build.library.with_name(store.MANIFEST_NAME))
    # The builder's paths mean nothing elsewhere, and may name the builder.
    manifest = replace(manifest, toolchain={**manifest.toolchain, "cuda_home": "", "cxx": ""})
    library = f"{store.PREBUILT_FOLDER}/{store.LIBRARY_NAME}"
    files |= {library: build.library.read_bytes(), f"{store.PREBUILT_FOLDER}/{store.MANIFEST_NAME}": manifest.to_json()}

    tag = f"py3-none-manylinux_{OLDEST_GLIBC.replace('.', '_')}_{build.target.processor}"
    about = {name: installed.read_text(name) or "" for name in ("METADATA", "entry_points.txt")}
    about["WHEEL"] = f"Wheel-Version: 1.0\nGenerator: moedoctor\nRoot-Is-Purelib: false\nTag: {tag}\n"
    about["licenses/NVIDIA-NOTICE.txt"] = _NOTICE.format(library=library, cuda=build.target.cuda)
    files |= {f"moecore-{installed.version}.dist-info/{name}": text.encode() for name, text in about.items()}
    for name, content in files.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_bytes(content)
