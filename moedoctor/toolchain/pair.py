"""A CUDA toolkit paired with a host compiler, and the files that decide what the two produce."""

from __future__ import annotations

import os
import platform
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.version import Version

from moedoctor.system import process

_CUDA_PROGRAMS = ("bin/cudafe++", "bin/ptxas", "bin/fatbinary", "nvvm/bin/cicc", "nvvm/libdevice/libdevice.10.bc")


def tool_environment() -> dict[str, str]:
    """Return the only variables that moecore's compilers see. CPATH and its kin would change the code unrecorded."""
    # A compiler from an environment module needs these to find its own assembler and libraries.
    inherited = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH", "HOME") if name in os.environ}
    return {"PATH": os.defpath, **inherited, "LC_ALL": "C", "SOURCE_DATE_EPOCH": "0", "CCACHE_DISABLE": "1"}


@dataclass(frozen=True)
class Toolchain:
    nvcc: Path
    """The real program, not a wrapper or a link."""
    cuda_version: Version
    cxx: Path
    cxx_family: str
    cxx_version: Version

    def __str__(self) -> str:
        return f"CUDA {self.cuda_version} ({self.root}) with {self.cxx_family} {self.cxx_version} ({self.cxx})"

    @property
    def root(self) -> Path:
        return self.nvcc.parent.parent

    @cached_property
    def runtime_dir(self) -> str | None:
        """Where libcudart_static.a is, relative to the root; None if it is left to the linker, as on Debian."""
        return self._folder_with("libcudart_static.a", "lib64", "lib")

    @cached_property
    def include_dir(self) -> str | None:
        """Where the headers are, relative to the root; None if they lie among the system's, as on Debian."""
        return None if self._folder_with("stdlib.h", "include") else self._folder_with("cuda_runtime.h", "include")

    @cached_property
    def parts(self) -> dict[str, Path]:
        """The programs and archives that a build uses, by name. Those that are absent are left out."""
        found = {"nvcc": self.nvcc, "nvcc.profile": self.nvcc.with_name("nvcc.profile"), "c++": self.cxx}
        found |= {Path(program).name: self.root / program for program in _CUDA_PROGRAMS}
        for program in ("cc1plus", "as", "ld"):
            found[program] = Path(shutil.which(self._ask_compiler(f"-print-prog-name={program}")) or "")
        for archive in ("libstdc++.a", "libgcc.a", "libc.so.6", "libcudart_static.a"):
            found[archive] = Path(self._ask_compiler(f"-print-file-name={archive}"))
        if self.runtime_dir:
            found["libcudart_static.a"] = self.root / self.runtime_dir / "libcudart_static.a"
        return {name: path for name, path in found.items() if path.is_absolute() and path.is_file()}

    def _folder_with(self, file: str, *names: str) -> str | None:
        targets = ("sbsa", "aarch64") if platform.machine() == "aarch64" else (platform.machine(),)
        folders = (*(f"targets/{target}-linux/{names[-1]}" for target in targets), *names)
        return next((folder for folder in folders if (self.root / folder / file).is_file()), None)

    def _ask_compiler(self, option: str) -> str:
        return process.run([self.cxx, option], env=tool_environment()).stdout.strip()
