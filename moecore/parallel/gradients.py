"""The norm of gradients that are spread over ranks, and whether any of them has overflowed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm  # Bound here, before torch_patches.py wraps it.

from moecore.parallel.ownership import local_parts

FoundInf = dict[torch.device, Tensor]


def of_parameters(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Their gradients, after any sum over ranks that a DTensor's still awaits."""
    gradients = []
    for parameter in parameters:
        if isinstance(gradient := parameter.grad, DTensor) and any(each.is_partial() for each in gradient.placements):
            parameter.grad = gradient.redistribute(placements=parameter.placements)  # type: ignore[attr-defined]
        if parameter.grad is not None:
            gradients.append(parameter.grad)
    return gradients


@torch.no_grad()
def total_norm(
    gradients: Sequence[Tensor], norm_type: float = 2.0, error_if_nonfinite: bool = False, foreach: bool | None = None
) -> Tensor:
    """The norm over all ranks, as a plain tensor."""
    norm_type = float(norm_type)
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive, not {norm_type}")
    if not gradients:
        return torch.tensor(0.0)
    norms = []
    for groups, parts in local_parts(gradients).items():
        filled = [part for part in parts if part.numel()] or [parts[0].new_zeros(1)]
        norm = get_total_norm(filled, norm_type, foreach=foreach).double()
        for group in groups:
            # Gathered by a sum, because a maximum may lose a NaN.
            of_each_rank = norm.new_zeros(group.size())
            of_each_rank[group.rank()] = norm
            dist.all_reduce(of_each_rank, group=group)
            norm = torch.linalg.vector_norm(of_each_rank, norm_type)
        norms.append(norm)
    total = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), norm_type)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients' norm of order {norm_type} is {total.item()}, so they cannot be clipped")
    return total if any(gradient.dtype == torch.float64 for gradient in gradients) else total.float()


def unscale(
    torchs_own: Callable[..., FoundInf], optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
) -> FoundInf:
    """``GradScaler._unscale_grads_`` on this rank's parts. An overflow in a part is told to all who hold the rest."""
    by_groups = local_parts(of_parameters(each for group in optimizer.param_groups for each in group["params"]))
    holders = []
    for part in (part for parts in by_groups.values() for part in parts):
        holders.append(part.detach())
        holders[-1].grad = part.detach()
    found = torchs_own(SimpleNamespace(param_groups=[{"params": holders}]), inv_scale, found_inf, allow_fp16)
    return share(found, dict.fromkeys(group for groups in by_groups for group in groups), found_inf)


def share(found: FoundInf, groups: Iterable[dist.ProcessGroup | None], zero: Tensor) -> FoundInf:
    """Whether any device of any rank of ``groups`` found an overflow, on the device of ``zero``."""
    anywhere = sum((flag.to(zero.device) for flag in found.values()), torch.zeros_like(zero)).clamp(max=1)
    for group in groups:
        dist.all_reduce(anywhere, dist.ReduceOp.MAX, group)
    return {zero.device: anywhere}
