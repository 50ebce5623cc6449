"""The forward and backward passes on real tensors: allocate the results, then make one call.

Tensors travel by name, and what is absent has none. A name that ends in ``_in`` or ``_out`` belongs to that projection.
With ``w_in`` alone a pass ends in ``z``, and with ``w_out`` alone it starts from there. The `new_*` functions allocate,
and so also describe the results to torch.compile.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from moecore.backends.cuda.call import RouterSettings, Settings, Sizes, call_for
from moecore.backends.cuda.strides import as_dense, as_matrices, as_rows, describe_matrices

Tensors = dict[str, Tensor]

_MATRICES = ("w_in", "w_out", "shared_in", "shared_out")
_FACTORS = ("lora_a_in", "lora_b_in", "lora_a_out", "lora_b_out")
_ROWS_BEFORE_LOW = 128  # See `low` in csrc/api.h.


def _padded(size: int) -> int:
    return (size + 7) // 8 * 8


def like(tensors: Tensors) -> Tensor:
    """A tensor with the pass's device and type."""
    return tensors["x" if "x" in tensors else "z"]


def sizes_of(tensors: Tensors, settings: Settings, router: RouterSettings) -> Sizes:
    rank_in = rank_out = None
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
    return Sizes(tokens, top_k, hidden, intermediate, experts, shared, rank_in, rank_out)


def _describe_results(operands: Tensors, sizes: Sizes, router: RouterSettings, keeps: bool) -> dict[str, Any]:
    """The shape and type of each output, and then of all else that the passes need.

    None stands for x's type. A ``cast_`` is an operand in that type, and a matrix's lies as the matrix does.
    """
    results: dict[str, Any] = {}
    if sizes.rank_out is not None:
        results["y"] = (sizes.tokens, sizes.hidden), None
    if router.top_k:
        if "logits" not in operands:
            results["logits"] = (sizes.tokens, sizes.experts), torch.float32
        results["chosen"] = (sizes.tokens, sizes.top_k), torch.int32
        if router.counts:
            results["counts"] = (2 * sizes.experts + 1,), torch.int64
        if router.balance_loss or router.z_loss:
            results["loss"] = (), torch.float32
    if keeps and sizes.rank_in is not None:
        results["z"] = (sizes.slots, operands["w_in"].shape[1]), None
        results["plan"] = (sizes.plan_size,), torch.int32
    for side, rank in ("_in", sizes.rank_in), ("_out", sizes.rank_out):
        if rank:
            results["cast_lora_a" + side] = (sizes.experts, operands["lora_a" + side].shape[2] * rank), None
            results["cast_lora_b" + side] = (sizes.experts, operands["lora_b" + side].shape[1] * rank), None
            if keeps:
                results["low" + side] = (_ROWS_BEFORE_LOW + sizes.slots, rank), None
    dtype = like(operands).dtype
    for name in _MATRICES:
        if name in operands and operands[name].dtype is not dtype and operands[name].is_floating_point():
            results["cast_" + name] = None, None
    return results


def result_names(operands: Tensors, sizes: Sizes, router: RouterSettings, keeps: bool) -> list[str]:
    return list(_describe_results(operands, sizes, router, keeps))


def new_results(operands: Tensors, sizes: Sizes, router: RouterSettings, keeps: bool) -> Tensors:
    x = like(operands)
    return {
        name: torch.empty_like(operands[name.removeprefix("cast_")], dtype=x.dtype)
        if shape is None
        else x.new_empty(shape, dtype=dtype)
        for name, (shape, dtype) in _describe_results(operands, sizes, router, keeps).items()
    }


def forward(operands: Tensors, settings: Settings, router: RouterSettings, keeps: bool) -> Tensors:
    x, sizes = like(operands), sizes_of(operands, settings, router)
    call = call_for(False, keeps, x.get_device(), x.dtype, sizes, settings, router)
    results = new_results(operands, sizes, router, keeps)
    struct, tensors = call.new_struct(), operands | results
    if sizes.rank_out is None:
        results["z"].zero_()
    else:
        struct.y = results["y"].data_ptr()
    if "expert_ids" in tensors:
        ids, weights = operands["expert_ids"].contiguous(), operands["weights"].contiguous()
        struct.expert_ids, struct.ids_are_int64 = ids.data_ptr(), ids.dtype is torch.int64
        struct.weights, struct.weights_are_float32 = weights.data_ptr(), weights.dtype is torch.float32
    _point_to_operands(struct, tensors, sizes, casts=True)
    if "loss" in results:
        struct.router.loss = results["loss"].data_ptr()
    call.run(struct)
    return results


