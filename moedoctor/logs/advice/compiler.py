"""Advice on the host compiler."""

from __future__ import annotations

import re
from collections.abc import Iterator

from moedoctor.catalog import releases
from moedoctor.catalog.compatibility import (
    GCC_FOR_NVCC,
    GCC_FOR_TORCH_HEADERS,
    oldest_gcc,
)
from moedoctor.findings import Fix
from moedoctor.fixes import (
    conda_create,
    conda_install,
    export,
)
from moedoctor.logs.advice.registry import Values, advises
from moedoctor.logs.advice.values import newest_compilers, version

# What older gccs let pass: the last that did, and the edit that a later one needs.
_LENIENT_GCC = {
    r"u?int\w+_t": (12, "Add `#include <cstdint>` to the project's file"),
    "numeric_limits": (10, "Add `#include <limits>` to the project's file"),
    "template-body": (14, "Add -Wno-template-body to the compiler's flags"),
}


def _use_gcc(summary: str, major: int) -> Iterator[Fix]:
    yield Fix(f"{summary} Set both variables: nvcc follows CC.", export(CC=f"gcc-{major}", CXX=f"g++-{major}"))
    if major >= 8:
        yield Fix(
            f"Install gcc {major} from conda-forge, which needs no root, and name it in CC and CXX.",
            conda_create(f"gcc{major}", f"gxx={major}"),
        )


@advises("compiler.too-new")
def _older_gcc(values: Values) -> Iterator[Fix]:
    gcc, clang = newest_compilers(values)
    if lenient := next((way for name, way in _LENIENT_GCC.items() if re.fullmatch(name, values.get("name", ""))), None):
        last, edit = lenient
        yield Fix(f"{edit}, or take a later release of the project or of torch.")
        yield from _use_gcc(f"Build with gcc {min(gcc or last, last)}.", min(gcc or last, last))
    elif clang and "clang" in values.get("compiler", ""):
        yield Fix(f"Build with clang {clang} or older.", export(CC=f"clang-{clang}", CXX=f"clang++-{clang}"))
    elif re.search("clang|Visual|ICC|xlC|c\\+\\+|^compiler$", values.get("compiler", "")):
        yield Fix("Use an older release of this compiler, one that the toolkit lists, or a newer toolkit.")
    elif newest := int(values.get("newest_gcc", gcc)):
        if values.get("cuda") in ("11.4", "11.5", "11.6"):
            newest = min(newest, 10)  # These accept gcc 11 and then fail on its headers.
        yield from _use_gcc(f"Build with gcc {newest} or older.", newest)


@advises("compiler.too-old")
def _newer_gcc(values: Values) -> Iterator[Fix]:
    if "binutil" in values:
        yield Fix("Use newer binutils. In a conda environment, whose own `ld` comes first:", conda_install("binutils"))
        return
    standard = values.get("standard") or values.get("cxx_standard", "")
    took_the_flag = int(values.get("gcc", 0)) >= releases.GCC_FOR_STANDARD.get(standard, 0)
    oldest = max(
        7,  # Older ones fail on the headers of every torch that can still be installed.
        int(values.get("oldest_gcc", 0)),
        (releases.GCC_FOR_STANDARD_MACRO if took_the_flag else releases.GCC_FOR_STANDARD).get(standard, 0),
        oldest_gcc(GCC_FOR_NVCC, version(values, "cuda")),
        oldest_gcc(GCC_FOR_TORCH_HEADERS, version(values, "torch")),
    )
    newest, _ = newest_compilers(values)
    if not newest:
        yield Fix(f"Set CC and CXX to gcc {oldest} or later, but no later than nvcc accepts (see crt/host_config.h).")
    elif newest < oldest:
        yield Fix(f"This needs gcc {oldest}, which CUDA {values['cuda']} refuses: use a newer toolkit as well.")
    else:
        span = f"{oldest} to {newest}" if oldest < newest else str(oldest)
        proven = 12 if standard >= "20" else 9  # A standard's first gcc has it only in part.
        summary = f"Build with gcc {span}, which CUDA {values['cuda']} accepts."
        yield from _use_gcc(summary, min(max(oldest, proven), newest))


@advises("compiler.known-bug")
def _other_pair(values: Values) -> Iterator[Fix]:
    bug = values.get("bug", "std_function")
    ways_out = {
        "std_function": (10, "Use CUDA 11.7 or later."),
        "cast": (11, "Use CUDA 12.3 or later, or a torch that bundles pybind11 2.12."),
        "boxing": (12, "Use torch 2.4 or later."),
        "chrono": (9, "Use gcc 10.4 or later."),
    }
    if bug in ways_out:
        gcc, other = ways_out[bug]
        yield from _use_gcc(f"Build with gcc {gcc}.", gcc)
        yield Fix(other)


@advises("compiler.cxx-standard")
def _standard(values: Values) -> Iterator[Fix]:
    needed, given = values.get("standard"), values.get("cxx_standard")
    if needed and given and given < needed:
        yield Fix(f"Change -std=c++{given} to -std=c++{needed} in the project's setup.py or CMakeLists.txt.")
    elif needed and given and (gcc := releases.GCC_FOR_STANDARD_MACRO.get(needed)):
        yield Fix(f"If the command that failed had -std=c++{given}, its compiler is too old: use gcc {gcc} or later.")


@advises("compiler.missing")
def _gcc(values: Values) -> Iterator[Fix]:
    if "compiler" in values:
        yield Fix("Build with gcc. A cluster's modules often set these variables.", export(CC="gcc", CXX="g++"))
    elif re.fullmatch(r"(.*/)?([\w.]+-)*(gcc|[gc]\+\+|cc)(-[\d.]+)?", values.get("name", "")):
        gcc, _ = newest_compilers(values)
        yield Fix("If g++ is installed, name it.", export(CC="gcc", CXX="g++"))
        yield Fix("Install it from conda-forge, which needs no root.", conda_install(f"gxx={gcc}" if gcc else "gxx"))


@advises("build.source-error")
def _missing_include(values: Values) -> Iterator[Fix]:
    if re.fullmatch(r"u?int\w+_t", values.get("name", "")):
        yield Fix("Add `#include <cstdint>` to that file. Before gcc 13, other headers included it.")
