"""The transport through symmetric memory, which never waits for the host.

No rank learns how many rows will reach it, so each makes room for the most: M = ``max_tokens`` from each of W ranks,
with every token at its own place. The rows that did not travel are zero.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moecore.parallel.transports import Arrival, Note, Planned
from moecore.parallel.transports.symmetric import SymmetricBuffer

# An operator names a buffer by its place here. None is ever freed, since a captured graph may still use it.
_buffers: list[tuple[dist.ProcessGroup, SymmetricBuffer]] = []


def _run(rows: Tensor, wanted: Tensor | None, buffer: int, sums: bool, note: list[int]) -> Tensor:
    tag = zlib.crc32(repr((note, sums, rows.dim(), rows.shape[-1], rows.dtype)).encode())
    wanted = None if wanted is None else wanted.contiguous()
    return _buffers[buffer][1].exchange(rows.contiguous(), wanted, tag, sums=sums)


def _allocate(rows: Tensor, wanted: Tensor | None, buffer: int, sums: bool, note: list[int]) -> Tensor:
    ranks, tokens = rows.shape[:2] if wanted is None else wanted.shape
    return rows.new_empty((tokens, rows.shape[-1]) if sums else (ranks, tokens, rows.shape[-1]))


_library = torch.library.Library("moecore", "FRAGMENT")
_library.define("peer_exchange(Tensor rows, Tensor? wanted, int buffer, bool sums, int[] note) -> Tensor")
_library.impl("peer_exchange", _run, "CompositeExplicitAutograd")
torch.library.register_fake("moecore::peer_exchange", _allocate, lib=_library)
_exchange = torch.ops.moecore.peer_exchange.default


class _Route(NamedTuple):
    going_WT: Tensor  # not zero where this rank's token goes to that rank
    coming_WM: Tensor  # not zero where that rank's token comes here
    buffer: int
    note: list[int]
    load: int = 0

    @property
    def num_tokens(self) -> int:
        return self.going_WT.shape[1]

    def dispatch(self, parts: Sequence[Tensor], overlaps: bool) -> Arrival:
        arrived = [self._fetch(parts[0])]
        if narrow := parts[1:]:  # Every exchange waits for all the ranks, so these share one.
            pieces = self._fetch(torch.cat(list(narrow), dim=1)).split([part.shape[1] for part in narrow], dim=1)
            arrived += [pieces[place].to(part.dtype) for place, part in enumerate(narrow)]
        return lambda: arrived

    def combine(self, parts: Sequence[Tensor], overlaps: bool) -> Arrival:
        by_rank = [part.unflatten(0, self.coming_WM.shape) for part in parts]
        sums = [_exchange(rows, self.going_WT, self.buffer, True, self.note) for rows in by_rank]
        return lambda: sums

    def _fetch(self, rows: Tensor) -> Tensor:
        return _exchange(rows, self.coming_WM, self.buffer, False, self.note).flatten(0, 1)


class Peer:
    """For up to ``max_tokens`` on each rank, of up to ``row_bytes`` each. The ranks' notes must be equal."""

    waits_for_host = False

    def __init__(self, group: dist.ProcessGroup, max_tokens: int, row_bytes: int, device_type: str) -> None:
        self.group, self.max_tokens = group, max_tokens
        size = group.size() * max_tokens * row_bytes
        fitting = [place for place, (theirs, buffer) in enumerate(_buffers) if theirs is group and buffer.size >= size]
        if not fitting:
            _buffers.append((group, SymmetricBuffer(group, size, device_type)))
        self._buffer = fitting[0] if fitting else len(_buffers) - 1

    def plan(self, loads_WT: Tensor, most: int, chunks: int, note: Note) -> Planned:
        if loads_WT.shape[1] > self.max_tokens:
            raise ValueError(
                f"this rank has {loads_WT.shape[1]} tokens, and transport='peer' has room for {self.max_tokens}. "
                "Give shard_experts a larger max_tokens"
            )
        going_WT, tags = loads_WT.float(), [*note, self.max_tokens]
        going_W1M = F.pad(going_WT, (0, self.max_tokens - going_WT.shape[1])).unsqueeze(1)
        coming_WM = _exchange(going_W1M, None, self._buffer, False, tags).squeeze(1)
        return lambda: ([_Route(going_WT, coming_WM, self._buffer, tags)], [note])
