"""What the installed `torch.utils.cpp_extension` and torch's headers ask for, read from their text."""

from __future__ import annotations

import base64
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from moedoctor.system.files import matching, read_text, real

_SOURCE = "utils/cpp_extension.py"
# People shorten the false fix in every way that ninja once accepted.
_NO_OP = re.compile(r"""(?m)^[ \t]*command\s*=\s*\[\s*['"]ninja['"][^\]]*['"](--v(?!erb)\w*|-V|-n)['"]""")
_PROSE_OR_STRING = re.compile(r"""(?s)("{3}.*?"{3}|'{3}.*?'{3}|#[^\n]*)|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""")
_LATER_VARIABLES = ("PYTORCH_NVCC", "CUDA_INC_PATH")
_STANDARD_OF_MACRO = {"201402": 14, "201703": 17, "202002": 20, "202302": 23}


@dataclass(frozen=True)
class CppExtension:
    path: Path
    standard: int | None = None
    """The -std that it adds: 17 for c++17."""
    oldest_standard: int | None = None
    """The oldest that torch's headers accept."""
    arch_names: tuple[str, ...] = ()
    """What TORCH_CUDA_ARCH_LIST may hold, as in "8.0" and "9.0a". Empty if that could not be read."""
    arch_families: tuple[tuple[str, str], ...] = ()
    """As in ("Ampere", "8.0;8.6+PTX"), in the order that torch replaces them."""
    knows_native: bool = True
    modified: bool = False
    """Whether it differs from the hash in torch's RECORD."""
    no_op_line: int | None = None
    """The line at which the build runs ninja with `no_op_flag`."""
    lock_is_a_file: bool = False
    """Whether the mere presence of a file named lock blocks a just-in-time build."""
    pybind11: tuple[int, int] | None = None
    has_headers: bool = True
    """False too where a folder of them that torch's RECORD lists is gone."""
    prefixes_ccache: bool = False
    """Whether it puts a ccache or sccache that is on PATH before each compiler."""
    refused_compilers: tuple[tuple[str, str, str], ...] = ()
    """From its own table, which differs from NVIDIA's: ("gcc", "11.7", "12.0") refuses gcc 12.0 and later."""
    no_op_flag: str = "--version"
    compares_through_setuptools: bool = False
    """Whether it compares CUDA versions with the copy of `packaging` that is inside setuptools."""
    ignored_variables: tuple[str, ...] = ()
    """Those that only later releases read."""


def header_folder(torch: Path) -> Path:
    """Return the folder of torch's headers: in the package for wheels, in the prefix for conda and Debian."""
    folders = [torch / "include", *(prefix / "include" for prefix in real(torch).parents[3:4])]
    return next((folder for folder in folders if os.path.isfile(folder / "ATen/ATen.h")), folders[0])


def read_cpp_extension(torch: Path) -> CppExtension | None:
    """Read the extension builder of the torch in the folder `torch`. Returns None if it has none."""
    path = torch / _SOURCE
    if not (source := _without_prose(read_text(path))):
        return None
    standards = re.findall(r"""['"](?:-std=)c\+\+([12][0-9])['"]|prefix \+ ['"]c\+\+([12][0-9])""", source)
    headers = header_folder(torch)
    guard = re.search(r"__cplusplus < ([0-9]+)", read_text(headers / "ATen/ATen.h"))
    names = re.search(r"supported_arches = \[(.*?)\]", source, re.DOTALL)
    families = re.search(r"named_arches = (.*?)\]\)", source, re.DOTALL)
    records = [read_text(each, limit=1 << 24) for each in matching(torch.parent, "torch-*.dist-info/RECORD")]
    no_op = _NO_OP.search(source)
    pybind11_text = read_text(headers / "pybind11/detail/common.h")
    pybind11 = re.findall(r"#\s*define PYBIND11_VERSION_M(?:AJ|IN)OR ([0-9]+)", pybind11_text)
    return CppExtension(
        path=path,
        standard=max((int(flag or joined) for flag, joined in standards), default=None),
        oldest_standard=_STANDARD_OF_MACRO.get(guard[1]) if guard else None,
        arch_names=tuple(re.findall(r"[0-9]+\.[0-9][a-z]?", names[1])) if names else (),
        arch_families=tuple(re.findall(r"""\(['"](.+?)['"], ['"](.+?)['"]\)""", families[1])) if families else (),
        knows_native=bool(re.search(r"""['"]native['"]""", source)),
        modified=_differs_from_record(torch, records),
        no_op_line=source.count("\n", 0, no_op.start()) + 1 if no_op else None,
        no_op_flag=no_op[1] if no_op else "--version",
        lock_is_a_file="FileBaton(" in source,
        pybind11=(int(pybind11[0]), int(pybind11[1])) if len(pybind11) > 1 else None,
        has_headers=all(os.path.isfile(headers / name) for name in ("ATen/ATen.h", "torch/extension.h"))
        and not _lost_header_folder(headers, records),
        prefixes_ccache="TORCH_NO_COMPILER_WRAPPER" in source,
        refused_compilers=tuple(_refused_compilers(source)),
        compares_through_setuptools="from pkg_resources import packaging" in source and "CUDA_MISMATCH" in source,
        ignored_variables=tuple(name for name in _LATER_VARIABLES if name not in source),
    )


def _without_prose(source: str) -> str:
    """Blank out docstrings and comments, which show flags that the code does not pass. Line numbers stay."""
    return _PROSE_OR_STRING.sub(lambda found: "\n" * found[1].count("\n") if found[1] else found[0], source)


def _refused_compilers(source: str) -> Iterator[tuple[str, str, str]]:
    row = r"""(?m)^\s*['"]([0-9.]+)['"]:.*\(([0-9]+), ([0-9]+)(?:, ([0-9]+))?\)\),?\s*$"""
    # Up to 1.13 the table has the last version that is taken, and later the first that is not.
    is_inclusive = bool(re.search(r"compiler_version > ", source))
    for family, table in re.findall(r"(?ms)^CUDA_(GCC|CLANG)_VERSIONS\b(.*?)^}", source):
        for cuda, major, minor, patch in re.findall(row, table):
            first = int(patch or 0) + is_inclusive
            yield family.lower(), cuda, f"{major}.{minor}.{first}" if first else f"{major}.{minor}"


def _lost_header_folder(headers: Path, records: Sequence[str]) -> bool:
    """Return whether a folder of headers in torch's RECORD is gone. With two RECORDs that cannot be told."""
    listed = records[0] if len(records) == 1 else ""
    folders = set(re.findall(r"(?m)^torch/include/((?:ATen|c10|torch)/[^,\n]*)/[^/,\n]+\.h,", listed))
    return not all(os.path.isdir(headers / folder) for folder in folders)


def _differs_from_record(torch: Path, records: Sequence[str]) -> bool:
    entry = re.compile(rf"(?m)^{torch.name}/{re.escape(_SOURCE)},sha256=([\w-]+)")
    recorded = [digest for record in records for digest in entry.findall(record)]
    actual = base64.urlsafe_b64encode(hashlib.sha256((torch / _SOURCE).read_bytes()).digest()).decode().rstrip("=")
    return bool(recorded) and actual not in recorded
