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
from dataclasses import dataclass, replace
from pathlib import Path

from moedoctor import store
from moedoctor.catalog.variables import FLAG_VARIABLES
from moedoctor.findings import Finding
from moedoctor.probes.children import ask
from moedoctor.probes.machine.python import Python
from moedoctor.probes.machine.search_paths import cuda_dirs, split_flags
from moedoctor.probes.machine.torch_tools import ExtensionTools
from moedoctor.system.cache import CacheEntry
from moedoctor.system.elf import BadElf, read_symbols
from moedoctor.system.files import matching
from moedoctor.system.process import TRIAL_TIMEOUT, Outcome, run, threads
from moedoctor.system.redaction import hidden_values

# nvcc has one front end for both passes, so each header is read in only one of them.
# <chrono> breaks gcc 10.3 and some clangs, which count as gcc 4, and <functional> only an nvcc that has no C++20.
# Elsewhere, C++20's versions of the two would treble the time.
_KERNEL = """\
#ifndef __CUDA_ARCH__
#if __GNUC__ < 11 || __cplusplus < 202002L
#include <chrono>
#endif
#if __cplusplus < 202002L
#include <functional>
#endif
#include <tuple>
#else
#include <cuda_fp16.h>
#endif

__global__ void round_to_half(float* value) {
#ifdef __CUDA_ARCH__
    *value = __half2float(__float2half(*value));
#endif
}

void launch() { round_to_half<<<1, 1>>>(nullptr); }
"""
# It needs the newest symbols of libstdc++ that real, optimised extensions do: gcc 13's for streams, 14's for noexcept.
_HOST = """\
#if __has_include(<Python.h>)
#include <Python.h>
#endif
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
    void (*volatile fail)() = [] { throw std::runtime_error(std::string("*")); };
    try { fail(); } catch (const std::exception& error) { return error.what()[0]; }
    return 0;
}
"""
# A torch from a newer gcc than its oldest system's defines these itself, and extensions link to torch first.
_MACRO_OF_SYMBOL = {"_ZSt21ios_base_library_initv": "TORCH_HAS_STREAMS", "__cxa_call_terminate": "TORCH_HAS_TERMINATE"}
# What the compilers, and scripts in front of them, may read. Other variables act only through the command.
_READ_BY_COMPILERS = "^PATH$|^CPATH|INCLUDE|^LD_|GCC|CCACHE|CONDA|COMPILER|TMPDIR"
_READ_BY = {"nvcc": re.compile(f"{_READ_BY_COMPILERS}|NVCC|PTXAS|CICC"), "c++": re.compile(_READ_BY_COMPILERS)}
_PRODUCTS = {"nvcc": "kernel.o", "c++": "host.o", "link": "trial.so"}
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
    """Whether all its objects came from the store. They are linked and loaded every time."""
    named_cause: Finding | None = None
    """After a failure: what `explain` makes of the output, if it knows that error."""
    passes_with: Mapping[str, str | None] | None = None
    """After a failure: the variables with which it passed, None standing for unset. Empty if nothing that was tried
    helped, and None if nothing was tried."""

    @property
    def nvcc_passed(self) -> bool:
        return self.with_cuda and self.failed_step != "nvcc"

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
    """Run the trial. `preloaded` are the libraries that torch would load first."""
    steps = _plan(python, tools, standard, env)
    trial = ExtensionTrial(standard, "nvcc" in steps, tuple(map(shlex.join, steps.values())))
    try:
        with tempfile.TemporaryDirectory(prefix="moedoctor-", dir=_runnable_folder()) as name:
            folder = Path(name)
            (folder / "kernel.cu").write_text(_KERNEL)
            (folder / "host.cpp").write_text(_HOST)
            outcomes = _build(steps, folder, tools, env)
            if all(outcome.ok for outcome in outcomes.values()):
                outcomes["load"] = _load(
                    python, [*preloaded, *_own_cudart(python, tools, env), folder / "trial.so"], env
                )
    except OSError as error:
        return replace(trial, failed_step=next(iter(steps)), output=f"error: {error}")
    for step, outcome in outcomes.items():
        if not outcome.ok:
            output = outcome.describe() if outcome.timed_out else outcome.output.strip() or outcome.describe()
            output = output.replace(f"{folder}/", "")[:_KEPT_OUTPUT]
            return replace(trial, failed_step=step, output=output, timed_out=outcome.timed_out)
    return replace(trial, cached=outcomes.keys() == {"link", "load"})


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


