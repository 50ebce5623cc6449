"""Moving rows between ranks, with gradients.

A move that overlaps other work has a start and a finish, each a node of the autograd graph. The backward pass meets
them in reverse, so whatever was computed while the rows travelled is differentiated while their gradients travel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from moecore.parallel.transports import Arrival, Route
from moecore.torch_private import with_own_gradient


def dispatch(route: Route, parts: Sequence[Tensor], overlaps: bool) -> Arrival:
    """``route.dispatch``, with gradients."""
    return _begin(_Move(route, True, overlaps), *parts)


def combine(route: Route, rows: Tensor, overlaps: bool) -> Arrival:
    """``route.combine``, with a gradient."""
    return _begin(_Move(route, False, overlaps), rows)


class _Move:
    def __init__(self, route: Route, outward: bool, overlaps: bool) -> None:
        self.route, self.outward, self.overlaps = route, outward, overlaps
        self.under_way: list[Any] = []

    def start(self, parts: Sequence[Tensor]) -> Arrival:
        return (self.route.dispatch if self.outward else self.route.combine)(parts, self.overlaps)

    def start_back(self, gradients: Sequence[Tensor], needed: Sequence[bool]) -> Callable[[], list[Tensor | None]]:
        wanted = [gradients[place].detach() for place in range(len(needed)) if needed[place]]
        arrival = (self.route.combine if self.outward else self.route.dispatch)(wanted, self.overlaps)

        def arrive() -> list[Tensor | None]:
            arrived = list(arrival())
            return [arrived.pop(0) if is_needed else None for is_needed in needed]

        return arrive


def _begin(move: _Move, *parts: Tensor) -> Arrival:
    needed = tuple([part.requires_grad for part in parts])
    if not (any(needed) and torch.is_grad_enabled()):
        return move.start(parts)
    if move.overlaps and not torch.compiler.is_compiling():
        return partial(_Finish.apply, _Start.apply(move, *parts), move, needed)
    arrived = _AtOnce.apply(move, needed, *parts)
    return lambda: arrived


def _finish(ctx: Any, move: _Move, needed: Sequence[bool], arrived: Sequence[Tensor], ticket: Tensor) -> Any:
    ctx.move, ctx.needed = move, needed
    arrived = [with_own_gradient(each) for each in arrived]
    # Activation checkpointing repeats a pass up to its last saved tensor, which must not leave a move unfinished.
    ctx.save_for_backward(ticket)
    ctx.mark_non_differentiable(*[arrived[place] for place in range(len(needed)) if not needed[place]])
    return tuple(arrived)


class _AtOnce(torch.autograd.Function):
    """A whole move in one node, which costs the host less, and which torch.compile can trace."""

    @staticmethod
    def forward(ctx: Any, move: _Move, needed: Sequence[bool], *parts: Tensor) -> tuple[Tensor, ...]:
        return _finish(ctx, move, needed, move.start(parts)(), parts[0].new_empty(0))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (_,) = ctx.saved_tensors
        return None, None, *ctx.move.start_back(gradients, ctx.needed)()


class _Start(torch.autograd.Function):
    """Returns an empty ticket, so that autograd never holds a buffer that is still being written."""

    @staticmethod
    def forward(ctx: Any, move: _Move, *parts: Tensor) -> Tensor:
        ctx.move = move
        move.under_way.append(move.start(parts))
        return parts[0].new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _ticket: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.move.under_way.pop()()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, move: _Move, needed: Sequence[bool]) -> tuple[Tensor, ...]:
        return _finish(ctx, move, needed, move.under_way.pop()(), ticket)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (ticket,) = ctx.saved_tensors
        ctx.move.under_way.append(ctx.move.start_back(gradients, ctx.needed))
        return torch.empty_like(ticket), None, None


def all_to_all(rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    """A plain all-to-all along the first dimension, with a gradient."""
    return _AllToAll.apply(rows, sent, received, group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return with_own_gradient(result)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(gradient, *ctx.way_back), None, None, None
