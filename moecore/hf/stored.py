"""Quantised weights as published checkpoints store them: finding their tensors, reading them and writing them back.

The tensors' names, types and shapes say which format it is. Configs differ too much between tools for that.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from moecore.weights import QuantizedWeights, packing
from moecore.weights.format import Block, scale_values

# What each tensor of a weight is called: a suffix of the weight's name or, after a dot, another name in its module.
_NAMES = {
    "codes": ("_packed", "_blocks", ""),
    "scales": ("_scale_inv", "_scale", "_scales", "_weight_scale", ".scale", ".qscale_weight"),
    "zeros": ("_zero_point",),
    "multiplier": ("_scale_2", "_weight_scale_2"),  # ModelOpt
    "divisor": ("_global_scale",),  # compressed-tensors
    "shape": ("_shape",),
    "unsupported": ("_g_idx", ".pre_quant_scale"),  # Reordered columns, and smoothed inputs.
}
# Activations stay in 16 bits, so these are only kept, to be saved again.
_UNUSED = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale", ".qscale_act"),
    *(".k_scale", ".v_scale", "_activation_scale", "_input_scale"),
)
_WIDE_FLOATS = ("BF16", "F16", "F32", "F64")


def read(value: Any) -> Tensor:
    """A tensor, or one of safetensors' lazy slices, as a tensor."""
    return value[...]


