"""The grouped products over quantised matrices, which are expanded one expert at a time, in the rows' own type."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moecore.backends.portable import grouped
from moecore.weights import QuantizedWeights
from moecore.weights.fp8 import LARGEST_E4M3, to_e4m3
from moecore.weights.quantized import layout_of

FP8_GROUP = 128  # activations that share a scale


def gather_matmul(x: Tensor, w: QuantizedWeights, tokens: Tensor, bounds: Tensor) -> Tensor:
    """``rows[s] = w[expert of s] @ x[tokens[s]]``."""
    return product(x, w.codes, w.scales, w.extra, tokens, bounds, w.layout, False, False, x.shape[0])


def matmul_scatter(rows: Tensor, w: QuantizedWeights, tokens: Tensor, bounds: Tensor, num_tokens: int) -> Tensor:
    """``x[t] = sum of w[expert of s] @ rows[s]`` over token ``t``'s slots."""
    return product(rows, w.codes, w.scales, w.extra, tokens, bounds, w.layout, True, False, num_tokens)


def as_fp8(rows: Tensor) -> Tensor:
    """``rows`` rounded as the kernels round FP8 activations. The gradient passes straight through."""
    exact = rows.detach()
    groups = F.pad(exact, (0, -rows.shape[1] % FP8_GROUP)).unflatten(1, (-1, FP8_GROUP))
    scales = (groups.abs().amax(2, keepdim=True) / LARGEST_E4M3).clamp(min=torch.finfo(torch.float32).tiny)
    rounded = (to_e4m3(groups / scales).to(rows.dtype) * scales).flatten(1)[:, : rows.shape[1]]
    return rows + (rounded - exact)


class _Expanded:
    """Stands in for a stack of plain matrices."""

    def __init__(self, weights: QuantizedWeights, dtype: torch.dtype, transposed: bool) -> None:
        self.weights, self.dtype, self.transposed = weights, dtype, transposed
        experts, rows, columns = weights.shape
        self.shape = (experts, columns, rows) if transposed else (experts, rows, columns)

    def __getitem__(self, expert: int) -> Tensor:
        matrix = self.weights.matrix(expert).to(self.dtype)
        return matrix.T if self.transposed else matrix


def _product(
    operand: Tensor,
    codes: Tensor,
    scales: Tensor,
    extra: Tensor | None,
    tokens: Tensor,
    bounds: Tensor,
    layout: str,
    scatters: bool,
    transposed: bool,
    num_tokens: int,
) -> Tensor:
    weights = QuantizedWeights(codes, scales, extra, layout, layout_of(layout).shape[1])
    w: Any = _Expanded(weights, operand.dtype, transposed != scatters)
    if scatters:
        return grouped.run_matmul_scatter(operand, w, tokens, bounds, num_tokens)
    return grouped.run_gather_matmul(operand, w, tokens, bounds, None)


def _new_result(operand: Tensor, *arguments: Any) -> Tensor:
    tokens, _, layout, scatters, transposed, num_tokens = arguments[3:]
    return operand.new_empty(num_tokens if scatters else tokens.shape[0], layout_of(layout).shape[transposed])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:6])
    ctx.options = inputs[6:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    layout, scatters, transposed, num_tokens = ctx.options
    return product(gradient, *ctx.saved_tensors, layout, not scatters, not transposed, num_tokens), *[None] * 9


def _flops(operand: torch.Size, *arguments: Any, **_: Any) -> int:
    rows, columns = layout_of(arguments[5]).shape
    return 2 * arguments[3][0] * rows * columns


product = grouped.register("portable_packed_product", _product, _new_result, _backward, _flops, _save)
