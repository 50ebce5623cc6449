"""The expert computation in plain torch, for any device and float type: dispatch, compute, combine.

Shape suffixes: T tokens, K slots for each token, S = T * K slots in expert order, H hidden size, I intermediate size,
N = I or 2I, R an adapter's rank.
"""

from __future__ import annotations

import torch
from torch import Tensor

from moecore.activations import Activation, RowFunction, activate, check_activated
from moecore.backends.portable import grouped, packed
from moecore.precision import accumulation_dtype
from moecore.weights import LoRA, Projection, QuantizedWeights


def experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    first: Projection,
    second: Projection,
    activation: Activation | RowFunction,
    interleaved: bool,
    fp8_activations: bool,
) -> Tensor:
    """``moecore.experts`` on validated arguments. Everything between the matrix products runs in float32 or wider."""
    wide, num_tokens = accumulation_dtype(x.dtype), x.shape[0]
    token_S, weight_S, bounds = sort_slots(expert_ids, weights.to(wide), num_experts=first.matrix.shape[0])
    weight_S1 = weight_S.unsqueeze(1)

    if isinstance(first.matrix, QuantizedWeights):
        operand = packed.as_fp8(x.to(wide)) if fp8_activations else x.to(wide)
        z_SN = packed.gather_matmul(operand, first.matrix, token_S, bounds)
        if first.bias is not None:
            z_SN = z_SN + _gather_matmul(
                x.new_ones(num_tokens, 1, dtype=wide), first.bias.unsqueeze(2), token_S, bounds
            )
    else:
        z_SN = grouped.gather_matmul(x, first.matrix.to(x.dtype), token_S, bounds, first.bias)
    if first.lora is not None:
        low_SR = _shrink(x.to(wide), first.lora, token_S, bounds)
        z_SN = z_SN + _gather_matmul(low_SR, first.lora.b, _each_row(token_S), bounds)

    # The user's own activation sees x's dtype, as it does on the kernels: it may have parameters of that type.
    activated_SI = activate(z_SN.to(wide if isinstance(activation, Activation) else x.dtype), activation, interleaved)
    check_activated(activated_SI, z_SN, second.matrix.shape)
    # Weighing before the second product means that no [S, H] tensor is ever made, or kept for the backward pass.
    weighted_SI = (activated_SI * weight_S1).to(wide)

    if isinstance(second.matrix, QuantizedWeights):
        operand = packed.as_fp8(weighted_SI) if fp8_activations else weighted_SI
        y_TH = packed.matmul_scatter(operand, second.matrix, token_S, bounds, num_tokens)
    else:
        y_TH = _matmul_scatter(weighted_SI.to(x.dtype), second.matrix, token_S, bounds, num_tokens)
    if second.lora is not None:
        low_SR = _shrink(weighted_SI, second.lora, _each_row(token_S), bounds)
        y_TH = y_TH + _matmul_scatter(low_SR, second.lora.b, token_S, bounds, num_tokens)
    if second.bias is not None:
        # A bias is a matrix of width one. Unlike indexing, the product sums its gradient in a fixed order.
        y_TH = y_TH + _matmul_scatter(weight_S1, second.bias.unsqueeze(2), token_S, bounds, num_tokens)
    return y_TH.to(x.dtype)


def _gather_matmul(x: Tensor, w: Tensor, tokens: Tensor, bounds: Tensor) -> Tensor:
    return grouped.gather_matmul(x, w.to(x.dtype), tokens, bounds, None)


def _matmul_scatter(rows: Tensor, w: Tensor, tokens: Tensor, bounds: Tensor, num_tokens: int) -> Tensor:
    return grouped.matmul_scatter(rows, w.to(rows.dtype).mT, tokens, bounds, num_tokens)


def _shrink(x: Tensor, lora: LoRA, tokens: Tensor, bounds: Tensor) -> Tensor:
    return _gather_matmul(x, lora.a, tokens, bounds) * lora.scale


def _each_row(token_S: Tensor) -> Tensor:
    return torch.arange(token_S.shape[0], device=token_S.device)


def sort_slots(expert_ids: Tensor, weights: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Order the [T, K] slots by expert, and return each one's token and weight, and the experts' bounds.

    Expert ``e`` has slots ``bounds[e]:bounds[e + 1]``. Empty slots come after the last bound, with weight zero.
    """
    filled_TK = (expert_ids >= 0) & (expert_ids < num_experts)
    expert_S, slot_S = torch.where(filled_TK, expert_ids, num_experts).flatten().sort(stable=True)
    bounds = torch.searchsorted(expert_S, torch.arange(num_experts + 1, dtype=expert_S.dtype, device=expert_S.device))
    weight_S = torch.where(filled_TK, weights, 0).flatten().index_select(0, slot_S)
    token_S = slot_S // max(expert_ids.shape[1], 1)
    # Every product reads the bounds, and would otherwise wait for the device each time.
    return token_S, weight_S, bounds if bounds.is_meta else bounds.cpu()
