"""The order in which codes and scales are held, which suits the tensor cores and loses nothing.

A row's codes come in runs of 16 bytes, each of eight 16-bit units. Unit u holds the run's columns u, u + 8 and, at four
bits, u + 16 and u + 24, the first in its lowest bits. One ``ldmatrix`` then gives every lane the codes that it
multiplies, whether the matrix is transposed or not.

Scales are held as 32-bit words, [E, words along a row, rows of scales], so that neighbouring rows' words are adjacent.
Both sides of a block are powers of two there: the scale of any other block is repeated.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moecore.weights.format import Block

COLUMN_MULTIPLE = 32  # Rows are padded to this.
WHOLE = 30  # The logarithm of a block's side that spans the matrix.


def split_nibbles(pairs: Tensor) -> Tensor:
    return torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    codes = F.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | codes[..., 1::2] << 4


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 [..., C], one code in each, to the held order."""
    runs = F.pad(codes, (0, -codes.shape[-1] % COLUMN_MULTIPLE)).unflatten(-1, (-1, 16 // bits, 8)).mT.flatten(-3)
    return runs if bits == 8 else join_nibbles(runs)


def unpack_codes(packed: Tensor, bits: int, columns: int) -> Tensor:
    runs = packed if bits == 8 else split_nibbles(packed)
    return runs.unflatten(-1, (-1, 8, 16 // bits)).mT.flatten(-3)[..., :columns]


class Grid(NamedTuple):
    """Which weights of an N by C matrix share each value of a plane: scales, zero points or tensor scales."""

    shape: Block
    block: Block
    dtype: torch.dtype  # as held

    @property
    def counts(self) -> Block:
        return -(-self.shape[0] // self.block[0]), -(-self.shape[1] // self.block[1])

    @property
    def shifts(self) -> Block:
        """The logarithms of the sides of a block as it is held."""
        rows, columns = (
            WHOLE if side >= size else (side & -side).bit_length() - 1
            for size, side in zip(self.shape, self.block, strict=True)
        )
        return rows, columns

    @property
    def _repeats(self) -> Block:
        return max(1, self.block[0] >> self.shifts[0]), max(1, self.block[1] >> self.shifts[1])

    def pack(self, values: Tensor) -> Tensor:
        """[E, blocks down, blocks across] to words."""
        down, across = self._repeats
        as_bytes = values.unsqueeze(3).contiguous().view(torch.uint8)
        as_bytes = as_bytes.repeat_interleave(down, dim=1).repeat_interleave(across, dim=2)
        if self.shifts[1] == WHOLE:  # The kernels may then read any part of the word.
            as_bytes = as_bytes.expand(-1, -1, 4 // self.dtype.itemsize, -1)
        as_bytes = as_bytes.flatten(2)
        return F.pad(as_bytes, (0, -as_bytes.shape[2] % 4)).contiguous().view(torch.int32).mT.contiguous()

    def unpack(self, words: Tensor) -> Tensor:
        down, across = self._repeats
        values = words.mT.flatten().view(self.dtype).view(*words.shape[:-2], words.shape[-1], -1)
        return values[..., ::down, ::across][..., : self.counts[1]]
