"""The Mixture-of-Experts layer: a router in front of a bank of experts."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import partial
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor, nn

from moecore import fused
from moecore.activations import Activation, RowFunction
from moecore.expert_bank import ExpertBank, ExpertList, SharedExpert, sum_by_token
from moecore.functional import Backend
from moecore.ledger.book import Ledger, in_reentrant_checkpoint
from moecore.precision import accumulation_dtype
from moecore.routing.options import RouterOptions
from moecore.routing.protocol import Loss, Peers, Routing, from_tuple
from moecore.routing.router import Router
from moecore.routing.score import CosineScorer
from moecore.routing.tally import Tally
from moecore.torch_private import is_exporting, trained_parameters


class MoE(nn.Module):
    """A Mixture-of-Experts feed-forward layer, [..., H] -> [..., H]. By default it drops no token.

    Its state dict is ``router.weight`` [E, H], ``experts.w_in`` and ``experts.w_out``, laid out as
    :func:`moecore.experts` takes them, and then what its options add.

    Args:
        hidden_size: H, the width of a token.
        intermediate_size: I, the width inside one expert.
        num_experts: E.
        top_k: how many experts each token visits.
        activation: as in :func:`moecore.experts`.
        gated: a callable activation takes 2I columns, not I.
        bias: give the experts biases.
        shared_experts: how many more experts every token visits, or a module [T, H] -> [T, H] to be that expert.
        experts: E modules [n, H] -> [n, H], in place of the built-in experts.
        scorer: where the logits come from: ``linear``, ``cosine``, or a module [T, H] -> [T, E].
        router: a module in place of the whole router, [T, H] -> ``(expert_ids, weights)``, with a loss as an
            optional third.
        track_load: count tokens for :func:`moecore.expert_load`.
        backend: as in :func:`moecore.experts`.
        routing: the built-in router's keywords, which docs/routing.md describes: ``score``, ``router_bias``,
            ``jitter``, ``noise``; ``select``, ``groups``, ``top_groups``, ``bias_update_rate``, ``random_second``;
            ``renormalize``, ``scale``; ``capacity_factor``, ``eval_capacity_factor``, ``drop``; ``balance_loss``,
            ``sequence_balance_loss``, ``z_loss``, ``load_loss``, ``importance_loss``.
    """

    pool: Peers | None = None  # The ranks that moecore.pool_aux_loss named.

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: str | Activation | RowFunction = "swiglu",
        gated: bool | None = None,
        bias: bool = False,
        shared_experts: int | nn.Module = 0,
        experts: Iterable[nn.Module] | None = None,
        scorer: Literal["linear", "cosine"] | nn.Module = "linear",
        router: nn.Module | None = None,
        track_load: bool = False,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **routing: Any,
    ) -> None:
        super().__init__()
        self.hidden_size = _size("hidden_size", hidden_size)
        self.intermediate_size = _size("intermediate_size", intermediate_size)
        self.num_experts = _size("num_experts", num_experts)
        self.top_k = _size("top_k", top_k)

        if unknown := sorted(routing.keys() - {field.name for field in fields(RouterOptions)}):
            raise TypeError(f"MoE got an unexpected keyword argument {unknown[0]!r}")
        options = RouterOptions(**routing)
        if router is None:
            scoring = self._scorer(scorer, device, dtype)
            router = Router(self.hidden_size, self.num_experts, self.top_k, options, scoring, device, dtype)
        elif not isinstance(router, nn.Module):
            raise TypeError(f"router must be an nn.Module, not {router!r}; keywords choose among the built-in routers")
        elif routing or scorer != "linear":
            raise ValueError(f"router= replaces the built-in router, so {next(iter(routing), 'scorer')} has no effect")
        self.router = router

        built_in: dict[str, Any] = dict(activation=activation, gated=gated, bias=bias, device=device, dtype=dtype)  # noqa: C408
        self.experts: ExpertBank | ExpertList
        if experts is None:
            sizes = self.hidden_size, self.intermediate_size, self.num_experts
            self.experts = ExpertBank(*sizes, backend=backend, **built_in)
        else:
            self.experts = ExpertList(experts)
            if len(self.experts) != num_experts:
                raise ValueError(f"experts holds {len(self.experts)} modules, but {num_experts=}")
            if backend == "cuda":
                raise ValueError("backend='cuda' cannot run your own expert modules; a callable activation it can")

        self.shared = shared_experts if isinstance(shared_experts, nn.Module) else None
        if not isinstance(shared_experts, nn.Module) and shared_experts != 0:
            width = _size("shared_experts", shared_experts) * self.intermediate_size
            self.shared = SharedExpert(self.hidden_size, width, **built_in)

        only_the_default = isinstance(router, Router) and router.has_loss and not options.names_a_loss
        self.ledger = Ledger(options.names_a_loss, wanted=not only_the_default)
        self.tallies = (Tally(self.num_experts, device), Tally(self.num_experts, device)) if track_load else None

    def _scorer(self, scorer: str | nn.Module, device: Any, dtype: torch.dtype | None) -> nn.Module | None:
        if isinstance(scorer, nn.Module):
            return scorer
        if scorer not in ("linear", "cosine"):
            raise ValueError(f"scorer must be linear, cosine or an nn.Module, not {scorer!r}")
        sizes = self.hidden_size, self.num_experts
        return CosineScorer(*sizes, device=device, dtype=dtype) if scorer == "cosine" else None

    @classmethod
    def from_dense(
        cls,
        *,
        up: nn.Linear,
        down: nn.Linear,
        gate: nn.Linear | None = None,
        activation: str | Activation | RowFunction,
        num_experts: int,
        top_k: int,
        **options: Any,
    ) -> MoE:
        """Upcycle a dense MLP: each expert starts as a copy, so with weights that sum to one the output is the same."""
        first = [up] if gate is None else [gate, up]
        if any(linear.weight.shape != down.weight.mT.shape for linear in first):
            shapes = " and ".join(str(list(linear.weight.shape)) for linear in first)
            raise ValueError(f"down is {list(down.weight.shape)}, so gate and up must be its transpose, not {shapes}")
        biased = any(linear.bias is not None for linear in (*first, down))
        options = {"device": down.weight.device, "dtype": down.weight.dtype, "bias": biased, **options}
        if biased and not options["bias"]:
            raise ValueError("bias=False would lose the dense MLP's biases")
        hidden_size, width = down.weight.shape
        layer = cls(hidden_size, width, num_experts, top_k, activation=activation, gated=gate is not None, **options)
        with torch.no_grad():
            for name, linears in ("in", first), ("out", [down]):
                getattr(layer.experts, f"w_{name}").copy_(torch.cat([linear.weight for linear in linears]))
                if options["bias"]:
                    getattr(layer.experts, f"b_{name}").copy_(torch.cat([_bias_of(linear) for linear in linears]))
            if isinstance(layer.shared, SharedExpert):
                for parameter in layer.shared.w_out, layer.shared.b_out:
                    if parameter is not None:
                        parameter.zero_()
        return layer

    def reset_parameters(self) -> None:
        """Initialise the whole layer again, as after ``to_empty``."""
        for module in self.modules():
            if module is not self and callable(reset := getattr(module, "reset_parameters", None)):
                reset()

    def forward(self, x: Tensor, mask: Tensor | None = None, *, return_loss: bool = False) -> Any:
        """The output or, with ``return_loss``, the output and the loss that ``aux_loss`` would otherwise collect.

        ``mask`` has ``x``'s leading dimensions, and is False or 0 for padding, whose output is zero.
        """
        if x.dim() == 0 or x.shape[-1] != self.hidden_size:
            raise ValueError(f"x must be [..., H] with H={self.hidden_size}, but is {list(x.shape)}")
        flat = x.dim() == 2
        tokens = x if flat else x.reshape(-1, self.hidden_size)
        if mask is not None:
            mask = _flat_mask(mask, x)
            tokens = tokens.masked_fill(~mask.unsqueeze(1), 0)  # Padding may hold anything, NaN included.

        y, work_out_loss = self._run(tokens, mask)

        if work_out_loss is None:
            y = y if flat else y.reshape(x.shape)
            return (y, y.new_zeros((), dtype=accumulation_dtype(y.dtype))) if return_loss else y
        # Only training pools the loss of experts that are not sharded, so that one rank may evaluate alone.
        peers = self.pool if self.pool is not None and self.training else self.peers
        loss = partial(work_out_loss, peers, x.shape[-2] if x.dim() > 2 else None)
        if not return_loss:
            y = self._record(y, loss, x)
        y = y if flat else y.reshape(x.shape)
        return (y, loss()) if return_loss else y

    @property
    def peers(self) -> Peers | None:
        """The ranks that share the experts, after ``moecore.parallel.shard_experts``."""
        return getattr(self.bank, "sharding", None)

    @property
    def bank(self) -> nn.Module:
        """``experts`` without the wrappers that PEFT puts around it."""
        bank: Any = self._modules["experts"]
        while "base_layer" in bank._modules:
            bank = bank.base_layer
        return bank

    def _run(self, tokens: Tensor, mask: Tensor | None) -> tuple[Tensor, Loss | None]:
        parts, tallies, whole = self._modules, self.tallies, None  # getattr on a module takes a microsecond.
        shared = parts.get("shared")
        if tokens.is_cuda:
            whole = fused.run(parts["router"], parts["experts"], shared, tokens, mask, tallies is not None)
        if whole is None:
            routing = self._route(tokens, mask)
            return self._compute(tokens, routing, mask), routing.loss
        self._count(whole.counts)
        if shared is None or whole.includes_shared:
            return whole.y, whole.loss
        return _plus_shared(whole.y, shared(tokens), mask), whole.loss

    def _count(self, counts: Tensor | None) -> None:
        if self.tallies is not None and counts is not None:
            self.tallies[0].add_counts(counts, 0)
            self.tallies[1].add_counts(counts, 1)

    def _route(self, tokens: Tensor, mask: Tensor | None) -> Routing:
        router, counts = self.router, self.tallies is not None
        if tokens.is_cuda and (routed := fused.route(router, self.bank, self.intermediate_size, tokens, mask, counts)):
            self._count(routed[1])
            return routed[0]
        routing = router(tokens) if mask is None else router(tokens, mask)
        if not isinstance(routing, Routing):
            routing = from_tuple(routing, mask, self.num_experts)
        if self.tallies is not None:
            self.tallies[0].add(routing.expert_ids if routing.chosen_ids is None else routing.chosen_ids)
            self.tallies[1].add(routing.expert_ids)
        return routing

    def _compute(self, tokens: Tensor, routing: Routing, mask: Tensor | None) -> Tensor:
        expert_ids, weights, rows = routing.expert_ids, routing.weights, routing.tokens
        routed = tokens if rows is None else tokens.index_select(0, rows)
        early: list[Tensor] = []
        if (shared_expert := self.shared) is None or self.peers is None:
            y = self.experts(routed, expert_ids, weights)
        else:
            y = self.experts(routed, expert_ids, weights, meanwhile=lambda: early.append(shared_expert(tokens)))
        if rows is not None:
            y = sum_by_token(y, rows, tokens.shape[0])
        if shared_expert is None:
            return y
        return _plus_shared(y, early[0] if early else shared_expert(tokens), mask)

    def _record(self, y: Tensor, loss: Callable[[], Tensor], x: Tensor) -> Tensor:
        """Enter the call that made ``y`` from ``x`` in the ledger, and return what the layer should."""
        ledger, with_grad = self.ledger, torch.is_grad_enabled()
        trained = trained_parameters(self.router) if with_grad else ()
        if torch.compiler.is_compiling():
            if is_exporting():
                return y
            from moecore.ledger.compiled import record

            return record(ledger, y, loss, self.training, len(trained) > 0)
        if with_grad:
            return ledger.gate(y, loss(), self.training, trained, x)
        if in_reentrant_checkpoint():
            ledger.defer(loss(), self.training)
        else:
            ledger.set_aside(loss, self.training)
        return y

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> MoE:
        for tally in self.tallies or ():
            tally.move(fn(tally.counts).device)
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        loaded = next((value for key, value in state_dict.items() if key.startswith(prefix + "experts.")), None)
        for tally in self.tallies or ():
            if tally.counts.is_meta and isinstance(loaded, Tensor):  # assign=True takes a layer off the meta device.
                tally.move(loaded.device)


def _plus_shared(y: Tensor, shared: Tensor, mask: Tensor | None) -> Tensor:
    return y + (shared if mask is None else shared.masked_fill(~mask.unsqueeze(1), 0))


def _flat_mask(mask: Tensor, x: Tensor) -> Tensor:
    if mask.shape != x.shape[:-1] or mask.device != x.device:
        raise ValueError(
            f"mask must be {list(x.shape[:-1])} on {x.device}, one value for each token, "
            f"but is {list(mask.shape)} on {mask.device}"
        )
    if mask.is_floating_point():
        # In an additive attention mask, zero marks the real tokens.
        raise TypeError(f"mask must be bool or integer, with False or 0 for padding, but is {mask.dtype}")
    return mask.flatten().bool()


def _bias_of(linear: nn.Linear) -> Tensor:
    return linear.weight.new_zeros(linear.weight.shape[0]) if linear.bias is None else linear.bias


def _size(name: str, value: int) -> int:
    if not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return int(value)
