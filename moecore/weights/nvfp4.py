"""NVFP4: e2m1 codes with an e4m3 scale for each 16, and a float32 scale for the whole matrix or each part of it."""

from __future__ import annotations

import torch
from torch import Tensor

from moecore.weights.format import Block, Encoded, divided, largest, look_up
from moecore.weights.fp8 import LARGEST_E4M3, to_e4m3
from moecore.weights.mxfp4 import E2M1, to_e2m1


class Nvfp4:
    name, bits, block = "nvfp4", 4, (1, 16)
    scale_dtypes: tuple[torch.dtype, ...] = (torch.float8_e4m3fn,)
    widens_scales = False
    extra: str | None = "tensor_scales"

    def values(self, codes: Tensor, has_zeros: bool) -> Tensor:
        return look_up(E2M1, codes)

    def encode(self, matrix: Tensor, block: Block) -> Encoded:
        wanted = largest(matrix, block) / max(E2M1)
        tensor_scale = (wanted.max() / LARGEST_E4M3).clamp(min=torch.finfo(torch.float32).tiny)
        scales = to_e4m3(wanted / tensor_scale)
        return Encoded(to_e2m1(divided(matrix, scales.float() * tensor_scale, block)), scales, tensor_scale.view(1))

    def why_no_kernel(self, block: Block, scale_dtype: torch.dtype) -> str | None:
        return None if block[1] in (0, 16) else f"the kernels need nvfp4 groups of 16 columns, not {block[1]}"
