"""One CUDA_HOME of links that merges a toolkit with the NVIDIA wheels that torch installs."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from moedoctor.extensions.keys import extensions_folder, short_hash, stamp
from moedoctor.extensions.links import publish_links
from moedoctor.findings import Finding
from moedoctor.logs.failure import name_cause
from moedoctor.probes.machine.toolkit import Toolkit
from moedoctor.system import process
from moedoctor.system.files import matching, read_text
from moedoctor.toolchain.failure import BuildFailed
from moedoctor.toolchain.pair import tool_environment

STUB = "lib64/stubs/libcuda.so"

_PROGRAM = re.compile(r"(__)?nvcc.*|nv(link|disasm|prune)|ptxas|cudafe\+\+|fatbinary|bin2c|cuobjdump|crt|tileiras")
_CUDA_FILE = re.compile(r"(lib)?(cu(?!rl|ps|rs)|nv|nccl|npp).*|crt|thrust")
# These are released apart from the toolkit, and the copy that torch loads is the one to compile against.
_OWN_RELEASES = ("nccl", "cudnn", "cusparselt", "nvshmem")
_ERROR_STUB_LIBRARY = 34


def merge(toolkit: Toolkit, wheels: Sequence[Path], libcuda: Path | None, cxx: Path) -> Path:
    """`wheels` are folders with an include or a lib. Without the driver's `libcuda`, a stub stands in."""
    first = [wheel for wheel in wheels if wheel.name in _OWN_RELEASES]
    links = {f"bin/{path.name}": path for path in matching(toolkit.nvcc.parent, "*") if _PROGRAM.fullmatch(path.name)}
    for inner, outer, own in (("include", "include", toolkit.include_dirs), ("lib", "lib64", toolkit.lib_dirs)):
        for folder in (*(wheel / inner for wheel in first), *own, *(wheel / inner for wheel in wheels)):
            is_shared = folder in own and _shares_folders(toolkit)
            for path in matching(folder, "*"):
                name = f"{outer}/{path.name}"
                if path.name in ("stubs", "__init__.py", "__pycache__") or not path.exists():
                    continue
                if not is_shared or _CUDA_FILE.fullmatch(path.name) or _in_any(wheels, inner, path.name):
                    links.setdefault(name, path)
                    # The linker wants libx.so, and the wheels have only libx.so.N.
                    if versioned := re.fullmatch(r"(.+\.so)(\.[0-9]+)+", name):
                        links.setdefault(versioned[1], path)
    links |= _driver_links(toolkit, libcuda) | _layout_links(toolkit)
    if toolkit.layout == "debian":  # Its nvcc works only from where it was installed.
        del links["bin/nvcc"]

    def complete(draft: Path) -> None:
        if "bin/nvcc" not in links:
            (draft / "bin").mkdir(exist_ok=True)
            (draft / "bin/nvcc").write_text(f'#!/bin/sh\nexec {shlex.quote(str(toolkit.nvcc))} "$@"\n')
            (draft / "bin/nvcc").chmod(0o755)
        if not libcuda and STUB not in links:
            _compile_stub(draft, cxx)

    name = f"{toolkit.version}-{short_hash(links, stamp(toolkit.nvcc))}"
    return publish_links(extensions_folder() / "cuda" / name, links, complete)


def _shares_folders(toolkit: Toolkit) -> bool:
    """Whether its headers and libraries lie among those of other packages."""
    return toolkit.layout == "debian" or (toolkit.layout == "conda" and not os.path.isdir(toolkit.root / "targets"))


def _in_any(wheels: Sequence[Path], inner: str, name: str) -> bool:
    return any(os.path.exists(wheel / inner / name) for wheel in wheels)


def _driver_links(toolkit: Toolkit, libcuda: Path | None) -> dict[str, Path]:
    """No stub gets the name that the loader asks for, so none can be loaded in place of a driver."""
    stubs = {
        f"lib64/stubs/{path.name}": path
        for folder in toolkit.lib_dirs
        for path in matching(folder / "stubs", "libnvidia-ml.so", *([] if libcuda else ["libcuda.so"]))
    }
    # Containers are often given libcuda.so.1 alone.
    return stubs | ({"lib64/libcuda.so": libcuda} if libcuda else {})


def _layout_links(toolkit: Toolkit) -> dict[str, Path]:
    """nvcc looks for its parts around the name that it was started by, where its nvcc.profile says."""
    links = {"lib": Path("lib64")} | {path.name: path for path in matching(toolkit.root, "nvvm", "extras", "version.*")}
    for target in matching(toolkit.root, "targets/*-linux"):
        links |= {f"targets/{target.name}/{name}": Path("../..", name) for name in ("include", "lib", "bin", "nvvm")}
    return links


def _compile_stub(home: Path, cxx: Path) -> None:
    """Toolkits from PyPI have no stub. The linker needs only the SONAME and the names that cuda.h declares."""
    names = set(re.findall(r"\bcu[A-Z]\w+", read_text(home / "include/cuda.h", limit=1 << 24)))
    functions = sorted({f"{name}{suffix}" for name in names for suffix in ("", "_ptds", "_ptsz")})
    source = home / "stub.cpp"
    source.write_text(
        f'extern "C" {{\nstatic int refuse() {{ return {_ERROR_STUB_LIBRARY}; }}\n'
        + "".join(f'int {name}() __attribute__((alias("refuse")));\n' for name in functions)
        + "}\n"
    )
    (home / STUB).parent.mkdir(parents=True, exist_ok=True)
    command = [str(cxx), "-shared", "-fPIC", "-nostdlib", "-Wl,-soname,libcuda.so.1", source.name, "-o", STUB]
    outcome = process.run(command, timeout=60, env=tool_environment(), cwd=home)
    if not outcome.ok:
        failed = Finding("toolchain.trial-failed", "error", f"{cxx} could not build a stub of libcuda")
        raise BuildFailed(name_cause(outcome.output or outcome.describe(), failed))
    source.unlink()
