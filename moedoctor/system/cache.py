"""Results that are kept in the store, each reused only while every file that it was made from is unchanged."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path


def file_stamp(path: str | Path) -> str | None:
    """Return a string that changes whenever the file does, even if an edit keeps its size and time."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


class CacheEntry:
    """One result. `key` is all that decides it apart from files, as anything that JSON can hold."""

    def __init__(self, home: Path, key: object, stamp: Callable[[str], str | None] = file_stamp) -> None:
        name = digest(json.dumps(key, sort_keys=True, default=str).encode()).decode()
        self._path, self._stamp = home / "cache" / f"moecore-{name[:32]}", stamp

    def get(self) -> tuple[bytes, list[str]] | None:
        """The content and the names of its input files, or None if it is absent, damaged or out of date."""
        try:
            checksum, inputs_line, content = self._path.read_bytes().split(b"\n", 2)
        except (OSError, ValueError):
            return None
        if checksum != digest(inputs_line + content):
            return None
        inputs = json.loads(inputs_line)
        return (content, list(inputs)) if all(self._stamp(name) == stamp for name, stamp in inputs.items()) else None

    def put(self, content: bytes, inputs: Iterable[str | Path]) -> None:
        """Store the content. A store that is absent or cannot be written only costs time, so that is no error."""
        inputs_line = json.dumps({name: self._stamp(name) for name in map(str, inputs)}).encode()
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(prefix="draft-", dir=self._path.parent) as folder:
                draft = Path(folder, "entry")
                draft.write_bytes(b"\n".join((digest(inputs_line + content), inputs_line, content)))
                draft.replace(self._path)
