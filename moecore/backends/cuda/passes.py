"""The forward and backward passes on real tensors: allocate the results, then make one call.

The `new_*` functions allocate, and so also describe the results to torch.compile.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from moecore.activations import Activation
from moecore.backends.cuda.call import Call, Fused, as_dense, as_rows, call_for, gradients, plan_size, routing

_FUNCTION_CODES = {"silu": 1, "gelu": 2, "relu": 3, "relu2": 4}
IDENTITY: Fused = (0, False, False, 1.0, math.inf, 0.0)


def describe(activation: Activation, interleaved: bool) -> Fused:
    code = _FUNCTION_CODES[activation.function]
    return code, activation.gated, interleaved, activation.alpha, activation.limit, activation.up_offset


def _call(backward: bool, like: Tensor, slots: torch.Size, matrices: Sequence[int], fused: Fused) -> Call:
    num_experts, hidden, intermediate = matrices
    tokens, top_k = slots
    return call_for(backward, like.get_device(), like.dtype, (tokens, top_k, hidden, intermediate, num_experts), fused)


def infer(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    fused: Fused,
    kept: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Tensor:
    """The output; z and the plan go into `kept`, if there are any."""
    call = _call(False, x, expert_ids.shape, w_out.shape, fused)
    expert_ids, weights = expert_ids.contiguous(), weights.contiguous()
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    z, plan = kept
    call.run(routing(expert_ids, weights), plan, as_rows(x), y, z, w_in, w_out, b_in, b_out)
    return y


def new_kept(x: Tensor, expert_ids: Tensor, w_in: Tensor, keeps: bool) -> tuple[Tensor, Tensor]:
    """z and the plan: with x, all that the backward pass needs."""
    slots, (num_experts, width, _) = expert_ids.numel(), w_in.shape
    z = x.new_empty(slots if keeps else 0, width)
    return z, x.new_empty(plan_size(slots, num_experts) if keeps else 0, dtype=torch.int32)


def new_gradient(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Dense, and transposed if the weight is, so that autograd can keep it without a copy."""
    if tensor.dim() == 3 and tensor.stride(1) == 1:
        return tensor.new_empty(tensor.mT.shape).mT
    return tensor.new_empty(tensor.shape, dtype=dtype)


def new_gradients(inputs: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor | None]:
    """For x, the routing weights, w_in, w_out, b_in and b_out, in that order."""
    return [
        new_gradient(tensor, torch.float32 if place == 1 else None) if want and tensor is not None else None
        for place, (tensor, want) in enumerate(zip(inputs, wanted, strict=True))
    ]


def backward(
    dy: Tensor, z: Tensor, plan: Tensor, inputs: Sequence[Tensor | None], wanted: Sequence[bool], fused: Fused
) -> list[Tensor | None]:
    x, weights, w_in, w_out, _, b_out = inputs
    assert x is not None and weights is not None and w_out is not None
    results = new_gradients(inputs, wanted)
    call = _call(True, x, weights.shape, w_out.shape, fused)
    call.run(gradients(*results), plan, as_rows(x), as_rows(dy), as_dense(z), w_in, w_out, None, b_out)
    return results


def project_in(
    x: Tensor, expert_ids: Tensor, weights: Tensor, w_in: Tensor, b_in: Tensor | None
) -> tuple[Tensor, Tensor]:
    z, plan = new_kept(x, expert_ids, w_in, keeps=True)
    expert_ids, weights = expert_ids.contiguous(), weights.contiguous()
    call = _call(False, x, expert_ids.shape, w_in.mT.shape, IDENTITY)
    call.run(routing(expert_ids, weights), plan, as_rows(x), None, z.zero_(), w_in, None, b_in, None)
    return z, plan


def project_in_backward(
    dz: Tensor, plan: Tensor, inputs: Sequence[Tensor | None], wanted: Sequence[bool]
) -> list[Tensor | None]:
    x, weights, w_in, *_ = inputs
    assert x is not None and weights is not None and w_in is not None
    results, dense_dz = new_gradients(inputs, wanted), as_dense(dz)
    call = _call(True, x, weights.shape, w_in.mT.shape, IDENTITY)
    call.run(gradients(*results, dz=dense_dz), plan, as_rows(x), None, None, w_in, None, None, None)  # type: ignore[misc]
    return results


def project_out(activations: Tensor, plan: Tensor, weights: Tensor, w_out: Tensor, b_out: Tensor | None) -> Tensor:
    y = activations.new_empty(weights.shape[0], w_out.shape[1])
    call = _call(False, y, weights.shape, w_out.shape, IDENTITY)
    call.run(gradients(), plan, None, y, as_dense(activations), None, w_out, None, b_out)
    return y


def project_out_backward(
    dy: Tensor, plan: Tensor, inputs: Sequence[Tensor | None], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Here the first input is the activations."""
    activations, weights, _, w_out, _, b_out = inputs
    assert activations is not None and weights is not None and w_out is not None
    _, *results = new_gradients(inputs, [False, *wanted[1:]])
    dz = activations.new_zeros(activations.shape)
    call = _call(True, dy, weights.shape, w_out.shape, IDENTITY)
    rest = gradients(None, *results, dz=dz)  # type: ignore[misc]
    call.run(rest, plan, None, as_rows(dy), as_dense(activations), None, w_out, None, b_out)
    return [dz if wanted[0] else None, *results]
