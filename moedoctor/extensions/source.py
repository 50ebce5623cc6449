"""Tell what kind of source a user has named, on the command line or in a requirements file."""

from __future__ import annotations

import os
import re
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement

from moedoctor.system.files import matching, real

_URL = re.compile(r"(git\+)?(https?|ssh|git|file)://.+|[\w.-]+@[\w.-]+:.+")
_ARCHIVES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar", ".zip")
_INDEX_OPTIONS = {
    "-i": "PIP_INDEX_URL",
    "--index-url": "PIP_INDEX_URL",
    "--extra-index-url": "PIP_EXTRA_INDEX_URL",
    "-f": "PIP_FIND_LINKS",
    "--find-links": "PIP_FIND_LINKS",
    "--trusted-host": "PIP_TRUSTED_HOST",
    "--no-index": "PIP_NO_INDEX",
}


@dataclass(frozen=True, repr=False)
class Source:
    kind: Literal["folder", "archive", "wheel", "git", "pypi"]
    location: str
    """A path, a URL or a requirement. It may hold a secret, which `str` leaves out."""
    extras: tuple[str, ...] = ()
    editable: bool = False
    marker: Marker | None = None
    is_listed: bool = False
    """Whether it is a line of a requirements file, which a package that is installed and works already meets."""

    @property
    def label(self) -> str:
        """A short name that is safe in a path."""
        return re.sub(r"[^A-Za-z0-9_.]+", "-", str(self).rstrip("/").rpartition("/")[2])[:40].strip(".-") or "source"

    def __str__(self) -> str:
        return without_secrets(self.location)


def without_secrets(text: str) -> str:
    """Remove the credentials and the query from each URL. The user name of ssh is no secret, and is needed."""
    text = re.sub(r"(?<=://)(?:[^/\s]*@|[^/@\s]*:(?![0-9]+/)[^@\s]*@)", lambda m: m[0] * (m[0] == "git@"), text)
    return re.sub(r"(://[^\s?#]*)\?[^\s#]*", r"\1", text)


def identify(text: str, *, editable: bool = False, base: Path = Path()) -> Source:
    """Raises ValueError. What looks like a path is never sought on PyPI, where a stranger may own the name."""
    source = _identify(text, base)
    if editable and source.kind != "folder":
        raise ValueError(f"only a folder can be installed as editable, and {source} is not one")
    return replace(source, editable=editable)


def _identify(text: str, base: Path) -> Source:
    path, extras = base / os.path.expanduser(text), ()
    if not os.path.exists(path) and (parts := re.fullmatch(r"([.~/].*|.*/.*)\[([\w, -]+)\]", text)):
        path, extras = base / os.path.expanduser(parts[1]), tuple(re.findall(r"[\w-]+", parts[2]))
    if text and os.path.isdir(path):
        if not matching(path, "setup.py", "pyproject.toml"):
            raise ValueError(f"{path} has neither a setup.py nor a pyproject.toml")
        return Source("folder", str(real(path)), extras)
    if os.path.isfile(path):
        if not path.name.endswith((*_ARCHIVES, ".whl")):
            raise ValueError(f"{path} is a file; name a project's folder, its source archive or a wheel, or use -r")
        return Source("wheel" if path.suffix == ".whl" else "archive", str(real(path)), extras)
    if _URL.fullmatch(text):
        name = re.split("[?#]", text)[0]
        if name.startswith("file://") and name.endswith((*_ARCHIVES, ".whl")):
            return _identify(urllib.parse.unquote(urllib.parse.urlsplit(name).path), base)
        return Source("wheel" if name.endswith(".whl") else "archive" if name.endswith(_ARCHIVES) else "git", text)
    try:
        if not text.endswith((*_ARCHIVES, ".whl")) or " @ " in text:
            named = Requirement(text)
            marker, named.marker = named.marker, None
            source = _identify(named.url, base) if named.url else Source("pypi", str(named) if marker else text)
            return replace(source, extras=tuple(named.extras), marker=marker)
    except InvalidRequirement:
        pass
    raise ValueError(f"{without_secrets(text)!r} is not a folder that exists, a URL or a name on PyPI")


def read_requirements(path: Path) -> tuple[list[Source], dict[str, str]]:
    """Return the sources in a requirements file, and pip's variables for the indexes it names. Raises ValueError."""
    sources: list[Source] = []
    variables: dict[str, str] = {}
    for where, file, option, value in _lines(path, ()):
        try:
            if option in _INDEX_OPTIONS:
                name = _INDEX_OPTIONS[option]
                is_beside = name == "PIP_FIND_LINKS" and os.path.exists(file.parent / value)
                value = real(file.parent / value).as_uri() if is_beside else value or "1"
                earlier = "" if name in ("PIP_INDEX_URL", "PIP_NO_INDEX") else variables.get(name, os.getenv(name, ""))
                variables[name] = f"{earlier} {value}".strip()
            elif option not in ("", "-e", "--editable") or " --" in value:
                raise ValueError(
                    f"the option {option or '--' + value.partition(' --')[2].split('=')[0]} is not supported"
                )
            else:
                # pip takes a relative path from the working directory. One that is only beside the file serves too.
                base = Path() if os.path.exists(value.partition("[")[0]) or "/" not in value else file.parent
                sources.append(replace(identify(value, editable=bool(option), base=base), is_listed=True))
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from error
    return sources, variables


def _lines(path: Path, outer: tuple[Path, ...]) -> Iterator[tuple[str, Path, str, str]]:
    """Yield the place, the file, the option and the value of each line, following -r."""
    if real(path) in outer:
        raise ValueError(f"{path} includes itself")
    try:
        content = path.read_bytes()
        # PowerShell's `pip freeze > file` writes UTF-16.
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from error
    start = ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        line, start = (start + re.sub(r"(^|\s)#.*", "", line)).strip(), ""
        if line.endswith("\\"):
            start = line[:-1]
        elif line:
            line = re.sub(r"\$\{(\w+)\}", lambda name: os.environ.get(name[1], name[0]), line)
            found = re.fullmatch(r"(--[\w-]+|-\w)[\s=]*(.*)", line)
            option, value = found.groups() if found else ("", line)
            if option in ("-r", "--requirement"):
                yield from _lines(path.parent / value, (*outer, real(path)))
            else:
                yield f"{path}, line {number}", path, option, value
