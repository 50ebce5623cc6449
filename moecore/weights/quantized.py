"""A stack of quantised matrices as one value, and the function that makes one."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moecore.weights import packing
from moecore.weights.format import Block, Format, by_block, scale_values
from moecore.weights.fp8 import Fp8
from moecore.weights.int4 import Int4
from moecore.weights.mxfp4 import Mxfp4
from moecore.weights.nf4 import Nf4
from moecore.weights.nvfp4 import Nvfp4
from moecore.weights.packing import Grid

# In the order of `Format` in csrc/common/weights.h.
FORMATS: dict[str, Format] = {each.name: each for each in (Fp8(), Mxfp4(), Nvfp4(), Int4(), Nf4())}
_E8M0 = "float8_e8m0fnu"  # Older torch lacks the type, so it is held as its bytes.


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {name!r}")
    return FORMATS[name]


class Layout:
    """All that the three tensors of a :class:`QuantizedWeights` do not say. Operators pass it as its ``text``."""

    def __init__(self, text: str) -> None:
        name, rows, columns, block_rows, block_columns, self.scale_type, extra_rows = json.loads(text)
        self.format, self.shape = FORMATS[name], (rows, columns)
        given = torch.uint8 if self.scale_type == _E8M0 else getattr(torch, self.scale_type)
        self.given_dtype = given
        self.scales = Grid(
            self.shape, (block_rows, block_columns), torch.float32 if self.format.widens_scales else given
        )
        self.extra = None
        if extra_rows and self.format.extra == "zeros":
            self.extra = Grid(self.shape, self.scales.block, torch.uint8)
        elif extra_rows:
            self.extra = Grid(self.shape, (extra_rows, columns), torch.float32)
        block = block_rows * (block_rows < rows), block_columns * (block_columns < columns)
        self.why_no_kernel = self.format.why_no_kernel(block, self.scales.dtype)


layout_of = functools.cache(Layout)


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeights:
    """E quantised matrices of N rows and C columns, which go wherever ``w_in`` or ``w_out`` does. They are frozen.

    :func:`quantize` and :meth:`from_parts` make them. The three tensors are integers in an order of moecore's own, each
    with the experts as its first dimension, so no cast of a model changes them. Store :meth:`parts`, not these.
    """

    codes: Tensor
    scales: Tensor
    extra: Tensor | None
    layout: str
    columns: int

    @classmethod
    def from_parts(
        cls,
        format: str,
        codes: Tensor,
        scales: Tensor,
        *,
        block: Block | None = None,
        zeros: Tensor | None = None,
        tensor_scales: Tensor | None = None,
        columns: int | None = None,
    ) -> QuantizedWeights:
        """Take a checkpoint's tensors. A weight is ``(value of its code - zero) * scale * tensor scale``.

        Args:
            format: ``fp8``, ``mxfp4``, ``nvfp4``, ``int4`` or ``nf4``.
            codes: one-byte elements. [E, N, C] for ``fp8``; otherwise [E, N, C / 2], with the even column in the low
                four bits.
            scales: one for each block, [E, ceil(N / block rows), ceil(C / block columns)]. uint8 stands for e8m0.
            block: the rows and columns that share a scale, such as (1, C) for each channel. By default (128, 128) for
                ``fp8``, (1, 16) for ``nvfp4``, (1, 64) for ``nf4`` and (1, 32) for the others.
            zeros: ``int4`` only: uint8 zero points from 0 to 15, shaped like ``scales``. By default all are 8.
            tensor_scales: ``nvfp4`` only: float32 [E, P], a factor for each of P equal runs of rows.
            columns: C, where it is odd.
        """
        form = format_named(format)
        if codes.dim() != 3 or codes.element_size() != 1 or 0 in codes.shape[1:]:
            raise ValueError(f"{format} codes must be [E, N, bytes], but are {list(codes.shape)} of {codes.dtype}")
        if codes.dtype.is_floating_point and form.bits == 8 and codes.dtype != torch.float8_e4m3fn:
            raise TypeError(f"fp8 codes must be float8_e4m3fn or its bytes, but are {codes.dtype}")
        experts, rows, row_bytes = codes.shape
        columns = row_bytes * 8 // form.bits if columns is None else columns
        if -(-columns * form.bits // 8) != row_bytes:
            raise ValueError(f"{columns=} of {format} do not make rows of {row_bytes} bytes")
        block = _checked_block(form, block)
        scale_type = str(scales.dtype).removeprefix("torch.")
        scales = scales.view(torch.uint8) if scale_type == _E8M0 else scales
        if scales.dtype not in form.scale_dtypes:
            raise TypeError(f"{format} scales must be {' or '.join(map(str, form.scale_dtypes))}, not {scale_type}")
        wanted = (experts, *Grid((rows, columns), block, scales.dtype).counts)
        if scales.shape != wanted:
            raise ValueError(
                f"{format} matrices {[experts, rows, columns]} in blocks of {list(block)} need scales of "
                f"{list(wanted)}, but they are {list(scales.shape)}"
            )
        extra = _checked_extra(form, rows, wanted, zeros=zeros, tensor_scales=tensor_scales)
        if any(part is not None and part.device != codes.device for part in (scales, extra)):
            raise ValueError(f"the codes are on {codes.device}, and their scales or zero points elsewhere")
        extra_rows = 0 if extra is None else -(-rows // extra.shape[1])
        text = json.dumps([format, rows, columns, *block, scale_type, extra_rows])
        layout = layout_of(text)

        def pack(matrix: Tensor) -> Tensor:
            each = matrix if form.bits == 8 else packing.split_nibbles(matrix)[..., :columns]
            return packing.pack_codes(each, form.bits)

        held = scale_values(scales) if layout.scales.dtype != scales.dtype else scales
        words = None if layout.extra is None or extra is None else layout.extra.pack(extra.detach())
        packed = _by_expert(pack, codes.detach().view(torch.uint8))
        return cls(packed, layout.scales.pack(held.detach()), words, text, columns)

    def parts(self) -> dict[str, Any]:
        """The keywords that :meth:`from_parts` took, with the same bytes. The codes come back as uint8."""
        layout = layout_of(self.layout)

        def unpack(matrix: Tensor) -> Tensor:
            each = packing.unpack_codes(matrix, layout.format.bits, self.columns)
            return each if layout.format.bits == 8 else packing.join_nibbles(each)

        scales = layout.scales.unpack(self.scales).contiguous()
        if layout.scale_type not in (_E8M0, "uint8"):
            scales = scales.to(getattr(torch, layout.scale_type))
        else:
            as_bytes = scales if scales.dtype == torch.uint8 else (scales.view(torch.int32) >> 23).to(torch.uint8)
            scales = as_bytes.view(getattr(torch, layout.scale_type))
        parts = {"format": self.format, "codes": _by_expert(unpack, self.codes), "scales": scales}
        if layout.extra is not None and self.extra is not None:
            extra = layout.extra.unpack(self.extra).contiguous()
            parts[str(layout.format.extra)] = extra if layout.format.extra == "zeros" else extra.squeeze(2)
        return {**parts, "block": layout.scales.block, "columns": self.columns}

    @property
    def format(self) -> str:
        return layout_of(self.layout).format.name

    @property
    def shape(self) -> torch.Size:
        """[E, N, C]."""
        return self.codes.shape[:2] + (self.columns,)  # noqa: RUF005  torch 2.6 cannot compile torch.Size(...).

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + (0 if self.extra is None else self.extra.nbytes)

    def map(self, function: Callable[[Tensor], Tensor]) -> QuantizedWeights:
        """Apply to each tensor a function that moves it, or picks experts along its first dimension."""
        extra = None if self.extra is None else function(self.extra)
        return QuantizedWeights(function(self.codes), function(self.scales), extra, self.layout, self.columns)

    def to(self, device: torch.device | str | int) -> QuantizedWeights:
        return self.map(lambda tensor: tensor.to(device=device))

    def __getitem__(self, experts: slice) -> QuantizedWeights:
        if not isinstance(experts, slice):
            raise TypeError(f"quantised weights take a slice of experts, such as [2:3], not {experts!r}")
        return self.map(lambda tensor: tensor[experts])

    def matrix(self, expert: int) -> Tensor:
        """One expert's weights, [N, C], in float32."""
        layout = layout_of(self.layout)
        codes = packing.unpack_codes(self.codes[expert], layout.format.bits, self.columns)
        scales = scale_values(layout.scales.unpack(self.scales[expert]))
        values = layout.format.values(codes, has_zeros=layout.extra is not None)
        if layout.extra is None or self.extra is None:
            return by_block("mul", values, scales, layout.scales.block)
        extra = layout.extra.unpack(self.extra[expert]).float()
        if layout.format.extra == "zeros":
            return by_block("mul", by_block("sub", values, extra, layout.extra.block), scales, layout.scales.block)
        return by_block("mul", by_block("mul", values, scales, layout.scales.block), extra, layout.extra.block)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weights that these stand for, [E, N, C]."""
        weights = torch.empty(self.shape, dtype=dtype, device=self.device)
        for expert, matrix in enumerate(weights):
            matrix.copy_(self.matrix(expert))
        return weights

    def __repr__(self) -> str:
        return f"QuantizedWeights({self.format}, {list(self.shape)}, device={self.device}, nbytes={self.nbytes})"


def quantize(w: Tensor, format: str, *, block: Block | None = None) -> QuantizedWeights:
    """Round each expert's matrix of ``w`` [E, N, C] to the nearest weights of a format, on ``w``'s device.

    Args:
        format: ``fp8``, ``mxfp4``, ``nvfp4``, ``int4`` or ``nf4``.
        block: the rows and columns that share a scale, as in :meth:`QuantizedWeights.from_parts`.
    """
    form = format_named(format)
    if not isinstance(w, Tensor) or not w.is_floating_point() or w.element_size() < 2:
        raise TypeError(f"w must be a tensor of 16-bit or wider floats, not {getattr(w, 'dtype', type(w).__name__)}")
    if w.dim() != 3 or w.numel() == 0:
        raise ValueError(f"w must be [E, N, C], a matrix for each expert, but is {list(w.shape)}")
    block = _checked_block(form, block)
    fitted = min(block[0], w.shape[1]), min(block[1], w.shape[2])
    codes, scales, extras = [], [], []
    for expert, matrix in enumerate(w.detach()):
        if not (w.is_meta or matrix.isfinite().all()):
            raise ValueError(f"expert {expert} has weights that are infinite or NaN, which {format} cannot hold")
        encoded = form.encode(matrix, fitted)
        codes.append(encoded.codes if form.bits == 8 else packing.join_nibbles(encoded.codes))
        scales.append(encoded.scales)
        extras += [] if encoded.extra is None else [encoded.extra]
    extra: dict[str, Any] = {str(form.extra): torch.stack(extras)} if extras else {}
    stacked = torch.stack(codes), torch.stack(scales)
    return QuantizedWeights.from_parts(format, *stacked, block=block, columns=w.shape[2], **extra)


def _checked_block(form: Format, block: Block | None) -> Block:
    if block is None:
        return form.block
    if not isinstance(block, (tuple, list)) or len(block) != 2 or not all(type(n) is int and n > 0 for n in block):
        raise ValueError(f"block must be two positive integers, its rows and its columns, not {block!r}")
    return block[0], block[1]


def _checked_extra(form: Format, rows: int, scales_shape: tuple[int, ...], **given: Tensor | None) -> Tensor | None:
    """The zero points or the tensor scales, [E, blocks down, blocks across]."""
    for name, part in given.items():
        if part is not None and name != form.extra:
            raise ValueError(f"{form.name} has no {name}")
    part, experts = given.get(str(form.extra)), scales_shape[0]
    if form.extra == "zeros" and part is not None and (part.shape != scales_shape or part.dtype != torch.uint8):
        raise ValueError(f"zeros must be uint8 {list(scales_shape)}, but are {part.dtype} {list(part.shape)}")
    if form.extra != "tensor_scales":
        return part
    if part is None or part.dtype != torch.float32 or part.dim() != 2 or len(part) != experts or rows % part.shape[1]:
        found = None if part is None else f"{part.dtype} {list(part.shape)}"
        raise ValueError(f"{form.name} needs float32 tensor_scales [{experts}, P], where P divides {rows}, not {found}")
    return part.unsqueeze(2)


def _by_expert(function: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
    """``function`` on one matrix at a time, so that its intermediates stay small."""
    if stack.is_meta or len(stack) == 0:
        return function(stack).contiguous()
    first = function(stack[0])
    results = first.new_empty(len(stack), *first.shape)
    for expert, matrix in enumerate(stack):
        results[expert] = function(matrix) if expert else first
    return results
