"""How tensors must lie in memory for the kernels. A tensor is copied only if it does not."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from moecore.backends.cuda.shapes import FACTORS, MATRICES, Tensors, like

MAX_ELEMENTS = 2**35
ALIGNMENT = 16  # bytes: the kernels move eight elements at a time


def fit(tensors: Tensors) -> Tensors:
    """The same, with a copy of each that the kernels cannot read in place. What is to be cast may lie in any way."""
    dtype, fitted = like(tensors).dtype, {}
    for name, tensor in tensors.items():
        if name in FACTORS or (name in MATRICES and tensor.is_floating_point() and tensor.dtype is not dtype):
            fitted[name] = tensor
        elif name.removeprefix("cast_") in ("w_in", "w_out") and tensor.is_floating_point():
            fitted[name] = _as_matrices(tensor)
        elif name in ("expert_ids", "weights") and tensor.stride(1) == 1 and tensor.data_ptr() % ALIGNMENT == 0:
            fitted[name] = tensor
        else:
            fitted[name] = _as_rows(tensor) if name in ("x", "d_y") else _as_dense(tensor)
    return fitted


def _as_rows(tensor: Tensor) -> Tensor:
    """The same matrix with aligned rows of adjacent elements."""
    stride, step = tensor.stride()
    if step == 1 and stride % 8 == 0 and stride * tensor.shape[0] < MAX_ELEMENTS and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _as_dense(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _as_matrices(weight: Tensor) -> Tensor:
    """The same stack of matrices, whose rows or columns are aligned and adjacent."""
    outer, across, along = weight.stride()
    if across == 1:
        across, along = along, across
    aligned = across % 8 == 0 and weight.data_ptr() % ALIGNMENT == 0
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
