"""Results of earlier work, each reused only while everything that it was made from is unchanged.

An entry's name covers the toolchain and the commands. Its content lists every file that the compiler read: moecore's
own by hash, and the toolkit's and the system's by size and times.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from moedoctor.kernels.recipe import SOURCE_FOLDER, SUPPORT_FILES, Recipe, Unit
from moedoctor.system.cache import CacheEntry, digest, file_stamp
from moedoctor.system.workspace import Workspace


def files_read(unit: Unit, folder: Path) -> list[str]:
    """From the depfile that nvcc wrote in `folder`."""
    text = os.fsdecode((folder / unit.depfile).read_bytes()).partition(":")[2]
    names = (line.removesuffix("\\").strip() for line in text.splitlines())
    return [re.sub(r"\\(.)", r"\1", name) for name in names if name]


class Cache:
    def __init__(self, workspace: Workspace, recipe: Recipe) -> None:
        self._workspace = workspace
        self._recipe = recipe
        self._stamps: dict[str, str | None] = {}
        tools = {name: (str(path), file_stamp(path)) for name, path in recipe.toolchain.parts.items()}
        # A new header can hide one that was read before.
        headers = sorted(name for name in recipe.sources if not name.endswith(".cu"))
        self._context = (tools, str(recipe.toolchain), headers, SUPPORT_FILES)

    def get(self, unit: Unit | None) -> tuple[bytes, list[str]] | None:
        """What was stored for a unit, or for the whole recipe, with the files that were read to make it."""
        return self._entry(unit).get()

    def put(self, unit: Unit | None, content: bytes, inputs: Iterable[str]) -> None:
        self._entry(unit).put(content, inputs)

    def _entry(self, unit: Unit | None) -> CacheEntry:
        recipe = self._recipe
        if unit:
            subject = [unit.command, self._stamp(f"{SOURCE_FOLDER}/{unit.source}")]
        else:
            stamps = tuple(self._stamp(f"{SOURCE_FOLDER}/{name}") or "" for name in recipe.sources)
            subject = [*(each.command for each in recipe.units), recipe.link, stamps]
        return CacheEntry(self._workspace.home, [self._context, subject], self._stamp)

    def _stamp(self, name: str) -> str | None:
        """`name` is as the compiler saw it, from the build's folder."""
        if name not in self._stamps:
            top, _, rest = name.partition("/")
            if name.removeprefix("./") in SUPPORT_FILES:
                self._stamps[name] = "in the key"
            elif top == SOURCE_FOLDER:
                content = self._recipe.sources.get(os.path.normpath(rest))
                self._stamps[name] = None if content is None else digest(content).decode()
            else:
                self._stamps[name] = file_stamp(self._recipe.toolchain.root / rest if top else Path(name))
        return self._stamps[name]
