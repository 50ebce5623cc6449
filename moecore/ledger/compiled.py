"""The ledger under ``torch.compile``: operators that keep the same records while the compiled code runs.

Nothing but a detached value leaves the graph, so no dead graph is kept, and a checkpoint may stand anywhere.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.multiprocessing.reductions import StorageWeakRef

from moecore.compiling import constant_when_compiled
from moecore.ledger import total
from moecore.ledger.book import LEDGERS, Call, Ledger, Period, in_reentrant_checkpoint
from moecore.routing.tally import PYTHON_OPERATOR, in_backward_pass

_graphs_with_regions: weakref.WeakSet[Any] = weakref.WeakSet()
_receipts = itertools.count()
_collected: dict[int, list[Period]] = {}  # The periods of each compiled sum, for as long as its graph lives.


def record(ledger: Ledger, y: Tensor, loss: Callable[[], Tensor], training: bool, router_trains: bool) -> Tensor:
    with_grad = torch.is_grad_enabled()
    if not (with_grad or training or ledger.wanted):
        return y
    value, in_region = loss(), _note_a_region()
    if not (with_grad or training or in_region):
        ledger.compiled_aside = value  # Inference stays free of Python, for CUDA graphs.
        return y
    if in_region:
        ticket, zero = _operators.enter_call_unordered(value.detach(), ledger.handle, training, with_grad)
        y = y + zero  # Otherwise the compiler would drop the operator from the forward pass.
    else:
        ticket, _ = _operators.enter_call(value.detach(), ledger.handle, training, with_grad)
    return _Gate.apply(y, value, ticket, training, router_trains) if value.requires_grad else y


def _tracer() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output.current_tracer


@constant_when_compiled
def _note_a_region() -> bool:
    """Whether this is traced in a checkpoint or the like, where torch allows no ordered operator and no assignment."""
    root = tracer = _tracer()
    while root.parent is not None:
        root = root.parent
    if root is not tracer:
        _graphs_with_regions.add(root)
    return root is not tracer


@constant_when_compiled
def _follows_a_region() -> bool:
    return _tracer() in _graphs_with_regions


def collect(accounts: Sequence[total.Account], expected: bool, like: Tensor, trained: list[Tensor]) -> Tensor:
    """``aux_loss`` inside a compiled step. ``like`` has the sum's type and device."""
    if _follows_a_region():
        torch._dynamo.graph_break()  # Calls in a checkpoint are not ordered before the sum within one graph.
    for ledger, *_ in accounts:
        if ledger.compiled_aside is not None:
            _operators.enter_call(ledger.compiled_aside, ledger.handle, False, False)
            ledger.compiled_aside = None
    handles, modes = [each.ledger.handle for each in accounts], [each.training for each in accounts]
    value, receipt = _operators.collect_losses(handles, modes, expected, like, torch.is_grad_enabled())
    if not (torch.is_grad_enabled() and trained):
        return value
    return _Total.apply(value, receipt, sum(each.flatten()[:0].sum().to(like) for each in trained))


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, loss: Tensor, ticket: Tensor, training: bool, router_trains: bool) -> Tensor:
        ctx.save_for_backward(ticket, loss)
        ctx.claim = training, router_trains
        return y.clone()  # The compiler removes the copy.

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return dy, _operators.owed_gradient(*ctx.saved_tensors, dy, *ctx.claim), None, None, None


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, receipt: Tensor, anchor: Tensor) -> Tensor:
        ctx.save_for_backward(receipt)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, _operators.pay_gradient(*ctx.saved_tensors, gradient)


def _enter_call(loss: Tensor, handle: Tensor, training: bool, has_graph: bool) -> tuple[Tensor, Tensor]:
    """Returns a ticket with the ledger's and the period's numbers, which the backward pass reads, and a zero."""
    ledger, loss = LEDGERS[int(handle)], loss.clone()  # The compiled code reuses the buffer.
    ticket = torch.tensor([int(handle), -1], device="cpu")
    if has_graph:
        call = Call(loss, training, True, Ledger.era)
        if not _saved_tensors_are_hooked():
            storage = StorageWeakRef(ticket.untyped_storage())
            call.is_alive = lambda: not storage.expired()
        if (period := ledger.enter(call)) is not None:
            ticket[1] = period.serial
    elif training and in_reentrant_checkpoint():
        ledger.defer(loss, training)
    elif not in_backward_pass():
        ledger.set_aside(loss, training)
    return ticket, torch.zeros_like(loss)


def _saved_tensors_are_hooked() -> bool:
    """A checkpoint or an offloader takes the ticket away, so that its end does not show the graph's."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooked"):
            return False
    except RuntimeError:
        return True


def _owed_gradient(ticket: Tensor, loss: Tensor, dy: Tensor, training: bool, router_trains: bool) -> Tensor:
    """It takes ``dy`` only so that the compiler cannot move it into the forward pass."""
    number, serial = ticket.tolist()
    ledger = LEDGERS.get(number)
    gradient = None if ledger is None else ledger.owed(serial, training, router_trains, loss)
    return torch.zeros_like(loss) if gradient is None else gradient.clone()


def _collect_losses(
    handles: list[Tensor], modes: list[bool], expected: bool, like: Tensor, with_grad: bool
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


def _pay_gradient(receipt: Tensor, gradient: Tensor) -> Tensor:
    total.pay(_collected.get(int(receipt), []), gradient.clone())
    return torch.zeros_like(gradient)


def _numbers(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int64, device="cpu")


_library = torch.library.Library("moecore", "FRAGMENT")
_operators = torch.ops.moecore


def _define(name: str, function: Callable[..., Any], fake: Callable[..., Any], ordered: bool = True) -> None:
    _library.define(name + torch.library.infer_schema(function, mutates_args=()), tags=PYTHON_OPERATOR)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moecore::{name}", fake, lib=_library)
    if ordered:  # The compiler then neither drops it nor moves it past another.
        _register_effectful_op(getattr(_operators, name).default, _EffectType.ORDERED)


_define("enter_call", _enter_call, lambda loss, *_: (_numbers(2), torch.empty_like(loss)))
_define("enter_call_unordered", _enter_call, lambda loss, *_: (_numbers(2), torch.empty_like(loss)), ordered=False)
_define("owed_gradient", _owed_gradient, lambda ticket, loss, *_: torch.empty_like(loss))
_define("collect_losses", _collect_losses, lambda _, modes, expected, like, grad: (torch.empty_like(like), _numbers()))
_define("pay_gradient", _pay_gradient, lambda receipt, gradient: torch.empty_like(gradient))
