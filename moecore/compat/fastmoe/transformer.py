"""FastMoE's ``FMoETransformerMLP``."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moecore.activations import RowFunction
from moecore.compat.common import Layer, check_shapes, group_size
from moecore.compat.fastmoe.experts import ADVICE, Experts, Layout
from moecore.compat.fastmoe.gates import NaiveGate, SwitchGate
from moecore.precision import autocast_dtype, autocast_to


class FMoETransformerMLP(Layer):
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
        world_size: int = 1,
        mp_group: Any = None,
        slice_group: Any = None,
        moe_group: Any = None,
        top_k: int = 2,
        gate: Callable[..., nn.Module] = NaiveGate,
        gate_hook: Callable[[Tensor, Tensor, None], object] | None = None,
        mask: Tensor | None = None,
        mask_dict: Mapping[int, Tensor | float] | None = None,
        gate_bias: bool = True,
        checkpoint_layout: Layout = "per_expert",
    ) -> None:
        super().__init__()
        if world_size != 1 and (found := group_size(moe_group)) != world_size:
            raise ValueError(
                f"{world_size=}, but {'torch.distributed' if moe_group is None else 'moe_group'} has {found} "
                "processes. To keep every expert in each process, pass world_size=1 and the total as num_expert"
            )
        if world_size != 1:
            self._spread_over(moe_group, num_expert)
        self.slice_group = slice_group if mp_group is None else mp_group
        if self.slice_group is not None and self.slice_group.size() > 1:
            raise NotImplementedError(
                "slice_group and mp_group are not supported. Leave them out, and each process computes all of its "
                "tokens; or pass each its own slice of the tokens"
            )
        if isinstance(gate, nn.Module):
            raise TypeError(f"gate must be a class, such as {type(gate).__name__}, not an instance of one")
        self.num_expert, self.d_model, self.top_k = num_expert, d_model, top_k
        self.world_size, self.moe_group = world_size, moe_group
        self.gate_hook, self.mask, self.mask_dict = gate_hook, mask, mask_dict
        activation = nn.GELU() if activation is None else activation
        self.experts = Experts(num_expert, d_model, d_hidden, activation, checkpoint_layout)
        takes_bias = isinstance(gate, type) and issubclass(gate, NaiveGate)
        self.gate = gate(d_model, num_expert, world_size, top_k, **({"gate_bias": gate_bias} if takes_bias else {}))
        if isinstance(self.gate, SwitchGate):
            self.gate._spread = self._spread
        self.mark_parallel_comm(expert_dp_comm)

    def mark_parallel_comm(self, expert_dp_comm: str = "none") -> None:
        for module, comm in (self.experts, expert_dp_comm), (self.gate, "gate"):
            for parameter in module.parameters():
                parameter.dp_comm = comm  # type: ignore[attr-defined]

    def forward(self, inp: Tensor) -> Tensor:
        if inp.dim() == 0 or inp.shape[-1] != self.d_model:
            raise ValueError(f"inp must be [..., d_model] with d_model={self.d_model}, but is {list(inp.shape)}")
        x = inp.reshape(-1, self.d_model)
        compute: Callable[..., Tensor] = self.experts
        if self._spread is not None:
            self._spread.describe(self.experts, {"num_expert": self.num_expert, "gate": type(self.gate).__name__})
            compute = partial(self._spread.run, self.experts)
        expert_ids, weights = self.gate(x)
        if self.gate_hook is not None:
            self.gate_hook(expert_ids, weights, None)
        expert_ids, weights = expert_ids.reshape(-1, self.top_k), weights.reshape(-1, self.top_k)
        dtype = autocast_dtype(x)
        x = x.to(self.experts.htoh4.weight.dtype) if dtype is None else autocast_to(x, dtype)
        weights = weights if weights.dtype == x.dtype else weights.float()
        if self.mask is None or self.mask_dict is None:
            return compute(x, expert_ids, weights).reshape(inp.shape)

        # Here a token whose mask is not zero skips the experts, which all answer with its entry in mask_dict.
        kinds = self.mask.reshape(-1, 1)
        y = compute(x, expert_ids.masked_fill(kinds != 0, -1), weights)
        for kind, answer in self.mask_dict.items():
            y = torch.where(kinds == kind, (weights.sum(1, keepdim=True) * answer).to(y.dtype), y)
        return y.reshape(inp.shape)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        self.experts.stack_checkpoint(state_dict, f"{prefix}experts.")
        gate_state = self.gate.state_dict(prefix=f"{prefix}gate.")
        check_shapes(state_dict, {key: value.shape for key, value in gate_state.items()}, ADVICE)
        super()._load_from_state_dict(state_dict, prefix, *rest)
