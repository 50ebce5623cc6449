"""The portable path's three grouped matrix products.

With ``x`` [T, H] in token order, ``rows`` [S, N] in expert order and ``w`` [E, N, H], they are the three partial
derivatives of ``sum_s rows[s] @ w[expert of s] @ x[tokens[s]]``. So the gradients of each are the other two, to any
order. Expert ``e`` has slots ``bounds[e]:bounds[e + 1]``; slots past the last bound are never read.

They are operators because the loop over experts depends on the data, which torch.compile cannot trace. Every product
is written through ``out=``, which autocast leaves alone.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from moecore.precision import accumulation_dtype

_library = torch.library.Library("moecore", "FRAGMENT")


def _busy_experts(bounds: Tensor) -> list[tuple[int, slice]]:
    return [(expert, slice(start, end)) for expert, (start, end) in enumerate(pairwise(bounds.tolist())) if end > start]


def _new_rows(x: Tensor, w: Tensor, tokens: Tensor, bounds: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((tokens.shape[0], w.shape[1]))


def run_gather_matmul(x: Tensor, w: Tensor, tokens: Tensor, bounds: Tensor, bias: Tensor | None) -> Tensor:
    """``rows[s] = w[expert of s] @ x[tokens[s]] + bias[expert of s]``, and zero for an empty slot."""
    rows = _new_rows(x, w, tokens, bounds, bias)
    end = 0
    for expert, slots in _busy_experts(bounds):
        gathered = x.index_select(0, tokens[slots])
        if bias is None:
            torch.mm(gathered, w[expert].T, out=rows[slots])
        else:
            # Added before a half type rounds the product: afterwards it could land on the wrong side of relu's corner.
            torch.addmm(bias[expert], gathered, w[expert].T, out=rows[slots])
        end = slots.stop
    rows[end:].zero_()
    return rows


def _new_sums(rows: Tensor, w: Tensor, tokens: Tensor, bounds: Tensor, num_tokens: int) -> Tensor:
    return rows.new_zeros((num_tokens, w.shape[2]), dtype=accumulation_dtype(rows.dtype))


def run_matmul_scatter(rows: Tensor, w: Tensor, tokens: Tensor, bounds: Tensor, num_tokens: int) -> Tensor:
    """``x[t] = sum of rows[s] @ w[expert of s]`` over token ``t``'s slots, in float32 or wider."""
    sums = _new_sums(rows, w, tokens, bounds, num_tokens)
    busy = _busy_experts(bounds)
    # A token may name one expert twice. Only on the CPU does the faster index_add_ add such rows in a fixed order.
    is_repeatable = sums.is_cpu or not busy or bool(tokens[: busy[-1][1].stop].diff().all())
    for expert, slots in busy:
        product = torch.mm(rows[slots], w[expert], out=rows.new_empty(0)).to(sums.dtype)
        if is_repeatable:
            sums.index_add_(0, tokens[slots], product)
        else:
            sums.index_put_((tokens[slots],), product, accumulate=True)
    return sums


def _new_matrices(rows: Tensor, x: Tensor, tokens: Tensor, bounds: Tensor, transposed: bool) -> Tensor:
    num_experts, width, hidden = bounds.shape[0] - 1, rows.shape[1], x.shape[1]
    return x.new_empty((num_experts, hidden, width)).mT if transposed else x.new_empty((num_experts, width, hidden))


def _gather_outer(rows: Tensor, x: Tensor, tokens: Tensor, bounds: Tensor, transposed: bool) -> Tensor:
    """``w[e] = sum of outer(rows[s], x[tokens[s]])`` over expert ``e``'s slots; a ``.mT`` view if ``transposed``."""
    w = _new_matrices(rows, x, tokens, bounds, transposed)
    written = 0
    for expert, slots in _busy_experts(bounds):
        if written < expert:
            w[written:expert].zero_()
        torch.mm(rows[slots].T, x.index_select(0, tokens[slots]), out=w[expert])
        written = expert + 1
    w[written:].zero_()
    return w


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


def _is_transposed(w: Tensor) -> bool:
    """A gradient laid out like its parameter spares autograd a transposing copy."""
    return w.stride(1) < w.stride(2)


def _gather_matmul_backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor | None, ...]:
    x, w, tokens, bounds = ctx.saved_tensors
    d_x = matmul_scatter(d_rows, w, tokens, bounds, x.shape[0]).to(x.dtype) if ctx.needs_input_grad[0] else None
    d_w = gather_outer(d_rows, x, tokens, bounds, _is_transposed(w)) if ctx.needs_input_grad[1] else None
    d_bias = None
    if ctx.needs_input_grad[4]:
        d_bias = gather_outer(d_rows, x.new_ones((x.shape[0], 1)), tokens, bounds, False).squeeze(2)
    return d_x, d_w, None, None, d_bias


def _matmul_scatter_backward(ctx: Any, d_sums: Tensor) -> tuple[Tensor | None, ...]:
    rows, w, tokens, bounds = ctx.saved_tensors
    d_x = d_sums.to(rows.dtype).contiguous()
    d_rows = gather_matmul(d_x, w, tokens, bounds, None) if ctx.needs_input_grad[0] else None
    d_w = gather_outer(rows, d_x, tokens, bounds, _is_transposed(w)) if ctx.needs_input_grad[1] else None
    return d_rows, d_w, None, None, None


def _gather_outer_backward(ctx: Any, d_w: Tensor) -> tuple[Tensor | None, ...]:
    rows, x, tokens, bounds = ctx.saved_tensors
    d_rows = gather_matmul(x, d_w, tokens, bounds, None) if ctx.needs_input_grad[0] else None
    d_x = matmul_scatter(rows, d_w, tokens, bounds, x.shape[0]).to(x.dtype) if ctx.needs_input_grad[1] else None
    return d_rows, d_x, None, None, None


def _flops_of_rows(operand: torch.Size, w: torch.Size, tokens: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * tokens[0] * w[1] * w[2]


def _flops_of_outer(rows: torch.Size, x: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * rows[0] * rows[1] * x[1]


def register(
    name: str,
    run: Callable[..., Tensor],
    allocate: Callable[..., Tensor],
    backward: Callable[..., Any],
    flops: Callable[..., int],
    save: Callable[..., None] = _save_operands,
) -> Callable[..., Tensor]:
    # A CUDA graph cannot capture what depends on the bounds. Older torch has no tag to say so.
    tags = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
    _library.define(name + torch.library.infer_schema(run, mutates_args=()), tags=tags)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moecore::{name}", allocate, lib=_library)
    torch.library.register_autograd(f"moecore::{name}", backward, setup_context=save, lib=_library)
    register_flop_formula(getattr(torch.ops.moecore, name))(flops)
    return getattr(torch.ops.moecore, name).default


gather_matmul = register(
    "portable_gather_matmul", run_gather_matmul, _new_rows, _gather_matmul_backward, _flops_of_rows
)
matmul_scatter = register(
    "portable_matmul_scatter", run_matmul_scatter, _new_sums, _matmul_scatter_backward, _flops_of_rows
)
gather_outer = register("portable_gather_outer", _gather_outer, _new_matrices, _gather_outer_backward, _flops_of_outer)
