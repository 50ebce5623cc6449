"""MXFP4: e2m1 codes with a power-of-two scale for each 32, as gpt-oss and DeepSeek-V4 ship."""

from __future__ import annotations

import torch
from torch import Tensor

from moecore.weights.format import Block, Encoded, divided, largest, look_up, nearest, scale_values

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1 = (*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES))


def to_e2m1(values: Tensor) -> Tensor:
    return nearest(_MAGNITUDES, values.abs()) + 8 * (values < 0).to(torch.uint8)


class Mxfp4:
    name, bits, block = "mxfp4", 4, (1, 32)
    scale_dtypes: tuple[torch.dtype, ...] = (torch.uint8,)
    widens_scales = False
    extra: str | None = None

    def values(self, codes: Tensor, has_zeros: bool) -> Tensor:
        return look_up(E2M1, codes)

    def encode(self, matrix: Tensor, block: Block) -> Encoded:
        # The largest weight lands between 3.5 and 7: clipping it a little costs less than halving the resolution.
        exponents = (largest(matrix, block) / 7).log2().ceil()
        scales = (exponents + 127).clamp(1, 254).to(torch.uint8)
        return Encoded(to_e2m1(divided(matrix, scale_values(scales), block)), scales)

    def why_no_kernel(self, block: Block, scale_dtype: torch.dtype) -> str | None:
        return None if block[1] in (0, 32) else f"the kernels need mxfp4 groups of 32 columns, not {block[1]}"
