"""In place of ``fmoe.functions``: sorting slots by expert, and moving their rows to the experts' ranks and back.

A local count says how many of this rank's slots go to each expert of each rank, and a global count how many of each
rank's slots come to each of this rank's experts. Both are [world_size * num_expert].
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moecore.compat.collectives import gather_parts, own_part, with_gradient
from moecore.routing import limit

_moe_group: list[Any] = [None]


def ensure_comm(t: Tensor, comm: Any) -> None:
    """Choose the group over which this module's functions exchange. None is all the processes."""
    _moe_group[0] = comm


def get_moe_group() -> Any:
    return _moe_group[0] or dist.group.WORLD


def exchange_counts(counts: Tensor, world_size: int) -> Tensor:
    """Local counts to global ones, or the reverse."""
    if world_size == 1:
        return counts
    theirs = torch.empty_like(counts)
    dist.all_to_all_single(theirs, counts.contiguous(), group=get_moe_group())
    return theirs


def count_by_gate(
    gate: Tensor, num_expert: int, world_size: int, require_pos: bool = True
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The slots that are not dropped, in the order of their experts, and the local and the global count."""
    local = limit.count(gate, num_expert * world_size)
    slots = gate.flatten().argsort(stable=True)[gate.numel() - int(local.sum()) :] if require_pos else None
    return slots, local, exchange_counts(local, world_size)


def prepare_forward(gate: Tensor, num_expert: int, world_size: int) -> tuple[Any, Tensor, Tensor, Tensor, int]:
    """`count_by_gate` with its counts on the CPU, then the rows for each of this rank's experts, and their sum."""
    slots, local, arriving = count_by_gate(gate, num_expert, world_size)
    arriving = arriving.cpu()
    return slots, local.cpu(), arriving, arriving.view(world_size, num_expert).sum(0), int(arriving.sum())


def _send(rows: Tensor, sent: Tensor, received: Tensor, world_size: int) -> Tensor:
    from moecore.parallel.exchange import all_to_all  # It takes a second to import.

    going, coming = (counts.view(world_size, -1).sum(1).tolist() for counts in (sent, received))
    return all_to_all(rows, going, coming, get_moe_group())


def _transposed(rows: Tensor, counts: Tensor) -> Tensor:
    """``rows`` has a run for each entry of the matrix ``counts``, row by row. This puts them column by column."""
    columns = torch.arange(counts.shape[1], device=counts.device).repeat(counts.shape[0])
    return rows.index_select(0, columns.repeat_interleave(counts.flatten()).argsort(stable=True).to(rows.device))


def _local_scatter(inp: Tensor, pos: Tensor) -> Tensor:
    return inp.index_select(0, pos)


def _local_gather(inp: Tensor, pos: Tensor, out_batch_size: int, maybe_overlap: bool = True) -> Tensor:
    zeros = inp.new_zeros((out_batch_size, *inp.shape[1:]))
    return zeros.index_add(0, pos, inp) if maybe_overlap else zeros.index_copy(0, pos, inp)


class MOEScatter:
    @staticmethod
    def apply(
        inp: Tensor, pos: Tensor, local: Tensor, arriving: Tensor, fwd_batch_size: int, world_size: int
    ) -> Tensor:
        """The rows ``inp[pos]`` of all the ranks for this rank's experts, in the order of those experts."""
        rows = _local_scatter(inp, pos)
        if world_size == 1:
            return rows
        return _transposed(_send(rows, local, arriving, world_size), arriving.view(world_size, -1))


class MOEGather:
    @staticmethod
    def apply(rows: Tensor, pos: Tensor, local: Tensor, arriving: Tensor, batch_size: int, world_size: int) -> Tensor:
        """The way back, to the places ``pos`` among ``batch_size`` rows of zeros."""
        if world_size > 1:
            rows = _send(_transposed(rows, arriving.view(world_size, -1).T), arriving, local, world_size)
        return _local_gather(rows, pos, batch_size, maybe_overlap=False)


class Slice:
    @staticmethod
    def apply(inp: Tensor, rank: int, world_size: int, group: Any) -> Tensor:
        """This rank's part of a batch that all of ``group`` have."""
        return with_gradient(inp, partial(own_part, group=group), partial(gather_parts, group=group))


class AllGather:
    @staticmethod
    def apply(inp: Tensor, rank: int, world_size: int, group: Any) -> Tensor:
        """The whole batch again."""
        return with_gradient(inp, partial(gather_parts, group=group), partial(own_part, group=group))