def _point_to_operands(struct: Any, tensors: Tensors, sizes: Sizes, casts: bool) -> None:
    """Any copy takes the place of its original in ``tensors``, which keeps it alive."""
    if "x" in tensors:
        tensors["x"] = x = as_rows(tensors["x"])
        struct.x, struct.x_stride = x.data_ptr(), x.stride(0)
    if "plan" in tensors:
        struct.z, struct.plan = _dense_address(tensors, "z"), _dense_address(tensors, "plan")
        struct.plan_size = tensors["plan"].numel()
    if sizes.rank_in is not None:
        _point_to_projection(struct.first, tensors, "_in", sizes, casts)
    if sizes.rank_out is not None:
        _point_to_projection(struct.second, tensors, "_out", sizes, casts)
    if "chosen" in tensors:
        router = struct.router
        router.weight, router.bias = _dense_address(tensors, "router_weight"), _dense_address(tensors, "router_bias")
        router.logits, router.chosen = _dense_address(tensors, "logits"), _dense_address(tensors, "chosen")
        router.selection_bias, router.mask = _dense_address(tensors, "selection_bias"), _dense_address(tensors, "mask")
        router.counts = _dense_address(tensors, "counts")


def _dense_address(tensors: Tensors, name: str) -> int | None:
    if name not in tensors:
        return None
    tensors[name] = tensor = as_dense(tensors[name])
    return tensor.data_ptr()


def _in_own_type(tensors: Tensors, name: str, casts: bool) -> Tensor:
    cast = tensors.get("cast_" + name)
    return tensors[name] if cast is None else cast.copy_(tensors[name]) if casts else cast


def _point_to_projection(struct: Any, tensors: Tensors, side: str, sizes: Sizes, casts: bool) -> None:
    name = "w" + side
    if struct.format:
        _, rows, row_bytes = tensors[name].shape
        struct.matrix = _dense_address(tensors, name), rows * row_bytes // 2, row_bytes // 2, 1
        for plane, part in (struct.scales, "scales" + side), (struct.extra, "extra" + side):
            if part in tensors:
                _, words, plane.stride = tensors[part].shape
                plane.words, plane.expert_stride = _dense_address(tensors, part), words * plane.stride
    else:
        tensors[name] = matrix = as_matrices(_in_own_type(tensors, name, casts))
        struct.matrix = describe_matrices(matrix)
    if "b" + side in tensors:
        struct.bias = _dense_address(tensors, "b" + side)
    if sizes.shared_experts:
        tensors["shared" + side] = shared = as_dense(_in_own_type(tensors, "shared" + side, casts))
        struct.shared = _describe_shared(shared, side, sizes)
    if struct.rank:
        transposed = struct.matrix.column_stride != 1
        struct.lora_a = _describe_factor(tensors, "lora_a" + side, 1, struct.rank, transposed, casts)
        struct.lora_b = _describe_factor(tensors, "lora_b" + side, 2, struct.rank, transposed, casts)
        struct.low = _dense_address(tensors, "low" + side)


def _describe_shared(shared: Tensor, side: str, sizes: Sizes) -> tuple[int, int, int, int]:
    apart = shared.numel() // sizes.shared_experts if side == "_in" else sizes.intermediate
    return shared.data_ptr(), apart, shared.shape[1], 1


def _describe_factor(
    tensors: Tensors, name: str, rank_axis: int, rank: int, transposed: bool, casts: bool
) -> tuple[int, int, int, int]:
    """The factor's cast lies as its projection's matrix does, with zeros up to the padded rank."""
    factor, cast = tensors[name], tensors["cast_" + name]
    _, rows, columns = [rank if axis == rank_axis else size for axis, size in enumerate(factor.shape)]
    strides = (rows * columns, 1, rows) if transposed else (rows * columns, columns, 1)
    if casts:
        (cast if factor.shape[rank_axis] == rank else cast.zero_()).as_strided(factor.shape, strides).copy_(factor)
    return cast.data_ptr(), *strides


