"""Keep a copy of a project's source to build in. The user's own folder is only read."""

from __future__ import annotations

import contextlib
import filecmp
import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

from moedoctor import store
from moedoctor.extensions.obtain import MOST_BYTES, git, last_words
from moedoctor.extensions.source import without_secrets
from moedoctor.extensions.wrapper.records import checksum
from moedoctor.findings import Finding, Fix, first_few
from moedoctor.probes.project.source_tree import empty_submodules
from moedoctor.system.files import read_text, real
from moedoctor.system.trees import TooLarge, is_environment, walk

_KEPT_OBJECTS = re.compile(r"build/temp\.[^/]*")
# What earlier builds left in the user's folder, perhaps for another torch.
_LEFTOVER = re.compile(
    r"build/(temp\.[^/]*|lib(\.[^/]*)?|bdist\.[^/]*)|(.*/)?(__pycache__|[^/]*\.egg-info|[^/]*\.(cpython-[^/]*|abi3)\.so)"
)
_GIT_CONFIG = re.compile(r"(.*/)?\.git/(modules/.*/)?config")
# These repeat the URL of the clone, with any token in it.
_GIT_HISTORY = re.compile(r"(.*/)?\.git/(modules/.*/)?(logs|FETCH_HEAD)")
_HARMLESS_GIT_SETTING = re.compile(
    r"\s*(\[.*\]\s*|(repositoryformatversion|filemode|bare|symlinks|ignorecase|objectformat|refstorage|partialclone"
    r"|promisor|url|fetch|active|remote|merge)\s*=.*|worktree\s*=\s*\..*)",
    re.IGNORECASE,
)


def mirror(tree: Path, copy: Path, project: str = "", edited: Mapping[str, str] | None = None) -> None:
    """Make `copy` equal to `tree`, but for its objects and the submodules that were fetched there. Raises TooLarge.

    A file that is the same keeps its time, so ninja skips it. One that differs gets the present time, however old.

    Args:
        project: the folder within the tree that is built.
        edited: for each file of the copy that a repair has edited, the checksum of its original. It stays as it is
            while the original does.
    """
    tree, home, edited = real(tree), real(store.home()), edited or {}
    submodules = {os.path.normpath(path) for path in empty_submodules(tree)}

    def in_project(path: Path, root: Path) -> str:
        return os.path.relpath(path, root / project)

    def is_unwanted(path: Path) -> bool:
        if _LEFTOVER.fullmatch(in_project(path, tree)) or _GIT_HISTORY.fullmatch(str(path)) or path == home:
            return True
        if not path.is_dir():
            return not (path.is_file() and os.access(path, os.R_OK))
        # A build folder on another disk would be written to. Other folders outside the tree are only read.
        if path.is_symlink():
            return in_project(path, tree) == "build"
        return is_environment(path) or os.path.exists(path / "CMakeCache.txt")

    def is_kept(twin: Path) -> bool:
        name = str(twin.relative_to(copy))
        is_fetched = name in submodules or (bool(submodules) and name == ".git/modules")
        return is_fetched or bool(_KEPT_OBJECTS.fullmatch(in_project(twin, copy)))

    originals = {copy / path.relative_to(tree): path for path in walk(tree, is_unwanted)}
    if sum(path.lstat().st_size for path in originals.values()) > MOST_BYTES:
        raise TooLarge(f"{tree} holds more than {MOST_BYTES >> 30} GiB")
    copy.mkdir(parents=True, exist_ok=True)
    for twin in reversed([*walk(copy, is_kept)]):
        original = originals.get(twin)
        if not original or original.is_symlink() or twin.is_symlink() or original.is_dir() != twin.is_dir():
            with contextlib.suppress(OSError):  # A folder may hold objects that are kept.
                twin.rmdir() if twin.is_dir() and not twin.is_symlink() else twin.unlink()
    for twin, original in originals.items():
        if original.is_symlink() and (original.is_dir() or real(original).is_relative_to(tree)):
            target = real(original)
            twin.unlink(missing_ok=True)
            twin.symlink_to(os.path.relpath(target, original.parent) if target.is_relative_to(tree) else target)
        elif original.is_dir():
            twin.mkdir(exist_ok=True)
        elif _GIT_CONFIG.fullmatch(str(original)):
            _write_harmless_settings(original, twin)
        else:
            is_repaired = str(twin) in edited and edited[str(twin)] == checksum(original)
            if not (is_repaired or (twin.exists() and filecmp.cmp(original, twin, shallow=False))):
                shutil.copyfile(original, twin)
            twin.chmod(stat.S_IMODE(original.stat().st_mode) | stat.S_IWUSR)


def fetch_submodules(tree: Path, copy: Path) -> Iterator[Finding]:
    """Fetch into the copy the submodules that are empty in `tree`. A failure is a warning: it may not need them."""
    if not (paths := empty_submodules(tree)):
        return
    evidence: tuple[str, ...] = ("An archive, or a worktree, does not hold what git needs for that.",)
    if (copy / ".git").is_dir():
        # For this moment the copy has the user's own settings, with the credentials that the submodules may need.
        settings = read_text(tree / ".git/config")
        origin = () if '[remote "origin"]' in settings else ("-c", f"remote.origin.url={tree}")
        (copy / ".git/config").write_bytes(os.fsencode(re.sub(r"(?mi)^\s*worktree\s*=.*", "", settings)))
        try:
            # The build is about to run this project's code, so its submodules may be on this machine too.
            update = ("-c", "protocol.file.allow=always", "submodule", "update", "--init", "--recursive", "--")
            log = git(copy, *origin, *update, *paths)
        finally:
            for path in [*walk(copy / ".git", lambda path: path.name == "objects")]:
                if _GIT_CONFIG.fullmatch(str(path)) and path.is_file():
                    _write_harmless_settings(path, path)
                elif _GIT_HISTORY.match(str(path)) and path.is_file():
                    path.unlink()
        if log.ok:
            return
        evidence = last_words(log.output)
    fix = Fix("Clone the project with `git clone --recursive`, and name that folder.")
    yield Finding("build.source-missing", "warning", f"{first_few(paths)} could not be fetched", evidence, (fix,))


def _write_harmless_settings(original: Path, twin: Path) -> None:
    lines = filter(_HARMLESS_GIT_SETTING.fullmatch, read_text(original).splitlines())
    twin.write_bytes(os.fsencode(without_secrets("".join(f"{line}\n" for line in lines))))
