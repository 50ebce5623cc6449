"""Loss: the terms that keep routing balanced and its logits small. ``mask`` [T] is False for padding."""

from __future__ import annotations

import torch
from torch import Tensor


def token_sum(values: Tensor, mask: Tensor | None = None) -> Tensor:
    return (values if mask is None else values.masked_fill(~mask.unsqueeze(1), 0)).sum(0)


def token_mean(values: Tensor) -> Tensor:
    """[T, N] -> [N], and zero where there are no tokens."""
    return values.sum(0) / max(values.shape[0], 1)


def balance(counts: Tensor, mean_probabilities: Tensor) -> Tensor:
    """E times the sum of each expert's share of the slots times its mean probability: one when balanced."""
    return (counts * mean_probabilities).sum() * counts.shape[0] / counts.sum().clamp(min=1)


def sequence_balance(
    chosen_ids: Tensor, probabilities: Tensor, mask: Tensor | None, length: int
) -> tuple[Tensor, Tensor]:
    """The sum of :func:`balance` over each run of ``length`` tokens, and how many runs are not all padding."""
    shape = (probabilities.shape[0] // max(length, 1), length)
    if mask is not None:
        probabilities = probabilities.masked_fill(~mask.unsqueeze(1), 0)
    sums_BE = probabilities.unflatten(0, shape).sum(1)
    slots_BS = chosen_ids.unflatten(0, shape).flatten(1) + 1
    counts_BE = slots_BS.new_zeros(shape[0], sums_BE.shape[1] + 1).scatter_add(1, slots_BS, torch.ones_like(slots_BS))[
        :, 1:
    ]
    slots_B = counts_BE.sum(1)
    tokens_B = slots_B // chosen_ids.shape[1]
    balances_B = (counts_BE * sums_BE).sum(1) * sums_BE.shape[1] / (slots_B * tokens_B).clamp(min=1)
    return balances_B.sum(), (slots_B > 0).sum()


def z_sum(logits: Tensor, mask: Tensor | None = None) -> Tensor:
    return token_sum(logits.logsumexp(1, keepdim=True).square(), mask).squeeze(0)


def variation(totals: Tensor) -> Tensor:
    """The squared coefficient of variation of a total for each expert."""
    return totals.var(correction=min(1, totals.shape[0] - 1)) / (totals.mean().square() + 1e-10)


def chance_of_selection(logits: Tensor, noisy_logits: Tensor, deviation: Tensor | float, k: int) -> Tensor:
    """[T, E]: how likely each expert is to be in a token's top k, if its own noise alone is drawn again."""
    if k == logits.shape[1]:
        return torch.ones_like(logits)
    last_in, first_out = noisy_logits.topk(k + 1, dim=1).values[:, k - 1 :].split(1, dim=1)
    to_beat = torch.where(noisy_logits > first_out, first_out, last_in)
    return torch.special.ndtr((logits - to_beat) / deviation)
