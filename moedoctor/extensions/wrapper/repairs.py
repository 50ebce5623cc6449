"""Repairs of a command that failed, each for one kind of fault that the compiler's own errors show."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from moedoctor.extensions.wrapper.records import Settings

MISSING_HEADER = re.compile(r"fatal error: '?([^\s:']+)'?(?:: No such file| file not found)")

_STANDARD = re.compile(r"(--?std=(?:c|gnu)\+\+|(?:c|gnu)\+\+)([0-9][0-9a-z])")
_DRAFTS = {"98": 0, "0x": 11, "1y": 14, "1z": 17, "2a": 20, "2b": 23, "2c": 26}
_UNDECLARED = re.compile(
    r"""'([\w:]+)' (?:was not declared|has not been declared|does not name a type|undeclared)"""
    r"""|identifier "(\w+)" is undefined|(?:undeclared identifier|unknown type name) '(\w+)'"""
)
_NO_MEMBER = re.compile(
    r"""'(?P<a>\w+)' (?:is not a member of|in namespace) '(?P<A>\w+)'|"(?P<B>\w+)" has no member "(?P<b>\w+)"|"""
    r"""no (?:member|type|template) named '(?P<c>\w+)' in namespace '(?P<C>\w+)'"""
)
# Newer releases of libstdc++ and Thrust no longer bring these in through their other headers.
_HEADERS = {
    "stdint.h": r"u?int(_least|_fast)?(8|16|32|64|ptr|max)_t|U?INT(8|16|32|64)_(MAX|MIN)|SIZE_MAX",
    "cstdint": r"std::u?int(_least|_fast)?(8|16|32|64|ptr|max)_t",
    "float.h": r"(FLT|DBL)_(MAX|MIN|EPSILON)",
    "limits.h": r"(U?INT|U?LONG|U?LLONG|U?SHRT|U?CHAR)_(MAX|MIN)|CHAR_BIT",
    "assert.h": "assert",
    "cstddef": r"(std::)?(size_t|ptrdiff_t)",
    "cstdio": r"(std::)?(f|s|sn)?printf|stderr|stdout",
    "cstdlib": r"(std::)?(malloc|calloc|free|getenv|abort|exit)",
    "cstring": r"(std::)?(mem(cpy|set|cmp|move)|str(len|n?cmp|n?cpy))",
    "algorithm": r"std::((stable_)?sort|find(_if)?|(all|any|none)_of|remove(_if)?|(min|max)_element|clamp|transform"
    r"|for_each|copy_(if|n)|count(_if)?|reverse|unique|(lower|upper)_bound)",
    "array": "std::array",
    "atomic": "std::atomic",
    "functional": "std::(function|bind)",
    "iostream": "std::(cout|cerr|endl)",
    "limits": "std::numeric_limits",
    "memory": "std::((unique|shared|weak)_ptr|make_(unique|shared))",
    "mutex": "std::(mutex|lock_guard|unique_lock|once_flag|call_once)",
    "numeric": "std::(accumulate|iota|partial_sum|gcd)",
    "optional": "std::(optional|nullopt)",
    "stdexcept": "std::(runtime_error|logic_error|invalid_argument|out_of_range)",
    "string": "std::(string|to_string)",
    "thread": "std::(thread|this_thread)",
    "tuple": "std::(tuple|make_tuple|tie)",
    "utility": "std::(exchange|as_const)",
    "vector": "std::vector",
    "thrust/execution_policy.h": "thrust::(device|host|seq)",
    "thrust/sort.h": r"thrust::(stable_)?sort_by_key|thrust::stable_sort",
    "thrust/tuple.h": "thrust::(make_tuple|get|tie)",
    "thrust/pair.h": "thrust::make_pair",
    "thrust/reduce.h": "thrust::reduce_by_key",
    "thrust/scan.h": "thrust::(in|ex)clusive_scan",
    "thrust/extrema.h": "thrust::(min|max)(_element)?",
}


@dataclass(frozen=True)
class RepairedCommand:
    kind: str
    summary: str
    arguments: list[str]
    """The command's arguments after it."""


