"""The expert computation as a function: check the arguments, choose a back end, run it."""

from __future__ import annotations

import warnings
from typing import Literal

import torch
from torch import Tensor

from moecore.activations import Activation, RowFunction, resolve
from moecore.arguments import (
    check_backend,
    check_dtypes,
    check_fp8_activations,
    check_lora,
    check_shapes,
    check_tensors,
)
from moecore.backends import cuda, portable
from moecore.precision import autocast_dtype, autocast_to
from moecore.torch_private import constant_when_compiled
from moecore.weights import LoRA, Projection, QuantizedWeights

Backend = Literal["auto", "cuda", "torch"]

_reasons_warned_of: set[str] = set()


def experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w_in: Tensor | QuantizedWeights,
    w_out: Tensor | QuantizedWeights,
    b_in: Tensor | None = None,
    b_out: Tensor | None = None,
    activation: str | Activation | RowFunction = "swiglu",
    backend: Backend = "auto",
    *,
    interleaved: bool = False,
    lora_in: LoRA | None = None,
    lora_out: LoRA | None = None,
    fp8_activations: bool = False,
    max_filled: int = 0,
    first_expert: int = 0,
) -> Tensor:
    """Send each token through its K experts and return the weighted sum, [T, H].

    ``y[t] = sum_k weights[t, k] * (w_out[e] @ activation(w_in[e] @ x[t] + b_in[e]) + b_out[e])``
    with ``e = expert_ids[t, k]``.

    Args:
        x: [T, H] tokens.
        expert_ids: [T, K], int32 or int64. An id outside ``0..E-1`` is an empty slot: zero output, zero gradient.
        weights: [T, K] routing weights, float32 or ``x``'s dtype.
        w_in: [E, 2I, H], gate rows and then up rows, or [E, I, H] for an ungated activation.
        w_out: [E, H, I]. Either matrix may be a ``.mT`` view, or :class:`QuantizedWeights`.
        b_in: [E, 2I], or [E, I] for an ungated activation.
        b_out: [E, H].
        activation: ``swiglu``, ``geglu``, ``relu``, ``gelu``, ``silu``, ``relu2``, or an :class:`Activation`.
            Or any callable from the first projection's rows [S, N] to [S, I], which does its own gating; ``w_in`` is
            then [E, N, H]. It must treat each row by itself: rows come in expert order, and an empty slot's is zero.
        backend: ``cuda`` runs the kernels or raises, and ``torch`` runs the portable path. ``auto`` takes the
            kernels where they serve, and on a GPU where they do not, it warns once with the reason.
        interleaved: the rows of ``w_in`` and ``b_in`` alternate gate, up, gate, up.
        lora_in: an adapter on ``w_in``, with factors of any float type.
        lora_out: the same on ``w_out``.
        fp8_activations: with ``fp8`` weights, allow the activations to be rounded to FP8 too, with a scale for each
            128. Hopper's kernels do so for large batches, where it is faster. The portable path always does.
        max_filled: if not zero, a promise that no more slots than this are filled. The kernels then need memory only
            for those. Breaking it is a device-side assertion.
        first_expert: the id that stands for ``w_in[0]``, where the matrices hold only a run of a layer's experts.
    """
    activation = resolve(activation)
    check_backend(backend)
    if lora_in is None and lora_out is None and _may_repeat(backend, x) and isinstance(activation, Activation):
        projections = Projection(w_in, b_in), Projection(w_out, b_out)
        y = cuda.experts_again(
            x, expert_ids, weights, *projections, activation, interleaved, fp8_activations, max_filled, first_expert
        )
        if y is not None:
            return y
    check_tensors(x, expert_ids, weights, w_in, w_out, b_in, b_out)
    check_shapes(x, expert_ids, weights, w_in, w_out, b_in, b_out, activation, interleaved)

    dtype = autocast_dtype(x)
    if dtype is not None:
        # The back ends cast the matrices themselves, so that the kernels can write their gradients in float32.
        x = autocast_to(x, dtype)
        b_in = None if b_in is None else autocast_to(b_in, dtype)
        b_out = None if b_out is None else autocast_to(b_out, dtype)
        if weights.dtype != x.dtype:
            weights = autocast_to(weights, torch.float32)
    check_dtypes(x, expert_ids, weights, w_in, w_out, b_in, b_out)
    if lora_in is not None:
        check_lora("lora_in", lora_in, w_in)
    if lora_out is not None:
        check_lora("lora_out", lora_out, w_out)
    first, second = Projection(w_in, b_in, lora_in), Projection(w_out, b_out, lora_out)
    if fp8_activations:
        check_fp8_activations(first, second)
    if not isinstance(max_filled, int) or max_filled < 0:
        raise ValueError(f"max_filled must be a number of slots, or 0 for all of them, not {max_filled!r}")
    if not isinstance(first_expert, int) or not 0 <= first_expert < 2**31:
        raise ValueError(f"first_expert must be an expert's id, from 0 to 2**31 - 1, not {first_expert!r}")

    arguments = weights, first, second, activation, interleaved, fp8_activations
    if _takes_kernels(backend, x, first, second):
        return cuda.experts(x, expert_ids, *arguments, max_filled, first_expert)
    return portable.experts(x, expert_ids - first_expert if first_expert else expert_ids, *arguments)


def _may_repeat(backend: Backend, x: object) -> bool:
    """The checks would take a tenth of a one-token call, so the kernels first look whether they have passed before."""
    return backend != "torch" and type(x) is Tensor and x.is_cuda and not torch.is_autocast_enabled("cuda")


def _takes_kernels(backend: Backend, x: Tensor, first: Projection, second: Projection) -> bool:
    """Whether the kernels run this call. Where they were expected to and cannot, it raises or warns with the reason."""
    if backend == "torch" or (backend == "auto" and not x.is_cuda):
        return False
    reason = cuda.why_not(x, first, second)
    if reason is None:
        return True
    if backend == "cuda":
        raise RuntimeError(f"backend='cuda' cannot run: {reason}")
    _warn_once(reason)
    return False


@constant_when_compiled
def _warn_once(reason: str) -> None:
    if reason not in _reasons_warned_of:
        warnings.warn(
            f"moecore is using its slower portable path (backend='torch' chooses it silently): {reason}",
            RuntimeWarning,
            stacklevel=4,
        )
        _reasons_warned_of.add(reason)
