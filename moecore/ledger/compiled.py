"""The ledger under ``torch.compile``: operators that keep the same records while the compiled code runs.

Nothing but a detached value leaves the graph, so no dead graph is kept, and a checkpoint may stand anywhere.

A compiler may drop or reorder operators that share no data, so each takes a zero from the one that must come before
it. The functions that the compiler traces after Dynamo pass those zeros on as attributes of the ledger's handle, which
is a new object in each trace. This module is imported while Dynamo traces, because it needs the compiler.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moecore.ledger import total
from moecore.ledger.book import LEDGERS, Call, Ledger, Period, in_reentrant_checkpoint
from moecore.routing.tally import PYTHON_OPERATOR, in_backward_pass
from moecore.torch_private import enclosing_node, is_tracing_a_checkpoint

_receipts = itertools.count()
_collected: dict[int, list[Period]] = {}  # The periods of each compiled sum, for as long as its graph lives.


def record(ledger: Ledger, y: Tensor, loss: Callable[[], Tensor], training: bool, router_trains: bool) -> Tensor:
    with_grad = torch.is_grad_enabled()
    if with_grad or training or (ledger.wanted and is_tracing_a_checkpoint()):
        return _record(y, loss(), ledger.handle, training, with_grad, router_trains)
    if ledger.wanted:
        ledger.compiled_aside = loss()  # Inference stays free of Python, for CUDA graphs.
    return y


def collect(accounts: Sequence[total.Account], expected: bool, like: Tensor, trained: Sequence[Tensor]) -> Tensor:
    """``aux_loss`` inside a compiled step. ``like`` has the sum's type and device, and ``trained`` leads to it."""
    for ledger, *_ in accounts:
        if ledger.compiled_aside is not None:
            _record(like, ledger.compiled_aside, ledger.handle, False, False, False)
            ledger.compiled_aside = None
    handles, modes = [each.ledger.handle for each in accounts], [each.training for each in accounts]
    return _collect(handles, modes, expected, like, torch.is_grad_enabled(), trained)


@torch.compiler.allow_in_graph
def _record(y: Tensor, loss: Tensor, handle: Any, training: bool, with_grad: bool, router_trains: bool) -> Tensor:
    if with_grad and loss.requires_grad:
        y = _Gate.apply(y, loss, (handle, training, router_trains))
    else:
        _enter(loss, handle, training, with_grad, has_gate=False)
    return y + handle.entered.to(y.dtype)


def _enter(loss: Tensor, handle: Any, training: bool, with_grad: bool, has_gate: bool) -> Tensor:
    after = _zeros("entered", handle)
    ticket, handle.entered = _operators.enter_call(loss.detach(), handle, training, with_grad, has_gate, after)
    return ticket


@torch.compiler.allow_in_graph
def _collect(
    handles: list[Tensor], modes: list[bool], expected: bool, like: Tensor, with_grad: bool, trained: Sequence[Tensor]
) -> Tensor:
    value, receipt = _operators.collect_losses(handles, modes, expected, like, with_grad, _zeros("entered", *handles))
    return _Total.apply(value, receipt, handles, *trained) if with_grad and trained else value


def _zeros(name: str, *handles: Tensor) -> list[Tensor]:
    return [vars(handle)[name] for handle in handles if name in vars(handle)]


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, loss: Tensor, claim: tuple[Tensor, bool, bool]) -> Tensor:
        handle, training, _ = claim
        ctx.save_for_backward(_enter(loss, handle, training, with_grad=True, has_gate=True), loss)
        ctx.claim = claim
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        handle, *claim = ctx.claim
        return dy, _operators.owed_gradient(*ctx.saved_tensors, *claim, [dy, *_zeros("paid", handle)]), None


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, receipt: Tensor, handles: list[Tensor], *trained: Tensor) -> Tensor:
        ctx.save_for_backward(receipt, *trained)
        ctx.handles = handles
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        receipt, *trained = ctx.saved_tensors
        zero = _operators.pay_gradient(receipt, gradient, _zeros("paid", *ctx.handles))
        for handle in ctx.handles:
            handle.paid = zero
        return None, None, None, *(torch.zeros_like(each) + zero.to(each.device) for each in trained)


def _enter_call(
    loss: Tensor, handle: Tensor, training: bool, has_graph: bool, has_gate: bool, after: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Returns a ticket with the ledger's and the period's numbers, which the backward pass reads, and a zero."""
    ledger, loss = LEDGERS[int(handle)], loss.clone()  # The compiled code reuses the buffer.
    ticket = torch.tensor([int(handle), -1], device="cpu")
    if has_graph:
        call = Call(loss, training, True, Ledger.generation).follow(enclosing_node() if has_gate else None)
        if (period := ledger.enter(call)) is not None:
            ticket[1] = period.serial
    elif training and in_reentrant_checkpoint():
        ledger.defer(loss, training)
    elif not in_backward_pass():
        ledger.set_aside(loss, training)
    return ticket, torch.zeros_like(loss)


def _owed_gradient(
    ticket: Tensor, loss: Tensor, training: bool, router_trains: bool, after: Sequence[Tensor]
) -> Tensor:
    number, serial = ticket.tolist()
    ledger = LEDGERS.get(number)
    gradient = None if ledger is None else ledger.owed(serial, training, router_trains, loss)
    return torch.zeros_like(loss) if gradient is None else gradient.clone()


def _collect_losses(
    handles: Sequence[Tensor],
    modes: Sequence[bool],
    expected: bool,
    like: Tensor,
    with_grad: bool,
    after: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    numbers = tuple(int(handle) for handle in handles)
    accounts = [total.Account(LEDGERS[number], mode) for number, mode in zip(numbers, modes, strict=True)]
    collection = total.collect(accounts, expected, with_grad)
    number = next(_receipts)
    receipt = torch.tensor(number, device="cpu")
    if collection is None:
        return torch.zeros_like(like), receipt
    _collected[number] = collection.periods
    weakref.finalize(receipt.untyped_storage(), _collected.pop, number)
    return collection.value.to(like), receipt


def _pay_gradient(receipt: Tensor, gradient: Tensor, after: Sequence[Tensor]) -> Tensor:
    total.pay(_collected.get(int(receipt), []), gradient.clone())
    return torch.zeros_like(gradient)


def _numbers(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int64, device="cpu")


_library = torch.library.Library("moecore", "FRAGMENT")
_operators = torch.ops.moecore


for _function, _schema, _fake in (
    (
        _enter_call,
        "(Tensor loss, Tensor handle, bool training, bool graph, bool gate, Tensor[] after) -> (Tensor, Tensor)",
        lambda loss, *_: (_numbers(2), torch.empty_like(loss)),
    ),
    (
        _owed_gradient,
        "(Tensor ticket, Tensor loss, bool training, bool router_trains, Tensor[] after) -> Tensor",
        lambda ticket, loss, *_: torch.empty_like(loss),
    ),
    (
        _collect_losses,
        "(Tensor[] handles, bool[] modes, bool expected, Tensor like, bool grad, Tensor[] after) -> (Tensor, Tensor)",
        lambda handles, modes, expected, like, *_: (torch.empty_like(like), _numbers()),
    ),
    (
        _pay_gradient,
        "(Tensor receipt, Tensor gradient, Tensor[] after) -> Tensor",
        lambda receipt, gradient, _: torch.empty_like(gradient),
    ),
):
    _name = _function.__name__.lstrip("_")
    _library.define(_name + _schema, tags=PYTHON_OPERATOR)
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moecore::{_name}", _fake, lib=_library)
