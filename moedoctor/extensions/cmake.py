"""Which release of CMake a project needs, where the machine's is missing, too old or too new."""

from __future__ import annotations

import re
from pathlib import Path

from moedoctor.system.files import read_source

_VERSION = r"([0-9]+(?:\.[0-9]+)*)"
_MISSING = re.compile(r"CMake must be installed|No such file or directory: 'cmake'|\bcmake: (?:command )?not found")
_TOO_OLD = re.compile(rf"CMake {_VERSION}(?:\.\.\.[0-9.]+)? or higher is required")
_TOO_NEW = re.compile(r"Compatibility with CMake < 3\.5 has been removed")
# As in cmake_minimum_required(VERSION 3.15...4.0), which turns on the behaviour of releases up to the second.
_WRITTEN_FOR = re.compile(rf"(?i)cmake_minimum_required\s*\(\s*VERSION\s+[0-9.]+?\.\.\.{_VERSION}")


def needed_cmake(output: str, project: Path) -> str | None:
    """The requirement that this output of a failed build calls for, if CMake's release is at fault."""
    if found := _TOO_OLD.search(output):
        return f"cmake>={found[1]}"
    if _TOO_NEW.search(output):
        return "cmake<4"
    if "Unknown CMake command" in output and (found := _WRITTEN_FOR.search(read_source(project / "CMakeLists.txt"))):
        return f"cmake>={found[1]}"
    return "cmake" if _MISSING.search(output) else None
