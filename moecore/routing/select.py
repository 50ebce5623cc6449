"""Select and weigh: which experts a token visits, and how much each one's answer counts."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def best(merit: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The values and indices of each row's ``k`` largest, the best first. Of equals, the lowest index wins."""
    values, indices = merit.sort(dim=-1, descending=True, stable=True)  # topk breaks ties differently on each device.
    return values[..., :k], indices[..., :k].contiguous()


def within_best_groups(scores: Tensor, groups: int, top_groups: int) -> Tensor:
    """``scores`` with -inf outside each token's best groups. A group ranks by the sum of its two best scores."""
    grouped = scores.unflatten(1, (groups, scores.shape[1] // groups))
    merit = grouped.topk(min(2, grouped.shape[2]), dim=2, sorted=False).values.sum(2)
    excluded = torch.ones_like(merit, dtype=torch.bool).scatter(1, best(merit, top_groups)[1], False)
    return grouped.masked_fill(excluded.unsqueeze(2), -math.inf).flatten(1)


def sum_to_one(weights: Tensor) -> Tensor:
    return weights / (weights.sum(-1, keepdim=True) + 1e-20)


def random_second(expert_ids: Tensor, weights: Tensor) -> Tensor:
    """GShard: keep the second of two ordered choices with a probability of twice its share of the weight."""
    first, second = expert_ids.unbind(1)
    share = sum_to_one(weights.detach())[:, 1]
    return torch.stack((first, second.masked_fill(2 * share < torch.rand_like(share), -1)), dim=1)


def expert_choice(scores: Tensor, k: int, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each expert takes its C = ceil(K * T / E) best tokens. Returns ids and weights [E * C, 1] and tokens [E * C]."""
    num_tokens, num_experts = scores.shape
    places = (k * num_tokens + num_experts - 1) // num_experts
    if mask is not None:
        scores = scores.masked_fill(~mask.unsqueeze(1), -1)
    weights_EC, tokens_EC = scores.T.topk(places, dim=1, sorted=mask is not None)
    ids_EC = torch.arange(num_experts, device=scores.device).unsqueeze(1).expand(-1, places)
    if mask is not None:
        beyond = torch.arange(places, device=scores.device) * num_experts >= k * mask.sum()
        ids_EC = ids_EC.masked_fill(beyond, -1)
    return ids_EC.flatten().unsqueeze(1), weights_EC.flatten().unsqueeze(1), tokens_EC.flatten()
