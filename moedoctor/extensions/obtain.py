"""Get a source onto this machine, without running any of its code."""

from __future__ import annotations

import lzma
import os
import re
import shutil
import stat
import tarfile
import urllib.parse
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from packaging.requirements import Requirement

from moedoctor.extensions.packages import Pip
from moedoctor.extensions.source import Source
from moedoctor.findings import Finding, Fix
from moedoctor.system.files import matching, real
from moedoctor.system.process import Outcome, run_logged
from moedoctor.system.trees import MOST_ENTRIES, MOST_LEVELS
from moedoctor.toolchain.failure import BuildFailed

MOST_BYTES = 20 << 30


@dataclass(frozen=True)
class Tree:
    root: Path
    inner: str = ""
    """The project's folder within the root."""
    revision: str | None = None
    """The commit, or the archive's name."""


def obtain(source: Source, scratch: Path, pip: Pip) -> Tree:
    """Return the source's files, which are the user's own for a folder. Raises BuildFailed."""
    if source.kind == "folder":
        return Tree(Path(source.location))
    if source.kind == "git":
        return _clone(source, scratch / "clone")
    unpacked, archive = scratch / "unpacked", Path(source.location)
    if not archive.is_absolute():
        only_source = ("--no-binary", Requirement(source.location).name) if source.kind == "pypi" else ()
        log = _download(source, scratch, pip, *only_source)
        if unpacked.exists():
            names = re.findall(r"[^\s/]+\.(?:tar\.\w+|zip)\b", log.output)
            return Tree(unpacked, revision=names[-1] if names else None)
        (archive,) = (scratch / "download").iterdir()
    unpack(source, archive, unpacked)
    entries = list(unpacked.iterdir())
    root = entries[0] if len(entries) == 1 and entries[0].is_dir() else unpacked
    if not matching(root, "setup.py", "pyproject.toml"):
        raise _unavailable(source, "It holds neither a setup.py nor a pyproject.toml", "Name the project's folder.")
    return Tree(root, revision=archive.name)


def obtain_wheel(source: Source, scratch: Path, pip: Pip) -> Path:
    if os.path.isabs(source.location):
        return Path(source.location)
    _download(source, scratch, pip)
    return next((scratch / "download").iterdir())


def unpack(source: Source, archive: Path, folder: Path) -> None:
    """Unpack a tar or zip file. Nothing is written outside `folder`, whatever names and links the archive holds."""
    folder.mkdir()
    links, size = {}, 0
    try:
        for count, (name, mode, length, content) in enumerate(_members(archive)):
            path = Path(os.path.normpath(folder / name))
            if not path.is_relative_to(folder):
                raise ValueError(f"{name} would lie outside the archive's folder")
            if count > MOST_ENTRIES or name.count("/") > MOST_LEVELS or (size := size + length) > MOST_BYTES:
                raise ValueError("It is far larger, or more deeply nested, than any project's source")
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                links[path] = content
            else:
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
                path.chmod(0o755 if mode & 0o100 else 0o644)
        # Links come last, so that nothing is written through one.
        for path, target in links.items():
            if os.path.lexists(path):
                raise ValueError(f"{path.relative_to(folder)} is both a link and a file or folder")
            path.symlink_to(target)
        for path in links:
            if not real(path).is_relative_to(real(folder)):
                raise ValueError(f"The link {path.relative_to(folder)} leads out of the archive's folder")
    except (ValueError, KeyError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise _unavailable(source, str(error).partition("\n")[0], "Download it again.") from error


def git(folder: Path, *arguments: str) -> Outcome:
    """Run git in `folder`, and in no other repository that the user's variables may name."""
    foreign = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    env = {name: value for name, value in os.environ.items() if name not in foreign}
    return run_logged(["git", *arguments], folder, {**env, "GIT_TERMINAL_PROMPT": "0"})


def last_words(log: str) -> tuple[str, ...]:
    """The lines in which git or pip says what went wrong."""
    lines = [line.strip()[:300] for line in log.strip().splitlines()]
    return tuple([line for line in lines if re.match(r"ERROR|fatal|\w+Error", line)][:3] or lines[-2:])


def _members(archive: Path) -> Iterator[tuple[str, int, int, IO[bytes] | str]]:
    """Yield the name, mode, size and content of each file. A link's content is its target."""
    if archive.suffix in (".zip", ".whl"):
        with zipfile.ZipFile(archive) as zipped:
            for entry in (entry for entry in zipped.infolist() if not entry.is_dir()):
                with zipped.open(entry) as content:
                    mode = entry.external_attr >> 16
                    target = os.fsdecode(content.read(4096)) if stat.S_ISLNK(mode) else None
                    yield entry.filename, mode, entry.file_size, target or content
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.issym():
                yield member.name, member.mode, 0, member.linkname
            elif (member.isfile() or member.islnk()) and (file := tar.extractfile(member)):
                yield member.name, member.mode, member.size, file


def _download(source: Source, scratch: Path, pip: Pip, *options: str) -> Outcome:
    options += ("--no-deps", "--use-pep517", "--no-build-isolation", "--dest", str(scratch / "download"))
    log = pip.run("download", *options, source.location, unpack_to=scratch / "unpacked")
    if not log.ok:
        advice = "Only a release with a source archive can be built." if source.kind == "pypi" else "Check the URL."
        raise _unavailable(source, log.output, advice)
    return log


def _clone(source: Source, folder: Path) -> Tree:
    """Reads pip's form: git+URL@REVISION#subdirectory=FOLDER."""
    address, _, fragment = source.location.removeprefix("git+").partition("#")
    parts = re.fullmatch(r"(\w+://[^/]*/[^@]*|[^/@]+@[^/:]+:[^@]*)(?:@([^-].*))?", address)
    url, revision = parts.groups() if parts else (address, None)
    if not shutil.which("git"):
        raise _unavailable(source, "git is not on PATH", "Install git, or name a folder.")
    folder.mkdir()
    steps = [["clone", "--quiet", "--", url, "."], *([["checkout", "--quiet", revision, "--"]] if revision else [])]
    for step in (*steps, ["rev-parse", "HEAD"]):
        if not (log := git(folder, *step)).ok:
            raise _unavailable(source, log.output, "Check the URL and the revision, or clone it and name the folder.")
    inner = urllib.parse.parse_qs(fragment).get("subdirectory", [""])[0]
    project = real(folder / inner)
    if not project.is_relative_to(real(folder)) or not matching(project, "setup.py", "pyproject.toml"):
        advice = "Name the project's folder with #subdirectory=FOLDER."
        raise _unavailable(source, f"There is no setup.py or pyproject.toml in {inner or 'its root'}", advice)
    return Tree(folder, inner, log.output.strip())


def _unavailable(source: Source, log: str, advice: str) -> BuildFailed:
    summary = f"The source of {source} could not be had"
    return BuildFailed(Finding("install.no-source", "error", summary, last_words(log), (Fix(advice),)))
