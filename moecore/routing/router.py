"""The built-in router: the steps of routing, put together as its options say."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moecore.initialization import SelfInitializing
from moecore.precision import accumulation_dtype, parameter_dtype, without_autocast
from moecore.routing import limit, losses, score, select
from moecore.routing.options import RouterOptions
from moecore.routing.pooling import pool
from moecore.routing.protocol import Peers, Routing
from moecore.routing.tally import Tally


class Choices(NamedTuple):
    """What a call's losses are made from."""

    chosen_ids: Tensor  # [T, K], before any slot was dropped
    weights: Tensor | None  # [T, K], for the importance loss
    logits: Tensor  # [T, E]
    noisy_logits: Tensor
    deviation: Tensor | None  # of learned noise
    mask: Tensor | None  # [T]


class Router(SelfInitializing):
    """Tokens [T, H] and an optional boolean mask [T] -> :class:`Routing`."""

    selection_bias: Tensor | None
    has_replicas = False  # update_bias has seen that every rank holds this router.

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        options: RouterOptions,
        scorer: nn.Module | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        options.check(num_experts, top_k)
        if scorer is not None and options.router_bias:
            raise ValueError("router_bias=True belongs to the built-in linear scorer; give your scorer its own bias")
        self.hidden_size, self.num_experts, self.top_k, self.options = hidden_size, num_experts, top_k, options
        self.renormalize = top_k > 1 if options.renormalize is None else options.renormalize
        self.has_loss = options.names_a_loss or options.balance_coefficient > 0
        self.capacities = {True: _ratio(options.capacity_factor), False: _ratio(options.eval_capacity_factor)}

        def parameter(wanted: bool, *shape: int) -> nn.Parameter | None:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if wanted else None

        self.scorer = scorer
        self.weight = parameter(scorer is None, num_experts, hidden_size)
        self.bias = parameter(options.router_bias, num_experts)
        self.noise_weight = parameter(options.noise == "learned", num_experts, hidden_size)
        biased = options.bias_update_rate is not None
        wide = accumulation_dtype(dtype or torch.get_default_dtype())
        self.register_buffer("selection_bias", torch.empty(num_experts, device=device, dtype=wide) if biased else None)
        self.demand = Tally(num_experts, device) if options.bias_update_rate else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.uniform_(self.weight, -(self.hidden_size**-0.5), self.hidden_size**-0.5)
        for tensor in self.bias, self.noise_weight, self.selection_bias:
            if tensor is not None:
                nn.init.zeros_(tensor)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Routing:
        options, tokens = self.options, None
        with without_autocast(x):
            logits, noisy_logits, deviation = self.score(x)
            if options.select == "expert_choice":
                chosen_ids, weights, tokens = select.expert_choice(
                    score.squash(noisy_logits, options.score), self.top_k, mask
                )
                expert_ids = chosen_ids
            else:
                chosen_ids, weights = self._select(noisy_logits)
                if mask is not None:
                    chosen_ids = chosen_ids.masked_fill(~mask.unsqueeze(1), -1)
                expert_ids = self._limit(chosen_ids, weights, noisy_logits, mask)
            if options.scale != 1:
                weights = weights * options.scale
        if self.demand is not None and self.training:
            self.demand.add(chosen_ids)
        loss = None
        if self.has_loss:
            loss = partial(self.loss, Choices(chosen_ids, weights, logits, noisy_logits, deviation, mask))
        return Routing(expert_ids, weights, loss, tokens, chosen_ids, logits, noisy_logits)

    def score(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The logits, the same with their noise, and a learned noise's deviation. Call it with autocast off."""
        options, weight = self.options, self.weight
        seen = score.jitter(x, options.jitter) if self.training and options.jitter else x
        if weight is None:
            assert self.scorer is not None
            dtype = parameter_dtype(self.scorer, x.dtype)
            logits = score.checked(self.scorer(seen.to(dtype)), x, self.num_experts)
        elif x.device != weight.device:
            raise ValueError(f"x is on {x.device}, but the layer is on {weight.device}")
        else:
            logits = score.linear(seen, weight, self.bias)
        if not (self.training and options.noise):
            return logits, logits, None
        deviation = None if self.noise_weight is None else score.learned_noise(x, self.noise_weight)
        return logits, logits + torch.randn_like(logits) * self._spread(deviation), deviation

    def _spread(self, deviation: Tensor | None) -> Tensor | float:
        return float(self.options.noise) if deviation is None else deviation

    def _select(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        options, bias = self.options, self.selection_bias
        merit = logits.detach()  # Every kind of score rises with its logit, and rounding would make ties.
        if bias is not None or options.groups is not None:
            merit = score.squash(merit, options.score)
            merit = merit if bias is None else merit + bias
        if options.groups is not None and options.top_groups is not None:
            merit = select.within_best_groups(merit, options.groups, options.top_groups)
        expert_ids = select.best(merit, self.top_k)[1]
        if self.renormalize:
            return expert_ids, score.log_scores(logits.gather(1, expert_ids), options.score).softmax(1)
        return expert_ids, score.squash(logits, options.score).gather(1, expert_ids)

    def _limit(self, chosen_ids: Tensor, weights: Tensor, logits: Tensor, mask: Tensor | None) -> Tensor:
        expert_ids = chosen_ids
        if self.training and self.options.random_second:
            expert_ids = select.random_second(expert_ids, weights)
        ratio = self.capacities[self.training]
        if ratio is None:
            return expert_ids
        if self.options.drop == "position":
            places = limit.places_by_choice(expert_ids, self.num_experts)
        else:
            scores = score.squash(logits.detach(), self.options.score).gather(1, expert_ids.clamp(min=0))
            places = limit.places_in_order(expert_ids, self.num_experts, scores)
        slots = self.top_k * (expert_ids.shape[0] if mask is None else mask.sum())
        divisor = ratio[1] * self.num_experts
        return limit.drop(expert_ids, places, (ratio[0] * slots + divisor - 1) // divisor)

    def loss(self, choices: Choices, peers: Peers | None = None, sequence_length: int | None = None) -> Tensor:
        """The sum of the losses, each times its coefficient."""
        options = self.options
        with without_autocast(choices.logits):
            sums = pool(self._sums(choices, sequence_length), peers)
            tokens = sums["tokens"].clamp(min=1)
            terms = []
            if options.balance_coefficient:
                balance = losses.balance(sums["counts"], sums["probabilities"] / tokens)
                terms.append(options.balance_coefficient * balance)
            if options.sequence_balance_loss:
                terms.append(options.sequence_balance_loss * sums["balances"] / sums["sequences"].clamp(min=1))
            if options.z_loss:
                terms.append(options.z_loss * sums["z"] / tokens)
            if options.importance_loss:
                terms.append(options.importance_loss * losses.variation(sums["importance"]))
            if options.load_loss:
                load = sums.get("load", sums["counts"]).to(choices.logits.dtype)
                terms.append(options.load_loss * losses.variation(load))
            return sum(terms[1:], terms[0])

    def _sums(self, choices: Choices, sequence_length: int | None) -> dict[str, Tensor]:
        """All that the losses need, as sums over this call's tokens, which ranks can pool."""
        options, (chosen_ids, weights, logits, noisy_logits, deviation, mask) = self.options, choices
        sums = {
            "tokens": logits.new_full((), logits.shape[0], dtype=torch.int64) if mask is None else mask.sum(),
            "counts": limit.count(chosen_ids, self.num_experts),
        }
        if options.balance_coefficient or options.sequence_balance_loss:
            probabilities = score.log_scores(noisy_logits, options.score).softmax(1)
            if options.balance_coefficient:
                sums["probabilities"] = losses.token_sum(probabilities, mask)
            if options.sequence_balance_loss:
                length = logits.shape[0] if sequence_length is None else sequence_length
                sums["balances"], sums["sequences"] = losses.sequence_balance(chosen_ids, probabilities, mask, length)
        if options.z_loss:
            sums["z"] = losses.z_sum(logits, mask)
        if options.importance_loss and weights is not None:
            sums["importance"] = limit.total(chosen_ids, weights, self.num_experts)
        if options.load_loss and noisy_logits is not logits:
            chances = losses.chance_of_selection(logits, noisy_logits, self._spread(deviation), self.top_k)
            sums["load"] = losses.token_sum(chances, mask)
        return sums

    def update_bias(self, counts: Tensor) -> None:
        """Move the selection bias one step towards the experts that ``counts`` [E] shows in less demand."""
        self._restore_bias()  # A framework may have cast or replaced the buffer itself.
        assert self.selection_bias is not None and self.options.bias_update_rate is not None
        shortfall = counts.sum() - counts * self.num_experts
        self.selection_bias.add_(shortfall.sign().to(self.selection_bias), alpha=self.options.bias_update_rate)

    def _restore_bias(self) -> None:
        """Keep the selection bias writable, and in float32: its steps are smaller than a half type's spacing."""
        if (bias := self.selection_bias) is None:
            return
        if bias.dtype != accumulation_dtype(bias.dtype) or bias.is_inference():
            with torch.inference_mode(False):
                self.selection_bias = bias.to(accumulation_dtype(bias.dtype), copy=True)
        if self.demand is not None:
            self.demand.move(bias.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Router:
        before = self.selection_bias
        super()._apply(fn, recurse)
        after = self.selection_bias
        if before is not None and after is not None and after.dtype != accumulation_dtype(after.dtype):
            self.selection_bias = (after if before.is_meta else before).to(after.device, torch.float32)
        self._restore_bias()
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._restore_bias()
        super()._load_from_state_dict(*arguments)
        self._restore_bias()

    def extra_repr(self) -> str:
        sizes = f"hidden_size={self.hidden_size}, num_experts={self.num_experts}, top_k={self.top_k}"
        return ", ".join((sizes, *self.options.changed()))


def _ratio(factor: float | None) -> tuple[int, int] | None:
    """Capacities are worked out in integers: in floats, ceil(1.1 * 100) is 111."""
    return None if factor is None else Fraction(float(factor)).limit_denominator(10**6).as_integer_ratio()
