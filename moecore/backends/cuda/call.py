"""One call into the library: the struct of csrc/api.h, filled in by name for tensors of given shapes and strides."""

from __future__ import annotations

import ctypes
from array import array
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moecore.backends.cuda.library import library_for
from moecore.backends.cuda.shapes import RouterSettings, Settings, Sizes, Tensors
from moecore.backends.cuda.strides import MAX_ELEMENTS
from moecore.torch_private import current_raw_stream
from moecore.weights.packing import WHOLE, Grid
from moecore.weights.quantized import FORMATS, layout_of

MAX_SLOTS = 2**30
_SCALE_TYPES = {torch.bfloat16: 1, torch.uint8: 1, torch.float16: 2}  # Every e8m0 is a bfloat16.


class Call:
    """All that is the same for every call with one kind of tensors. Only their addresses are left to fill in."""

    def __init__(
        self,
        backward: bool,
        keeps: bool,
        device: int,
        dtype: torch.dtype,
        sizes: Sizes,
        settings: Settings,
        router: RouterSettings,
    ) -> None:
        if sizes.slots > MAX_SLOTS:
            raise ValueError(f"the kernels take {MAX_SLOTS} slots at most, but T={sizes.tokens} and K={sizes.top_k}")
        if sizes.tokens * sizes.hidden >= MAX_ELEMENTS:
            raise ValueError(
                f"the kernels take an x of under {MAX_ELEMENTS} elements, but T={sizes.tokens} and H={sizes.hidden}"
            )
        library = library_for(device)
        self.device, self.sizes = device, sizes
        self.entry = library.backward if backward else library.forward
        self.struct = call = library.call_type(device=device, is_bfloat16=dtype is torch.bfloat16)
        call.keeps, call.is_hopper = keeps and sizes.intermediate > 0, library.family == "sm90"
        _copy_fields(call, sizes, skipped=("rank_",))
        _copy_fields(call, settings, skipped=("layout_", "lora_scale_", "max_filled"))
        _copy_fields(call.router, router, skipped=("top_k", "counts"))
        call.router.runs = router.top_k > 0
        _describe_projection(call.first, sizes.rank_in, settings.layout_in, settings.lora_scale_in)
        _describe_projection(call.second, sizes.rank_out, settings.layout_out, settings.lora_scale_out)
        self.workspace_bytes: int = library.workspace_bytes(call, backward)
        self.factor_strides: dict[str, tuple[int, int, int]] = {}  # of each adapter's factor in its cast

    def bind(self, tensors: Tensors) -> None:
        """Describe tensors like these, which `run` will get in the same order. A ``to_`` is where a gradient goes."""
        self._places = {name: place for place, name in enumerate(tensors)}
        self._pointers: list[tuple[int, int]] = []
        call, router = self.struct, self.struct.router
        self._point(call, x="x", z="z", plan="plan", expert_ids="expert_ids", weights="weights")
        self._point(call, y="d_y" if "d_y" in tensors else "y", dz="d_z" if "d_z" in tensors else "to_z")
        self._point(call, dx="to_x", dweights="d_weights" if "d_weights" in tensors else "to_weights")
        self._point(router, weight="router_weight", bias="router_bias", selection_bias="selection_bias", mask="mask")
        self._point(router, logits="logits", chosen="chosen", counts="counts")
        self._point(router, loss="d_loss" if "d_loss" in tensors else "loss", d_logits_in="d_logits")
        self._point(router, d_logits="to_logits", d_weight="to_router_weight", d_bias="to_router_bias")
        call.x_stride, call.y_stride = (tensors[name].stride(0) if name in tensors else 0 for name in ("x", "d_y"))
        call.plan_size = tensors["plan"].numel() if "plan" in tensors else 0
        if "expert_ids" in tensors:
            call.ids_are_int64 = tensors["expert_ids"].dtype is torch.int64
            call.ids_gap, call.weights_gap = (
                tensors[name].stride(0) - self.sizes.top_k for name in ("expert_ids", "weights")
            )
            call.weights_are_float32 = tensors["weights"].dtype is torch.float32
        for projection, side in (call.first, "_in"), (call.second, "_out"):
            if projection.runs:
                self._bind_projection(projection, tensors, side)
        self._words = array("q", bytes(call))
        self._workspace, self._stream = self._word(call, "workspace"), self._word(call, "stream")

    def run(self, addresses: list[int]) -> None:
        """The caller keeps the tensors alive."""
        # Floats, so that torch's deterministic mode fills it with NaN and a stray read shows.
        workspace = torch.empty(self.workspace_bytes // 2, dtype=torch.bfloat16, device=self.device)
        words = self._words[:]
        for word, place in self._pointers:
            words[word] = addresses[place]
        words[self._workspace] = workspace.data_ptr()
        words[self._stream] = current_raw_stream(self.device)
        if failure := self.entry(words.buffer_info()[0]):
            raise RuntimeError(f"moecore's kernels failed at {failure.decode()}. `moedoctor check` may name the cause.")

    def _word(self, part: Any, field: str) -> int:
        return (ctypes.addressof(part) - ctypes.addressof(self.struct) + getattr(type(part), field).offset) // 8

    def _point(self, part: Any, **names: str) -> None:
        """Give each field the address of the named tensor, if there is one."""
        self._pointers += [
            (self._word(part, field), self._places[name]) for field, name in names.items() if name in self._places
        ]

    def _matrices(self, part: Any, name: str, strides: tuple[int, ...]) -> None:
        self._point(part, data=name)
        part.expert_stride, part.row_stride, part.column_stride = strides

    def _bind_projection(self, part: Any, tensors: Tensors, side: str) -> None:
        w, shared = (("cast_" if "cast_" + name in tensors else "") + name for name in ("w" + side, "shared" + side))
        if part.format:
            _, rows, row_bytes = tensors[w].shape
            self._matrices(part.matrix, w, (rows * row_bytes // 2, row_bytes // 2, 1))
        else:
            self._matrices(part.matrix, w, _strides_of(tensors[w]))
        for plane, name in (part.scales, "scales" + side), (part.extra, "extra" + side):
            if name in tensors:
                _, words, rows = tensors[name].shape
                plane.stride, plane.expert_stride = rows, words * rows
                self._point(plane, words=name)
        if self.sizes.shared_experts:
            apart = tensors[shared].numel() // self.sizes.shared_experts if side == "_in" else self.sizes.intermediate
            self._matrices(part.shared, shared, (apart, tensors[shared].shape[1], 1))
            self._matrices(part.d_shared, "to_shared" + side, (apart, tensors[shared].shape[1], 1))
        if part.rank:
            a, b = "lora_a" + side, "lora_b" + side
            for factor, name, rows, columns in (
                (part.lora_a, a, part.rank, tensors[a].shape[2]),
                (part.lora_b, b, tensors[b].shape[1], part.rank),
            ):
                across, along = (columns, 1) if part.matrix.column_stride == 1 else (1, rows)
                self.factor_strides[name] = (rows * columns, across, along)
                self._matrices(factor, "cast_" + name, self.factor_strides[name])
        self._point(part, bias="b" + side, low="low" + side, d_bias="to_b" + side)
        self._point(part, d_lora_a="to_lora_a" + side, d_lora_b="to_lora_b" + side)
        if (gradient := tensors.get("to_w" + side)) is not None:
            self._matrices(part.d_matrix, "to_w" + side, _strides_of(gradient))
            part.d_is_float32 = gradient.dtype is torch.float32


def _strides_of(matrices: Tensor) -> tuple[int, int, int]:
    outer, row, column = matrices.stride()
    return outer if matrices.shape[0] > 1 else matrices.numel(), row, column


def _copy_fields(struct: Any, values: NamedTuple, skipped: tuple[str, ...]) -> None:
    for name, value in zip(values._fields, values, strict=True):
        if not name.startswith(skipped):
            setattr(struct, name, value)


def _describe_projection(struct: Any, rank: int | None, layout_text: str, lora_scale: float) -> None:
    struct.runs, struct.rank, struct.lora_scale = rank is not None, rank or 0, lora_scale
    if layout_text:
        layout = layout_of(layout_text)
        struct.format = 1 + list(FORMATS).index(layout.format.name)
        struct.scale_type = _SCALE_TYPES.get(layout.given_dtype, 0)
        _describe_plane(struct.scales, layout.scales)
        if layout.extra is not None:
            _describe_plane(struct.extra, layout.extra)


def _describe_plane(struct: Any, grid: Grid) -> None:
    struct.row_shift, struct.column_shift = grid.shifts
    struct.word_shift = min(WHOLE, struct.column_shift + (4 // grid.dtype.itemsize).bit_length() - 1)
