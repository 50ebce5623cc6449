"""One layer's record of its calls, and the gate that gives a call's loss its gradient."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from moecore.routing.tally import in_backward_pass
from moecore.torch_private import (
    after_backward_pass,
    backward_pass_id,
    enclosing_node,
    is_forward_grad_enabled,
    node_number,
    pass_retains_graph,
    pass_wants_all_gradients,
    running_node,
    will_execute_node,
)

_serials = itertools.count()
LEDGERS: weakref.WeakValueDictionary[int, Ledger] = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Graph:
    """What only a call's output keeps alive: the loss with its graph, and tensors that lead to it."""

    loss: Tensor | None
    sources: Sequence[Tensor]


@dataclass(eq=False)
class Call:
    """A call as ``aux_loss`` reports it. Gradients do not depend on these records."""

    value: Tensor | Callable[[], Tensor]  # A call without gradients puts the work off.
    training: bool
    has_graph: bool
    generation: int
    is_eager: bool = False  # Neither compiled nor in a reentrant checkpoint.
    graph: Callable[[], Graph | None] = lambda: None
    node: Callable[[], Any] = lambda: None  # The autograd node that leads to the loss. It lives as long as the output.
    has_node: bool = False
    trained: bool = False  # A backward pass has given its loss a gradient.
    reported: bool = False

    def follow(self, node: Any) -> Call:
        if node is not None:
            self.node, self.has_node = weakref.ref(node), True
            vars(node).setdefault("moecore_calls", []).append(self)
        return self


@dataclass(eq=False)
class Period:
    """A layer's calls with gradients between two collections, which all get the same gradient."""

    start: float  # Autograd's sequence numbers, by which a call that a checkpoint repeats finds its period.
    end: float = math.inf
    serial: int = field(default_factory=lambda: next(_serials))
    calls: list[Call] = field(default_factory=list)
    reentrant: bool = False
    collector: int | None = None  # Identifies the set of layers with which it was last collected.
    includes_evaluation: bool = False
    total: Callable[[], Any] | None = None  # A weak reference to the autograd node of the collected sum.
    gradient: Tensor | None = None  # Set for the length of a backward pass through that sum.
    claimed: bool = False
    missed_in: int = -1  # The last backward pass in which a gate found no gradient.


