"""The router's keywords, and which of them go together."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from numbers import Real
from typing import Literal

DEFAULT_BALANCE_LOSS = 0.01

_CHOICES = {
    "score": ("softmax", "sigmoid", "sqrtsoftplus"),
    "select": ("top_k", "expert_choice"),
    "drop": ("position", "score"),
}
_LOSSES = ("balance_loss", "sequence_balance_loss", "z_loss", "load_loss", "importance_loss")
_CAPACITIES = ("capacity_factor", "eval_capacity_factor")
_TOKEN_CHOICE_ONLY = (
    *("groups", "random_second", "bias_update_rate", "renormalize"),
    *("balance_loss", "sequence_balance_loss", "load_loss", "importance_loss", *_CAPACITIES),
)


@dataclass(frozen=True, kw_only=True)
class RouterOptions:
    """docs/routing.md describes each."""

    router_bias: bool = False
    jitter: float = 0.0
    noise: float | Literal["learned"] = 0.0
    score: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"

    select: Literal["top_k", "expert_choice"] = "top_k"
    groups: int | None = None
    top_groups: int | None = None
    bias_update_rate: float | None = None
    random_second: bool = False

    renormalize: bool | None = None
    scale: float = 1.0

    capacity_factor: float | None = None
    eval_capacity_factor: float | None = None
    drop: Literal["position", "score"] = "position"

    balance_loss: float | None = None
    sequence_balance_loss: float = 0.0
    z_loss: float = 0.0
    load_loss: float = 0.0
    importance_loss: float = 0.0

    def check(self, num_experts: int, top_k: int) -> None:
        if top_k > num_experts:
            raise ValueError(f"top_k={top_k} is more than num_experts={num_experts}")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        self._check_numbers()
        self._check_groups(num_experts, top_k)
        if self.select == "expert_choice":
            for name in _TOKEN_CHOICE_ONLY:
                if getattr(self, name):
                    raise ValueError(f"{name}={getattr(self, name)} does not apply to select='expert_choice'")
        if self.random_second and top_k != 2:
            raise ValueError(f"random_second=True needs top_k=2, not {top_k}")
        if self.load_loss and not self.noise:
            raise ValueError("load_loss gets its gradient from the noise: set noise='learned' or a standard deviation")
        if self.load_loss and (self.groups or self.bias_update_rate is not None):
            raise ValueError("load_loss assumes a plain top-k, without groups or bias_update_rate; use balance_loss")

    def _check_numbers(self) -> None:
        for name in ("jitter", "noise", "bias_update_rate", "scale", *_CAPACITIES, *_LOSSES):
            value = getattr(self, name)
            if (value is None and getattr(RouterOptions, name) is None) or (name, value) == ("noise", "learned"):
                continue
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                also = " or 'learned'" if name == "noise" else ""
                raise ValueError(f"{name} must be a finite number that is not negative{also}, not {value!r}")
            if name in _CAPACITIES and value == 0:
                raise ValueError(f"{name}=0 would drop every token; None drops none")

    def _check_groups(self, num_experts: int, top_k: int) -> None:
        groups, top_groups = self.groups, self.top_groups
        if groups is None and top_groups is None:
            return
        if not isinstance(groups, int) or not isinstance(top_groups, int) or not 0 < top_groups <= groups:
            raise ValueError(f"{groups=} and {top_groups=} must both be integers, with 1 <= top_groups <= groups")
        if num_experts % groups:
            raise ValueError(f"{groups=} does not divide {num_experts=}")
        if top_groups * (num_experts // groups) < top_k:
            raise ValueError(f"{top_groups=} groups of {num_experts // groups} experts are too few for {top_k=}")

    @property
    def names_a_loss(self) -> bool:
        return any(getattr(self, name) for name in _LOSSES)

    @property
    def balance_coefficient(self) -> float:
        """The default applies only where nothing else balances the experts."""
        if self.balance_loss is not None:
            return self.balance_loss
        other_loss = self.sequence_balance_loss or self.load_loss or self.importance_loss
        balanced = other_loss or self.bias_update_rate is not None
        return 0.0 if balanced or self.select == "expert_choice" else DEFAULT_BALANCE_LOSS

    def changed(self) -> list[str]:
        return [f"{f.name}={getattr(self, f.name)!r}" for f in fields(self) if getattr(self, f.name) != f.default]
