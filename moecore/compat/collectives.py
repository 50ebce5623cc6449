"""Collectives along the first dimension, which also serve one process, and a way to give one a gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moecore.torch_private import with_own_gradient

Step = Callable[[Tensor], Tensor]


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def group_size(group: Any = None) -> int:
    return dist.get_world_size(group) if is_distributed() else 1


def group_rank(group: Any = None) -> int:
    return dist.get_rank(group) if is_distributed() else 0


def own_part(input: Tensor, group: Any = None) -> Tensor:
    size = group_size(group)
    if size == 1:
        return input
    if input.shape[0] % size:
        raise ValueError(f"{size} processes cannot divide {input.shape[0]} rows evenly")
    return input.contiguous().tensor_split(size)[group_rank(group)]


def gather_parts(input: Tensor, group: Any = None) -> Tensor:
    size = group_size(group)
    if size == 1:
        return input
    parts = input.new_empty((size, *input.shape))
    dist.all_gather(list(parts.unbind()), input.detach().contiguous(), group)
    return parts.flatten(0, 1) if input.dim() else parts


@functools.cache
def world_as_grid(world: dist.ProcessGroup, rows: int) -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
    """This rank's column and its row, where each of the ``rows`` rows is a run of consecutive ranks."""
    grid = torch.arange(world.size()).view(rows, -1)
    column, row = (
        world if len(lines) == 1 else dist.new_subgroups_by_enumeration(lines.tolist())[0] for lines in (grid.T, grid)
    )
    return column, row


def with_gradient(input: Tensor, forward: Step, backward: Step) -> Tensor:
    """``forward(input)``, whose gradient is ``backward`` of its output's."""
    return _Paired.apply(input, forward, backward)


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, forward: Step, backward: Step) -> Tensor:
        ctx.step = backward
        return with_own_gradient(forward(input))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.step(gradient), None, None
