"""Moving rows between ranks, with gradients.

A move has a start and a finish, each a node of the autograd graph. The backward pass meets them in reverse, so whatever
was computed while the rows travelled is differentiated while their gradients travel.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from moecore.parallel.transports import Arrival, Route


def dispatch(route: Route, rows: Tensor) -> Arrival:
    """``route.dispatch``, with a gradient."""
    return _begin(rows, route, outward=True)


def combine(route: Route, rows: Tensor) -> Arrival:
    """``route.combine``, with a gradient."""
    return _begin(rows, route, outward=False)


def _move(rows: Tensor, route: Route, outward: bool) -> Arrival:
    return route.dispatch(rows) if outward else route.combine(rows)


class _Move:
    def __init__(self, route: Route, outward: bool) -> None:
        self.route, self.outward = route, outward
        self.under_way: list[Arrival] = []


def _begin(rows: Tensor, route: Route, outward: bool) -> Arrival:
    if not (rows.requires_grad and torch.is_grad_enabled()):
        return _move(rows, route, outward)
    if torch.compiler.is_compiling():
        arrived = _AtOnce.apply(rows, route, outward)
        return lambda: arrived
    move = _Move(route, outward)
    ticket = _Start.apply(rows, move)
    return lambda: _Finish.apply(ticket, move)


class _AtOnce(torch.autograd.Function):
    """A whole move in one node, which torch.compile can trace."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: Route, outward: bool) -> Tensor:
        ctx.route, ctx.outward = route, outward
        return _move(rows, route, outward)()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _move(gradient, ctx.route, not ctx.outward)(), None, None


class _Start(torch.autograd.Function):
    """Returns an empty ticket, so that autograd never holds a buffer that is still being written."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, move: _Move) -> Tensor:
        ctx.move = move
        move.under_way.append(_move(rows.detach(), move.route, move.outward))
        return rows.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _ticket: Tensor) -> tuple[Tensor, None]:
        return ctx.move.under_way.pop()(), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, move: _Move) -> Tensor:
        ctx.move = move
        # Activation checkpointing repeats a pass up to its last saved tensor, which must not leave a move unfinished.
        ctx.save_for_backward(ticket)
        return move.under_way.pop()()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (ticket,) = ctx.saved_tensors
        ctx.move.under_way.append(_move(gradient.detach(), ctx.move.route, not ctx.move.outward))
        return torch.empty_like(ticket), None


def all_to_all(rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    """A plain all-to-all along the first dimension, with a gradient."""
    return _AllToAll.apply(rows, sent, received, group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(gradient, *ctx.way_back), None, None, None
