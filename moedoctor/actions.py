"""The typed steps that a fix is made of. The same value is printed as a command, or applied by `moedoctor fix`.

Every value that enters a command is quoted here.
"""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

Safety = Literal["safe", "packages", "torch", "root", "person"]
"""From least to most invasive: it touches only variables, the store or generated files; it changes installed packages;
it replaces torch; it needs root; only a person can do it or decide on it."""

SAFETIES: tuple[Safety, ...] = ("safe", "packages", "torch", "root", "person")


def _line(*words: str | Path) -> str:
    return shlex.join(map(str, words))


@dataclass(frozen=True)
class Installer:
    """The program that installs Python packages into one environment."""

    python: str = "python"
    program: str | None = None
    """uv, or a pip from elsewhere. None stands for the interpreter's own pip."""
    is_system: bool = False
    """Whether the environment belongs to the operating system's package manager."""

    @property
    def is_uv(self) -> bool:
        return self.program is not None and Path(self.program).name == "uv"

    def words(self, verb: str, *arguments: str) -> list[str]:
        if self.program is None:
            return [self.python, "-m", "pip", verb, *arguments]
        if self.is_uv:
            return [self.program, "pip", verb, "--python", self.python, *arguments]
        return [self.program, "--python", self.python, verb, *arguments]


class Action:
    changes_shell: ClassVar[bool] = False
    """Whether it must run in the user's own shell to have a lasting effect."""
    is_search: ClassVar[bool] = False
    """Whether it takes several attempts, so that its command is moedoctor's own."""

    @property
    def safety(self) -> Safety:
        return "safe"

    @property
    def command(self) -> str | None:
        """One line for any POSIX shell, or None where there is no such line."""
        raise NotImplementedError


@dataclass(frozen=True)
class SetVariable(Action):
    name: str
    value: str | Path
    expression: str | None = None
    """How a shell is to spell the value, where plain quoting would show a secret."""
    changes_shell = True

    @property
    def command(self) -> str:
        return f"export {self.name}={self.expression or _line(self.value)}"


@dataclass(frozen=True)
class UnsetVariable(Action):
    name: str
    changes_shell = True

    @property
    def command(self) -> str:
        return f"unset {self.name}"


@dataclass(frozen=True)
class PrependPath(Action):
    """Put folders first in a search path. It leaves no empty entry, which would mean the working directory."""

    name: str
    folders: str | Path
    """One, or several joined by colons."""
    changes_shell = True

    @property
    def command(self) -> str:
        return f'export {self.name}={_line(self.folders)}"${{{self.name}:+:${self.name}}}"'


@dataclass(frozen=True)
class MakeFolder(Action):
    path: Path

    @property
    def command(self) -> str:
        return _line("mkdir", "-p", self.path)


@dataclass(frozen=True)
class Link(Action):
    """Make a symbolic link at `path`, which lies in the store."""

    target: Path
    path: Path

    @property
    def command(self) -> str:
        return f"{MakeFolder(self.path.parent).command} && {_line('ln', '-sfn', self.target, self.path)}"


@dataclass(frozen=True)
class Delete(Action):
    """Delete files that a build generated. Folders are never deleted, since they may hold anything."""

    files: tuple[Path, ...]

    @property
    def command(self) -> str:
        return _line("rm", "-f", *self.files)


@dataclass(frozen=True)
class Install(Action):
    installer: Installer
    requirements: tuple[str, ...]
    options: tuple[str, ...] = ()

    @property
    def safety(self) -> Safety:
        if self.installer.is_system:
            return "person"
        names_torch = any(re.match(r"torch(?![\w.-])", each) for each in self.requirements)
        return "torch" if names_torch and "--force-reinstall" in self.options else "packages"

    @property
    def command(self) -> str:
        return _line(*self.installer.words("install", *self.options, *self.requirements))


@dataclass(frozen=True)
class Uninstall(Action):
    installer: Installer
    name: str

    @property
    def safety(self) -> Safety:
        return "person"  # Only the user knows which of two copies is wanted.

    @property
    def command(self) -> str:
        return _line(*self.installer.words("uninstall", self.name))


