"""The CUDA back end: whether it can serve a call, and the call."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from moecore.activations import Activation, RowFunction
from moecore.backends.cuda import ops, passes
from moecore.backends.cuda.library import backend_info, why_no_library
from moecore.weights import Projection

__all__ = ["backend_info", "experts", "experts_unfused", "why_not"]

MAX_EXPERTS = 4096


def why_not(x: Tensor, first: Projection, second: Projection) -> str | None:
    """None where the kernels serve; otherwise the reason, which never quotes a token count."""
    if not x.is_cuda:
        return f"the kernels need tensors on a CUDA device, and x is on {x.device}"
    if x.dtype is not torch.bfloat16 and x.dtype is not torch.float16:
        return f"the kernels take bfloat16 or float16, and x is {x.dtype}. Convert the model, or use torch.autocast"
    num_experts, hidden, intermediate = second.matrix.shape
    if hidden % 8 or intermediate % 8 or not hidden or not intermediate:
        return f"the kernels need widths that are positive multiples of 8, and H={hidden}, I={intermediate}"
    if not 0 < num_experts <= MAX_EXPERTS:
        return f"the kernels take 1 to {MAX_EXPERTS} experts, and there are {num_experts}"
    if first.matrix.shape[1] % 8:
        return f"the kernels need widths that are multiples of 8, and w_in has {first.matrix.shape[1]} rows an expert"
    if any(each.lora is not None or not isinstance(each.matrix, Tensor) for each in (first, second)):
        return "the kernels take plain weights without adapters"
    return why_no_library(x.get_device())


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
    """``moecore.experts`` on validated arguments that `why_not` accepts."""
    assert isinstance(first.matrix, Tensor) and isinstance(second.matrix, Tensor)
    w_in, w_out, b_in, b_out = first.matrix.to(x.dtype), second.matrix.to(x.dtype), first.bias, second.bias
    if not isinstance(activation, Activation):
        return experts_unfused(x, expert_ids, weights, w_in, w_out, b_in, b_out, activation)
    fused = passes.describe(activation, interleaved)
    trains = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (x, weights, w_in, w_out, b_in, b_out)
    )
    if ops.is_watched(x, w_in):
        return ops.experts(x, expert_ids, weights, w_in, w_out, b_in, b_out, *fused, trains)[0]
    # The dispatcher would cost a small call as much as its kernels do.
    if trains:
        return ops.UnwatchedExperts.apply(x, expert_ids, weights, w_in, w_out, b_in, b_out, *fused, True)[0]
    return passes.infer(x, expert_ids, weights, w_in, w_out, b_in, b_out, fused)


def experts_unfused(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: Callable[[Tensor], Tensor],
) -> Tensor:
    """The same with any activation between the two projections. It sees [T * K, N] rows in expert order.

    The rows of empty slots come last, and are zero.
    """
    z, plan = ops.project_in(x, expert_ids, weights.detach(), w_in, b_in)
    activations = activation(z)
    if activations.shape != (z.shape[0], w_out.shape[2]):
        raise ValueError(
            f"the activation turned {list(z.shape)} into {list(activations.shape)}, "
            f"but w_out {list(w_out.shape)} needs {w_out.shape[2]} columns"
        )
    return ops.project_out(activations.to(x.dtype), plan, weights, w_out, b_out)
