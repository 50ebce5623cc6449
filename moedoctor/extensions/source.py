"""Get a project's source, and keep a copy of it to build in. The user's own folder is only read."""

from __future__ import annotations

import filecmp
import os
import re
import shutil
import stat
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.requirements import InvalidRequirement, Requirement

from moedoctor import store
from moedoctor.extensions.packages import Pip
from moedoctor.findings import Finding, Fix
from moedoctor.system.files import matching, real
from moedoctor.system.process import run_logged
from moedoctor.toolchain.failure import BuildFailed

_URL = re.compile(r"(git\+)?(https?|ssh|git|file)://.+|[\w.-]+@[\w.-]+:.+")
_ARCHIVES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_KEPT_OBJECTS = re.compile(r"build/temp\.[^/]*")
# What earlier builds left in the user's folder, perhaps for another torch.
_LEFTOVER = re.compile(
    r"build/(temp\.[^/]*|lib(\.[^/]*)?|bdist\.[^/]*)|(.*/)?(__pycache__|[^/]*\.egg-info|[^/]*\.(cpython-[^/]*|abi3)\.so)"
)


@dataclass(frozen=True)
class Source:
    kind: Literal["folder", "archive", "git", "pypi"]
    location: str

    @property
    def label(self) -> str:
        return (
            re.sub(r"[^A-Za-z0-9_.]+", "-", self.location.rstrip("/").rpartition("/")[2])[:40].strip(".-") or "source"
        )

    def __str__(self) -> str:
        """Without a password or token."""
        return re.sub(r"(?<=://)[^/@]*@", "", self.location)


def identify(text: str) -> Source:
    """Raises ValueError. What looks like a path is never sought on PyPI, where a stranger may own the name."""
    path = Path(os.path.expanduser(text))
    if text and os.path.isdir(path):
        if not matching(path, "setup.py", "pyproject.toml"):
            raise ValueError(f"{path} has neither a setup.py nor a pyproject.toml")
        return Source("folder", str(real(path)))
    if text.endswith(_ARCHIVES) and os.path.isfile(path):
        return Source("archive", str(real(path)))
    if _URL.fullmatch(text):
        return Source("git", text)
    if os.path.isfile(path):
        raise ValueError(f"{path} is a file; name the project's folder or its source archive")
    try:
        if not text.endswith((*_ARCHIVES, ".whl")) and not Requirement(text).url:
            return Source("pypi", text)
    except InvalidRequirement:
        pass
    raise ValueError(f"{text!r} is not a folder that exists, a git URL or a name on PyPI")


def obtain(source: Source, scratch: Path, pip: Pip, env: Mapping[str, str]) -> tuple[Path, str, str | None]:
    """The tree, the project's folder within it, and the commit or archive that it came from."""
    if source.kind == "folder":
        return Path(source.location), "", None
    if source.kind == "git":
        return _clone(source, scratch / "clone")
    archive = Path(source.location)
    if source.kind == "pypi":
        only_source = ("--no-deps", "--no-build-isolation", "--no-binary", Requirement(source.location).name)
        log = pip.run("download", "-v", *only_source, "--dest", str(scratch / "download"), source.location, env=env)
        if not log.ok:
            raise _unavailable(source, log.output, "Only a release with a source archive can be built.")
        (archive,) = (scratch / "download").iterdir()
    unpacked = scratch / "unpacked"
    try:
        shutil.unpack_archive(archive, unpacked, **({} if archive.suffix == ".zip" else {"filter": "data"}))  # type: ignore[arg-type]
    except (shutil.ReadError, EOFError) as error:
        raise _unavailable(source, str(error), "Download it again.") from error
    entries = list(unpacked.iterdir())
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else unpacked, "", archive.name


