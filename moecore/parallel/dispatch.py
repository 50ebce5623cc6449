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
from moecore.parallel.transports import Note, Transport
from moecore.precision import accumulation_dtype

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]  # tokens, local ids, weights -> the weighted sum
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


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
            "the tokens' dtype": _DTYPES[self.dtype],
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
        self._ranks_per_block = self.blocks.count(0)

    def __deepcopy__(self, memo: object) -> Dispatcher:
        return self  # A process group cannot be copied.

    def __call__(
        self,
        experts: Experts,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        *,
        layer: Identity,
        trains: bool,
        chunks: int = 1,
        meanwhile: Callable[[], object] | None = None,
    ) -> Tensor:
        """What all the ranks' ``experts`` together give for this rank's tokens. ``meanwhile`` runs as they travel."""
        if x.dtype not in _DTYPES:
            raise TypeError(f"x must be bfloat16, float16, float32 or float64, but is {x.dtype}")
        if self.onward is not None:
            experts = partial(self.onward, experts, layer=layer, trains=trains)
        top_k, enabled = expert_ids.shape[1], torch.is_grad_enabled()
        needs = [int(enabled and wanted) for wanted in (x.requires_grad, weights.requires_grad, trains, True)]
        note = (*needs, top_k, _DTYPES.index(x.dtype), *layer.note())

        # One message, in which the ids stay exact. They count from 1, so that a row of zeros has only empty slots.
        wide = accumulation_dtype(x.dtype)
        slots = torch.cat((expert_ids + 1, weights.to(wide)), dim=1)
        blocks_W11 = constant(self.blocks, x.device).view(-1, 1, 1)
        goes_WT = (expert_ids // self.block_size == blocks_W11).any(2)  # An empty slot's id is in no rank's block.
        routes, notes = self.transport.plan(goes_WT, top_k * self._ranks_per_block, chunks, note)
        if any(theirs != note for theirs in notes):
            x, slots = _with_gradients_for(self._agreed(notes, layer), x, slots)

        sizes = [route.num_tokens for route in routes]
        parts = zip(routes, _split(x, sizes), _split(slots, sizes), strict=True)
        arrivals = [(dispatch(route, x_part), dispatch(route, slots_part)) for route, x_part, slots_part in parts]
        if meanwhile is not None:
            meanwhile()
        answers = []
        for route in routes:
            their_x, their_slots = arrivals.pop(0)
            ids, their_weights = their_slots().split_with_sizes((top_k, top_k), 1)
            local_ids = ids.int() - (self._first_expert + 1)
            answers.append(combine(route, experts(their_x(), local_ids, their_weights.contiguous())))
        return answers[0]() if len(answers) == 1 else torch.cat([answer() for answer in answers])

    def _agreed(self, notes: Sequence[Note], layer: Identity) -> list[_Call]:
        group, length = self.transport.group, len(_Call._fields)
        layer.require_same([note[length:] for note in notes], group)
        calls = [_Call(*note[:length]) for note in notes]
        ranks = dist.get_process_group_ranks(group)
        compare({rank: call.must_agree() for rank, call in zip(ranks, calls, strict=True)})
        return calls


def _with_gradients_for(calls: Sequence[_Call], x: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """A rank must return the gradients that others wait for, even if it wants none of its own."""
    if not x.requires_grad and any(call.x_needs_gradient for call in calls):
        x = x.detach().requires_grad_()
    if not slots.requires_grad and any(call.weights_need_gradient for call in calls):
        slots.requires_grad_()
    return x, slots


def _split(rows: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return rows.split(sizes) if len(sizes) > 1 else (rows,)  # The gradient of a split is a copy.