def _build(
    steps: Mapping[str, list[str]], folder: Path, tools: ExtensionTools, env: Mapping[str, str]
) -> dict[str, Outcome]:
    """Compile what the store lacks, side by side, and link. Returns the outcome of each step that ran."""
    deadline = time.monotonic() + TRIAL_TIMEOUT

    def attempt(step: str) -> Outcome:
        seconds = max(round(deadline - time.monotonic()), 3)
        outcome = run(steps[step], timeout=seconds, env={**env, "LC_ALL": "C"}, cwd=folder)
        if outcome.ok and not (folder / _PRODUCTS[step]).exists():
            return Outcome(
                outcome.command, 1, f"error: {steps[step][0]} reported success and wrote no {_PRODUCTS[step]}"
            )
        return outcome

    def compile_unless_stored(step: str) -> Outcome | None:
        variables = {name: value for name, value in env.items() if _READ_BY[step].search(name)}
        programs = _programs(step, steps[step], tools, env)
        entry = CacheEntry(store.home(), [_KERNEL, _HOST, steps[step], variables, programs])
        product = folder / _PRODUCTS[step]
        if stored := entry.get():
            product.write_bytes(stored[0])
            return None
        # Debug information can hold the values of macros.
        secrets = map(os.fsencode, hidden_values({name: env[name] for name in FLAG_VARIABLES if name in env}))
        if (outcome := attempt(step)).ok and not any(secret in product.read_bytes() for secret in secrets):
            entry.put(product.read_bytes(), [*programs, *_files_read(steps[step], product.with_suffix(".d"), env)])
        return outcome

    compiles = [step for step in steps if step != "link"]
    with threads() as pool:
        outcomes = {
            step: each for step, each in zip(compiles, pool.map(compile_unless_stored, compiles), strict=True) if each
        }
    return outcomes | ({"link": attempt("link")} if all(each.ok for each in outcomes.values()) else {})


def _load(python: Python, libraries: Sequence[Path], env: Mapping[str, str]) -> Outcome:
    answer, outcome = ask(python.executable, "load_trial", *map(str, libraries), env=env)
    if answer is None:
        return Outcome((str(python.executable),), None, timed_out=outcome.timed_out, failure=outcome.ending())
    return Outcome(outcome.command, 1, answer["error"]) if answer["error"] else outcome


def _files_read(command: Sequence[str], depfile: Path, env: Mapping[str, str]) -> list[str]:
    """List the headers that a compile read, and the folders in which a new header could hide one of them."""
    rule = depfile.read_text(errors="surrogateescape") if depfile.exists() else ""
    headers = (word.replace("\\ ", " ") for word in re.findall(r"(?<!\S)/(?:\\ |\S)+", rule))
    listed = (entry for name in ("CPATH", "CPLUS_INCLUDE_PATH") for entry in env.get(name, "").split(":") if entry)
    return [*headers, *listed, *(word[2:] for word in command if word.startswith("-I"))]


def _programs(step: str, command: Sequence[str], tools: ExtensionTools, env: Mapping[str, str]) -> list[Path]:
    """List the programs that a compile runs."""
    names, parts = [command[0]], []
    if compiler := (tools.nvcc_host if step == "nvcc" else tools.cxx).compiler.path:
        asked = (run([compiler, f"-print-prog-name={name}"], env=env).stdout.strip() for name in ("cc1plus", "as"))
        names += [str(compiler), *filter(None, asked)]
    if step == "nvcc" and tools.toolkit:
        parts = matching(tools.toolkit.root, "bin/nvcc*", "bin/ptxas", "bin/cudafe++", "bin/fatbinary", "nvvm/*/*")
    return [*(Path(shutil.which(name, path=env.get("PATH")) or name) for name in names), *parts]
