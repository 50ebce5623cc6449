"""FP8 (e4m3) with a scale for each block, row or matrix, as DeepSeek-V3 and Qwen3 ship."""

from __future__ import annotations

import torch
from torch import Tensor

from moecore.weights.format import Block, Encoded, divided, largest, why_not_multiple

LARGEST_E4M3 = 448.0


def to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-LARGEST_E4M3, LARGEST_E4M3).to(torch.float8_e4m3fn)


class Fp8:
    name, bits, block = "fp8", 8, (128, 128)
    scale_dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16, torch.uint8)
    widens_scales = True
    extra: str | None = None

    def values(self, codes: Tensor, has_zeros: bool) -> Tensor:
        return codes.view(torch.float8_e4m3fn).float()

    def encode(self, matrix: Tensor, block: Block) -> Encoded:
        # Rounded up to bfloat16, a scale is as good, and the kernels apply it in one step where float32 takes two.
        scales = (largest(matrix, block) * ((1 + 2**-8) / LARGEST_E4M3)).bfloat16()
        return Encoded(to_e4m3(divided(matrix, scales, block)).view(torch.uint8), scales)

    def why_no_kernel(self, block: Block, scale_dtype: torch.dtype) -> str | None:
        return why_not_multiple(self.name, block, 64)
