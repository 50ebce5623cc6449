"""Compile, link and load a tiny extension with the tools, flags and variables that torch would use.

It includes none of torch's headers, which would take a minute.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from moedoctor import store
from moedoctor.findings import Finding
from moedoctor.probes.children import ask
from moedoctor.probes.machine.python import Python
from moedoctor.probes.machine.search_paths import cuda_dirs, split_flags
from moedoctor.probes.machine.torch_tools import ExtensionTools
from moedoctor.system.cache import CacheEntry
from moedoctor.system.elf import BadElf, read_symbols
from moedoctor.system.files import matching, real
from moedoctor.system.process import TRIAL_TIMEOUT, Outcome, run, threads

# nvcc has one front end for both passes, so only the host's reads the standard headers.
# <chrono> breaks gcc 10.3 and some clangs, which count as gcc 4. With a later gcc, C++20's would only double the time.
_KERNEL = """\
#ifndef __CUDA_ARCH__
#if __GNUC__ < 11 || __cplusplus < 202002L
#include <chrono>
#endif
#include <functional>
#endif
#include <cuda_fp16.h>
#if __CUDACC_VER_MAJOR__ >= 11
#include <cuda_bf16.h>
#endif

__global__ void widen(const __half* from, float* to) { *to = __half2float(*from); }

void launch() { widen<<<1, 1>>>(nullptr, nullptr); }
"""
# It needs the newest symbols of libstdc++ that real, optimised extensions do: gcc 13's for streams, 14's for noexcept.
_HOST = """\
#if __has_include(<Python.h>)
#include <Python.h>
#endif
#include <functional>
#ifndef TORCH_HAS_STREAMS
#include <iostream>
#endif
#include <stdexcept>
#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

extern "C" int trial()
#ifndef TORCH_HAS_TERMINATE
    noexcept
