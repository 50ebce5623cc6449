"""One call into the library: what describes it, and the struct of csrc/api.h that carries it."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from moecore.backends.cuda.library import library_for
from moecore.weights.packing import WHOLE, Grid
from moecore.weights.quantized import FORMATS, layout_of

MAX_SLOTS, MAX_ELEMENTS = 2**30, 2**35
_SCALE_TYPES = {torch.bfloat16: 1, torch.float16: 2}


class Settings(NamedTuple):
    function: int
    gated: bool
    interleaved: bool
    alpha: float
    limit: float
    up_offset: float
    fp8_activations: bool
    layout_in: str  # empty for plain weights
    lora_scale_in: float
    layout_out: str
    lora_scale_out: float


class RouterSettings(NamedTuple):
    top_k: int = 0  # zero where the routing is given
    counts: bool = False  # A capacity or a loss needs them.
    score: int = 0  # softmax, sigmoid, sqrtsoftplus
    groups: int = 0
    top_groups: int = 0
    renormalize: bool = False
    scale: float = 1.0
    capacity_numerator: int = 0
    capacity_denominator: int = 1
    drops_by_score: bool = False
    balance_loss: float = 0.0
    z_loss: float = 0.0


class Sizes(NamedTuple):
    tokens: int
    top_k: int
    hidden: int
    intermediate: int
    experts: int
    shared_experts: int
    rank_in: int | None  # a multiple of 8: zero with no adapter, and None where the projection does not run
    rank_out: int | None

    @property
    def slots(self) -> int:
        return self.tokens * (self.top_k + self.shared_experts)

    @property
    def plan_size(self) -> int:
        """Enough int32s for the routing sort's result. The library checks it."""
        return 3 * self.slots + 4 * (self.slots // 32) + 6 * (self.experts + self.shared_experts) + 1


class Call:
    """What is the same for every call of one shape."""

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
        self.device = device
        self.entry = library.backward if backward else library.forward
        self.template = call = library.call_type(device=device, is_bfloat16=dtype is torch.bfloat16, keeps=keeps)
        _copy_fields(call, sizes, skipped=("rank_",))
        _copy_fields(call, settings, skipped=("layout_", "lora_scale_"))
        _copy_fields(call.router, router, skipped=("top_k", "counts"))
        call.router.runs = router.top_k > 0
        _describe_projection(call.first, sizes.rank_in, settings.layout_in, settings.lora_scale_in)
        _describe_projection(call.second, sizes.rank_out, settings.layout_out, settings.lora_scale_out)
        self.workspace_bytes: int = library.workspace_bytes(call, backward)

    def new_struct(self) -> Any:
        return type(self.template).from_buffer_copy(self.template)

    def run(self, struct: Any) -> None:
        """The caller keeps alive the tensors that ``struct`` points to."""
        # Floats, so that torch's deterministic mode fills it with NaN and a stray read shows.
        workspace = torch.empty(self.workspace_bytes // 2, dtype=torch.bfloat16, device=self.device)
        struct.workspace, struct.stream = workspace.data_ptr(), torch._C._cuda_getCurrentRawStream(self.device)
        if failure := self.entry(struct):
            raise RuntimeError(f"moecore's kernels failed at {failure.decode()}. `moedoctor check` may name the cause.")


call_for = functools.lru_cache(maxsize=1024)(Call)


def _copy_fields(struct: Any, values: NamedTuple, skipped: tuple[str, ...]) -> None:
    for name, value in zip(values._fields, values, strict=True):
        if not name.startswith(skipped):
            setattr(struct, name, value)


def _describe_projection(struct: Any, rank: int | None, layout_text: str, lora_scale: float) -> None:
    struct.runs, struct.rank, struct.lora_scale = rank is not None, rank or 0, lora_scale
    if layout_text:
        layout = layout_of(layout_text)
        struct.format = 1 + list(FORMATS).index(layout.format.name)
        struct.scale_type = _SCALE_TYPES.get(layout.scales.dtype, 0)
        _describe_plane(struct.scales, layout.scales)
        if layout.extra is not None:
            _describe_plane(struct.extra, layout.extra)


def _describe_plane(struct: Any, grid: Grid) -> None:
    struct.row_shift, struct.column_shift = grid.shifts
    struct.word_shift = min(WHOLE, struct.column_shift + (4 // grid.dtype.itemsize).bit_length() - 1)
