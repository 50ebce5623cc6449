"""In place of ``fmoe.linear``."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moecore.initialization import SelfInitializing


class MOELinear:
    @staticmethod
    def apply(rows: Tensor, counts: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Each expert's run of ``rows`` times its matrix of ``weight`` [E, out, in]."""
        biases = [None] * len(weight) if bias is None else bias
        return torch.cat([F.linear(*each) for each in zip(rows.split(counts.tolist()), weight, biases, strict=True)])


class FMoELinear(SelfInitializing):
    """One projection of several experts, for rows that are in the order of their experts."""

    def __init__(
        self, num_expert: int, in_feat: int, out_feat: int, bias: bool = True, rank: int = 0, *, draw: bool = True
    ) -> None:
        super().__init__()
        self.num_expert, self.in_feat, self.out_feat, self.rank = num_expert, in_feat, out_feat, rank
        self.weight = nn.Parameter(torch.empty(num_expert, out_feat, in_feat))
        self.bias = nn.Parameter(torch.zeros(num_expert, out_feat)) if bias else None
        if draw:
            self.reset_parameters()

    def reset_parameters(self) -> None:
        """As FastMoE does it, whose 3-dimensional weights make the fan-in ``out_feat * in_feat``."""
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, inp: Tensor, fwd_expert_count: Tensor) -> Tensor:
        return MOELinear.apply(inp.type_as(self.weight), fwd_expert_count, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"num_expert={self.num_expert}, in_feat={self.in_feat}, out_feat={self.out_feat}"
        return f"{sizes}, bias={self.bias is not None}"


def normal_from_numpy_(linear: Any, rng: Any, sigma: float) -> None:
    """Draw the weight from a numpy generator, and zero the bias, as ``fmoe.megatron`` does."""
    linear.weight.detach().copy_(torch.from_numpy(rng.normal(0.0, sigma, tuple(linear.weight.shape))))
    if linear.bias is not None:
        linear.bias.detach().zero_()
