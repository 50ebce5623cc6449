"""Four-bit integers with a scale for each group, as Kimi ships. Without zero points the code 8 stands for zero."""

from __future__ import annotations

import torch
from torch import Tensor

from moecore.weights.format import Block, Encoded, divided, largest, why_not_multiple


class Int4:
    name, bits, block = "int4", 4, (1, 32)
    scale_dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16, torch.float32)
    widens_scales = False
    extra: str | None = "zeros"

    def values(self, codes: Tensor, has_zeros: bool) -> Tensor:
        return codes.float() if has_zeros else codes.float() - 8

    def encode(self, matrix: Tensor, block: Block) -> Encoded:
        scales = (largest(matrix, block) / 7.5).to(torch.float16 if matrix.dtype == torch.float16 else torch.bfloat16)
        return Encoded((divided(matrix, scales, block).round() + 8).clamp(0, 15).to(torch.uint8), scales)

    def why_no_kernel(self, block: Block, scale_dtype: torch.dtype) -> str | None:
        if scale_dtype == torch.float32:
            return why_not_multiple("float32 int4", block, 64)
        return why_not_multiple(self.name, block, 32)
