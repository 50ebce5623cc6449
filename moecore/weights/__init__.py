"""What a projection is made of: a plain or quantised matrix for each expert, a bias and a low-rank adapter.

Shape suffixes: E experts, N rows (outputs) and C columns (inputs) of one expert's matrix, R the adapter's rank.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from moecore.weights.quantized import QuantizedWeights, quantize

__all__ = ["LoRA", "Projection", "QuantizedWeights", "quantize"]


class LoRA(NamedTuple):
    """A low-rank adapter. Each expert's matrix acts as ``w + scale * b @ a``, which is never formed.

    Args:
        a: [E, R, C], with any strides.
        b: [E, N, R], with any strides.
        scale: usually alpha / R.
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0


class Projection(NamedTuple):
    """One of the experts' two projections, as the back ends take it."""

    matrix: Tensor | QuantizedWeights  # [E, N, C]
    bias: Tensor | None = None  # [E, N]
    lora: LoRA | None = None