def repair(arguments: list[str], errors: str, settings: Settings) -> RepairedCommand | None:
    """The first repair that the errors call for and that the arguments do not have yet."""
    return next((each for kind in _KINDS for each in kind(arguments, errors, settings)), None)


def _standard(arguments: list[str], errors: str, settings: Settings) -> Iterator[RepairedCommand]:
    """Only code that fails in torch's headers is held to torch's standard."""
    if settings.torch_headers not in errors and not re.search(r"/(ATen|c10|torch)/\S+\.h\b", errors):
        return
    found = [(index, flag) for index, word in enumerate(arguments) if (flag := _STANDARD.fullmatch(word))]
    old = _DRAFTS.get(found[-1][1][2], int(re.sub("[a-z]", "0", found[-1][1][2]))) if found else None
    if (old is None and "C++" in errors) or (old is not None and old < settings.torch_standard):
        raised = {index: f"{flag[1]}{settings.torch_standard}" for index, flag in found}
        new = [raised.get(index, word) for index, word in enumerate(arguments)]
        was = f"C++{found[-1][1][2]}" if found else "the compiler's default"
        summary = f"Compiled as C++{settings.torch_standard}, which torch needs, and not as {was}"
        yield RepairedCommand("standard", summary, new if found else [*new, f"-std=c++{settings.torch_standard}"])


def moved_header(arguments: list[str], errors: str, settings: Settings) -> Iterator[RepairedCommand]:
    for header in MISSING_HEADER.findall(errors) if settings.cuda_include else ():
        for name in ("cccl", "nvtx3"):
            folder = os.path.join(settings.cuda_include, name)
            if os.path.exists(os.path.join(folder, header)) and f"-I{folder}" not in arguments:
                summary = f"Searched the toolkit's include/{name}, to which CUDA has moved headers"
                yield RepairedCommand("moved-header", summary, [*arguments, f"-I{folder}"])


def _removed_library(arguments: list[str], errors: str, settings: Settings) -> Iterator[RepairedCommand]:
    if "-lnvToolsExt" in arguments and re.search("(cannot find|unable to find library) -lnvToolsExt", errors):
        summary = "Left out -lnvToolsExt, whose functions are now in its header"
        yield RepairedCommand("removed-library", summary, [word for word in arguments if word != "-lnvToolsExt"])


def _missing_include(arguments: list[str], errors: str, settings: Settings) -> Iterator[RepairedCommand]:
    names = ["".join(groups) for groups in _UNDECLARED.findall(errors)]
    for found in _NO_MEMBER.finditer(errors):
        names += [f"{found[key.upper()]}::{found[key]}" for key in "abc" if found[key]]
    headers = [header for header, pattern in _HEADERS.items() if any(re.fullmatch(pattern, name) for name in names)]
    headers += re.findall(r"did you forget to '#include <([\w.]+)>'", errors)
    # Most of Thrust's names have a header of their own.
    own = (f"{name.replace('::', '/')}.h" for name in names if name.startswith("thrust::"))
    folders = (settings.cuda_include, os.path.join(settings.cuda_include, "cccl"))
    headers += (header for header in own if any(os.path.exists(os.path.join(each, header)) for each in folders))
    if any(word.endswith(".c") for word in arguments):
        headers = [header for header in headers if header.endswith(".h")]
    if new := [header for header in dict.fromkeys(headers) if header and header not in arguments]:
        summary = f"Included {', '.join(f'<{header}>' for header in new)}, which the code uses and does not include"
        includes = (word for each in new for word in ("-include", each))
        yield RepairedCommand("missing-include", summary, [*arguments, *includes])


_KINDS: tuple[Callable[[list[str], str, Settings], Iterator[RepairedCommand]], ...] = (
    moved_header,
    _standard,
    _removed_library,
    _missing_include,
)
