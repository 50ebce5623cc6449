"""The expert computation as a function: check the arguments, choose a back end, run it."""

from __future__ import annotations

import warnings
from typing import Literal

import torch
from torch import Tensor

from moecore.activations import Activation, RowFunction, resolve
from moecore.arguments import check_backend, check_dtypes, check_shapes, check_tensors
from moecore.backends import cuda, portable
from moecore.precision import autocast_dtype, autocast_to

Backend = Literal["auto", "cuda", "torch"]

_reasons_warned_of: set[str] = set()


def experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None = None,
    b_out: Tensor | None = None,
    activation: str | Activation | RowFunction = "swiglu",
    backend: Backend = "auto",
    *,
    interleaved: bool = False,
) -> Tensor:
    """Send each token through its K experts and return the weighted sum, [T, H].

    ``y[t] = sum_k weights[t, k] * (w_out[e] @ activation(w_in[e] @ x[t] + b_in[e]) + b_out[e])``
    with ``e = expert_ids[t, k]``.

    Args:
        x: [T, H] tokens.
        expert_ids: [T, K], int32 or int64. An id outside ``0..E-1`` is an empty slot: zero output, zero gradient.
        weights: [T, K] routing weights, float32 or ``x``'s dtype.
        w_in: [E, 2I, H], gate rows and then up rows, or [E, I, H] for an ungated activation.
        w_out: [E, H, I]. Either matrix may be a ``.mT`` view.
        b_in: [E, 2I], or [E, I] for an ungated activation.
        b_out: [E, H].
        activation: ``swiglu``, ``geglu``, ``relu``, ``gelu``, ``silu``, ``relu2``, or an :class:`Activation`.
            Or any callable from the first projection's rows [S, N] to [S, I], which does its own gating; ``w_in`` is
            then [E, N, H]. It must treat each row by itself: rows come in expert order, and an empty slot's is zero.
        backend: ``cuda`` runs the kernels or raises, and ``torch`` runs the portable path. ``auto`` takes the
            kernels where they serve, and on a GPU where they do not, it warns once with the reason.
        interleaved: the rows of ``w_in`` and ``b_in`` alternate gate, up, gate, up.
    """
    activation = resolve(activation)
    check_backend(backend)
    check_tensors(x, expert_ids, weights, w_in, w_out, b_in, b_out)
    check_shapes(x, expert_ids, weights, w_in, w_out, b_in, b_out, activation, interleaved)

    dtype = autocast_dtype(x)
    if dtype is not None:
        x, w_in, w_out = autocast_to(x, dtype), autocast_to(w_in, dtype), autocast_to(w_out, dtype)
        b_in = None if b_in is None else autocast_to(b_in, dtype)
        b_out = None if b_out is None else autocast_to(b_out, dtype)
        if weights.dtype != x.dtype:
            weights = autocast_to(weights, torch.float32)
    check_dtypes(x, expert_ids, weights, w_in, w_out, b_in, b_out)

    if backend == "cuda" or (backend == "auto" and x.is_cuda):
        reason = cuda.why_not(x, w_out)
        if reason is None and w_in.shape[1] % 8:
            reason = f"the kernels need widths that are multiples of 8, and w_in has {w_in.shape[1]} rows an expert"
        if reason is None:
            if isinstance(activation, Activation):
                return cuda.experts(x, expert_ids, weights, w_in, w_out, b_in, b_out, activation, interleaved)
            return cuda.experts_unfused(x, expert_ids, weights, w_in, w_out, b_in, b_out, activation)
        if backend == "cuda":
            raise RuntimeError(f"backend='cuda' cannot run: {reason}")
        _warn_once(reason)
    return portable.experts(x, expert_ids, weights, w_in, w_out, b_in, b_out, activation, interleaved)


def _warn_once(reason: str) -> None:
    if reason not in _reasons_warned_of:
        warnings.warn(
            f"moecore is using its slower portable path (backend='torch' chooses it silently): {reason}",
            RuntimeWarning,
            stacklevel=3,
        )
        _reasons_warned_of.add(reason)


# Makes torch.compile call it while tracing instead of breaking the graph. torch.compiler.assume_constant_result
# sets the same mark, but imports the whole compiler to do so.
_warn_once._dynamo_marked_constant = True  # type: ignore[attr-defined]
