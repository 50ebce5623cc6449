"""``moecore.experts`` for parameters that are DTensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from moecore.activations import Activation, RowFunction
from moecore.functional import Backend, experts
from moecore.parallel.agreement import WHICH_LAYER, Identity
from moecore.parallel.constants import constant
from moecore.parallel.dispatch import Dispatcher
from moecore.parallel.exchange import all_to_all
from moecore.parallel.layout import Layout
from moecore.precision import autocast_dtype, autocast_to
from moecore.torch_private import assert_on_device
from moecore.weights import LoRA, QuantizedWeights

# The axis of each parameter that a mesh's width dimension splits. Each rank adds its own columns of b_out.
WIDTH_AXES = {"w_in": 1, "w_out": 2, "b_in": 1, "b_out": 1}
_FEWEST_VALUES_TO_CHUNK = 2**22


class Sharding:
    """What `shard_experts` leaves on a module of experts, as its attribute ``sharding``.

    ``dispatcher`` is None where this rank has all of every expert.
    """

    def __init__(self, layout: Layout, identity: Identity, dispatcher: Dispatcher | None, chunks: int | None) -> None:
        self.layout, self.identity, self.dispatcher, self.chunks = layout, identity, dispatcher, chunks
        self.size = layout.ranks.numel()
        self._waits = dispatcher is not None and dispatcher.transport.waits_for_host

    def add_up(self, values: Tensor) -> Tensor:
        """Replace ``values`` with their sum over the mesh."""
        return self.layout.add_up(values)

    def experts(self, *arguments: Any, **options: Any) -> Tensor:
        """:func:`moecore.experts` over all the ranks. ``meanwhile`` runs while the tokens travel."""
        return self._outside_graphs(*arguments, **options) if self._waits else self._run(*arguments, **options)

    @torch.compiler.disable
    def _outside_graphs(self, *arguments: Any, **options: Any) -> Tensor:
        return self._run(*arguments, **options)

    def _run(
        self,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        w_in: Tensor | QuantizedWeights,
        w_out: Tensor | QuantizedWeights,
        b_in: Tensor | None = None,
        b_out: Tensor | None = None,
        activation: str | Activation | RowFunction = "swiglu",
        backend: Backend = "auto",
        *,
        meanwhile: Callable[[], object] | None = None,
        **options: Any,
    ) -> Tensor:
        if (dtype := autocast_dtype(x)) is not None:
            x = autocast_to(x, dtype)
        given = {"w_in": w_in, "w_out": w_out, "b_in": b_in, "b_out": b_out}
        stored = self._local({name: value for name, value in given.items() if value is not None}, x.dtype)
        own: dict[str, Any] = {}
        options |= {"activation": activation, "backend": backend}
        adapters = [name for name in ("lora_in", "lora_out") if options.get(name) is not None]
        options |= {name: self._own_factors(name, options[name], w_in.shape[1] != w_out.shape[2]) for name in adapters}

        def compute(x: Tensor, expert_ids: Tensor, weights: Tensor, filled: int = 0, first: int = 0) -> Tensor:
            if not own:  # Put off until the first chunk, when the ranks are known to agree on the dtype.
                own.update({name: self._for_own_width(name, part, w_in, w_out) for name, part in stored.items()})
            return experts(x, expert_ids, weights, **own, max_filled=filled, first_expert=first, **options)

        if self.dispatcher is None:
            if meanwhile is not None:
                meanwhile()
            return compute(x, expert_ids, weights)
        learned = [*stored.values(), *(activation.parameters() if isinstance(activation, nn.Module) else ())]
        learned += [factor for name in adapters for factor in options[name][:2]]
        trains = any(isinstance(each, Tensor) and each.requires_grad for each in learned)
        chunks = self.chunks or self._chunks_that_pay(x, stored["w_in"])
        return self.dispatcher(
            compute, x, expert_ids, weights, layer=self.identity, trains=trains, chunks=chunks, meanwhile=meanwhile
        )

    def _local(self, parameters: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
        parts: dict[str, Any] = {}
        for name, parameter in parameters.items():
            if isinstance(parameter, QuantizedWeights):
                parts[name] = parameter.map(lambda each, name=name: self._local({name: each}, torch.uint8)[name])  # type: ignore[misc]
                continue
            if isinstance(parameter, DTensor):
                part, ranks = parameter.to_local(), parameter.device_mesh.size()
            elif self.size == self.layout.size("replica"):
                part, ranks = parameter, 1
            else:
                raise TypeError(
                    f"{name} of {self.identity.name} was replaced after shard_experts, and is no longer a DTensor. "
                    "Copy into it, or load with torch.distributed.checkpoint"
                )
            if ranks > 1 and part.requires_grad:
                # A smaller mesh is that of FSDP2's gathered parameter, and FSDP2 then averages over the replicas.
                replicas = self.layout.groups["replica"] if ranks == self.size and self._has_replicas else None
                part = _MeanGradient.apply(part, ranks, replicas, self.identity.number)
            # Once for all chunks. FSDP2's mixed precision casts the tokens, but not the parameters that it ignores.
            parts[name] = part.to(dtype) if dtype.itemsize == 2 else part
        return parts

    def _own_factors(self, name: str, lora: LoRA, gated: bool) -> LoRA:
        """An adapter is whole on every rank, which uses its own part. DDP's mean of the gradients is then right."""
        own, parts, index = self.layout.own_experts(len(lora.a)), self.layout.size("width"), self.layout.index("width")
        a, b = lora.a[own.start : own.stop], lora.b[own.start : own.stop]
        if parts > 1 and name == "lora_out":
            a = a.chunk(parts, dim=2)[index]
        elif parts > 1:
            b = b.unflatten(1, (1 + gated, parts, -1))[:, :, index].flatten(1, 2)
        return LoRA(a, b, lora.scale)

    @property
    def _has_replicas(self) -> bool:
        return self.layout.size("replica") > 1

    def _chunks_that_pay(self, x: Tensor, w_in: Tensor | QuantizedWeights) -> int:
        """A second chunk hides half of the traffic, and costs a few more passes over this rank's weights."""
        alone = self.layout.size("expert") * self.layout.size("width") == 1
        return 1 if alone or x.numel() < max(_FEWEST_VALUES_TO_CHUNK, w_in.shape.numel() // 4) else 2

    def _for_own_width(self, name: str, part: Tensor, w_in: Any, w_out: Any) -> Tensor:
        if self.layout.size("width") == 1 or name == "w_out":
            return part
        if name == "b_out":
            before = self.layout.index("width") * part.shape[1]
            return F.pad(part, (before, w_out.shape[1] - before - part.shape[1]))
        gated = w_in.shape[1] == 2 * w_out.shape[2]
        return _matching_gate_and_up(part, self.layout.groups["width"]) if gated else part

    @torch.no_grad()
    def reset_parameters(self, bank: Any) -> None:
        """Each expert has a seed of its own: ranks hold different experts, replicas the same, at any world size."""
        device, layout = bank.w_in.device, self.layout
        if device.type == "meta":
            return
        drawn = torch.randint(2**62, (), device="cpu")
        seed = int(layout.add_up((drawn * (not any(layout.coordinate))).to(device)))  # The first rank's.
        generator = torch.Generator(device)
        for place, (name, axis) in enumerate(WIDTH_AXES.items()):
            if (parameter := getattr(bank, name)) is None:
                continue
            bound = (bank.w_in if name.endswith("in") else bank.w_out).shape[-1] ** -0.5
            own, cuts = layout.own_experts(parameter.shape[0]), [("width", axis)]
            if self._has_replicas and not any(each.is_replicate() for each in parameter.placements):  # FSDP2's doing
                if (fsdp_axis := parameter.placements[0].dim) == 0:
                    own = layout.block(own, "replica")
                else:
                    cuts.append(("replica", fsdp_axis))
            for expert, part in zip(own, parameter.to_local(), strict=True):
                generator.manual_seed(seed + expert * len(WIDTH_AXES) + place)
                values = part.new_empty(parameter.shape[1:]).uniform_(-bound, bound, generator=generator)
                for role, cut in cuts:
                    values = values.chunk(layout.size(role), dim=cut - 1)[layout.index(role)]
                part.copy_(values)


def _matching_gate_and_up(stored: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Of the 2S blocks of [gate; up], rank s stores blocks 2s and 2s + 1, and computes with s and S + s.

    Storing those two would spare this exchange, but torch.distributed.checkpoint takes a shard for one run of rows, and
    would silently mix gate and up at another world size.
    """
    size, rank = group.size(), group.rank()
    targets, sources = (2 * rank % size, (2 * rank + 1) % size), (rank // 2, (size + rank) // 2)
    blocks = stored.unflatten(1, (2, -1)).transpose(0, 1)
    if targets[0] > targets[1]:
        blocks = blocks.flip(0)
    sent, received = ([(a == peer) + (b == peer) for peer in range(size)] for a, b in (targets, sources))
    return all_to_all(blocks, sent, received, group).transpose(0, 1).flatten(1, 2)


class _MeanGradient(torch.autograd.Function):
    """An expert's gradient is a sum over the ranks that sent it tokens. This makes it the mean over the mesh."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, ranks: int, replicas: dist.ProcessGroup | None, layer: int) -> Tensor:
        ctx.ranks, ctx.replicas, ctx.layer = ranks, replicas, layer
        return parameter.view_as(parameter)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        mean = (gradient / ctx.ranks).contiguous()
        if ctx.replicas is not None:
            # Replicas exchange no tokens, so this is the first that they hear from each other.
            extremes = constant((ctx.layer, -ctx.layer), mean.device).clone()
            dist.all_reduce(extremes, dist.ReduceOp.MAX, ctx.replicas)
            assert_on_device(extremes.sum() == 0, f"moecore: the ranks disagree on {WHICH_LAYER}")
            dist.all_reduce(mean, group=ctx.replicas)
        return mean, None, None, None
