"""What a weight format must say about itself, and the arithmetic on blocks that all formats share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

Block = tuple[int, int]  # the rows and columns that share a scale


class Encoded(NamedTuple):
    """One quantised matrix, [N, C]."""

    codes: Tensor  # uint8, one for each weight
    scales: Tensor  # one for each block
    extra: Tensor | None = None  # what `Format.extra` names


class Format(Protocol):
    """A weight is ``(value of its code - zero point) * scale * tensor scale``. csrc/formats/ has the same for GPUs."""

    name: str
    bits: int
    block: Block  # the default
    scale_dtypes: tuple[torch.dtype, ...]  # uint8 stands for e8m0: 2 ** (byte - 127).
    widens_scales: bool  # They are held as float32, whatever they were given as.
    extra: str | None  # "zeros", "tensor_scales" or None: which further part the format may have

    def values(self, codes: Tensor, has_zeros: bool) -> Tensor:
        """The codes as float32."""

    def encode(self, matrix: Tensor, block: Block) -> Encoded:
        """Round a floating-point matrix to the nearest weights that the format has."""

    def why_no_kernel(self, block: Block, scale_dtype: torch.dtype) -> str | None:
        """None where the kernels decode such blocks. A side that spans the whole matrix is given as 0."""


def look_up(table: Sequence[float], codes: Tensor) -> Tensor:
    values = torch.tensor(table, dtype=torch.float32, device=codes.device)
    return values.index_select(0, codes.flatten().int()).view(codes.shape)


def nearest(table: Sequence[float], values: Tensor) -> Tensor:
    """The index of the nearest entry of a rising table, as uint8."""
    entries = torch.tensor(table, dtype=torch.float32, device=values.device)
    return torch.bucketize(values.contiguous(), (entries[1:] + entries[:-1]) / 2, out_int32=True).to(torch.uint8)


def _in_blocks(matrix: Tensor, block: Block) -> Tensor:
    """[N, C] -> [blocks down, rows, blocks across, columns], with zeros past the edges."""
    below, beside = -matrix.shape[0] % block[0], -matrix.shape[1] % block[1]
    whole = F.pad(matrix, (0, beside, 0, below)) if below or beside else matrix
    return whole.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))


def largest(matrix: Tensor, block: Block) -> Tensor:
    """The largest magnitude in each block, as float32."""
    return _in_blocks(matrix, block).abs().amax((1, 3)).float()


def by_block(operation: str, matrix: Tensor, operands: Tensor, block: Block) -> Tensor:
    """``matrix`` with ``mul``, ``div`` or ``sub`` applied between each block and its own operand."""
    result = getattr(torch, operation)(_in_blocks(matrix, block), operands[:, None, :, None])
    return result.flatten(2).flatten(0, 1)[: matrix.shape[0], : matrix.shape[1]]


def divided(matrix: Tensor, scales: Tensor, block: Block) -> Tensor:
    """Each block over its scale, in float32. A block whose scale is zero is left as it is."""
    scales = scales.float()
    return by_block("div", matrix.float(), scales.masked_fill(scales == 0, 1), block)


def scale_values(scales: Tensor) -> Tensor:
    """Scales of any type as float32."""
    if scales.dtype != torch.uint8:
        return scales.float()
    bits = (scales.int() << 23).masked_fill(scales == 0, 1 << 22)  # 2 ** -127 is subnormal.
    return bits.view(torch.float32).masked_fill(scales == 255, torch.nan)


def why_not_multiple(name: str, block: Block, columns: int) -> str | None:
    if block[1] % columns == 0:
        return None
    return f"the kernels need {name} scales that each cover a multiple of {columns} columns, not {block[1]}"