#endif
{
    std::function<void()> fail = [] { throw std::runtime_error(std::string("*")); };
    try { fail(); } catch (const std::exception& error) { return error.what()[0]; }
    return 0;
}
"""
# A torch from a newer gcc than its oldest system's defines these itself, and extensions link to torch first.
_MACRO_OF_SYMBOL = {"_ZSt21ios_base_library_initv": "TORCH_HAS_STREAMS", "__cxa_call_terminate": "TORCH_HAS_TERMINATE"}
_KEYED_VARIABLES = re.compile(r"CUDA|CUDNN|NVCC|CC|CXX|FLAGS|(?<!PYTHON)PATH|^LD|TORCH|CONDA|COMPILER|TMPDIR")
_KEPT_OUTPUT = 20_000
_COMPILER_CACHES = ("ccache", "sccache")


@dataclass(frozen=True)
class ExtensionTrial:
    standard: int
    with_cuda: bool
    commands: tuple[str, ...] = ()
    failed_step: str | None = None
    """"nvcc", "c++", "link" or "load"; None if all passed."""
    output: str = ""
    """Of the step that failed."""
    timed_out: bool = False
    cached: bool = False
    named_cause: Finding | None = None
    """After a failure: what `explain` makes of the output, if it knows that error."""
    passes_with: Mapping[str, str | None] | None = None
    """After a failure: the variables with which it passed, None standing for unset. Empty if nothing that was tried
    helped, and None if nothing was tried."""

    @property
    def compiler_cache(self) -> str | None:
        return next((name for name in _COMPILER_CACHES for each in self.commands if each.startswith(f"{name} ")), None)


def try_extension(
    python: Python,
    tools: ExtensionTools,
    standard: int,
    preloaded: Sequence[Path] = (),
    env: Mapping[str, str] = os.environ,
) -> ExtensionTrial:
    """Run the trial, unless the store remembers a pass. `preloaded` are the libraries that torch would load first."""
    steps = _plan(python, tools, standard, env)
    commands = tuple(map(shlex.join, steps.values()))
    with_cuda = "nvcc" in steps
    variables = {name: value for name, value in env.items() if _KEYED_VARIABLES.search(name)}
    identity = [_KERNEL, _HOST, commands, variables, real(python.executable), preloaded, repr(tools)]
    entry = CacheEntry(store.home(), identity)
    if entry.get():
        return ExtensionTrial(standard, with_cuda, commands, cached=True)

    try:
        with tempfile.TemporaryDirectory(prefix="moedoctor-", dir=_runnable_folder()) as name:
            folder = Path(name)
            (folder / "kernel.cu").write_text(_KERNEL)
            (folder / "host.cpp").write_text(_HOST)
            libraries = [*preloaded, *_own_cudart(python, tools, env)]
            if failure := _carry_out(steps, folder, python, libraries, env):
                step, outcome = failure
                output = (outcome.output.strip() or outcome.describe()).replace(f"{folder}/", "")[:_KEPT_OUTPUT]
                output = outcome.describe() if outcome.timed_out else output
                return ExtensionTrial(standard, with_cuda, commands, step, output, outcome.timed_out)
            entry.put(b"passed", [*_headers_read(folder), *_programs(steps, tools, env), *libraries])
    except OSError as error:
        return ExtensionTrial(standard, with_cuda, commands, "c++", f"error: {error}")
    return ExtensionTrial(standard, with_cuda, commands)


def _runnable_folder() -> Path | None:
    """Return the store if the temporary folder is mounted noexec, which would stop the trial but no real build."""
    if not os.statvfs(tempfile.gettempdir()).f_flag & os.ST_NOEXEC:
        return None
    store.home().mkdir(parents=True, exist_ok=True)
    return store.home()


def _plan(python: Python, tools: ExtensionTools, standard: int, env: Mapping[str, str]) -> dict[str, list[str]]:
    def flags(*names: str) -> list[str]:
        return [word for name in names for word in split_flags(env.get(name, ""))]

    def program(command: str) -> list[str]:
        return [command] if os.path.isfile(command) else split_flags(command)

    cxx, std = program(tools.cxx.compiler.name), f"-std=c++{standard}"
    extension = python.torch.cpp_extension if python.torch else None
    is_cached = extension and extension.prefixes_ccache and not env.get("TORCH_NO_COMPILER_WRAPPER")
    ccache = [name for name in _COMPILER_CACHES if is_cached and shutil.which(name, path=env.get("PATH"))][:1]
    compile_host = [*ccache, *cxx, *flags("CPPFLAGS", "CFLAGS", "CXXFLAGS"), "-fPIC", std, "-MD", "-c", "host.cpp"]
    compile_host += [f"-I{folder}" for folder in dict.fromkeys(python.include_dirs)]
    compile_host += [f"-D{macro}" for macro in _supplied_by_torch(python)]
    link = [*cxx, "-shared", *flags("LDFLAGS"), "-o", "trial.so", "host.o"]
    if not (tools.home and tools.toolkit):
        return {"c++": compile_host, "link": link}

    includes, libraries = cuda_dirs(python, tools, env)
    include_flags = [f"-I{folder.absolute()}" for folder in includes]
    as_torch = bool(python.torch and python.torch.cuda)
    nvcc = (tools.home.path / "bin" / "nvcc").absolute() if as_torch else tools.toolkit.nvcc
    named = python.torch_variable("PYTORCH_NVCC", env)
    kernel = program(named) if named else [*ccache, str(nvcc)]
    kernel += ["-ccbin", env["CC"]] if env.get("CC") else []
    kernel += [*include_flags, "--expt-relaxed-constexpr", "-Xcompiler", "-fPIC", std, "-c", "kernel.cu"]
    if tools.toolkit.version and tools.toolkit.version.release >= (10, 2):
        kernel += ["-MD", "-MF", "kernel.d"]
    runtime = ["-lcudart"] if as_torch else ["-lcudart_static", "-ldl", "-lrt", "-lpthread"]
    return {
        "nvcc": kernel,
        "c++": [*compile_host, "-DWITH_CUDA", *include_flags],
        "link": [*link, "kernel.o", *(f"-L{folder.absolute()}" for folder in libraries), *runtime],
    }


def _supplied_by_torch(python: Python) -> list[str]:
    try:
        defined = read_symbols(python.torch.path / "lib/libc10.so").defined if python.torch else ()
    except BadElf:
        return []
    return [macro for symbol, macro in _MACRO_OF_SYMBOL.items() if symbol in defined]


def _own_cudart(python: Python, tools: ExtensionTools, env: Mapping[str, str]) -> list[Path]:
    """Return the toolkit's libcudart to preload, for a torch whose own copy is renamed or linked statically."""
    folders = [*cuda_dirs(python, tools, env)[1], *(tools.toolkit.lib_dirs if tools.toolkit else ())]
    return [path for folder in folders for path in matching(folder, "libcudart.so*")][:1]


