"""Names for folders of the store that must change whenever what they were made from does."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path

from moedoctor import store


def extensions_folder() -> Path:
    """The part of the store that serves other projects."""
    return store.home() / "extensions"


def short_hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str, sort_keys=True).encode()).hexdigest()[:12]


def stamp(path: Path) -> tuple[str, int, int] | None:
    """Changes when the file is replaced, even by one of the same version."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return os.path.realpath(path), status.st_size, status.st_mtime_ns
