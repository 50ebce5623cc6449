"""NF4 (Dettmers et al., 2023): sixteen quantiles of the normal distribution, times each group's largest magnitude."""

from __future__ import annotations

import torch
from torch import Tensor

from moecore.weights.format import Block, Encoded, divided, largest, look_up, nearest, why_not_multiple

QUANTILES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


class Nf4:
    name, bits, block = "nf4", 4, (1, 64)
    scale_dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16)
    widens_scales = True
    extra: str | None = None

    def values(self, codes: Tensor, has_zeros: bool) -> Tensor:
        return look_up(QUANTILES, codes)

    def encode(self, matrix: Tensor, block: Block) -> Encoded:
        scales = largest(matrix, block).to(torch.bfloat16 if matrix.dtype == torch.bfloat16 else torch.float32)  # exact
        return Encoded(nearest(QUANTILES, divided(matrix, scales, block)), scales)

    def why_no_kernel(self, block: Block, scale_dtype: torch.dtype) -> str | None:
        return why_not_multiple(self.name, block, 64)