def _carry_out(
    steps: Mapping[str, list[str]], folder: Path, python: Python, libraries: Sequence[Path], env: Mapping[str, str]
) -> tuple[str, Outcome] | None:
    deadline = time.monotonic() + TRIAL_TIMEOUT

    def attempt(step: str) -> Outcome:
        seconds = max(round(deadline - time.monotonic()), 3)
        return run(steps[step], timeout=seconds, env={**env, "LC_ALL": "C"}, cwd=folder)

    compiles = [step for step in steps if step != "link"]
    with threads() as pool:
        outcomes = dict(zip(compiles, pool.map(attempt, compiles), strict=True))
    for step in steps:
        outcome = outcomes.get(step) or attempt(step)
        product = {"nvcc": "kernel.o", "c++": "host.o", "link": "trial.so"}[step]
        if not outcome.ok:
            return step, outcome
        if not (folder / product).exists():
            return step, Outcome(outcome.command, 0, f"error: {steps[step][0]} reported success and wrote no {product}")
    answer, outcome = ask(python.executable, "load_trial", *map(str, (*libraries, folder / "trial.so")), env=env)
    if answer is None:
        return "load", Outcome((str(python.executable),), None, timed_out=outcome.timed_out, failure=outcome.ending())
    return ("load", Outcome(outcome.command, 1, answer["error"])) if answer["error"] else None


def _headers_read(folder: Path) -> list[Path]:
    rules = " ".join(path.read_text(errors="surrogateescape") for path in folder.glob("*.d"))
    return [Path(word.replace("\\ ", " ")) for word in re.findall(r"(?<!\S)/(?:\\ |\S)+", rules)]


def _programs(steps: Mapping[str, list[str]], tools: ExtensionTools, env: Mapping[str, str]) -> list[Path]:
    """List the programs that the trial ran and the folders that it searched, whose change ends a cached pass."""
    names = [command[0] for command in steps.values()]
    paths = [Path(word[2:]) for command in steps.values() for word in command if word.startswith(("-I", "-L"))]
    paths += [Path(entry) for name in ("CPATH", "LIBRARY_PATH") for entry in env.get(name, "").split(":") if entry]
    for compiler in filter(None, {tools.cxx.compiler.path, tools.nvcc_host.compiler.path}):
        names.append(str(compiler))
        for option in ("prog-name=cc1plus", "prog-name=as", "prog-name=ld", "file-name=libstdc++.so"):
            names.append(run([compiler, f"-print-{option}"], env=env).stdout.strip())
    if toolkit := tools.toolkit:
        paths += matching(toolkit.root, "bin/nvcc*", "bin/ptxas", "bin/cudafe++", "bin/fatbinary", "nvvm/*/*")
        paths += [path for folder in toolkit.lib_dirs for path in matching(folder, "libcudart*")]
    return paths + [Path(shutil.which(name, path=env.get("PATH")) or name) for name in names if name]
