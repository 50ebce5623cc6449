"""FastMoE's gates: tokens [T, H] -> ids and weights [T, K], where an id of -1 is a dropped slot."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moecore.compat.collectives import gather_parts, group_rank, is_distributed
from moecore.compat.common import without_graphs
from moecore.compat.fastmoe.functions import count_by_gate, exchange_counts, get_moe_group
from moecore.initialization import SelfInitializing
from moecore.precision import autocast_dtype, without_autocast
from moecore.routing import limit, losses, score, select


def limit_by_capacity(topk_idx: Tensor, num_expert: int, world_size: int, capacity: int) -> tuple[Tensor, ...]:
    """Each expert takes ``capacity`` slots of all the ranks', earlier ranks' and tokens' first.

    Returns the local and the global count of the slots that are left, and the ids.
    """
    if not is_distributed():
        num_expert, world_size = num_expert * world_size, 1
    arriving = count_by_gate(topk_idx, num_expert, world_size, require_pos=False)[2].view(world_size, num_expert)
    admitted = (capacity - arriving.cumsum(0) + arriving).clamp(min=0).minimum(arriving).flatten()
    allowed = exchange_counts(admitted, world_size)
    places = limit.places_in_order(topk_idx, num_expert * world_size)
    return allowed, admitted, limit.drop(topk_idx, places, allowed[topk_idx])


def _top(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    best, expert_ids = select.best(logits, k)
    return expert_ids, best.softmax(-1)


def _as_input(weights: Tensor, inp: Tensor) -> Tensor:
    """Programs multiply a gate's weights by the experts' outputs with torch.bmm, which needs one dtype."""
    return weights.to(inp.dtype) if autocast_dtype(inp) is None else weights


class BaseGate(nn.Module):
    def __init__(self, num_expert: int, world_size: int) -> None:
        super().__init__()
        self.num_expert, self.world_size, self.tot_expert = num_expert, world_size, num_expert * world_size
        self.loss: Tensor | None = None

    def set_loss(self, loss: Tensor | None) -> None:
        self.loss = loss

    def get_loss(self, clear: bool = True) -> Tensor | None:
        loss, self.loss = self.loss, None if clear else self.loss
        return loss

    @property
    def has_loss(self) -> bool:
        return self.loss is not None

    def _checked(self, top_k: int) -> int:
        if not 1 <= top_k <= self.tot_expert:
            raise ValueError(f"top_k must be from 1 to the {self.tot_expert} experts, not {top_k}")
        return top_k

    def __getstate__(self) -> dict[str, Any]:
        return without_graphs(self.__dict__)


class NaiveGate(BaseGate):
    """The top k logits, and a softmax over them. Its loss is zero."""

    def __init__(self, d_model: int, num_expert: int, world_size: int, top_k: int = 2, gate_bias: bool = True) -> None:
        super().__init__(num_expert, world_size)
        self.gate = score.WideLinear(d_model, self.tot_expert, bias=gate_bias)
        self.top_k = self._checked(top_k)

    def _logits(self, inp: Tensor) -> Tensor:
        tokens = inp.reshape(-1, inp.shape[-1])
        if not isinstance(self.gate, score.WideLinear):  # An adapter or a subclass's own module may need autocast.
            return score.checked(self.gate(tokens), tokens, self.tot_expert)
        with without_autocast(inp):
            return score.checked(self.gate(tokens), tokens, self.tot_expert)

    def _set_gshard_loss(self, logits: Tensor, expert_ids: Tensor) -> None:
        balance = losses.balance(limit.count(expert_ids[:, 0], self.tot_expert), losses.token_mean(logits.softmax(1)))
        self.set_loss(balance / self.world_size**2)  # FastMoE scales by the square of one worker's expert count.

    def forward(self, inp: Tensor, return_all_scores: bool = False) -> tuple[Tensor, ...]:
        logits = self._logits(inp)
        expert_ids, weights = _top(logits, self.top_k)
        self.set_loss(logits[:0].sum().unsqueeze(0))  # Zero, in a form that backward() accepts.
        chosen = expert_ids, _as_input(weights, inp)
        return (*chosen, logits) if return_all_scores else chosen


class ZeroGate(BaseGate):
    """Every slot goes to the first expert. As in FastMoE, the ids are [T * K] and the weights [T, 1, K]."""

    def __init__(self, d_model: int, num_expert: int, world_size: int, top_k: int = 2) -> None:
        super().__init__(num_expert, world_size)
        self.top_k = top_k

    def forward(self, inp: Tensor) -> tuple[Tensor, ...]:
        weights = inp.new_full((inp.shape[0], 1, self.top_k), 1 / self.top_k)
        return torch.zeros_like(weights, dtype=torch.int64).flatten(), weights


class NoisyGate(BaseGate, SelfInitializing):
    """Noisy top-k gating, with the load and importance losses."""

    def __init__(self, d_model: int, num_expert: int, world_size: int, top_k: int = 2) -> None:
        super().__init__(num_expert, world_size)
        self.w_gate, self.w_noise = (nn.Parameter(torch.empty(d_model, self.tot_expert)) for _ in range(2))
        self.top_k = self._checked(top_k)
        self.noise_epsilon = score.SMALLEST_NOISE
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for matrix in self.w_gate, self.w_noise:
            nn.init.kaiming_uniform_(matrix, a=math.sqrt(5))

    def forward(self, inp: Tensor) -> tuple[Tensor, ...]:
        with without_autocast(inp):
            noisy = logits = score.linear(inp, self.w_gate.T)
            if self.training:
                deviation = score.learned_noise(inp, self.w_noise.T, self.noise_epsilon)
                noisy = logits + torch.randn_like(logits) * deviation
        expert_ids, weights = _top(noisy, self.top_k)
        if self.training:
            load = losses.chance_of_selection(logits, noisy, deviation, self.top_k).sum(0)
        else:
            load = limit.count(expert_ids, self.tot_expert).to(logits.dtype)
        self.set_loss(losses.variation(limit.total(expert_ids, weights, self.tot_expert)) + losses.variation(load))
        return expert_ids, _as_input(weights, inp)


class GShardGate(NaiveGate):
    """Top two, with a capacity for training and one for evaluation. The second choice is kept at random, in both."""

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int,
        topk: int = 2,
        capacity: Sequence[float] = (1.2, 2.4),
        random_routing: bool = True,
        gate_bias: bool = True,
    ) -> None:
        if topk != 2:
            raise ValueError(
                f"{type(self).__name__} needs top_k=2, not {topk}; moecore.MoE has a capacity for any top_k"
            )
        super().__init__(d_model, num_expert, world_size, topk, gate_bias)
        self.capacity, self.random_routing = capacity, random_routing

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        logits = self._logits(x)
        expert_ids, weights = _top(logits, 2)
        self._set_gshard_loss(logits, expert_ids)
        expert_ids = self._limit(expert_ids, math.ceil(self.capacity[0 if self.training else 1] * logits.shape[0]))
        return select.random_second(expert_ids, weights) if self.random_routing else expert_ids, _as_input(weights, x)

    def _limit(self, expert_ids: Tensor, tokens: int) -> Tensor:
        return limit.drop(expert_ids, limit.places_in_order(expert_ids, self.tot_expert), tokens * 2 // self.tot_expert)


class DCGate(GShardGate):
    """The same, but each expert takes the capacity times one rank's tokens, from all the ranks together."""

    def _limit(self, expert_ids: Tensor, tokens: int) -> Tensor:
        return limit_by_capacity(expert_ids, self.num_expert, self.world_size, tokens)[2]