class Ledger:
    """The records of one layer. ``named`` says that the user gave one of its losses a coefficient."""

    generation: ClassVar[int] = 0  # Rises with each backward pass through a layer, which outdates earlier calls.

    def __init__(self, named: bool, wanted: bool, attached: float | Tensor | None = None) -> None:
        self.named, self.attached = named, attached
        self.wanted = wanted  # Compiled code cannot put the work off, so without gradients it does it only if wanted.
        self.period = Period(start=0)
        self.periods = weakref.WeakValueDictionary({self.period.serial: self.period})
        self.aside: Call | None = None  # The latest call without gradients.
        self.compiled_aside: Tensor | None = None
        self.latest: dict[bool, tuple[Call, Graph | None]] = {}  # By training mode. It counts even with no output left.
        self._nested: tuple[int, Period | None] | None = None
        self._prune_at = 16
        serial = next(_serials)
        LEDGERS[serial] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor(serial, device="cpu")  # Not an int, on which compiled code would specialise.

    def __reduce__(self) -> tuple[type[Ledger], tuple[Any, ...]]:
        return Ledger, (self.named, self.wanted, self.attached)

    def set_aside(self, value: Tensor | Callable[[], Tensor], training: bool) -> None:
        self.aside = Call(value, training, False, Ledger.generation, callable(value))

    def gate(self, y: Tensor, loss: Tensor, training: bool, router: Sequence[Tensor], x: Tensor) -> Tensor:
        """Record a call with gradients, and return ``y`` with its gate. ``router`` holds the trainable parameters."""
        graph = Graph(loss, [*router, x] if x.requires_grad and x.is_leaf else router)
        call = Call(loss.detach(), training, True, Ledger.generation, True, weakref.ref(graph))
        period = self.enter(call, graph)
        if not loss.requires_grad:
            return y
        # The gate holds a number, so that a period ends with the sum that collected it, as it does in compiled code.
        claim = self, -1 if period is None else period.serial, training, bool(router)
        return _Gate.apply(y, loss, claim, call, graph)

    def defer(self, loss: Tensor, training: bool) -> None:
        """Record a call inside a reentrant checkpoint, which gets its graph and its gate when it is repeated."""
        if in_backward_pass():
            if self._nested is None or self._nested[0] == backward_pass_id():
                self._nested = backward_pass_id(), self._period_being_repeated()
                after_backward_pass(lambda: setattr(self, "_nested", None))
            return
        node = enclosing_node()
        if node is None and any(call.node() is not None for call in self.period.calls):
            self.set_aside(loss, training)  # The checkpoint is under no_grad, and not in a frozen part of the model.
        else:
            self.enter(Call(loss, training, True, Ledger.generation).follow(node))
            self.period.reentrant = True

    def enter(self, call: Call, graph: Graph | None = None) -> Period | None:
        """The period of a new call, or of the one that a checkpoint is repeating."""
        if in_backward_pass():
            return self._period_being_repeated()
        if self.period.collector is not None:
            self.period = Period(start=self.period.end)
            self.periods[self.period.serial] = self.period
            self.latest.clear()
        if call.training:
            self.latest.clear()
        self.latest[call.training] = call, graph
        self.aside = self.compiled_aside = self._nested = None
        calls = self.period.calls
        if calls and calls[-1].generation != call.generation:
            calls.clear()
        calls.append(call)
        if len(calls) > self._prune_at:
            calls[:] = [each for each in calls if each is call or each.node() is not None]
            self._prune_at = 2 * len(calls) + 16
        return self.period

    def _period_being_repeated(self) -> Period | None:
        period = self._find_period_being_repeated()
        if self.attached is not None or (period is not None and period.gradient is not None):
            _note_trained()
        return period

    def _find_period_being_repeated(self) -> Period | None:
        if self._nested is not None and self._nested[0] != backward_pass_id():
            return self._nested[1]  # A checkpoint in a checkpoint: its node was made in the backward pass.
        node = running_node()
        number = math.inf if node is None else node_number(node)
        if number >= self.period.start and self.period.collector is None:
            return self.period
        return next((each for each in self.periods.values() if each.start <= number < each.end), None)

    def owed(self, serial: int, training: bool, router_trains: bool, loss: Tensor) -> Tensor | None:
        """The gradient for the ``loss`` of a call whose output the backward pass has reached."""
        Ledger.generation += not pass_retains_graph()
        if self.attached is not None:
            if not training:
                return None
            _note_trained()
            return self.attached.to(loss) if isinstance(self.attached, Tensor) else torch.full_like(loss, self.attached)
        period = self.periods.get(serial)
        if period is None or not (training or period.includes_evaluation):
            return None
        if period.gradient is not None:
            period.claimed = True
            _note_trained()
            return period.gradient.to(loss)
        period.missed_in = backward_pass_id()
        # A pass that builds a graph, as a gradient penalty's does, is a part of the forward pass.
        if period.collector is None and self.named and router_trains and not torch.is_grad_enabled():
            raise RuntimeError(
                "this MoE layer was built with an auxiliary loss that nothing has collected, so its router would train "
                "without it. Add moecore.aux_loss(model) to your loss before the backward pass or, where a trainer or "
                "a pipeline owns the loss, call moecore.attach_aux_loss(model) once"
            )
        # torch does not tell whether a sum that it pruned was a part of what is being differentiated.
        if period.total is not None and _was_pruned(period.total()):
            raise RuntimeError(
                "autograd left moecore.aux_loss out of this pass, because `inputs` names no router's parameter. Name "
                "one too, or take each layer's loss from layer(x, return_loss=True). If this pass is meant to be "
                "without it, as a gradient penalty's is, call aux_loss after it"
            )
        return None


def _note_trained() -> None:
    """Mark the running node's calls, unless this pass is a partial one or another may follow through the same graph."""
    if pass_wants_all_gradients() and not pass_retains_graph():
        for call in getattr(running_node(), "moecore_calls", ()):
            call.trained = True


class _Gate(torch.autograd.Function):
    """Passes ``y`` on without a copy. Its backward step also gives ``loss`` the gradient that it is owed."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, loss: Tensor, claim: tuple[Ledger, int, bool, bool], call: Call, graph: Graph
    ) -> Tensor:
        ctx.claim, ctx.graph, ctx.like = claim, graph, loss.detach()
        call.follow(ctx)
        return y.detach()  # Not a view of y to autograd, which would forbid changing it in place.

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        if not pass_retains_graph():
            # A used graph's nodes are tied to their stream, and would break a later CUDA graph capture.
            ctx.graph.loss, ctx.graph.sources = None, ()
        ledger, *claim = ctx.claim
        return dy, ledger.owed(*claim, ctx.like), None, None, None


def in_reentrant_checkpoint() -> bool:
    """Whether an autograd function is running. It turns forward-mode gradients off too, unlike ``torch.no_grad``."""
    return not (is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def will_run(node: Any) -> bool:
    try:
        return node is not None and will_execute_node(node)
    except RuntimeError:  # torch refuses to answer for a leaf whose gradient autograd.grad returns.
        return True


def _was_pruned(total: Any) -> bool:
    """Whether the pass asks for chosen gradients only, and for none that the collected sum leads to."""
    if total is None or pass_wants_all_gradients():
        return False
    return not any(will_run(node) for node, _ in total.next_functions)
