"""Calls the transports' own kernels, those of csrc/parallel."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from moecore.backends.cuda.library import library_for, why_no_library
from moecore.torch_private import current_raw_stream

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def serve(rows: Tensor) -> bool:
    return rows.is_cuda and not why_no_library(rows.get_device())


def launch(name: str, pointers: tuple[int | None, ...], out: Tensor, *sizes: int) -> None:
    """A kernel takes its stream, its inputs, ``out``, the bytes and the type of a row, and then its own sizes."""
    device = out.get_device()
    function = _function(name, device, len(pointers) + 2, len(sizes) + 2)
    row = out.shape[-1] * out.itemsize, DTYPES.index(out.dtype)
    with torch.cuda.device(device):
        if error := function(current_raw_stream(device), *pointers, out.data_ptr(), *row, *sizes):
            raise RuntimeError(f"CUDA error in moving tokens, as after a rank has stalled or died: {error.decode()}")


@functools.cache
def _function(name: str, device: int, pointers: int, integers: int) -> Any:
    function = getattr(library_for(device).native, name)
    function.argtypes, function.restype = [ctypes.c_void_p] * pointers + [ctypes.c_int64] * integers, ctypes.c_char_p
    return function
