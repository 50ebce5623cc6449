"""DeepSpeed's experts on moecore: AutoEP's ``GroupedExperts``, and those of ``deepspeed.moe.layer.MoE``."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from deepspeed.moe.ep_experts import GroupedExperts, get_expert_activation
from deepspeed.moe.experts import Experts
from torch import Tensor, nn

from moecore.activations import Activation
from moecore.compat.common import fused_name
from moecore.functional import experts
from moecore.integrations.stacking import replace_forwards, stacked
from moecore.sorted import sorted_experts
from moecore.torch_private import is_unaltered


def use_moecore(model: nn.Module) -> nn.Module:
    """Run the experts in ``model`` on moecore, in place. Parameters and checkpoints stay as they are."""
    replace_forwards(model, {GroupedExperts: _checked_grouped, Experts: _checked_copies})
    return model


def _checked_grouped(module: Any) -> Callable[..., Tensor]:
    alpha, limit = module.activation_alpha, module.activation_limit
    fused = {
        "swiglu": Activation("silu", True),
        "swiglu_clamped": Activation("silu", True, limit=limit),
        "swiglu_oai": Activation("silu", True, alpha=alpha, limit=limit, up_offset=1.0),
    }
    own = partial(_gate, get_expert_activation(module.activation).fn, alpha, limit)
    return partial(_grouped, fused.get(module.activation, own))


def _gate(function: Callable[..., Tensor], alpha: float, limit: float, z: Tensor) -> Tensor:
    return function(*z.chunk(2, dim=1), alpha, limit)


def _grouped(
    activation: Any, module: Any, x: Tensor, counts: Tensor, *, row_weights: Tensor | None = None, **options: Any
) -> Tensor:
    # Deferred weight gradients and quantised products are DeepSpeed's own.
    if module.grouped_mm_fn is not None or any(value is not None for value in options.values()):
        return GroupedExperts.forward(module, x, counts, row_weights=row_weights, **options)
    w_in, w_out = torch.cat((module.w1, module.w3), dim=1).to(x.dtype), module.w2.to(x.dtype)
    return sorted_experts(x, counts.long(), w_in, w_out, activation=activation, weights=row_weights)


def _checked_copies(module: Any) -> Callable[..., Tensor]:
    if not _are_plain(module):
        raise NotImplementedError(
            "moecore runs a DeepSpeed expert that is nn.Sequential(nn.Linear, an activation without parameters, "
            f"nn.Linear), with no hooks, and not {module.deepspeed_experts[0]}"
        )
    return _copies


def _are_plain(module: Any) -> bool:
    return all(
        is_unaltered(expert, nn.Sequential)
        and len(expert) == 3
        and is_unaltered(expert[0], nn.Linear)
        and is_unaltered(expert[2], nn.Linear)
        and not expert[1].state_dict()
        for expert in module.deepspeed_experts
    )


def _copies(module: Any, inputs: Tensor) -> Tensor:
    """``inputs`` is [ranks, local experts, capacity, H]."""
    if not _are_plain(module):  # An adapter or a hook has been added since.
        return Experts.forward(module, inputs)
    own = module.deepspeed_experts
    ids = torch.arange(len(own), device=inputs.device).view(1, -1, 1).expand(inputs.shape[:3]).reshape(-1, 1)
    parameters, activation = stacked([(expert[0], expert[2]) for expert in own]), fused_name(own[0][1]) or own[0][1]
    ones = torch.ones_like(ids, dtype=torch.float32)
    return experts(inputs.flatten(0, 2), ids, ones, *parameters, activation).view_as(inputs)  # type: ignore[call-arg, arg-type]
