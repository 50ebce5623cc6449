"""When the kernels may add a weight's gradient straight into the sum that autograd or a framework would add it to."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from moecore.backends.cuda.strides import ALIGNMENT
from moecore.torch_private import has_gradient_hooks, will_execute_node


def find_sums(nodes: dict[str, Any], dtype: torch.dtype) -> dict[str, Tensor]:
    """By name, the tensors to add into, given the autograd node that is to get each operand's gradient."""
    sums = {}
    for side in "_in", "_out":
        if (routed := _sum_behind(nodes.get("w" + side), dtype)) is not None:
            sums["w" + side] = routed
            if (
                shared := _sum_behind(nodes.get("shared" + side), routed.dtype)
            ) is not None and shared.dtype is routed.dtype:
                sums["shared" + side] = shared
    return sums


def _sum_behind(node: Any, dtype: torch.dtype) -> Tensor | None:
    weight = getattr(node, "variable", None)  # Only a leaf's node has one.
    if weight is None:
        return None
    main_grad = getattr(weight, "main_grad", None)
    total = weight.grad if main_grad is None else main_grad
    if (
        total is None
        or type(total) is not Tensor
        or total.is_sparse
        or total.requires_grad
        or total.device != weight.device
    ):
        return None
    if total.dtype is not torch.float32 and (main_grad is not None or total.dtype is not dtype):
        return None
    if total.shape != weight.shape or not total.is_contiguous() or total.data_ptr() % ALIGNMENT:
        return None
    if has_gradient_hooks(weight) or _has_hooks(node.register_prehook):
        return None
    # A framework that gives a weight a main_grad has a hook on the node, which expects this.
    if main_grad is None and _has_hooks(node.register_hook):
        return None
    try:
        return total if will_execute_node(node) else None
    except RuntimeError:  # torch refuses to answer for a leaf whose gradient autograd.grad returns.
        return None


def _has_hooks(register: Any) -> bool:
    """A node's hooks show only through the handle of one more. DDP's are not among them, and read ``.grad``."""
    with register(lambda *_: None) as handle:
        return len(handle.hooks_dict_ref()) > 1


def after_adding(weight: Any, total: Tensor) -> Tensor | None:
    """What autograd gets in place of the gradient that went into ``total``."""
    torch.autograd.graph.increment_version(total)
    if total is weight.grad or not hasattr(weight, "grad_added_to_main_grad"):
        return None
    # Megatron's protocol: its hook needs a gradient in order to run, and discards it unless told to add it.
    weight.grad_added_to_main_grad = True
    return torch.zeros_like(weight) if getattr(weight, "zero_out_wgrad", False) else torch.empty_like(weight)
