"""The sum of a model's losses: which calls it reports, and how its gradient gets to their gates."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moecore.ledger.book import Call, Graph, Ledger, Period, will_run
from moecore.torch_private import (
    after_backward_pass,
    backward_pass_id,
    next_node_number,
    pass_retains_graph,
    pass_wants_all_gradients,
    trained_parameters,
)


class Account(NamedTuple):
    """A layer as :func:`collect` needs it."""

    ledger: Ledger
    training: bool
    router: nn.Module | None = None


class Collection(NamedTuple):
    value: Tensor
    calls: list[Call]  # Those that make up the value.
    periods: list[Period]  # Those that get the sum's gradient.
    graphs: list[Graph]
    sources: list[Tensor]


def collect(accounts: Sequence[Account], expected: bool, with_grad: bool) -> Collection | None:
    """Close the layers' periods. No choice here that leads to a collective depends on which outputs are alive.

    Finding no loss is an error if one is ``expected``, and otherwise gives None.
    """
    collector = hash(tuple(id(ledger) for ledger, *_ in accounts))
    unasked = [ledger for ledger, *_ in accounts if not ledger.wanted]
    for ledger, *_ in accounts:
        ledger.wanted = True
        if ledger.compiled_aside is not None:
            ledger.set_aside(ledger.compiled_aside, training=False)
            ledger.compiled_aside = None
    new_graphs = any(ledger.period.calls and ledger.period.collector is None for ledger, *_ in accounts)
    news = new_graphs or any(ledger.aside is not None and not ledger.aside.reported for ledger, *_ in accounts)

    ranked: list[tuple[tuple[int, bool, bool, bool], Call]] = []
    periods: list[Period] = []
    graphs: list[Graph] = []
    sources: list[Tensor] = []
    for ledger, training, router in accounts:
        period, calls = ledger.period, []
        # A sum that was only logged can still be collected after a teacher's pass.
        outdated = new_graphs or (news and not (with_grad and period.total is None))
        if period.calls and not (period.collector == collector and outdated):
            calls = _close(ledger, training, collector)
            if with_grad and ledger.attached is None:
                periods.append(period)
                own = [graph for call in calls if (graph := call.graph()) is not None]
                graphs += own
                sources += _sources(period, own, router)
        if ledger.aside is not None and not (news and ledger.aside.reported):
            calls.append(ledger.aside)
        for call in calls:
            fits = call.training == training
            has_graph = call.has_graph and not _was_under_no_grad(call, router)
            trains = with_grad and has_graph and (call.training or period.includes_evaluation)
            ranked.append(((call.generation, trains, fits, has_graph), call))
            call.reported = True

    best = max((rank for rank, _ in ranked), default=None)
    chosen = _without_unused([call for rank, call in ranked if rank == best])
    if not (chosen or expected):
        return None
    compiled = any(not (call.is_eager or call.has_graph) for call in chosen)
    if not chosen or (compiled and any(ledger.aside is None for ledger in unasked)):
        raise RuntimeError(
            f"{'not every' if chosen else 'no'} MoE layer has a loss to collect. Call aux_loss after the forward pass "
            "and before the backward pass. To evaluate under torch.compile before any training step, name the loss "
            "when you build the layer, as in MoE(..., balance_loss=0.01)"
        )
    counted = {call.graph() for call in chosen}
    return Collection(_add_up(chosen), chosen, periods, [graph for graph in graphs if graph in counted], sources)


def _was_under_no_grad(call: Call, router: nn.Module | None) -> bool:
    """A reentrant checkpoint hides the grad mode. One that is in no graph is under no_grad, or else frozen."""
    return not (call.is_eager or call.has_node) and router is not None and bool(trained_parameters(router))


def _without_unused(calls: list[Call]) -> list[Call]:
    """Only a backward pass shows which of the outputs that still exist were used."""
    if not any(call.trained for call in calls):
        return calls
    return [call for call in calls if call.trained or not call.has_node]


def _correct(collection: Collection) -> None:
    """After the backward pass, take the calls that it left out from the sum that the user holds."""
    if len(used := _without_unused(collection.calls)) < len(collection.calls):
        collection.value.copy_(_add_up(used))


def _close(ledger: Ledger, training: bool, collector: int) -> list[Call]:
    """End the ledger's period, and return its calls, without those whose output is known to be gone."""
    period = ledger.period
    if period.collector is None:
        period.end = next_node_number()
        period.includes_evaluation = not training and True not in ledger.latest
        latest = [call for call, _ in ledger.latest.values()]
        period.calls = [call for call in period.calls if call in latest or call.trained or call.node() is not None]
    period.collector = collector
    return list(period.calls)


