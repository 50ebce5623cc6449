"""In place of ``fmoe.transformer``."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from moecore.activations import RowFunction
from moecore.compat.common import check_shapes
from moecore.compat.fastmoe.experts import ADVICE, Experts, Layout, _Expert
from moecore.compat.fastmoe.layers import FMoE
from moecore.compat.fastmoe.linear import FMoELinear
from moecore.precision import autocast_dtype, autocast_to, parameter_dtype

__all__ = ["FMoE", "FMoELinear", "FMoETransformerMLP", "_Expert"]


class FMoETransformerMLP(FMoE):
    """Takes the arguments of ``fmoe.FMoETransformerMLP``, and loads and saves its state dicts. See docs/migrating.md.

    ``checkpoint_layout`` is the one new argument: ``fused`` saves as FastMoE 1.0.0 did. Both layouts always load.
    """

    def __init__(
        self,
        num_expert: int = 32,
        d_model: int = 1024,
        d_hidden: int = 4096,
        activation: RowFunction | None = None,
        expert_dp_comm: str = "none",
        expert_rank: int = 0,
        *,
        checkpoint_layout: Layout = "per_expert",
        **kwargs: Any,
    ) -> None:
        def all_experts(d_model: int) -> Experts:
            function = nn.GELU() if activation is None else activation
            return Experts(num_expert, d_model, d_hidden, function, checkpoint_layout)

        super().__init__(num_expert, d_model, expert=all_experts, **kwargs)
        self.mark_parallel_comm(expert_dp_comm)

    def _add_experts(self, expert: Any) -> None:
        self.experts = expert(self.d_model)

    def expert_fn(self, inp: Any, fwd_expert_count: Tensor) -> Any:
        stacked = isinstance(self.experts, Experts)  # A subclass may have put a list of its own there.
        return self.experts(inp, fwd_expert_count) if stacked else super().expert_fn(inp, fwd_expert_count)

    def forward(self, inp: Tensor) -> Tensor:  # type: ignore[override]
        if inp.dim() == 0 or inp.shape[-1] != self.d_model:
            raise ValueError(f"inp must be [..., d_model] with d_model={self.d_model}, but is {list(inp.shape)}")
        return super().forward(inp.reshape(-1, self.d_model)).reshape(inp.shape)

    def _describe(self, experts: nn.Module | None = None) -> None:
        super()._describe(self.experts)

    def _compute(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        if not isinstance(self.experts, Experts) or type(self).expert_fn is not FMoETransformerMLP.expert_fn:
            return super()._compute(x, expert_ids, weights)
        dtype = autocast_dtype(x)
        x = x.to(parameter_dtype(self.experts, x.dtype)) if dtype is None else autocast_to(x, dtype)
        weights = weights if weights.dtype == x.dtype else weights.float()
        if self._expert_group is None:
            return self.experts(x, expert_ids, weights)
        return self._expert_group.run(self.experts, x, expert_ids, weights)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if isinstance(self.experts, Experts):
            self.experts.stack_checkpoint(state_dict, f"{prefix}experts.")
        gate_state = self.gate.state_dict(prefix=f"{prefix}gate.")
        check_shapes(state_dict, {key: value.shape for key, value in gate_state.items()}, ADVICE)
        super()._load_from_state_dict(state_dict, prefix, *rest)
