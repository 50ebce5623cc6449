"""The command line: parse, call, print."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import click

from moecore.compat.checkpoint import files, resharding
from moecore.compat.checkpoint.layers import CheckpointError, State

_FILE = click.Path(dir_okay=False, path_type=Path)
_ranks = click.option("--ranks", type=click.IntRange(min=1), required=True, help="The number of per-rank files.")
_master = click.option("--master", type=_FILE, help="The file with all but the experts, if the ranks' have only those.")
_trust = click.option("--trust", is_flag=True, help="Load any pickled object. That can run code from the file.")
_note = partial(click.echo, err=True)


@click.group(help="Merge Tutel's or FastMoE's per-rank files into one checkpoint, or split one. Overwrites nothing.")
def main() -> None:
    pass


@main.command()
@click.argument("pattern")
@click.argument("output", type=_FILE)
@_ranks
@_master
@_trust
@click.option("--allow-mismatch", is_flag=True, help="Warn of files that seem not to belong together, and go on.")
def merge(pattern: str, output: Path, ranks: int, master: Path | None, trust: bool, allow_mismatch: bool) -> None:
    """Merge the files that PATTERN names, such as 'run/{rank}-of-{size}.pt', into OUTPUT."""

    def mismatch(problem: str) -> None:
        if not allow_mismatch:
            raise CheckpointError(f"{problem}. --allow-mismatch goes on, with rank 0's values outside the experts")
        _note(f"Warning: {problem}.")

    with _plain_errors():
        *paths, beyond = (files.rank_file(pattern, rank, ranks) for rank in range(ranks + 1))
        inputs = [*paths, master] if master else paths
        _require_files(inputs)
        files.require_new([output], inputs)
        if beyond.exists():
            mismatch(f"{beyond} exists too, so the run seems to have had more than {ranks} ranks")
        contents = {str(path): _read_layers(path, trust) for path in paths}
        if master is not None:
            rest = files.read(master, trust)
            note_once = cache(_note)
            contents = {name: resharding.with_master(rest, own, note_once) for name, own in contents.items()}
        files.write({output: resharding.merge(contents, _note, mismatch)})
    click.echo(f"Merged {ranks} ranks into {output}")


@main.command()
@click.argument("source", type=_FILE)
@click.argument("pattern")
@_ranks
@_master
@_trust
def split(source: Path, pattern: str, ranks: int, master: Path | None, trust: bool) -> None:
    """Split SOURCE into the files that PATTERN names, such as 'run/{rank}-of-{size}.pt'."""
    with _plain_errors():
        paths = [files.rank_file(pattern, rank, ranks) for rank in range(ranks)]
        _require_files([source])
        files.require_new([*paths, master] if master else paths, [source])
        contents = dict(zip(paths, resharding.split(_read_layers(source, trust), ranks, _note), strict=True))
        if master is not None:
            halves = {path: resharding.master_and_experts(content) for path, content in contents.items()}
            contents = {master: halves[paths[0]][0]} | {path: own for path, (_, own) in halves.items()}
        files.write(contents)
    click.echo(f"Split {source} for {ranks} ranks, from {paths[0]} to {paths[-1]}")


def _require_files(paths: list[Path]) -> None:
    if missing := [str(path) for path in paths if not path.is_file()]:
        more = f" and {len(missing) - 8} more" if len(missing) > 8 else ""
        raise CheckpointError(f"missing: {', '.join(missing[:8])}{more}")


def _read_layers(path: Path, trust: bool) -> State:
    content = files.read(path, trust)
    if not resharding.has_layers(content):
        raise CheckpointError(f"{path} holds no experts of a Tutel or FastMoE layer")
    return content


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main(prog_name="python -m moecore.checkpoint")