def _sources(period: Period, graphs: list[Graph], router: nn.Module | None) -> Iterable[Tensor]:
    """The sum takes these as inputs, or ``autograd.grad`` would see no reason to run its backward step."""
    if period.reentrant or router is None:
        return ()  # DDP would count a parameter twice, in this pass and in the checkpoint's own.
    if graphs:
        return {source for graph in graphs for source in graph.sources}
    return (parameter for parameter in router.parameters() if parameter.requires_grad)


def _add_up(calls: list[Call]) -> Tensor:
    values = []
    for call in calls:
        if not isinstance(call.value, Tensor):
            with torch.no_grad():
                call.value = call.value()
        values.append(call.value)
    device = values[-1].device
    # A batch that was skipped for its NaN may still be referenced, and must not spoil the next one's loss.
    if len(values) == 1:
        return values[0].nansum()
    return torch.stack([value if value.device == device else value.to(device) for value in values]).nansum()


def differentiable(collection: Collection) -> Tensor:
    if not collection.periods:
        return collection.value
    return _Total.apply(collection, torch.empty(0, device="cpu", requires_grad=True), *collection.sources)


def pay(periods: list[Period], gradient: Tensor) -> None:
    """Leave ``gradient`` for the gates of ``periods``, until the end of this backward pass."""
    task = backward_pass_id()
    if any(period.missed_in == task for period in periods):
        raise RuntimeError(
            "the backward pass reached an MoE layer before it reached moecore.aux_loss, as it can across devices. "
            "Call moecore.attach_aux_loss(model) instead of adding the sum"
        )
    for period in periods:
        period.gradient = gradient if period.gradient is None else period.gradient + gradient.to(period.gradient)
        period.claimed = False

    def settle() -> None:
        for period in periods:
            period.gradient = None

    after_backward_pass(settle)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, collection: Collection, *inputs: Tensor) -> Tensor:
        ctx.collection = collection
        for period in collection.periods:
            period.total = weakref.ref(ctx)
        return collection.value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, _, periods, graphs, sources = ctx.collection
        if not pass_retains_graph():
            ctx.collection = ctx.collection._replace(sources=[])
            after_backward_pass(partial(_correct, ctx.collection))
        nothing = (None,) * len(ctx.needs_input_grad)
        calls = [call for period in periods for call in period.calls]
        reached = any(will_run(call.node()) for call in calls if call.is_eager)
        # The gates of compiled calls and of those in a reentrant checkpoint are hidden inside their nodes.
        if reached or not all(call.is_eager for call in calls):
            pay(periods, gradient)
            if not reached:
                after_backward_pass(lambda: _require_a_claim(periods))
            return nothing

        # The pass holds no layer's output: the sum is differentiated by itself, for the calls that it reports.
        if any(graph.loss is None for graph in graphs):
            raise RuntimeError(_NOT_IN_THE_SAME_PASS)
        losses = [graph.loss for graph in graphs if graph.loss.requires_grad]
        gradients = [gradient.to(loss) for loss in losses]
        options = {"retain_graph": True, "create_graph": torch.is_grad_enabled()}
        if not losses:
            return nothing
        if pass_wants_all_gradients():
            torch.autograd.backward(losses, gradients, **options)  # type: ignore[arg-type]
            return nothing
        return None, None, *torch.autograd.grad(losses, sources, gradients, allow_unused=True, **options)


_NOT_IN_THE_SAME_PASS = (
    "moecore.aux_loss gave no MoE layer a gradient, because it was not in the same backward pass as the model's "
    "output. Add the two losses, and call backward once"
)


def _require_a_claim(periods: list[Period]) -> None:
    if not any(period.claimed for period in periods):
        raise RuntimeError(_NOT_IN_THE_SAME_PASS)
