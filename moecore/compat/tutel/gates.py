"""Tutel's gates, which return logits. Their parameters have Tutel's names, order and random initial values."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from moecore.initialization import SelfInitializing
from moecore.precision import parameter_dtype
from moecore.routing import score


class _Gate(nn.Module):
    def __init__(self, num_global_experts: int, k: int, fp32_gate: bool, options: dict[str, Any]) -> None:
        super().__init__()
        if unknown := sorted(options.keys() - {"capacity_factor", "gate_noise"}):
            raise TypeError(f"gate_type has a key that this gate does not take: {unknown[0]!r}")
        if int(k) < 1:
            raise ValueError(f"k must be at least 1, not {k}")
        self.top_k = min(num_global_experts, int(k))
        self.fp32_gate = fp32_gate

    def _input(self, x: Tensor, projection: nn.Module) -> Tensor:
        if not self.fp32_gate:
            return x
        if parameter_dtype(projection, torch.float32) != torch.float32:
            projection.float()  # As in Tutel, such a gate undoes the model's .half().
        return x.float()


class LinearTopKGate(_Gate):
    def __init__(
        self, model_dim: int, num_global_experts: int, k: int = 1, fp32_gate: bool = False, **options: Any
    ) -> None:
        super().__init__(num_global_experts, k, fp32_gate, options)
        dtype = torch.float32 if fp32_gate else None
        self.wg = score.WideLinear(model_dim, num_global_experts, bias=False, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.wg(self._input(x, self.wg))


class CosineTopKGate(_Gate, SelfInitializing):
    def __init__(
        self,
        model_dim: int,
        num_global_experts: int,
        k: int = 1,
        fp32_gate: bool = False,
        proj_dim: int = 256,
        init_t: float = 0.5,
        **options: Any,
    ) -> None:
        super().__init__(num_global_experts, k, fp32_gate, options)
        self.init_t, self.temperature = init_t, nn.Parameter(torch.empty(1))
        self.cosine_projector = score.WideLinear(model_dim, proj_dim)
        # Drawn twice, so that a seed gives the values that it gives in Tutel.
        self.sim_matrix = nn.Parameter(torch.randn(proj_dim, num_global_experts))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.temperature, -math.log(self.init_t))
        nn.init.normal_(self.sim_matrix, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        projection = self.cosine_projector
        return score.cosine(self._input(x, projection), projection, self.sim_matrix.T, self.temperature)


GATES = {"top": LinearTopKGate, "cosine_top": CosineTopKGate}
