"""Find the ninja that moedoctor's own builds run."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys

from moedoctor.actions import Install, Installer
from moedoctor.findings import Finding, Fix
from moedoctor.toolchain.failure import BuildFailed

INSTALL_NINJA = Fix(
    "Install ninja beside moedoctor.", Install(Installer(sys.executable), ("ninja",), ("--force-reinstall",))
)


def ninja_program() -> str:
    """Return the ninja that was installed with moedoctor, else the one on PATH. Raises BuildFailed."""
    folders = [os.environ.get("PATH", os.defpath)]
    with contextlib.suppress(ImportError):
        import ninja

        folders.insert(0, ninja.BIN_DIR)
    if program := shutil.which("ninja", path=os.pathsep.join(filter(None, folders))):
        return os.path.abspath(program)
    raise BuildFailed(Finding("ninja.missing", "error", "ninja is not installed", fixes=(INSTALL_NINJA,)))
