"""Who installed a copy of a package, from the metadata that lies beside it."""

from __future__ import annotations

import json
import os
import pwd
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from moedoctor.system.files import matching, read_text, real


@dataclass(frozen=True)
class Distribution:
    name: str
    version: str
    installer: str | None = None
    """"pip", "uv", "conda", or "setup.py" for an egg."""
    tags: tuple[str, ...] = ()
    """As in "cp311-cp311-linux_x86_64"."""
    source: Path | None = None
    """The folder that it was built from, if that is recorded and still there."""
    editable: bool = False
    from_index: bool = False
    prebuilt: bool = False
    """Whether it came as a binary, so that installing that release again changes nothing."""
    top_level_binaries: tuple[Path, ...] = ()
    """Compiled modules that it put beside the package, not inside."""
    wheel: Path | None = None
    """The file that it was installed from, if that is recorded and still there."""


def find_distribution(package: Path, sys_path: Sequence[Path] = ()) -> Distribution | None:
    """The distribution that holds `package`, a folder or a file. `sys_path` is searched for an editable install."""
    site, stem = package.parent, package.name.partition(".")[0]
    listed = re.compile(rf"(?m)^{re.escape(package.name)}[/,]")
    for folder in _metadata_folders(site, stem):
        record = read_text(folder / "RECORD", limit=1 << 24)
        top_level = read_text(folder / "top_level.txt").split()
        if listed.search(record) or (not record and stem in top_level):
            binaries = [site / name for name in re.findall(r"(?m)^([^/,\n]+\.so),", record)]
            binaries += [] if record else [path for name in top_level for path in matching(site, f"{name}.*so")]
            return _describe(folder, binaries)
    editable = (folder for folder, source in _sources(sys_path) if real(package).is_relative_to(real(source)))
    return next((_describe(folder, []) for folder in editable), None)


def _metadata_folders(site: Path, stem: str) -> Iterator[Path]:
    """Yield those that are named for the package first. Each kind comes newest first: --target leaves old ones."""
    try:
        names = [name for name in os.listdir(site) if name.endswith((".dist-info", ".egg-info", "EGG-INFO"))]
    except OSError:
        return
    for is_named in (True, False):
        folders = (site / name for name in names if name.lower().startswith(stem.lower()) == is_named)
        yield from sorted(filter(os.path.exists, folders), key=os.path.getmtime, reverse=True)


def lost_source(package: str, sys_path: Sequence[Path]) -> str | None:
    """The folder that an editable install of `package` points to, if it is gone."""
    records = (path for site in sys_path for path in matching(site, f"{package}-*.dist-info/direct_url.json"))
    folders = (_recorded_source(record.parent) for record in records if '"editable": true' in read_text(record))
    return next((folder for folder in folders if folder and not os.path.isdir(folder)), None)


def owner(path: Path) -> str | None:
    try:
        user = os.stat(path).st_uid
    except OSError:
        return None
    try:
        return pwd.getpwuid(user).pw_name
    except KeyError:
        return f"user {user}"


def _sources(sys_path: Sequence[Path]) -> Iterator[tuple[Path, Path]]:
    for site in sys_path:
        for record in matching(site, "*.dist-info/direct_url.json"):
            if '"editable"' in read_text(record) and (source := _source(record.parent)):
                yield record.parent, source


def _source(folder: Path) -> Path | None:
    source = _recorded_source(folder)
    return Path(source) if source and os.path.isdir(source) else None


def _recorded_source(folder: Path) -> str | None:
    try:
        url = urlsplit(json.loads(read_text(folder / "direct_url.json"))["url"])
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    return unquote(url.path) if url.scheme == "file" else None


def _describe(folder: Path, binaries: Sequence[Path]) -> Distribution:
    is_wheel = folder.suffix == ".dist-info"
    metadata = read_text(folder / ("METADATA" if is_wheel else "PKG-INFO"), limit=1 << 14)
    fields = dict(reversed(re.findall(r"(?m)^(Name|Version): *(\S+)", metadata)))
    installer, origin = read_text(folder / "INSTALLER").strip(), read_text(folder / "direct_url.json")
    archive = _recorded_source(folder)
    torch = re.search(r"(?m)^Requires-Dist: *torch *\(?==([0-9.]+)(?:\+\w+)?\)?$", metadata)
    return Distribution(
        name=fields.get("Name", folder.stem.partition("-")[0]),
        version=fields.get("Version", "unknown"),
        installer=installer or (None if is_wheel else "setup.py"),
        tags=tuple(re.findall(r"(?m)^Tag: *(\S+)", read_text(folder / "WHEEL"))),
        source=_source(folder),
        editable='"editable": true' in origin,
        from_index=installer in ("pip", "uv") and not origin,
        prebuilt=bool(torch) or "manylinux" in read_text(folder / "WHEEL") or ".libs/" in read_text(folder / "RECORD"),
        top_level_binaries=tuple(binaries),
        wheel=Path(archive) if archive and archive.endswith(".whl") and os.path.isfile(archive) else None,
    )
