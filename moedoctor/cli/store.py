"""`moedoctor store list` and `moedoctor store clean`."""

from __future__ import annotations

from collections.abc import Sequence

import click
from rich.filesize import decimal

from moedoctor import store
from moedoctor.cli import output
from moedoctor.extensions.storage import Entry, clean_store, list_store


@click.group()
def command() -> None:
    """Show or clean the store, which is $MOECORE_HOME or ~/.cache/moecore."""


@command.command("list")
@output.json_option
def list_command(as_json: bool) -> None:
    """List what is kept, with sizes."""
    entries = list_store()
    if as_json:
        output.finish((), as_json=True, home=store.home(), entries=entries, bytes=_total(entries))
    _print(entries)
    removable = _total([entry for entry in entries if entry.removable])
    output.say(f"{decimal(_total(entries))} in {store.home()}. `moedoctor store clean` frees {decimal(removable)}.")


@command.command("clean")
@output.json_option
def clean_command(as_json: bool) -> None:
    """Remove work folders, cached objects and logs. What an installed module or a running build needs stays."""
    removed = [*clean_store()]
    if as_json:
        output.finish((), as_json=True, home=store.home(), removed=removed, bytes=_total(removed))
    _print(removed)
    output.say(f"Freed {decimal(_total(removed))}.")


def _print(entries: Sequence[Entry]) -> None:
    for entry in entries:
        output.say((f"{decimal(entry.bytes):>10}  ", "bold"), str(entry.path.relative_to(store.home())))
        output.say((entry.holds, "dim"), indent=12)


def _total(entries: Sequence[Entry]) -> int:
    return sum(entry.bytes for entry in entries)
