"""Tutel's routing functions and losses, and its padded batches [E, capacity, H], from moecore's routing steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moecore.compat.tutel import net
from moecore.precision import accumulation_dtype
from moecore.routing import limit, losses, select


def gshard_loss(scores_w_noise: Tensor, top_ids: Tensor) -> Tensor:
    return losses.balance(limit.count(top_ids[:, 0], scores_w_noise.shape[1]), losses.token_mean(scores_w_noise))


def load_importance_loss(
    scores_wo_noise: Tensor, topk_logits: Tensor, num_global_experts: int, gate_noise: float
) -> Tensor:
    if not gate_noise > 0:
        raise ValueError(f"is_gshard_loss=False needs a positive 'gate_noise' in gate_type, not {gate_noise}")
    # Tutel sets probabilities against a logit here. Models were tuned with that, so it stays.
    scores = scores_wo_noise.to(accumulation_dtype(scores_wo_noise.dtype))
    load = torch.special.ndtr((scores - topk_logits[:, -1:]) / (gate_noise / num_global_experts))
    return (losses.variation(scores.sum(0)) + losses.variation(load.sum(0))) / 2


def fast_cumsum_sub_one(data: Tensor, dim: int = 0) -> Tensor:
    return data.cumsum(dim) - 1


def choose(scores: Tensor, top_k: int, normalize_gate: bool) -> tuple[Tensor, Tensor]:
    """Ids and weights [T, K]."""
    weights, expert_ids = select.best(scores, top_k)
    return expert_ids, select.sum_to_one(weights) if normalize_gate and top_k > 1 else weights


def queue(expert_ids: Tensor, scores: Tensor, batch_prioritized_routing: bool) -> Tensor:
    """Each slot's place at its expert, [T, K]."""
    return limit.places_by_choice(expert_ids, scores.shape[1], scores.amax(1) if batch_prioritized_routing else None)


