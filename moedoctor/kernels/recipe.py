"""The commands that turn sources into the library, and the folder in which they run.

No command names a path outside that folder: the sources are copied in, the toolkit is a link and the host compiler a
script. So the output cannot depend on where any of them lives, and nvcc, which hands its arguments to a shell, never
sees a user's path.
"""

from __future__ import annotations

import hashlib
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from moedoctor.store import LIBRARY_NAME
from moedoctor.toolchain.pair import Toolchain, tool_environment

SOURCE_FOLDER = "csrc"
TOOLKIT_LINK = "toolkit"

_HOST_COMPILER = "host/g++"
_HOPPER_FOLDER = "sm90/"
_COMPILE_FLAGS = ("-std=c++17", "-O3", f"-I{SOURCE_FOLDER}", "-Xcompiler=-fPIC,-fvisibility=hidden")

SUPPORT_FILES = {
    "exports.map": "{ global: moecore_*; local: *; };\n",
    # nvcc derives a file's internal names from its first external symbol or, failing one, from the clock and its pid.
    "anchor.h": "int MOECORE_ANCHOR = 0;\n",
    # conda's and Spack's gcc write their own location into whatever they link.
    "no-rpath.sh": """\
for word do
    shift
    if [ "$skip" ]; then skip=; elif [ "$word" = -rpath ]; then skip=1; else set -- "$@" "$word"; fi
done
exec "$@"
""",
}


@dataclass(frozen=True)
class Unit:
    source: str
    """Relative to the source folder."""
    command: tuple[str, ...]

    @property
    def object_file(self) -> str:
        return f"objects/{self.source}.o"

    @property
    def depfile(self) -> str:
        return f"{self.object_file}.d"


@dataclass(frozen=True)
class Recipe:
    toolchain: Toolchain
    archs: tuple[str, ...]
    sources: Mapping[str, bytes]
    units: tuple[Unit, ...]
    link: tuple[str, ...]


def plan(toolchain: Toolchain, archs: Sequence[str], sources: Mapping[str, bytes]) -> Recipe:
    hopper = "sm_90" in archs
    numbers = [arch.removeprefix("sm_") for arch in archs]
    portable_code = [f"-gencode=arch=compute_{n},code=[sm_{n},compute_{n}]" for n in numbers]
    flags = [*_COMPILE_FLAGS, *(["-DMOECORE_SM90=1"] if hopper else [])]
    if toolchain.include_dir:
        # Only between system headers does nvcc let pass the declarations in which a toolkit and a newer glibc differ.
        flags += ["-isystem", f"{TOOLKIT_LINK}/{toolchain.include_dir}"]
    units = []
    for name in sorted(name for name in sources if name.endswith(".cu")):
        if not name.startswith(_HOPPER_FOLDER):
            units.append(_unit(name, [*flags, *portable_code]))
        elif hopper:
            units.append(_unit(name, [*flags, "-gencode=arch=compute_90a,code=sm_90a"]))
    return Recipe(toolchain, tuple(archs), sources, tuple(units), _link_command(toolchain, units))


def _unit(name: str, flags: Sequence[str]) -> Unit:
    tag = hashlib.sha256(os.fsencode(name)).hexdigest()[:12]
    # Anonymous namespaces are named after the source's absolute path, unless the front ends are given another.
    stable_names = (
        *("-Xcudafe", f"--orig_src_path_name={tag}", "-Xcicc", f"--orig_src_path_name={tag}"),
        *("-include", "anchor.h", f"-DMOECORE_ANCHOR=anchor_{tag}"),
    )
    nvcc = (f"{TOOLKIT_LINK}/bin/nvcc", "-ccbin", _HOST_COMPILER)
    return Unit(name, (*nvcc, *flags, *stable_names, "-c", f"{SOURCE_FOLDER}/{name}"))


def _link_command(toolchain: Toolchain, units: Sequence[Unit]) -> tuple[str, ...]:
    command = [_HOST_COMPILER, "-shared", "-s", "-Wl,--version-script=exports.map,-z,defs,--build-id=none"]
    if toolchain.cxx_family == "gcc":
        command += ["-wrapper", "/bin/sh,no-rpath.sh"]
    if "libstdc++.a" in toolchain.parts:
        command += ["-static-libstdc++", "-static-libgcc"]
    if toolchain.runtime_dir:
        command.append(f"-L{TOOLKIT_LINK}/{toolchain.runtime_dir}")
    return (*command, *(unit.object_file for unit in units), "-lcudart_static", "-lrt", "-lpthread", "-ldl")


def lay_out(recipe: Recipe, folder: Path) -> None:
    """Fill an empty folder with all that the commands read."""
    files = {f"{SOURCE_FOLDER}/{name}": content for name, content in recipe.sources.items()}
    files |= {name: text.encode() for name, text in SUPPORT_FILES.items()}
    # nvcc puts its own folders first on PATH, where conda keeps another assembler.
    path, cxx = shlex.quote(tool_environment()["PATH"]), shlex.quote(str(recipe.toolchain.cxx))
    files[_HOST_COMPILER] = os.fsencode(f'#!/bin/sh\nPATH={path} exec {cxx} "$@"\n')
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / _HOST_COMPILER).chmod(0o755)
    (folder / TOOLKIT_LINK).symlink_to(recipe.toolchain.root)
    for unit in recipe.units:
        (folder / unit.object_file).parent.mkdir(parents=True, exist_ok=True)


def ninja_file(recipe: Recipe, to_compile: Collection[Unit]) -> str:
    """The other units' objects are in place already. An output gets its name only once it is whole."""
    lines = ["rule run", "  command = $words -o $out.part && mv $out.part $out", "  description = $label"]

    def add_step(output: str, inputs: Sequence[str], words: Sequence[str], label: str) -> None:
        lines.append(f"build {_escape(output)}: run {' '.join(map(_escape, inputs))}")
        lines.append(f"  words = {shlex.join(words).replace('$', '$$')}")
        lines.append(f"  label = {_escape(label)}")

    # ninja starts steps in the file's order, and the last to finish should be a short one.
    for unit in sorted(to_compile, key=lambda unit: ("gemm" not in Path(unit.source).name, unit.source)):
        add_step(unit.object_file, (), (*unit.command, "-MD", "-MT", "object", "-MF", unit.depfile), unit.source)
    add_step(LIBRARY_NAME, [unit.object_file for unit in recipe.units], recipe.link, LIBRARY_NAME)
    return "\n".join(lines) + "\n"


def _escape(text: str) -> str:
    return text.replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
