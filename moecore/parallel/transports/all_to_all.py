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
from moecore.parallel.transports import Arrival, Note

MAX_CHUNKS = 8


class _Route(NamedTuple):
    group: dist.ProcessGroup
    tokens: Tensor  # the token of each row that leaves, counted from 1, with room to spare
    places: Tensor  # [T, M]: each token's rows, counted from 1, and 0 where it has fewer than M
    sent: list[int]  # how many rows go to each other rank
    received: list[int]
    kept: int

    @property
    def num_tokens(self) -> int:
        return self.places.shape[0]

    def dispatch(self, rows: Tensor) -> Arrival:
        rows, going, coming = rows.contiguous(), sum(self.sent), sum(self.received)
        arrived = rows.new_empty((coming + self.kept, rows.shape[1]))
        outgoing = rows.index_select(0, self.tokens[1 : 1 + going])
        work = dist.all_to_all_single(arrived[:coming], outgoing, self.received, self.sent, self.group, async_op=True)
        torch.index_select(rows, 0, self.tokens[1 + going : 1 + going + self.kept], out=arrived[coming:])

        def arrive() -> Tensor:
            work.wait()
            return arrived

        return arrive

    def combine(self, rows: Tensor) -> Arrival:
        rows, going, coming = rows.contiguous(), sum(self.received), sum(self.sent)
        answers = rows.new_empty((1 + coming + self.kept, rows.shape[1]))
        answers[0].zero_()
        incoming = answers[1 : 1 + coming]
        work = dist.all_to_all_single(incoming, rows[:going], self.sent, self.received, self.group, async_op=True)
        answers[1 + coming :] = rows[going:]

        def arrive() -> Tensor:
            work.wait()
            if self.places.shape[1] == 1 or not self.num_tokens:
                return answers.index_select(0, self.places[:, 0])
            # Unlike index_add, this sums a token's rows in a fixed order, and rounds a half type once.
            return F.embedding_bag(self.places, answers, mode="sum")

        return arrive


class AllToAll:
    waits_for_host = True

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group

    def plan(self, goes_WT: Tensor, most: int, chunks: int, note: Note) -> tuple[list[_Route], list[Note]]:
        size, rank = self.group.size(), self.group.rank()
        parts = list(goes_WT.tensor_split(chunks, dim=1))
        rest = constant((0,) * (MAX_CHUNKS - chunks) + (chunks, *note), goes_WT.device)
        table = rest.new_empty((2, size, chunks + len(rest)))
        torch.cat([*(part.sum(1, keepdim=True) for part in parts), rest.expand(size, -1)], dim=1, out=table[0])
        counting = dist.all_to_all_single(table[1], table[0], group=self.group, async_op=True)
        places = [self._places(part, most) for part in parts]
        counting.wait()
        sent, received = table.tolist()

        if more := max(row[MAX_CHUNKS] for row in received) - chunks:
            places += [self._places(goes_WT[:, :0], most)] * more
        routes = []
        for chunk, (tokens, places_TM) in enumerate(places):
            going, coming = [row[chunk] for row in sent], [row[chunk] for row in received]
            kept, going[rank], coming[rank] = going[rank], 0, 0
            routes.append(_Route(self.group, tokens, places_TM, going, coming, kept))
        return routes, [tuple(row[MAX_CHUNKS + 1 :]) for row in received]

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