def new_gradients(tensors: Tensors, wanted: Iterable[str]) -> Tensors:
    """As the kernels write them. `in_shape` gives each one its operand's shape."""
    gradients = {}
    for name in wanted:
        tensor = tensors[name]
        if name in _FACTORS:
            experts, long, rank = (tensor.mT if name.startswith("lora_a") else tensor).shape
            gradients[name] = tensor.new_empty((experts, long, _padded(rank)), dtype=torch.float32)
        elif name.startswith("router_"):
            gradients[name] = tensor.new_empty((_padded(tensor.shape[0]), *tensor.shape[1:]))
        elif name in _MATRICES:
            dtype = torch.float32 if "cast_" + name in tensors else None
            # Transposed like the weight, so that autograd can keep it without a copy.
            transposed = tensor.dim() == 3 and tensor.stride(1) == 1
            gradient = tensor.new_empty(tensor.mT.shape if transposed else tensor.shape, dtype=dtype)
            gradients[name] = gradient.mT if transposed else gradient
        else:
            gradients[name] = tensor.new_empty(tensor.shape, dtype=torch.float32 if name == "weights" else None)
    return gradients


def in_shape(name: str, gradient: Tensor, operand: Tensor) -> Tensor:
    if name in _FACTORS:
        gradient = gradient.mT if name.startswith("lora_a") else gradient
    elif not name.startswith("router_"):
        return gradient
    return gradient if gradient.shape == operand.shape else gradient[tuple(slice(size) for size in operand.shape)]


def backward(tensors: Tensors, wanted: list[str], settings: Settings, router: RouterSettings, sums: Tensors) -> Tensors:
    """The wanted gradients, from the operands, the results and their gradients, whose names begin with ``d_``.

    The gradients of the matrices that ``sums`` names are added to its tensors instead.
    """
    x, sizes = like(tensors), sizes_of(tensors, settings, router)
    call = call_for(True, True, x.get_device(), x.dtype, sizes, settings, router)
    gradients = new_gradients(tensors, (name for name in wanted if name not in sums))
    struct, targets = call.new_struct(), gradients | sums
    if sizes.rank_out is None:
        struct.dz = _dense_address(tensors, "d_z")
    else:
        dy = as_rows(tensors["d_y"])
        struct.y, struct.y_stride = dy.data_ptr(), dy.stride(0)
    if sizes.rank_in is None:
        targets["z"] = targets["z"].zero_() if "z" in targets else x.new_empty(x.shape)
        struct.dz = targets["z"].data_ptr()
    for projection, side in (struct.first, "_in"), (struct.second, "_out"):
        if "w" + side in targets:
            matrix = targets["w" + side]
            projection.d_matrix = describe_matrices(matrix)
            projection.d_is_float32, projection.d_adds = matrix.dtype is torch.float32, "w" + side in sums
            if sizes.shared_experts:  # One kernel writes both, in one way.
                shared = "shared" + side
                if shared not in sums and (projection.d_adds or shared not in targets):
                    targets[shared] = matrix.new_zeros(tensors[shared].shape)
                projection.d_shared = _describe_shared(targets[shared], side, sizes)
        projection.d_bias = _dense_address(targets, "b" + side)
        projection.d_lora_a = _dense_address(targets, "lora_a" + side)
        projection.d_lora_b = _dense_address(targets, "lora_b" + side)
    struct.dx, struct.dweights = _dense_address(targets, "x"), _dense_address(targets, "weights")
    if router.top_k:
        into = struct.router
        into.loss, into.d_logits_in = _dense_address(tensors, "d_loss"), _dense_address(tensors, "d_logits")
        into.d_weight, into.d_bias = _dense_address(targets, "router_weight"), _dense_address(targets, "router_bias")
        into.d_logits = _dense_address(targets, "logits")
    _point_to_operands(struct, tensors, sizes, casts=False)
    call.run(struct)
    return {name: targets[name] for name in gradients}
