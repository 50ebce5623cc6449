"""The default transport: torch's all-to-all, with exact sizes, for which the host waits once a call.

The rows that a rank sends itself come last in each buffer, and never pass through the collective.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moecore.backends.cuda.strides import ALIGNMENT
from moecore.parallel.constants import constant
from moecore.parallel.transports import Arrival, Note, Planned, kernels

MAX_CHUNKS = 8
_SLOT = 2**32  # One count holds a number of rows, and in this unit their slots for the rank.


class _Message(NamedTuple):
    """How one row holds a token's parts. Its ``width`` counts values of the first part's type."""

    width: int
    part_bytes: list[int]
    views: list[tuple[torch.dtype, int, int, int]]  # each part's type; its width, stride and start in that type

    def parts_in(self, messages: Tensor) -> list[Tensor]:
        rows, own = messages.shape[0], messages.dtype
        return [
            (messages if dtype is own else messages.view(dtype)).as_strided((rows, width), (stride, 1), start)
            for dtype, width, stride, start in self.views
        ]


@functools.cache
def _message(*parts: tuple[int, torch.dtype]) -> _Message:
    """For parts of these widths and types."""
    part_bytes = [width * dtype.itemsize for width, dtype in parts]
    *starts, end = 0, *itertools.accumulate(size + -size % ALIGNMENT for size in part_bytes)
    views = [
        (dtype, width, end // dtype.itemsize, start // dtype.itemsize)
        for (width, dtype), start in zip(parts, starts, strict=True)
    ]
    return _Message(end // parts[0][1].itemsize, part_bytes, views)


class _Route(NamedTuple):
    group: dist.ProcessGroup
    places: Tensor  # [T, M]: each token's rows, counted from 1, and 0 where it has fewer than M
    sent: list[int]  # how many rows go to each other rank
    received: list[int]
    kept: int
    load: int

    @property
    def num_tokens(self) -> int:
        return self.places.shape[0]

    def dispatch(self, parts: Sequence[Tensor], overlaps: bool) -> Arrival:
        """From the host's wait until the experts start, the device idles. So a token's parts make one message."""
        parts, going, coming = [part.contiguous() for part in parts], sum(self.sent), sum(self.received)
        message = _message(*[(part.shape[1], part.dtype) for part in parts])
        padding = _padding(coming + self.kept)
        outgoing = parts[0].new_empty(going, message.width)
        arrived = parts[0].new_empty(coming + self.kept + padding, message.width)
        if kernels.serve(arrived):
            absent = [0] * (3 - len(parts))
            pointers = *map(Tensor.data_ptr, parts), *absent, self.places.data_ptr(), outgoing.data_ptr()
            counts = going, coming, self.kept, padding, *self.places.shape
            kernels.launch("moecore_write_messages", pointers, arrived, *message.part_bytes, *absent, *counts)
        else:
            messages = outgoing.new_zeros(self.num_tokens, message.width)
            for part, columns in zip(parts, message.parts_in(messages), strict=True):
                columns.copy_(part)
            self._place(messages, outgoing, arrived[coming:])
        incoming = arrived.as_strided((coming, message.width), (message.width, 1))
        work = dist.all_to_all_single(incoming, outgoing, self.received, self.sent, self.group, overlaps)
        views = message.parts_in(arrived)

        def arrive() -> list[Tensor]:
            if overlaps:
                work.wait()
            return views

        return arrive

    def combine(self, parts: Sequence[Tensor], overlaps: bool) -> Arrival:
        going, started = sum(self.received), []
        for rows in map(Tensor.contiguous, parts):
            incoming = rows.new_empty(sum(self.sent), rows.shape[1])
            work = dist.all_to_all_single(incoming, rows[:going], self.sent, self.received, self.group, overlaps)
            started.append((work, incoming, rows[going:]))

        def arrive() -> list[Tensor]:
            for work, _, _ in started if overlaps else ():
                work.wait()
            return [_sum_answers(incoming, own, self.places) for _, incoming, own in started]

        return arrive

    def _place(self, messages: Tensor, outgoing: Tensor, own: Tensor) -> None:
        tokens = self.places.new_empty(1 + len(outgoing) + self.kept)
        tokens[self.places] = torch.arange(self.num_tokens, device=tokens.device).unsqueeze(1)
        torch.index_select(messages, 0, tokens[1 : 1 + len(outgoing)], out=outgoing)
        torch.index_select(messages, 0, tokens[1 + len(outgoing) :], out=own[: self.kept])
        own[self.kept :] = 0


def _sum_answers(incoming: Tensor, own: Tensor, places: Tensor) -> Tensor:
    """Unlike index_add, this sums a token's rows in a fixed order, and rounds a half type once."""
    out = own.new_empty((places.shape[0], own.shape[1]))
    if not out.numel():
        return out
    if not kernels.serve(own):
        return F.embedding_bag(places, torch.cat((torch.zeros_like(out[:1]), incoming, own)), mode="sum")
    pointers = incoming.data_ptr(), own.data_ptr(), places.data_ptr()
    kernels.launch("moecore_sum_answers", pointers, out, incoming.shape[0], *places.shape)
    return out


