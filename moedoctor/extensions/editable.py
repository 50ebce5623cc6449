"""Turn a wheel that was built in the store into one that imports the project's Python code from the user's folder."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from moedoctor.extensions.packages import installed
from moedoctor.extensions.wheel import Wheel
from moedoctor.findings import Finding, Fix
from moedoctor.probes.machine.python import Python
from moedoctor.system.journal import Journal
from moedoctor.system.trees import is_environment, walk
from moedoctor.system.wheels import pack_wheel
from moedoctor.toolchain.failure import BuildFailed


def make_editable(wheel: Wheel, project: Path, scratch: Path, journal: Journal) -> Path:
    """Return the new wheel. As with pip, the compiled and generated files of a package are put beside its code."""
    tree = Path(shutil.copytree(wheel.unpacked, scratch / "editable"))
    folders = [*walk(project, lambda path: not path.is_dir() or path.name in ("build", ".git") or is_environment(path))]
    parents: set[Path] = set()
    placed: dict[Path, Path] = {}
    for top in {name.partition("/")[0] for name in wheel.files if name.endswith(".py")}:
        own = [name for name in wheel.files if name.partition("/")[0] == top]
        found = {folder: sum((folder / name).is_file() for name in own) for folder in (project, *folders)}
        if not found[parent := max(found, key=found.__getitem__)]:
            continue
        parents.add(parent)
        new = (name for name in own if wheel.unpacked / name in wheel.libraries or not (parent / name).exists())
        placed |= {parent / name: wheel.unpacked / name for name in new}
        shutil.rmtree(tree / top) if (tree / top).is_dir() else (tree / top).unlink()
    if not parents and any(name.endswith(".py") for name in wheel.files):
        summary = f"{wheel.name} cannot be editable: its packages have other names than their folders"
        raise BuildFailed(Finding("install.failed", "error", summary, fixes=(Fix("Install it without -e."),)))
    (tree / f"__editable__.{wheel.about.stem}.pth").write_text("".join(f"{parent}\n" for parent in sorted(parents)))
    with journal.changing(placed):
        for path, built in placed.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # A running program may have the old file mapped.
            shutil.copy(built, path)
    return pack_wheel(tree, scratch / "editable-wheel")


def record_origin(wheel: Wheel, project: Path, python: Python, journal: Journal) -> None:
    """Tell pip, and `moedoctor check`, where the editable package comes from."""
    origin = Path(str(installed(python)[wheel.name].locate_file(f"{wheel.about.name}/direct_url.json")))
    with journal.changing([origin]):
        origin.write_text(json.dumps({"url": project.as_uri(), "dir_info": {"editable": True}}))
