"""The default transport: torch's all-to-all, with exact sizes, for which the host waits once a call.

The rows that a rank sends itself come last in each buffer, and never pass through the collective.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moecore.parallel.constants import constant
from moecore.parallel.transports import Arrival, Note, Planned, kernels

MAX_CHUNKS = 8
_SLOT = 2**32  # One count holds a number of rows, and in this unit their slots for the rank.


class _Route(NamedTuple):
    group: dist.ProcessGroup
    leaving: Tensor  # the token of each row that goes to another rank
    staying: Tensor
    places: Tensor  # [T, M]: each token's rows, counted from 1, and 0 where it has fewer than M
    sent: list[int]  # how many rows go to each other rank
    received: list[int]
    kept: int
    load: int

    @property
    def num_tokens(self) -> int:
        return self.places.shape[0]

    def dispatch(self, rows: Tensor) -> Arrival:
        rows, coming = rows.contiguous(), sum(self.received)
        padding = _padding(coming + self.kept)
        arrived = rows.new_empty((coming + self.kept + padding, rows.shape[1]))
        incoming, own, unused = arrived.split_with_sizes((coming, self.kept, padding))
        outgoing = rows.index_select(0, self.leaving)
        work = dist.all_to_all_single(incoming, outgoing, self.received, self.sent, self.group, async_op=True)
        torch.index_select(rows, 0, self.staying, out=own)
        if padding:
            unused.zero_()

        def arrive() -> Tensor:
            work.wait()
            return arrived

        return arrive

    def combine(self, rows: Tensor) -> Arrival:
        rows, going = rows.contiguous(), sum(self.received)
        incoming = rows.new_empty((sum(self.sent), rows.shape[1]))
        work = dist.all_to_all_single(incoming, rows[:going], self.sent, self.received, self.group, async_op=True)

        def arrive() -> Tensor:
            work.wait()
            return _sum_answers(incoming, rows[going:], self.places)

        return arrive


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


def _start_reading(table: Tensor) -> Arrival:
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

    def _routes(self, places: list[Sequence[Tensor]], sent: list[list[int]], received: list[list[int]]) -> list[_Route]:
        rank, routes = self.group.rank(), []
        for chunk, (tokens, places_TM) in enumerate(places):
            going, coming = [row[chunk] % _SLOT for row in sent], [row[chunk] % _SLOT for row in received]
            load = max(1, sum([row[chunk] // _SLOT for row in received]))
            kept, going[rank], coming[rank] = going[rank], 0, 0
            leaving, staying = tokens[1 : 1 + sum(going) + kept].split_with_sizes((sum(going), kept))
            routes.append(_Route(self.group, leaving, staying, places_TM, going, coming, kept, load + _padding(load)))
        return routes

    def _places(self, goes_WT: Tensor, most: int) -> Sequence[Tensor]:
        (size, num_tokens), rank = goes_WT.shape, self.group.rank()
        if rank < size - 1:
            goes_WT = torch.cat((goes_WT[:rank], goes_WT[rank + 1 :], goes_WT[rank : rank + 1]))
        places_TM = (goes_WT.flatten().cumsum(0).view_as(goes_WT) * goes_WT).T
        if most < size:
            places_TM = places_TM.topk(most, dim=1).values
        places_TM = places_TM.contiguous()
        tokens = places_TM.new_empty(1 + places_TM.numel())
        tokens[places_TM] = torch.arange(num_tokens, device=goes_WT.device).unsqueeze(1)
        return tokens, places_TM
