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
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from moecore.parallel.transports import Route

Arrivals = Callable[[], Sequence[Tensor]]  # Waits for the parts of some rows, and returns them.
_ALIGNMENT = 16  # bytes, with which the kernels read a message's tokens in place


def as_message(x: Tensor, slots: Tensor) -> Tensor:
    """Both as one tensor of x's type, for a transport that keeps every bit."""
    bits, unit = slots.detach().view(x.dtype), _ALIGNMENT // x.itemsize
    padding = -x.shape[1] % unit, -bits.shape[1] % unit
    return torch.cat((x.detach(), F.pad(bits, padding) if any(padding) else bits), dim=1)


def dispatch(route: Route, x: Tensor, slots: Tensor, message: Tensor | None, overlaps: bool) -> Arrivals:
    """``route.dispatch`` of both, with gradients. They travel as ``message`` if there is one."""
    return _begin(_Move(route, True, message), overlaps, x, slots)


def combine(route: Route, rows: Tensor, overlaps: bool) -> Arrivals:
    """``route.combine``, with a gradient."""
    return _begin(_Move(route, False, None), overlaps, rows)


class _Move:
    def __init__(self, route: Route, outward: bool, message: Tensor | None) -> None:
        self.route, self.outward, self.message = route, outward, message
        self.under_way: list[Any] = []

    def start(self, parts: Sequence[Tensor]) -> Arrivals:
        if self.message is None:
            return _start_each(self.route.dispatch if self.outward else self.route.combine, parts)
        arrival, self.message = self.route.dispatch(self.message), None  # The graph must not keep it.
        width, slot_width, wide = parts[0].shape[1], parts[1].shape[1], parts[1].dtype
        first_slot = (width * parts[0].itemsize + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT // wide.itemsize

        def arrive() -> Sequence[Tensor]:
            message = arrival()
            return message.narrow(1, 0, width), message.view(wide).narrow(1, first_slot, slot_width)

        return arrive

    def start_back(self, gradients: Sequence[Tensor], needed: Sequence[bool]) -> Callable[[], list[Tensor | None]]:
        wanted = [gradients[place] for place in range(len(needed)) if needed[place]]
        arrivals = _start_each(self.route.combine if self.outward else self.route.dispatch, wanted)

        def arrive() -> list[Tensor | None]:
            arrived = list(arrivals())
            return [arrived.pop(0) if is_needed else None for is_needed in needed]

        return arrive


def _start_each(start: Callable[[Tensor], Callable[[], Tensor]], parts: Sequence[Tensor]) -> Arrivals:
    arrivals = [start(part.detach()) for part in parts]
    return lambda: [arrival() for arrival in arrivals]


def _begin(move: _Move, overlaps: bool, *parts: Tensor) -> Arrivals:
    """``overlaps`` says that other work comes between the start and the finish."""
    needed = tuple([part.requires_grad for part in parts])
    if not (any(needed) and torch.is_grad_enabled()):
        return move.start(parts)
    if overlaps and not torch.compiler.is_compiling():
        return partial(_Finish.apply, _Start.apply(move, *parts), move, needed)
    arrived = _AtOnce.apply(move, needed, *parts)
    return lambda: arrived


def _finish(ctx: Any, move: _Move, needed: Sequence[bool], arrived: Sequence[Tensor], ticket: Tensor) -> Any:
    ctx.move, ctx.needed = move, needed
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
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(gradient, *ctx.way_back), None, None, None