class SwitchGate(NaiveGate):
    """Top one, with uniform noise added to the logits in training, and a capacity for all the ranks' tokens."""

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int,
        topk: int = 1,
        switch_eps: float = 0.1,
        capacity: Sequence[float] = (1.2, 2.4),
        gate_bias: bool = True,
    ) -> None:
        if topk != 1:
            raise ValueError(f"SwitchGate needs top_k=1, not {topk}; moecore.MoE has jitter for any top_k")
        super().__init__(d_model, num_expert, world_size, topk, gate_bias)
        self.switch_eps, self.capacity = switch_eps, capacity

    def forward(self, inp: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        logits = self._logits(inp)
        if self.training:
            logits = logits + (torch.rand_like(logits) * 2 * self.switch_eps + 1 - self.switch_eps)
        scores = logits.softmax(1)
        weights, expert_ids = select.best(scores, 1)
        capacity = math.ceil(self.capacity[0 if self.training else 1] * logits.shape[0] / self.num_expert)
        expert_ids = limit_by_capacity(expert_ids, self.num_expert, self.world_size, capacity)[2]
        kept = limit.count(expert_ids, self.tot_expert)
        self.set_loss(losses.balance(kept, scores.sum(0) / kept.sum().clamp(min=1)))
        return expert_ids, _as_input(weights, inp)


class SwipeGate(NaiveGate):
    """In training, every rank gets as many slots as it sends: what a full rank turns away goes to one with room."""

    def swipe_once(self, idx: Tensor, capacity: Tensor, bias: int) -> tuple[Tensor, Tensor]:
        """New ids [T] for one choice, and this rank's room afterwards. A moved slot takes a rank's expert ``bias``."""
        size, wanted = self.world_size, idx // self.num_expert
        own = torch.cat((limit.count(wanted, size), capacity.to(idx.device).view(1)))
        group, rank = (get_moe_group(), group_rank(get_moe_group())) if size > 1 else (None, 0)
        table = (gather_parts(own, group) if size > 1 else own).view(size, size + 1)
        asked, room = table[:, :size], table[:, size]  # by sender and receiver; by receiver
        quota = (room - asked.cumsum(0) + asked).clamp(min=0).minimum(asked)
        # The senders' refused slots, laid end to end, fill the receivers' remaining room, laid end to end.
        refused, free = (asked - quota).sum(1, keepdim=True), room - quota.sum(0)
        ends = refused.cumsum(0), free.cumsum(0)
        quota = quota + (torch.minimum(*ends) - torch.maximum(ends[0] - refused, ends[1] - free)).clamp(min=0)

        stays = limit.places_in_order(wanted, size) < quota[rank, wanted]
        spare = (quota[rank] - asked[rank]).clamp(min=0)
        receiver = torch.searchsorted(spare.cumsum(0), (~stays).cumsum(0))
        moved = torch.where(receiver < size, receiver * self.num_expert + bias, -1)
        return torch.where(stays, idx, moved), (room - quota.sum(0))[rank]

    def forward(self, inp: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        logits = self._logits(inp)
        expert_ids = select.best(logits, self.top_k)[1]
        if self.training:
            room, choices = expert_ids.new_full((), expert_ids.numel()), []
            for choice, wanted in enumerate(expert_ids.unbind(1)):
                given, room = self.swipe_once(wanted, room, choice % self.num_expert)
                choices.append(given)
            expert_ids = torch.stack(choices, dim=1)
        return expert_ids, _as_input(logits.gather(1, expert_ids).softmax(1), inp)


def _gpus_per_node() -> int:
    return int(os.getenv("FMOE_TOPO_GPUS_PER_NODE", "8"))


class FasterGate(NaiveGate):
    """Top two, unless too many first choices leave the node. Then the best of those become second choices, and every
    other slot stays on the node. ``FMOE_TOPO_OUTGOING_FRACTION`` is the share of the tokens that may leave.
    """

    def __init__(self, d_model: int, n_expert: int, world_size: int, node_rank: int, gate_bias: bool = True) -> None:
        super().__init__(d_model, n_expert, world_size, 2, gate_bias)
        self.node_rank, self.ne_per_node = node_rank, _gpus_per_node() * n_expert
        self.ogn_ratio = float(os.getenv("FMOE_TOPO_OUTGOING_FRACTION", "0.14"))

    def forward(self, inp: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        logits = self._logits(inp)
        best, expert_ids = select.best(logits.detach(), 2)
        self._set_gshard_loss(logits, expert_ids)
        remote = torch.arange(self.tot_expert, device=inp.device) // self.ne_per_node != self.node_rank
        leaving, allowed = remote[expert_ids[:, 0]], int(logits.shape[0] * self.ogn_ratio)
        favoured = best[:, 0].masked_fill(~leaving, -math.inf).topk(allowed).indices
        near = select.best(logits.detach().masked_fill(remote, -math.inf), 2)[1]
        near[favoured, 1] = expert_ids[favoured, 0]
        expert_ids = torch.where(leaving.sum() < allowed, expert_ids, near)
        return expert_ids, _as_input(logits.gather(1, expert_ids).softmax(1), inp)


def gen_faster_gate(rank: int) -> Callable[..., FasterGate]:
    """What to pass as a layer's ``gate`` on this rank."""

    def build(d_model: int, n_expert: int, world_size: int, top_k: int = 2) -> FasterGate:
        if top_k != 2:
            raise ValueError(f"FasterGate needs top_k=2, not {top_k}")
        return FasterGate(d_model, n_expert, world_size, rank // _gpus_per_node())

    return build
