"""Dispatch and combine across ranks: a token crosses once to each rank that has any of its experts.

It travels with all K of its ids and weights. The experts there take the ids that are not theirs for empty slots, and
answer with one row. Shape suffixes: T tokens, K slots for each, W ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moecore.parallel.agreement import Identity, compare
from moecore.parallel.constants import constant
from moecore.parallel.exchange import combine, dispatch
from moecore.parallel.transports import Note, Route, Transport
from moecore.parallel.transports.kernels import DTYPES
from moecore.precision import accumulation_dtype

# tokens, ids, weights, max_filled, first_expert -> the weighted sum
Experts = Callable[[Tensor, Tensor, Tensor, int, int], Tensor]


class _Call(NamedTuple):
    """What a rank tells the others of its call."""

    x_needs_gradient: int
    weights_need_gradient: int
    experts_need_gradient: int
    gradients_enabled: int
    top_k: int
    dtype: int

    def must_agree(self) -> dict[str, object]:
        return {
            "the experts for each token": self.top_k,
            "the tokens' dtype": DTYPES[self.dtype],
            "torch.is_grad_enabled()": bool(self.gradients_enabled),
            "whether the experts require gradients": bool(self.experts_need_gradient),
        }


class Dispatcher:
    """Rank ``r`` of the transport has the ``block_size`` experts from ``blocks[r] * block_size``, or a part of each.

    With ``onward``, a block is a whole node's, and that dispatcher takes the tokens on to the ranks of the node.
    """

    def __init__(
        self, transport: Transport, blocks: Sequence[int], block_size: int, onward: Dispatcher | None = None
    ) -> None:
        self.transport, self.blocks, self.block_size, self.onward = transport, tuple(blocks), block_size, onward
        self._first_expert = self.blocks[transport.group.rank()] * block_size
        self._ranks_per_block, self._num_experts = self.blocks.count(0), (max(self.blocks) + 1) * block_size

    def __deepcopy__(self, memo: object) -> Dispatcher:
        return self  # A process group cannot be copied.

    def __call__(
        self,
        experts: Experts,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        _max_filled: int = 0,  # As `Experts`, which the second of two levels is to the first.
        first_expert: int = 0,
        *,
        layer: Identity,
        trains: bool,
        chunks: int = 1,
        meanwhile: Callable[[], object] | None = None,
    ) -> Tensor:
        """What all the ranks' ``experts`` together give for this rank's tokens. ``meanwhile`` runs as they travel."""
        if x.dtype not in DTYPES:
            raise TypeError(f"x must be bfloat16, float16, float32 or float64, but is {x.dtype}")
        if self.onward is not None:
            experts = partial(self.onward, experts, layer=layer, trains=trains)
        if first_expert:
            expert_ids = expert_ids - first_expert
        top_k, enabled = expert_ids.shape[1], torch.is_grad_enabled()
        needs = [int(enabled and wanted) for wanted in (x.requires_grad, weights.requires_grad, trains, True)]
        note = (*needs, top_k, DTYPES.index(x.dtype), *layer.note())

        blocks_W11 = constant(self.blocks, x.device).view(-1, 1, 1)
        loads_WT = (expert_ids // self.block_size == blocks_W11).sum(2)  # An empty slot's id is in no rank's block.
        planned = self.transport.plan(loads_WT, top_k * self._ranks_per_block, chunks, note)
        # The ids count from 1, so that a row of zeros has only empty slots.
        numbers = expert_ids.clamp(-1, self._num_experts).add_(1).int()
        weights = weights.to(accumulation_dtype(x.dtype))
        routes, notes = planned()
        if any(theirs != note for theirs in notes):
            x, weights = _with_gradients_for(self._agreed(notes, layer), x, weights)

        overlaps = len(routes) > 1 or meanwhile is not None
        arrivals = [dispatch(route, parts, overlaps) for route, parts in _by_route(routes, x, weights, numbers)]
        if meanwhile is not None:
            meanwhile()
        answers = []
        for route in routes:
            their_x, their_weights, their_numbers = arrivals.pop(0)()
            y = experts(their_x, their_numbers, their_weights, route.load, self._first_expert + 1)
            answers.append(combine(route, y, overlaps))
        return answers[0]()[0] if len(answers) == 1 else torch.cat([answer()[0] for answer in answers])

    def _agreed(self, notes: Sequence[Note], layer: Identity) -> list[_Call]:
        group, length = self.transport.group, len(_Call._fields)
        layer.require_same([note[length:] for note in notes], group)
        calls = [_Call(*note[:length]) for note in notes]
        ranks = dist.get_process_group_ranks(group)
        compare({rank: call.must_agree() for rank, call in zip(ranks, calls, strict=True)})
        return calls


def _with_gradients_for(calls: Sequence[_Call], x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """A rank must return the gradients that others wait for, even if it wants none of its own."""
    if not x.requires_grad and any(call.x_needs_gradient for call in calls):
        x = x.detach().requires_grad_()
    if not weights.requires_grad and any(call.weights_need_gradient for call in calls):
        weights = weights.detach().requires_grad_()
    return x, weights


def _by_route(routes: Sequence[Route], *parts: Tensor) -> list[tuple[Route, Sequence[Tensor]]]:
    if len(routes) == 1:  # A split's gradient is a copy.
        return [(routes[0], parts)]
    sizes = [route.num_tokens for route in routes]
    return list(zip(routes, zip(*(part.split(sizes) for part in parts), strict=True), strict=True))
