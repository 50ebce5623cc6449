"""In place of ``fmoe.layers``."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moecore.compat.collectives import group_size
from moecore.compat.common import Layer
from moecore.compat.fastmoe.functions import AllGather, MOEGather, MOEScatter, Slice, ensure_comm, prepare_forward
from moecore.compat.fastmoe.gates import NaiveGate
from moecore.torch_private import tree_leaves, tree_map

Expert = Callable[[int], nn.Module]  # d_model -> a module that takes rows and their count
fmoe_faster_schedule = False  # Copies of FastMoE's forward pass read this.


def switch_from_env(key: str, default: bool = False) -> bool:
    return os.environ[key] in ("1", "ON") if key in os.environ else default


def mark_module_parallel_comm(module: nn.Module, comm: str) -> None:
    for parameter in module.parameters():
        parameter.dp_comm = comm  # type: ignore[attr-defined]


def _fmoe_general_global_forward(
    inp: Any, gate: Tensor, expert_fn: Callable[[Any, Tensor], Any], num_expert: int, world_size: int, **kwargs: Any
) -> Any:
    """A row of ``expert_fn``'s output for each of the slots in ``gate``, [T] or [T, K]. A dropped slot's is zero."""
    slots, local, arriving, counts, total = prepare_forward(gate, num_expert, world_size)
    tokens = slots // gate.shape[1] if gate.dim() == 2 else slots
    rows = tree_map(lambda each: MOEScatter.apply(each, tokens, local, arriving, total, world_size), inp)
    outputs = expert_fn(rows, counts)
    return tree_map(lambda each: MOEGather.apply(each, slots, local, arriving, gate.numel(), world_size), outputs)


class FMoE(Layer):
    """Takes the arguments of ``fmoe.FMoE``: tokens [T, ...], or a list or dict of such, through your own experts.

    Without ``expert``, a subclass sets ``self.experts`` to one module that takes sorted rows and each expert's count.
    """

    experts: Any

    def __init__(
        self,
        num_expert: int = 32,
        d_model: int = 1024,
        world_size: int = 1,
        mp_group: Any = None,
        slice_group: Any = None,
        moe_group: Any = None,
        top_k: int = 2,
        gate: Callable[..., nn.Module] = NaiveGate,
        expert: Expert | list[Expert] | None = None,
        gate_hook: Callable[[Tensor, Tensor, None], object] | None = None,
        mask: Tensor | None = None,
        mask_dict: Mapping[int, Tensor | float] | None = None,
        gate_bias: bool = True,
    ) -> None:
        super().__init__()
        if world_size != 1 and (found := group_size(moe_group)) != world_size:
            raise ValueError(
                f"{world_size=}, but {'torch.distributed' if moe_group is None else 'moe_group'} has {found} "
                "processes. To keep every expert in each process, pass world_size=1 and the total as num_expert"
            )
        if isinstance(gate, nn.Module):
            raise TypeError(f"gate must be a class, such as {type(gate).__name__}, not an instance of one")
        self.num_expert = len(expert) if isinstance(expert, list) else num_expert
        self.d_model, self.top_k, self.world_size, self.moe_group = d_model, top_k, world_size, moe_group
        self.gate_hook, self.mask, self.mask_dict = gate_hook, mask, mask_dict
        self.slice_group = slice_group if mp_group is None else mp_group
        self.slice_size: int = 1 if self.slice_group is None else self.slice_group.size()
        self.slice_rank: int = 0 if self.slice_group is None else self.slice_group.rank()
        if world_size != 1:
            self._join_expert_group(moe_group, self.num_expert)
        self.experts_fused = expert is None
        self._add_experts(expert)
        options = {"gate_bias": gate_bias} if isinstance(gate, type) and issubclass(gate, NaiveGate) else {}
        self.gate = gate(d_model, self.num_expert, world_size, top_k, **options)

    def _add_experts(self, expert: Expert | list[Expert] | None) -> None:
        if expert is not None:
            kinds = expert if isinstance(expert, list) else [expert] * self.num_expert
            self.experts = nn.ModuleList(kind(self.d_model) for kind in kinds)

    def mark_parallel_comm(self, expert_dp_comm: str = "none") -> None:
        for module in self.experts if isinstance(self.experts, list) else [self.experts]:
            if module is not None:
                mark_module_parallel_comm(module, expert_dp_comm)
        mark_module_parallel_comm(self.gate, "gate")

    def expert_fn(self, inp: Any, fwd_expert_count: Tensor) -> Any:
        if self.experts_fused:
            return self.experts(inp, fwd_expert_count)
        runs = zip(self.experts, inp.split(fwd_expert_count.tolist()), fwd_expert_count.split(1), strict=True)
        return torch.cat([expert(rows, count) for expert, rows, count in runs])

    def expert_fn_single(self, inp: Any, fwd_expert_count: Tensor, idx: int) -> Any:
        return self.experts[idx](inp, fwd_expert_count)

    def forward(self, moe_inp: Any) -> Any:
        first, *others = tree_leaves(moe_inp)
        if any(each.shape[0] != first.shape[0] for each in others):
            raise ValueError(f"the inputs must have equally many rows, not {[len(each) for each in (first, *others)]}")
        if self._expert_group is not None:
            ensure_comm(first, self.moe_group)
            self._describe()
        slicing = self.slice_rank, self.slice_size, self.slice_group
        if self.slice_size > 1:
            moe_inp = tree_map(lambda each: Slice.apply(each, *slicing), moe_inp)
        expert_ids, weights = self.gate(moe_inp)
        if self.gate_hook is not None:
            self.gate_hook(expert_ids, weights, None)
        expert_ids, weights = expert_ids.reshape(-1, self.top_k), weights.reshape(-1, self.top_k)

        if self.mask is None or self.mask_dict is None:
            y = self._compute(moe_inp, expert_ids, weights)
        else:
            # A token whose mask is not zero skips the experts, which all answer with its entry in mask_dict.
            kinds = self.mask.reshape(-1, 1).to(weights.device)
            y = self._compute(moe_inp, expert_ids.masked_fill(kinds != 0, -1), weights)
            for kind, answer in self.mask_dict.items():
                y = _replaced(y, kinds == kind, weights.sum(1, keepdim=True) * answer)
        return tree_map(lambda each: AllGather.apply(each, *slicing), y) if self.slice_size > 1 else y

    def _describe(self, experts: nn.Module | None = None) -> None:
        assert self._expert_group is not None
        self._expert_group.describe(experts, {"num_expert": self.num_expert, "gate": type(self.gate).__name__})

    def _compute(self, x: Any, expert_ids: Tensor, weights: Tensor) -> Any:
        if self._expert_group is not None:
            self._expert_group.of_each_rank([], weights.device)

        def weighted_sum(y_SH: Tensor) -> Tensor:
            return torch.bmm(weights.unsqueeze(1).to(y_SH.dtype), y_SH.unflatten(0, weights.shape)).squeeze(1)

        outputs = _fmoe_general_global_forward(x, expert_ids, self.expert_fn, self.num_expert, self.world_size)
        return tree_map(weighted_sum, outputs)


def _replaced(outputs: Any, where: Tensor, values: Tensor) -> Any:
    return tree_map(lambda each: torch.where(where, values.to(each.dtype), each), outputs)
