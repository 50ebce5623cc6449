"""One call into the library. The structs here are the four parts of MoecoreCall in csrc/api.h."""

from __future__ import annotations

import functools
import struct
import warnings

import torch
from torch import Tensor

from moecore.backends.cuda.library import library_for

Fused = tuple[int, bool, bool, float, float, float]  # function, gated, interleaved, alpha, limit, up_offset

MAX_SLOTS, MAX_ELEMENTS = 2**30, 2**35
_SIZES, _OPERANDS = struct.Struct("10q3d"), struct.Struct("19q")
_ROUTING, _GRADIENTS = struct.Struct("4q"), struct.Struct("13q")
_NO_ROUTING, _NO_GRADIENTS = bytes(_ROUTING.size), bytes(_GRADIENTS.size)
_ALIGNMENT = 16  # bytes: the kernels move eight elements at a time


def plan_size(slots: int, num_experts: int) -> int:
    """Enough int32s for the routing sort's result. The library checks it."""
    return 3 * slots + 4 * (slots // 32) + 6 * num_experts + 1


def as_rows(tensor: Tensor) -> Tensor:
    """The same matrix with aligned rows of adjacent elements, copied only if it lacks them."""
    stride, step = tensor.stride()
    if (
        step == 1
        and stride % 8 == 0
        and stride * tensor.shape[0] < MAX_ELEMENTS
        and tensor.data_ptr() % _ALIGNMENT == 0
    ):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def as_dense(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def as_matrices(weight: Tensor | None) -> Tensor | None:
    if weight is None:
        return None
    outer, across, along = weight.stride()
    if across == 1:
        across, along = along, across
    aligned = across % 8 == 0 and weight.data_ptr() % _ALIGNMENT == 0
    if along == 1 and across and aligned and ((outer and outer % 8 == 0) or weight.shape[0] == 1):
        return weight
    warnings.warn(
        f"moecore copies an expert weight of shape {list(weight.shape)} at every call: its strides are "
        f"{list(weight.stride())} and its storage offset is {weight.storage_offset()}, but the kernels need one "
        "stride of 1 and the rest positive multiples of 8. Store it contiguously.",
        RuntimeWarning,
        stacklevel=1,
    )
    return weight.clone(memory_format=torch.contiguous_format)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _rows(tensor: Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.stride(0))


def _matrices(weight: Tensor | None) -> tuple[int, int, int, int]:
    if weight is None:
        return 0, 0, 0, 0
    outer, row, column = weight.stride()
    return weight.data_ptr(), outer if weight.shape[0] > 1 else weight.numel(), row, column


def routing(expert_ids: Tensor, weights: Tensor) -> bytes:
    """Of contiguous tensors, which the caller keeps alive."""
    wide_ids, wide_weights = expert_ids.dtype is torch.int64, weights.dtype is torch.float32
    return _ROUTING.pack(expert_ids.data_ptr(), wide_ids, weights.data_ptr(), wide_weights) + _NO_GRADIENTS


def gradients(
    dx: Tensor | None = None,
    dweights: Tensor | None = None,
    dw_in: Tensor | None = None,
    dw_out: Tensor | None = None,
    db_in: Tensor | None = None,
    db_out: Tensor | None = None,
    dz: Tensor | None = None,
) -> bytes:
    rows, biases = map(_address, (dx, dz, dweights)), map(_address, (db_in, db_out))
    return _NO_ROUTING + _GRADIENTS.pack(*rows, *_matrices(dw_in), *_matrices(dw_out), *biases)


class Call:
    """What is the same for every call of one shape."""

    def __init__(
        self, backward: bool, device: int, dtype: torch.dtype, sizes: tuple[int, int, int, int, int], fused: Fused
    ) -> None:
        tokens, top_k, hidden, _, num_experts = sizes
        if tokens * top_k > MAX_SLOTS:
            raise ValueError(f"the kernels take {MAX_SLOTS} slots at most, but T={tokens} and K={top_k}")
        if tokens * hidden >= MAX_ELEMENTS:
            raise ValueError(f"the kernels take an x of under {MAX_ELEMENTS} elements, but T={tokens} and H={hidden}")
        library = library_for(device)
        self.device = device
        self.entry = library.backward if backward else library.forward
        self.header = _SIZES.pack(device, dtype is torch.bfloat16, *sizes, *fused)
        blank = self.header + bytes(_OPERANDS.size) + _NO_ROUTING + _NO_GRADIENTS
        self.workspace_bytes: int = library.workspace_bytes(blank, backward)
        self.plan_size = plan_size(tokens * top_k, num_experts)

    def run(
        self,
        rest: bytes,
        plan: Tensor | None,
        x: Tensor | None,
        y: Tensor | None,
        z: Tensor | None,
        w_in: Tensor | None,
        w_out: Tensor | None,
        b_in: Tensor | None,
        b_out: Tensor | None,
    ) -> None:
        """`rest` comes from `routing` or `gradients`. With no `plan` to keep, it lives in the workspace."""
        size = self.workspace_bytes + (4 * self.plan_size if plan is None else 0)
        # Floats, so that torch's deterministic mode fills it with NaN and a stray read shows.
        workspace = torch.empty(size // 2, dtype=torch.bfloat16, device=self.device)
        w_in, w_out, b_in, b_out = as_matrices(w_in), as_matrices(w_out), as_dense(b_in), as_dense(b_out)
        start = workspace.data_ptr()
        operands = _OPERANDS.pack(
            torch._C._cuda_getCurrentRawStream(self.device),
            start,
            start + self.workspace_bytes if plan is None else plan.data_ptr(),
            self.plan_size if plan is None else plan.numel(),
            *_rows(x),
            *_rows(y),
            _address(z),
            *_matrices(w_in),
            *_matrices(w_out),
            _address(b_in),
            _address(b_out),
        )
        previous = torch.cuda._exchange_device(self.device)
        failure = self.entry(self.header + operands + rest)
        torch.cuda._maybe_exchange_device(previous)
        if failure:
            raise RuntimeError(f"moecore's kernels failed at {failure.decode()}. `moedoctor check` may name the cause.")


call_for = functools.lru_cache(maxsize=1024)(Call)
