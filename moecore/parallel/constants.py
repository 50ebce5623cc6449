"""Small integer tensors that stay on the device, because each copy from the host would wait for it."""

from __future__ import annotations

import functools

import torch
from torch import Tensor


def constant(values: tuple[int, ...], device: torch.device) -> Tensor:
    """``values`` as an int64 tensor, which the caller must not change."""
    return torch.tensor(values, device=device) if torch.compiler.is_compiling() else _kept(values, device)


@functools.cache
def _kept(values: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.int64, device=device)
