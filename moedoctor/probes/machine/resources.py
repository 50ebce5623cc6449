"""What a build needs besides compilers: ninja, folders to write in, and memory."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from moedoctor import store
from moedoctor.probes.binaries.leftovers import jit_root
from moedoctor.probes.machine.python import Python
from moedoctor.system.files import is_executable, path_folders
from moedoctor.system.jobs import memory_limit
from moedoctor.system.process import run

_ONE_STEP = "rule mark\n  command = : > $out\nbuild done: mark\n"


@dataclass(frozen=True)
class Ninja:
    path: Path | None = None
    """The one on PATH, which torch runs."""
    off_path: Path | None = None
    """Another, beside the interpreter or further along PATH."""
    problem: str | None = None
    timed_out: bool = False
    does_nothing: bool = False


@dataclass(frozen=True)
class Folder:
    purpose: str
    path: Path
    variable: str
    """The variable that moves it."""
    problem: str | None = None
    free_bytes: int | None = None


@dataclass(frozen=True)
class Resources:
    ninja: Ninja
    folders: tuple[Folder, ...] = ()
    jobs: int = 1
    """How many compilers torch's ninja starts at once."""
    memory_bytes: int | None = None


def probe_resources(python: Python, env: Mapping[str, str] = os.environ) -> Resources:
    folders = (
        _folder("temporary files", Path(env.get("TMPDIR") or "/tmp"), "TMPDIR", must_exist=True),
        _folder("torch's just-in-time builds", jit_root(python, env), "TORCH_EXTENSIONS_DIR"),
        _folder("moecore's builds", store.home(), "MOECORE_HOME"),
    )
    asked = env.get("MAX_JOBS", "")
    jobs = int(asked) if asked.isdecimal() else len(os.sched_getaffinity(0)) + 2
    return Resources(probe_ninja(python, env), folders, jobs, memory_limit())


def probe_ninja(python: Python, env: Mapping[str, str] = os.environ) -> Ninja:
    """Find ninja and have it build one empty file, since one that tells its version may still build nothing."""
    found = shutil.which("ninja", path=os.pathsep.join(os.get_exec_path(env)))
    path = Path(found).absolute() if found else None
    others = (Path(folder, "ninja") for folder in (python.executable.parent, *path_folders(env)))
    off_path = next((each for each in others if is_executable(each) and not (path and each.samefile(path))), None)
    if not path:
        return Ninja(None, off_path)
    try:
        with tempfile.TemporaryDirectory(prefix="moedoctor-") as folder:
            Path(folder, "build.ninja").write_text(_ONE_STEP)
            outcome = run([path, "-v"], env=env, cwd=folder)
            built = Path(folder, "done").exists()
    except OSError:
        return Ninja(path, off_path)  # The folders' own probe tells why.
    if outcome.ok:
        return Ninja(path, off_path, does_nothing=not built)
    return Ninja(path, off_path, outcome.describe(), outcome.timed_out)


def _folder(purpose: str, path: Path, variable: str, *, must_exist: bool = False) -> Folder:
    path = path.absolute()
    nearest = next(filter(os.path.lexists, (path, *path.parents)))
    if must_exist and nearest != path:
        return Folder(purpose, path, variable, f"{path} does not exist")
    if not os.path.isdir(nearest):
        return Folder(purpose, path, variable, f"{nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        return Folder(purpose, path, variable, f"this user may not write in {nearest}")
    usage, volume = shutil.disk_usage(nearest), os.statvfs(nearest)
    if volume.f_flag & os.ST_NOEXEC and variable != "TMPDIR":
        return Folder(purpose, path, variable, f"{nearest} is mounted noexec, so nothing that is built there loads")
    if volume.f_files and not volume.f_favail:
        return Folder(purpose, path, variable, free_bytes=0)
    # Some network and virtual file systems report no size at all.
    return Folder(purpose, path, variable, free_bytes=usage.free if usage.total else None)