def is_wide_float(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() and value.element_size() > 1
    return value.get_dtype() in _WIDE_FLOATS


@dataclass
class StoredWeight:
    """One matrix, or one stack of matrices, whose unquantised tensor would be called ``name``."""

    name: str
    keys: dict[str, str]  # by role
    kept: dict[str, Tensor] = field(default_factory=dict)  # by key: what packed weights cannot give back
    derived: dict[str, tuple[torch.Size, torch.dtype]] = field(default_factory=dict)  # by role: what they can
    rows: int = 0
    transposed: bool = False


def find_weights(state: Mapping[str, Any]) -> list[StoredWeight]:
    found = []
    for key, value in state.items():
        name = key.removesuffix("_packed").removesuffix("_blocks")
        keys = {
            role: next((each for each in _keys(name, ends) if each in state), None) for role, ends in _NAMES.items()
        }
        if keys["codes"] == key and keys["scales"] is not None and not is_wide_float(value):
            unused = {each: each for each in _keys(name, _UNUSED) if each in state}
            found.append(StoredWeight(name, {role: each for role, each in keys.items() if each is not None} | unused))
    return found


def _keys(name: str, ends: Sequence[str]) -> list[str]:
    module, _, leaf = name.rpartition(".")
    return [module + end if end.startswith(".") else name + end for end in ends if leaf == "weight" or end[:1] != "."]


def read_parts(
    weight: StoredWeight, state: Mapping[str, Any], blocks: Sequence[Block], keeps_all: bool = False
) -> dict[str, Any]:
    """The keywords of ``QuantizedWeights.from_parts``, with E = 1 for a single matrix. ``blocks`` are the config's."""
    if "unsupported" in weight.keys:
        raise ValueError(f"moecore cannot run weights with reordered or smoothed inputs: {weight.keys['unsupported']}")
    tensors = {role: read(state[key]) for role, key in weight.keys.items()}
    parts = _as_parts(weight, tensors, blocks)
    weight.rows = parts["codes"].shape[1]
    for role, tensor in tensors.items():
        same_scales = role == "scales" and parts["format"] != "fp8" and tensor.dtype == parts["scales"].dtype
        if (role == "codes" or same_scales) and not keeps_all:
            weight.derived[role] = tensor.shape, tensor.dtype
        else:
            weight.kept[weight.keys[role]] = tensor.to("cpu", copy=True)  # Not a view of a file that may be replaced.
    return parts


def _as_parts(weight: StoredWeight, tensors: dict[str, Tensor], blocks: Sequence[Block]) -> dict[str, Any]:
    codes, scales = tensors["codes"], tensors["scales"]
    problem = (
        f"{weight.name} is stored as {codes.dtype} {list(codes.shape)} with scales of {scales.dtype} "
        f"{list(scales.shape)}, which is none of moecore's formats"
    )
    if weight.keys["codes"].endswith("_blocks"):
        codes = codes.flatten(-2)
    if codes.dim() not in (2, 3):
        raise ValueError(problem)
    if weight.transposed:
        codes, scales = codes.mT, scales.mT if scales.dim() == 3 else scales
    kind, has_grid = codes.dtype, scales.dim() == codes.dim()
    codes = codes.contiguous().view(torch.uint8).view(-1, codes.shape[-2], codes.shape[-1] * kind.itemsize)
    count, rows, columns = *codes.shape[:2], codes.shape[2] * (1 if kind == torch.float8_e4m3fn else 2)
    if scales.numel() % count:
        raise ValueError(problem)
    scales = scales.reshape(count, *(scales.shape[-2:] if has_grid else (-1, 1)))
    in_pairs = kind.itemsize == 1 and kind != torch.float8_e5m2

    parts: dict[str, Any] = {}
    if kind == torch.float8_e4m3fn:
        format = "fp8"
    elif kind == torch.int32 and "shape" in tensors:
        format, true_columns = "int4", int(tensors["shape"][-1]) if tensors["shape"].numel() else columns
        if true_columns != columns:
            raise ValueError(
                f"{weight.name} has {true_columns} columns in {columns // 8} words, and moecore needs 8 in each"
            )
        if "zeros" in tensors:  # Packed down the rows.
            nibbles = packing.split_nibbles(tensors["zeros"].mT.flatten().view(torch.uint8))
            parts["zeros"] = nibbles.view(count, scales.shape[2], -1).mT[:, :rows]
    elif in_pairs and scales.shape[1:] == (rows, columns // 16) and scales.dtype == torch.float8_e4m3fn:
        format = "nvfp4"
        if "multiplier" not in tensors and "divisor" not in tensors:
            raise ValueError(f"{weight.name} is NVFP4, but has neither weight_scale_2 nor weight_global_scale")
        factor = tensors["multiplier"].float() if "multiplier" in tensors else 1 / tensors["divisor"].float()
        parts["tensor_scales"] = factor.reshape(count if factor.numel() > 1 else 1, -1).expand(count, -1)
    elif in_pairs and scales.shape[1:] == (rows, columns // 32):
        format = "mxfp4"
        if scales.element_size() > 1:  # Powers of two, held as floats.
            exponents = (scales.float().view(torch.int32) >> 23).to(torch.uint8)
            if not torch.equal(scale_values(exponents), scales.float()):
                raise ValueError(problem)
            scales = exponents
    else:
        raise ValueError(problem)
    if "zeros" in tensors and format != "int4" and tensors["zeros"].float().any():
        raise ValueError(f"{weight.name} is {format} with zero points, which moecore cannot run")
    block = _block((rows, columns), scales.shape[1:], blocks)
    if block is None:
        raise ValueError(problem)
    return {"format": format, "codes": codes, "scales": scales, "block": block, **parts}


def _block(shape: Block, counts: Sequence[int], named: Sequence[Block]) -> Block | None:
    """Blocks at the edges may be partial, so the config's sizes are tried before the quotients."""
    even = shape[0] // counts[0], shape[1] // counts[1]
    for block in (*named, even):
        if all(side and -(-size // side) == count for size, side, count in zip(shape, block, counts, strict=True)):
            return block[0], block[1]
    return None


def join(grid: Sequence[Sequence[dict[str, Any]]], device: Any) -> QuantizedWeights:
    """One stack from parts: ``grid[p]`` has projection p, such as gate or up, for all the experts in their order."""
    first = grid[0][0]
    rows, (block_rows, block_columns) = first["codes"].shape[1], first["block"]
    for parts in (parts for row in grid for parts in row):
        if _description(parts) != _description(first):
            raise ValueError(
                f"its experts are stored in different ways: {_description(first)} and {_description(parts)}"
            )
    # Where a block would reach from the gate's rows into the up's, smaller ones repeat its scale.
    step = block_rows if len(grid) == 1 else rows if block_rows >= rows else math.gcd(block_rows, rows)
    joined: dict[str, Any] = {}
    for key, value in first.items():
        if isinstance(value, Tensor):
            kind = value.dtype if value.element_size() > 1 else torch.uint8  # torch has few operators for 8-bit floats.
            stacks = [torch.cat([parts[key].view(kind) for parts in row]) for row in grid]
            if key == "scales" and step != block_rows:
                stacks = [stack[:, torch.arange(0, rows, step) // block_rows] for stack in stacks]
            joined[key] = (stacks[0] if len(stacks) == 1 else torch.cat(stacks, 1)).to(device).view(value.dtype)
    return QuantizedWeights.from_parts(first["format"], block=(step, block_columns), **joined)


def _description(parts: dict[str, Any]) -> dict[str, Any]:
    return {
        key: (list(each.shape[1:]), each.dtype) if isinstance(each, Tensor) else each for key, each in parts.items()
    }


def split(weights: QuantizedWeights, grid: Sequence[Sequence[StoredWeight]]) -> dict[str, Tensor]:
    """The checkpoint's own tensors, on the CPU: what :func:`read_parts` and :func:`join` were given."""
    parts, tensors = weights.parts(), {}
    for role in "codes", "scales":
        whole = parts[role].cpu()
        for place, row in enumerate(grid):
            for experts, weight in zip(whole.chunk(len(row)), row, strict=True):
                if role in weight.derived:
                    shape, dtype = weight.derived[role]
                    piece = experts[:, place * weight.rows : (place + 1) * weight.rows].view(torch.uint8)
                    piece = (piece.mT if weight.transposed else piece).clone(memory_format=torch.contiguous_format)
                    tensors[weight.keys[role]] = piece.view(dtype).view(shape)
    return tensors | {key: tensor for row in grid for weight in row for key, tensor in weight.kept.items()}
