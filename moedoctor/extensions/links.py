"""Folders of symbolic links in the store."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

from moedoctor import store
from moedoctor.system.workspace import Workspace


def publish_links(
    folder: Path, links: Mapping[str, Path], complete: Callable[[Path], None] = lambda draft: None
) -> Path:
    """Make `folder`, unless it is there: its name must follow from its content. `complete` adds real files."""
    if folder.is_dir():
        return folder
    with Workspace(store.home()) as workspace:
        draft = workspace.scratch()
        if not folder.is_dir():  # Another process may have made it while this one waited for the lock.
            for name, target in links.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).symlink_to(target)
            complete(draft)
            folder.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(folder)
    return folder