def _clone(source: Source, folder: Path) -> tuple[Path, str, str]:
    """Reads pip's form: git+URL@REVISION#subdirectory=FOLDER."""
    address, _, fragment = source.location.removeprefix("git+").partition("#")
    parts = re.fullmatch(r"(\w+://[^/]*/[^@]*|[^/@]+@[^/:]+:[^@]*)(?:@([^-].*))?", address)
    url, revision = parts.groups() if parts else (address, None)
    if not shutil.which("git"):
        raise _unavailable(source, "git is not on PATH", "Install git, or name a folder.")
    folder.mkdir()
    steps = [["clone", "--quiet", "--", url, "."], *([["checkout", "--quiet", revision, "--"]] if revision else [])]
    for step in (*steps, ["submodule", "update", "--quiet", "--init", "--recursive"], ["rev-parse", "HEAD"]):
        log = run_logged(["git", *step], folder, {**os.environ, "GIT_TERMINAL_PROMPT": "0"})
        if not log.ok:
            raise _unavailable(source, log.output, "Check the URL and the revision, or clone it and name the folder.")
    inner = urllib.parse.parse_qs(fragment).get("subdirectory", [""])[0]
    if not real(folder / inner).is_relative_to(real(folder)) or not matching(
        folder / inner, "setup.py", "pyproject.toml"
    ):
        advice = "Name the project's folder with #subdirectory=FOLDER."
        raise _unavailable(source, f"There is no setup.py or pyproject.toml in {inner or 'its root'}", advice)
    return folder, inner, log.output.strip()


def _unavailable(source: Source, log: str, advice: str) -> BuildFailed:
    lines = [line.strip()[:300] for line in log.strip().splitlines()]
    evidence = [line for line in lines if re.match(r"ERROR|fatal|\w+Error", line)][:3] or lines[-2:]
    summary = f"The source of {source} could not be had"
    return BuildFailed(Finding("install.no-source", "error", summary, tuple(evidence), (Fix(advice),)))


def mirror(tree: Path, copy: Path, project: str = "") -> None:
    """Make `copy` equal to `tree`, but for its objects.

    A file that is the same keeps its time, so ninja skips it. One that differs gets the present time, however old.
    """
    tree, home = real(tree), real(store.home())

    def in_project(relative: Path) -> str:
        return os.path.relpath(relative, project or ".")

    def is_wanted(relative: Path) -> bool:
        path = tree / relative
        is_generated = not path.is_symlink() and matching(path, "pyvenv.cfg", "conda-meta", "CMakeCache.txt")
        return not (_LEFTOVER.fullmatch(in_project(relative)) or is_generated or path == home)

    def sync(folder: Path) -> None:
        (copy / folder).mkdir(parents=True, exist_ok=True)
        names = os.listdir(tree / folder) if (tree / folder).is_dir() else []
        wanted = {name for name in names if is_wanted(folder / name)}
        for name in set(os.listdir(copy / folder)) - wanted:
            if in_project(folder / name) == "build" and not (copy / folder / name).is_symlink():
                sync(folder / name)
            elif not _KEPT_OBJECTS.fullmatch(in_project(folder / name)):
                _remove(copy / folder / name)
        for name in wanted:
            original, twin = tree / folder / name, copy / folder / name
            if original.is_symlink() or twin.is_symlink() or original.is_dir() != twin.is_dir():
                _remove(twin)
            if original.is_symlink() and real(original).is_relative_to(tree):
                twin.symlink_to(os.path.relpath(real(original), original.parent))
            elif original.is_symlink() and original.is_dir():
                # A build folder on another disk would be written to; other folders outside the tree are only read.
                if in_project(folder / name) != "build":
                    twin.symlink_to(real(original))
            elif original.is_dir():
                sync(folder / name)
            elif original.is_file():
                if not (twin.exists() and filecmp.cmp(original, twin, shallow=False)):
                    shutil.copyfile(original, twin)
                twin.chmod(stat.S_IMODE(original.stat().st_mode) | stat.S_IWUSR)

    sync(Path())


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
