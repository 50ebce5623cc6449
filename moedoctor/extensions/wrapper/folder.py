"""Lay out the wrapper's programs, and make the variables with which a build finds them in place of the real ones."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

import moedoctor
from moedoctor.extensions.keys import extensions_folder, short_hash
from moedoctor.extensions.links import publish_links
from moedoctor.extensions.plan import Plan
from moedoctor.extensions.wrapper.records import SETTINGS_VARIABLE
from moedoctor.system.files import matching
from moedoctor.toolchain.ninja import ninja_program

_CACHES = ("ccache", "sccache")
_LAUNCHER_VARIABLES = tuple(f"CMAKE_{language}_COMPILER_LAUNCHER" for language in ("C", "CXX", "CUDA"))


def wrapped(plan: Plan, env: Mapping[str, str]) -> tuple[Path, dict[str, str]]:
    """Return the folder of the wrapper's programs, and `env` with them in it.

    The folder is the `bin` of one more CUDA_HOME of links. It stays in the store, since a module may remember it, and
    outside a build its programs only start the real ones.
    """
    cxx, cc = Path(env["CXX"]), Path(env["CC"])
    programs = dict.fromkeys(("cc", "gcc", cc.name), ("host", cc))
    programs |= dict.fromkeys(("c++", "g++", cxx.name), ("host", cxx))
    if plan.compiler and plan.compiler.family != "gcc":
        del programs["gcc"], programs["g++"]
        programs |= {cc.name: ("host", cc), cxx.name: ("host", cxx)}
    programs["ninja"] = ("ninja", Path(ninja_program()))
    links = {}
    if home := plan.cuda_home:
        programs["nvcc"] = ("nvcc", home / "bin/nvcc")
        links = {str(path.relative_to(home)): path for path in matching(home, "*", "bin/*") if path != home / "bin"}
    scripts = {name: _script(role, program) for name, (role, program) in programs.items()}
    scripts |= {name: _cache_script(path) for name in _CACHES if (path := shutil.which(name))}
    links = {name: path for name, path in links.items() if name.removeprefix("bin/") not in scripts}

    def add_scripts(draft: Path) -> None:
        (draft / "bin").mkdir(exist_ok=True)
        for name, text in scripts.items():
            (draft / "bin" / name).write_bytes(os.fsencode(text))
            (draft / "bin" / name).chmod(0o755)

    root = publish_links(extensions_folder() / "cuda" / f"wrapped-{short_hash(links, scripts)}", links, add_scripts)
    folder = root / "bin"
    own = {"CC": folder / cc.name, "CXX": folder / cxx.name, "NINJA": folder / "ninja"}
    own["CMAKE_MAKE_PROGRAM"] = folder / "ninja"
    if home:
        own |= {"CUDACXX": folder / "nvcc", **dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT"), root)}
    variables = {name: value for name, value in env.items() if name not in _LAUNCHER_VARIABLES}
    variables |= {name: str(path) for name, path in own.items()}
    # A build script that starts `python` means the one that it builds for.
    search = [str(folder), env["PATH"]]
    if shutil.which("python3", path=env["PATH"]) != str(plan.python.executable.with_name("python3")):
        search.insert(1, str(plan.python.executable.parent))
    return folder, variables | {"PATH": ":".join(search), "TORCH_NO_COMPILER_WRAPPER": "1"}


def compiler_cache(env: Mapping[str, str] = os.environ) -> str | None:
    """The ccache or sccache that the user's variables name or, as torch would take it, the one on PATH."""
    words = (word for name in ("CXX", "CC", "PYTORCH_NVCC", *_LAUNCHER_VARIABLES) for word in env.get(name, "").split())
    named = [word for word in words if Path(word).name in _CACHES]
    found = filter(None, map(shutil.which, named or (() if env.get("TORCH_NO_COMPILER_WRAPPER") else _CACHES)))
    return next(map(os.path.abspath, found), None)


def _script(role: str, program: Path) -> str:
    root = str(Path(moedoctor.__file__).parent.parent)
    code = f"import sys; sys.path.append({root!r}); from moedoctor.extensions.wrapper.command import main; main()"
    wrapper = shlex.join([sys.executable, "-ISc", code, role, str(program)])
    return f'#!/bin/sh\n[ "${SETTINGS_VARIABLE}" ] || exec {shlex.quote(str(program))} "$@"\nexec {wrapper} "$@"\n'


def _cache_script(cache: str) -> str:
    """A build may put a cache before the wrapper, where a hit would skip the repairs."""
    return f'#!/bin/sh\ncase "$1" in "${{0%/*}}"/*) exec "$@";; esac\nexec {shlex.quote(os.path.abspath(cache))} "$@"\n'
