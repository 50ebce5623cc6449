"""Finds the true cause of a broken CUDA extension, and builds moecore's kernels. Never imports torch."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moedoctor.cli.notebook import Diagnosis

__version__ = "0.1.0"
__all__ = ["diagnose"]


def diagnose(
    module: str | Iterable[str] = (),
    *,
    project: str | os.PathLike[str] | None = None,
    arch: str | Iterable[str] = (),
    log: str | os.PathLike[str] | None = None,
    quick: bool = False,
) -> Diagnosis:
    """Run `moedoctor check` for the running interpreter. The arguments are that command's options.

    Raises ValueError for a name, an architecture or a log that cannot be read.
    """
    # `import moecore` imports this package, which must stay light.
    from moedoctor.check import examine, import_name, read_failure
    from moedoctor.cli.notebook import Diagnosis
    from moedoctor.facts import Request
    from moedoctor.system.archs import parse_all

    if sys.platform != "linux":
        raise NotImplementedError("moedoctor can examine only Linux.")
    failure = None
    if log:
        with open(log, "rb") as file:
            failure = read_failure(file)
    modules = tuple(map(import_name, [module] if isinstance(module, str) else module))
    archs = parse_all([arch] if isinstance(arch, str) else arch)
    request = Request(modules, Path(project).resolve() if project else None, archs, quick, log=failure)
    return Diagnosis(examine(sys.executable, request))
