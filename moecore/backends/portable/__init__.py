"""The expert computation in plain torch, for any device and float type: dispatch, compute, combine.

Shape suffixes: T tokens, K slots for each token, S = T * K slots in expert order, H hidden size, I intermediate size,
N = I or 2I.
"""

from __future__ import annotations

import torch
from torch import Tensor

from moecore.activations import Activation, RowFunction, activate
from moecore.backends.portable.grouped import gather_matmul, matmul_scatter
from moecore.precision import accumulation_dtype


def experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: Activation | RowFunction,
    interleaved: bool,
) -> Tensor:
    """``moecore.experts`` on validated arguments. Everything between the matrix products runs in float32 or wider."""
    wide = accumulation_dtype(x.dtype)
    token_S, weight_S, bounds = sort_slots(expert_ids, weights.to(wide), num_experts=w_in.shape[0])
    weight_S1 = weight_S.unsqueeze(1)

    z_SN = gather_matmul(x, w_in, token_S, bounds, b_in)
    # The user's own activation sees x's dtype, as it does on the kernels: it may have parameters of that type.
    activated_SI = activate(z_SN.to(wide) if isinstance(activation, Activation) else z_SN, activation, interleaved)
    if activated_SI.shape != (z_SN.shape[0], w_out.shape[2]):
        raise ValueError(
            f"the activation turned {list(z_SN.shape)} into {list(activated_SI.shape)}, "
            f"but w_out {list(w_out.shape)} needs {w_out.shape[2]} columns"
        )
    # Weighing before the second product means that no [S, H] tensor is ever made, or kept for the backward pass.
    weighted_SI = (activated_SI * weight_S1).to(x.dtype)
    y_TH = matmul_scatter(weighted_SI, w_out.mT, token_S, bounds, x.shape[0])
    if b_out is not None:
        # A bias is a matrix of width one. Unlike indexing, the product sums its gradient in a fixed order.
        y_TH = y_TH + matmul_scatter(weight_S1, b_out.to(wide).unsqueeze(1), token_S, bounds, x.shape[0])
    return y_TH.to(x.dtype)


def sort_slots(expert_ids: Tensor, weights: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Order the [T, K] slots by expert, and return each one's token and weight, and the experts' bounds.

    Expert ``e`` has slots ``bounds[e]:bounds[e + 1]``. Empty slots come after the last bound, with weight zero.
    """
    filled_TK = (expert_ids >= 0) & (expert_ids < num_experts)
    expert_S, slot_S = torch.where(filled_TK, expert_ids, num_experts).flatten().sort(stable=True)
    bounds = torch.searchsorted(expert_S, torch.arange(num_experts + 1, dtype=expert_S.dtype, device=expert_S.device))
    weight_S = torch.where(filled_TK, weights, 0).flatten().index_select(0, slot_S)
    return slot_S // max(expert_ids.shape[1], 1), weight_S, bounds