def capacity_for(factor: float, tokens: int, top_k: int, num_experts: int, alignment: int, longest: int | None) -> int:
    """A factor of zero or less stops at the ``longest`` queue, where that is given. Zero sets no other limit."""
    capacity = top_k * int(abs(factor) * ((tokens + num_experts - 1) // num_experts))
    if factor <= 0 and longest is not None:
        capacity = min(capacity, longest) if factor else longest
    return round_up(capacity, alignment)


def round_up(value: int, step: int) -> int:
    return (value + step - 1) // step * step


class _Critical(NamedTuple):
    """Tutel's ``crit``. Each list has a tensor [T] for each of the K choices."""

    num_global_experts: int
    indices: list[Tensor]
    locations: list[Tensor]
    gates: list[Tensor]
    capacity: int
    counts: Tensor  # [E], with the ids [T, K] as its attribute topk_ids


def extract_critical(
    scores: Tensor,
    top_k: int,
    loss_fn: Callable[[Tensor, Tensor], Tensor] | None = gshard_loss,
    capacity_factor: float = 1.0,
    batch_prioritized_routing: bool = False,
    normalize_gate: bool = True,
    alignment: int = 1,
    group: Any = None,
    inequivalent_tokens: bool = False,
) -> tuple[_Critical, Tensor | None]:
    """Route by ``scores`` [T, E]. Returns what `fast_encode` and `fast_decode` take, and the loss."""

    def largest(value: Tensor) -> int:
        return int(net.simple_all_reduce(value, group, dist.ReduceOp.MAX))

    tokens, num_experts = scores.shape
    top_k = min(top_k, num_experts)
    expert_ids, weights = choose(scores, top_k, normalize_gate)
    places, counts = queue(expert_ids, scores, batch_prioritized_routing), limit.count(expert_ids, num_experts)
    counts.topk_ids = expert_ids  # type: ignore[attr-defined]
    tokens = largest(counts.new_tensor(tokens)) if inequivalent_tokens else tokens
    longest = largest(counts.max()) if capacity_factor <= 0 else None
    capacity = capacity_for(capacity_factor, tokens, top_k, num_experts, alignment, longest)
    indices, locations, gates = (list(each.T.contiguous()) for each in (expert_ids.int(), places.int(), weights))
    critical = _Critical(num_experts, indices, locations, gates, capacity, counts)
    return critical, None if loss_fn is None else loss_fn(scores, expert_ids)


class TutelMoeFastDispatcher:
    """Puts tokens at their places in a padded batch [E * capacity, H], and sums their rows of one again."""

    def __init__(self, num_global_experts: int, capacity: int, model_dim: int, dispatch_dtype: torch.dtype) -> None:
        self.num_global_experts, self.capacity = int(num_global_experts), int(capacity)
        self.model_dim, self.dtype = int(model_dim), dispatch_dtype

    def update(
        self,
        indices_: Sequence[Tensor],
        locations_: Sequence[Tensor],
        gates_: Sequence[Tensor],
        capacity: int | None = None,
        is_postscore: bool = True,
    ) -> None:
        self.capacity, self.is_postscore = int(capacity or self.capacity), is_postscore
        ids, places, weights = (torch.stack([each.flatten() for each in k]) for k in (indices_, locations_, gates_))
        self._spare = self.num_global_experts * self.capacity  # The row that dropped slots write to, and read as zeros.
        kept = (ids >= 0) & (places < self.capacity)
        self._rows_KT = torch.where(kept, ids.long() * self.capacity + places, self._spare)
        self._weights_KT1 = weights.unsqueeze(2)

    def place(self, values_KT: Tensor, empty: float = 0) -> Tensor:
        """[K, T, ...] -> [E * capacity, ...]"""
        batch = values_KT.new_full((self._spare + 1, *values_KT.shape[2:]), empty)
        return batch.index_copy(0, self._rows_KT.flatten(), values_KT.flatten(0, 1))[: self._spare]

    def encode(self, data: Tensor) -> Tensor:
        x_KTH = data.expand(len(self._rows_KT), -1, -1) if self.is_postscore else data * self._weights_KT1
        return self.place(x_KTH.to(self.dtype))

    def decode(self, data: Tensor) -> Tensor:
        y_KTH = F.embedding(self._rows_KT, F.pad(data.flatten(0, -2), (0, 0, 0, 1)), padding_idx=self._spare)
        return (y_KTH * self._weights_KT1 if self.is_postscore else y_KTH).sum(0).to(self.dtype)


fast_dispatcher = TutelMoeFastDispatcher


def _dispatcher(critical: Sequence[Any], data: Tensor, is_postscore: bool = True) -> TutelMoeFastDispatcher:
    dispatcher = TutelMoeFastDispatcher(critical[0], 0, data.shape[-1], data.dtype)
    dispatcher.update(*critical[1:5], is_postscore=is_postscore)  # type: ignore[misc]
    return dispatcher


# "critial" is Tutel's spelling of the keyword.
def fast_encode(data: Tensor, critial_data: Sequence[Any], is_postscore: bool = True) -> Tensor:
    """[T, H] -> [E, capacity, H]"""
    return _dispatcher(critial_data, data, is_postscore).encode(data).unflatten(0, (critial_data[0], critial_data[4]))


def fast_decode(data: Tensor, critial_data: Sequence[Any], is_postscore: bool = True) -> Tensor:
    """[E, capacity, H] -> [T, H]"""
    return _dispatcher(critial_data, data, is_postscore).decode(data)


def get_dispatch_count(critial_data: Sequence[Any]) -> Tensor:
    return critial_data[-1]


def get_topk_selection(critial_data: Sequence[Any]) -> tuple[Tensor, Tensor]:
    return critial_data[-1].topk_ids, critial_data[-1]


def get_reversed_sample_ids(critial_data: Sequence[Any], return_id_type: str = "sample_id") -> Tensor:
    """[E, capacity]: which token is at each place, or which of its K choices that was. Padding has -1."""
    if return_id_type not in ("sample_id", "top_id"):
        raise ValueError(f"return_id_type must be sample_id or top_id, not {return_id_type!r}")
    num_experts, ids, _, _, capacity = critial_data[:5]
    ranges = (torch.arange(size, dtype=torch.int32, device=ids[0].device) for size in (len(ids), len(ids[0])))
    choices, tokens = torch.meshgrid(*ranges, indexing="ij")
    wanted = tokens if return_id_type == "sample_id" else choices
    return _dispatcher(critial_data, ids[0]).place(wanted, -1).view(num_experts, capacity)
