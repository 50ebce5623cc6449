"""What describes a pass, and the shapes of what it makes. All of it works on torch.compile's fake tensors too.

Tensors travel by name, and what is absent has none. A name that ends in ``_in`` or ``_out`` belongs to that projection.
With ``w_in`` alone a pass ends in ``z``, with ``w_out`` alone it starts from there, and with neither it only routes. A
``cast_`` is an operand in x's type, and a ``d_`` the gradient of a result.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

MATRICES = ("w_in", "w_out", "shared_in", "shared_out")
FACTORS = ("lora_a_in", "lora_b_in", "lora_a_out", "lora_b_out")
_ROWS_BEFORE_LOW = 128  # See `low` in csrc/api.h.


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
    max_filled: int = 0  # zero where every slot may be
    first_expert: int = 0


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
    shows_choices: bool = False  # Whether the logits and the chosen ids are outputs.


class RouterResults(NamedTuple):
    """What the router leaves for its losses and the counts of load."""

    logits: Tensor | None  # [T, E], float32
    chosen_ids: Tensor | None  # [T, K], int32, the best first, before any slot was dropped; -1 for padding
    counts: Tensor | None  # [2E + 1]: each expert's chosen slots, each one's served slots, and the tokens
    loss: Tensor | None  # the balance and z losses, each times its coefficient


def router_results(tensors: Tensors) -> RouterResults:
    return RouterResults(tensors.get("logits"), tensors.get("chosen"), tensors.get("counts"), tensors.get("loss"))


class Sizes(NamedTuple):
    tokens: int
    top_k: int
    hidden: int
    intermediate: int
    experts: int
    shared_experts: int
    most_rows: int
    rank_in: int | None  # a multiple of 8: zero with no adapter, and None where the projection does not run
    rank_out: int | None

    @property
    def slots(self) -> int:
        return self.tokens * (self.top_k + self.shared_experts)

    @property
    def plan_size(self) -> int:
        """Enough int32s for the routing sort's result. The library checks it."""
        return 3 * self.slots + 4 * (self.slots // 8) + 6 * (self.experts + self.shared_experts) + 1


class Blank(NamedTuple):
    """A tensor that is yet to be allocated."""

    shape: Sequence[int]
    dtype: torch.dtype
    transposed: bool = False


def allocate(blanks: dict[str, Blank], x: Tensor) -> Tensors:
    """torch parses separate sizes a microsecond faster than a tuple of them."""
    made = {}
    for name, (shape, dtype, transposed) in blanks.items():
        if transposed:
            made[name] = x.new_empty(shape[0], shape[2], shape[1], dtype=dtype).mT
        else:
            made[name] = x.new_empty(*shape, dtype=dtype) if shape else x.new_empty((), dtype=dtype)
    return made


def _padded(size: int) -> int:
    return (size + 7) // 8 * 8


def like(tensors: Tensors) -> Tensor:
    """A tensor with the pass's device and type."""
    return tensors["x" if "x" in tensors else "z"]


def sizes_of(tensors: Tensors, settings: Settings, router: RouterSettings) -> Sizes:
    rank_in = rank_out = None
    if router.top_k and "w_in" not in tensors:
        tokens, hidden = tensors["x"].shape
        experts = tensors["logits"].shape[1] if "logits" in tensors else tensors["router_weight"].shape[0]
        return Sizes(tokens, router.top_k, hidden, 0, experts, 0, 0, None, None)
    if "w_out" in tensors:
        experts, hidden, _ = tensors["w_out"].shape
        rank_out = _padded(tensors["lora_a_out"].shape[1]) if "lora_a_out" in tensors else 0
    if "w_in" in tensors:
        experts, width, _ = tensors["w_in"].shape
        tokens, hidden = tensors["x"].shape
        intermediate = width // 2 if settings.gated else width
        rank_in = _padded(tensors["lora_a_in"].shape[1]) if "lora_a_in" in tensors else 0
    else:
        intermediate = tensors["z"].shape[1]
    tokens, top_k = (tokens, router.top_k) if router.top_k else tensors["weights"].shape
    shared = tensors["shared_out"].shape[1] // intermediate if "shared_out" in tensors else 0
    slots = tokens * (top_k + shared)
    most_rows = min(slots, settings.max_filled) if settings.max_filled else slots
    return Sizes(tokens, top_k, hidden, intermediate, experts, shared, most_rows, rank_in, rank_out)


def _like_matrix(matrix: Tensor, dtype: torch.dtype) -> Blank:
    """Dense, and transposed if the matrix is, so that neither a cast nor autograd has to transpose anything."""
    return Blank(matrix.shape, dtype, matrix.dim() == 3 and matrix.stride(1) == 1)


def results_of(operands: Tensors, settings: Settings, router: RouterSettings, keeps: bool) -> dict[str, Blank]:
    """The forward pass's outputs, and then all else that the passes need."""
    sizes, dtype = sizes_of(operands, settings, router), like(operands).dtype
    results = {}
    if sizes.rank_out is not None:
        results["y"] = Blank((sizes.tokens, sizes.hidden), dtype)
    elif router.top_k:
        results["expert_ids"] = Blank((sizes.tokens, sizes.top_k), torch.int32)
        results["weights"] = Blank((sizes.tokens, sizes.top_k), torch.float32)
    if router.counts:
        results["counts"] = Blank((2 * sizes.experts + 1,), torch.int64)
    if router.balance_loss or router.z_loss:
        results["loss"] = Blank((), torch.float32)
    if router.top_k and (keeps or router.shows_choices):
        if "logits" not in operands:
            results["logits"] = Blank((sizes.tokens, sizes.experts), torch.float32)
        results["chosen"] = Blank((sizes.tokens, sizes.top_k), torch.int32)
    if keeps and sizes.rank_in is not None:
        results["z"] = Blank((sizes.most_rows, operands["w_in"].shape[1]), dtype)
        results["plan"] = Blank((sizes.plan_size,), torch.int32)
    for side, rank in ("_in", sizes.rank_in), ("_out", sizes.rank_out):
        if rank:
            results["cast_lora_a" + side] = Blank((sizes.experts, operands["lora_a" + side].shape[2] * rank), dtype)
            results["cast_lora_b" + side] = Blank((sizes.experts, operands["lora_b" + side].shape[1] * rank), dtype)
            if keeps:
                results["low" + side] = Blank((_ROWS_BEFORE_LOW + sizes.most_rows, rank), dtype)
    for name in MATRICES:
        if name in operands and operands[name].dtype is not dtype and operands[name].is_floating_point():
            results["cast_" + name] = _like_matrix(operands[name], dtype)
    return results


def gradients_of(tensors: Tensors, wanted: Iterable[str]) -> dict[str, Blank]:
    """As the kernels write them. `in_shape` gives each one its operand's shape."""
    gradients = {}
    for name in wanted:
        tensor = tensors[name]
        if name in FACTORS:
            experts, long, rank = (tensor.mT if name.startswith("lora_a") else tensor).shape
            gradients[name] = Blank((experts, long, _padded(rank)), torch.float32)
        elif name.startswith("router_"):
            gradients[name] = Blank((_padded(tensor.shape[0]), *tensor.shape[1:]), tensor.dtype)
        elif name in MATRICES:
            gradients[name] = _like_matrix(tensor, torch.float32 if "cast_" + name in tensors else tensor.dtype)
        else:
            gradients[name] = Blank(tensor.shape, torch.float32 if name == "weights" else tensor.dtype)
    return gradients


def in_shape(name: str, gradient: Tensor, operand: Tensor) -> Tensor:
    if name in FACTORS:
        gradient = gradient.mT if name.startswith("lora_a") else gradient
    elif not name.startswith("router_"):
        return gradient
    return gradient if gradient.shape == operand.shape else gradient[tuple(slice(size) for size in operand.shape)]