@dataclass(frozen=True)
class Rebuild(Action):
    """Compile a package again, against the installed torch."""

    installer: Installer
    source: str
    """A folder, or a requirement such as "name==1.0"."""
    editable: bool = False

    @property
    def safety(self) -> Safety:
        return "person" if self.installer.is_system else "packages"

    @property
    def command(self) -> str:
        options = ("--no-build-isolation", "--no-cache-dir", "--force-reinstall", "--no-deps")
        return _line(*self.installer.words("install", *options, *["--editable"] * self.editable, self.source))


@dataclass(frozen=True)
class FindWheel(Action):
    """Install the release of a prebuilt package that imports with the installed torch, or else build one."""

    installer: Installer
    name: str
    module: str
    is_search = True

    @property
    def safety(self) -> Safety:
        return "person" if self.installer.is_system else "packages"

    @property
    def command(self) -> str:
        return _line("moedoctor", "fix", "--yes", "--python", self.installer.python, "--module", self.module)


@dataclass(frozen=True)
class Examine(Action):
    """Look at another package, in which the fault lies."""

    python: str
    module: str
    is_search = True

    @property
    def command(self) -> str:
        return _line("moedoctor", "check", "--python", self.python, "--module", self.module)


@dataclass(frozen=True)
class CondaInstall(Action):
    """Install into the conda environment at `prefix`, or into the active one."""

    packages: tuple[str, ...]
    conda: str = "conda"
    prefix: Path | None = None
    options: tuple[str, ...] = ("-c", "conda-forge")

    @property
    def safety(self) -> Safety:
        if not self.prefix:
            return "person"
        return "torch" if self.packages[0].startswith("pytorch=") else "packages"

    @property
    def command(self) -> str:
        place = ("-p", self.prefix) if self.prefix else ()
        return _line(self.conda, "install", "-y", *place, *self.options, *self.packages)


@dataclass(frozen=True)
class FetchCompiler(Action):
    """Download conda-forge's gcc into a folder of the store."""

    major: int
    prefix: Path
    conda: str | None
    """None where a person must install one first."""
    platform: str = "linux-64"

    @property
    def safety(self) -> Safety:
        return "safe" if self.conda else "person"

    @property
    def command(self) -> str:
        packages = (f"gxx_{self.platform}={self.major}", f"sysroot_{self.platform}=2.17")
        return _line(self.conda or "conda", "create", "-y", "-p", self.prefix, "-c", "conda-forge", *packages)


@dataclass(frozen=True)
class FetchDebianPackage(Action):
    """Unpack a package into a folder of the store, which needs no root."""

    name: str
    folder: Path

    @property
    def command(self) -> str:
        unpack = f"{_line('apt-get', 'download', self.name)} && dpkg -x *.deb . && rm *.deb"
        return f"{MakeFolder(self.folder).command} && ({_line('cd', self.folder)} && {unpack})"


@dataclass(frozen=True)
class FetchToolkit(Action):
    """Download the toolkit and compiler that suit an interpreter's torch into the store, and set the variables."""

    python: str | None = None
    changes_shell = True

    @property
    def command(self) -> str:
        python = ("--python", self.python) if self.python else ()
        return f'eval "$({_line("moedoctor", "env", "--fetch-toolkit", *python)})"'


@dataclass(frozen=True)
class Provide(Action):
    """A part that nothing here can install, such as a newer driver. A person has to provide it."""

    part: str
    version: str | None = None

    @property
    def safety(self) -> Safety:
        return "root" if self.part == "driver" else "person"

    @property
    def command(self) -> None:
        return None


@dataclass(frozen=True)
class ByHand(Action):
    """A command that is only ever printed, because a person should decide on it or read its output."""

    script: str
    needs_root: bool = False

    @classmethod
    def run(cls, *words: str | Path) -> ByHand:
        return cls(_line(*words))

    @property
    def safety(self) -> Safety:
        return "root" if self.needs_root else "person"

    @property
    def command(self) -> str:
        return self.script