def _padding(rows: int) -> int:
    """Up to 3% more rows, so that their number recurs, and the experts' call has been worked out before."""
    return -rows % (1 << max(0, rows.bit_length() - 6))


def _start_reading(table: Tensor) -> Callable[[], Tensor]:
    """``table`` on the host, without waiting for the work that is queued after this call."""
    if not table.is_cuda:
        return table.cpu
    copy, done = table.to("cpu", non_blocking=True), torch.cuda.current_stream(table.device).record_event()

    def arrive() -> Tensor:
        done.synchronize()
        return copy

    return arrive


class AllToAll:
    waits_for_host = True

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group

    def plan(self, loads_WT: Tensor, most: int, chunks: int, note: Note) -> Planned:
        size, goes_WT = self.group.size(), loads_WT.clamp(max=1)
        counted = goes_WT.add(loads_WT, alpha=_SLOT).tensor_split(chunks, dim=1)
        rest = constant((0,) * (MAX_CHUNKS - chunks) + (chunks, *note), goes_WT.device)
        table = rest.new_empty((2, size, chunks + len(rest)))
        torch.cat([*(part.sum(1, keepdim=True) for part in counted), rest.expand(size, -1)], dim=1, out=table[0])
        dist.all_to_all_single(table[1], table[0], group=self.group)
        on_host = _start_reading(table)
        # The device does this while the host reads and replies.
        places = [self._places(part, most) for part in goes_WT.tensor_split(chunks, dim=1)]

        def planned() -> tuple[list[_Route], list[Note]]:
            sent, received = on_host().tolist()
            if more := max(row[MAX_CHUNKS] for row in received) - chunks:
                places.extend([self._places(goes_WT[:, :0], most)] * more)
            return self._routes(places, sent, received), [tuple(row[MAX_CHUNKS + 1 :]) for row in received]

        return planned

    def _routes(self, places: list[Tensor], sent: list[list[int]], received: list[list[int]]) -> list[_Route]:
        rank, routes = self.group.rank(), []
        for chunk, places_TM in enumerate(places):
            going, coming = [row[chunk] % _SLOT for row in sent], [row[chunk] % _SLOT for row in received]
            load = max(1, sum([row[chunk] // _SLOT for row in received]))
            kept, going[rank], coming[rank] = going[rank], 0, 0
            routes.append(_Route(self.group, places_TM, going, coming, kept, load + _padding(load)))
        return routes

    def _places(self, goes_WT: Tensor, most: int) -> Tensor:
        size, rank = self.group.size(), self.group.rank()
        if rank < size - 1:
            goes_WT = torch.cat((goes_WT[:rank], goes_WT[rank + 1 :], goes_WT[rank : rank + 1]))
        places_TM = (goes_WT.flatten().cumsum(0).view_as(goes_WT) * goes_WT).T
        if most < size:
            places_TM = places_TM.topk(most, dim=1).values
        return places_TM.contiguous()
