"""Megatron-Core's ``SequentialMLP`` experts on moecore."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor, nn

from moecore.activations import Activation
from moecore.integrations.stacking import replace_forwards, stacked
from moecore.sorted import sorted_experts
from moecore.torch_private import forward_pre_hooks

_UNSUPPORTED = ("fp8", "fp4", "delay_wgrad_compute", "use_te_activation_func", "activation_func_tanh_clamp_scale")


def use_moecore(model: nn.Module) -> nn.Module:
    """Run every ``SequentialMLP`` in ``model`` on moecore, in place. Parameters and checkpoints stay as they are."""
    replace_forwards(model, {SequentialMLP: _checked_forward})
    return model


def _checked_forward(module: Any) -> Callable[..., Any]:
    config = module.config
    if name := next((name for name in _UNSUPPORTED if getattr(config, name, None)), None):
        raise NotImplementedError(f"moecore cannot run Megatron's experts with {name}={getattr(config, name)!r}")
    if module.tp_group is not None and module.tp_group.size() > 1:
        raise NotImplementedError("moecore needs whole experts: set expert_tensor_parallel_size=1")
    return partial(_forward, _activation(config))


def _activation(config: Any) -> Any:
    function, gated = config.activation_func, config.gated_linear_unit
    limit, offset = config.activation_func_clamp_value or float("inf"), config.glu_linear_offset
    name = {F.silu: "silu", F.gelu: "gelu", F.relu: "relu"}.get(function)
    if name is not None:
        return Activation(name, True, limit=limit, up_offset=offset) if gated else Activation(name, False)  # type: ignore[arg-type]
    return partial(_gate, function, limit, offset) if gated else function


def _gate(function: Callable[[Tensor], Tensor], limit: float, offset: float, z: Tensor) -> Tensor:
    gate, up = z.chunk(2, dim=1)
    return function(gate.clamp(max=limit)) * (up.clamp(-limit, limit) + offset)


def _forward(activation: Any, module: Any, rows: Tensor, counts: Tensor, probs: Tensor) -> tuple[Tensor, None]:
    weights: Tensor | None = probs
    if module.config.moe_apply_probs_on_input:
        rows, weights = (probs.unsqueeze(1) * rows).to(rows.dtype), None
    pairs = [(expert.linear_fc1, expert.linear_fc2) for expert in module.local_experts]
    for linear in (linear for pair in pairs for linear in pair):
        # Under overlap_param_gather, Megatron's DDP waits for a module's parameters in this hook.
        for hook in forward_pre_hooks(linear):
            hook(linear, ())
    return sorted_experts(rows, counts, *stacked(pairs), activation, weights=weights), None
