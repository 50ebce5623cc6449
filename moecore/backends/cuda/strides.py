"""How tensors must lie in memory for the kernels. A tensor is copied only if it does not."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from moecore.backends.cuda.call import MAX_ELEMENTS

ALIGNMENT = 16  # bytes: the kernels move eight elements at a time


def as_rows(tensor: Tensor) -> Tensor:
    """The same matrix with aligned rows of adjacent elements."""
    stride, step = tensor.stride()
    if step == 1 and stride % 8 == 0 and stride * tensor.shape[0] < MAX_ELEMENTS and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def as_dense(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def as_matrices(weight: Tensor) -> Tensor:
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


def describe_matrices(weight: Tensor) -> tuple[int, int, int, int]:
    """As MoecoreMatrices in csrc/api.h."""
    outer, row, column = weight.stride()
    return weight.data_ptr(), outer if weight.shape[0] > 1 else weight.numel(), row, column
