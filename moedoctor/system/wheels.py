"""Pack a folder as a wheel."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import zipfile
from email.parser import BytesHeaderParser
from pathlib import Path

_FIXED_TIME = (1980, 1, 1, 0, 0, 0)


def pack_wheel(tree: Path, folder: Path) -> Path:
    """Write a wheel of `tree` into `folder`, with a new RECORD. It is named after the tree's .dist-info and tags.

    The same files give the same bytes, and the wheel appears whole or not at all.
    """
    (about,) = tree.glob("*.dist-info")
    tags = [tag.split("-") for tag in BytesHeaderParser().parsebytes((about / "WHEEL").read_bytes()).get_all("Tag", [])]
    name = "-".join([about.stem, *(".".join(sorted(set(column))) for column in zip(*tags, strict=True))])
    folder.mkdir(parents=True, exist_ok=True)
    draft, record = folder / f".{name}.part", io.StringIO()
    files = (path for path in tree.rglob("*") if path.is_file() and path != about / "RECORD")
    try:
        with zipfile.ZipFile(draft, "w") as archive:

            def add(name: str, content: bytes, mode: int) -> None:
                entry = zipfile.ZipInfo(name, _FIXED_TIME)
                entry.external_attr = (0o100000 | mode) << 16
                archive.writestr(entry, content, zipfile.ZIP_DEFLATED)

            for path in sorted(files, key=lambda path: (path.is_relative_to(about), path)):
                relative, content = path.relative_to(tree).as_posix(), path.read_bytes()
                add(relative, content, 0o755 if path.stat().st_mode & 0o100 else 0o644)
                digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
                csv.writer(record, lineterminator="\n").writerow((relative, f"sha256={digest}", len(content)))
            add(f"{about.name}/RECORD", f"{record.getvalue()}{about.name}/RECORD,,\n".encode(), 0o644)
        return draft.replace(folder / f"{name}.whl")
    finally:
        draft.unlink(missing_ok=True)
