"""What a training loop asks of all the MoE layers in a model: their losses, their bias updates and their load."""

from __future__ import annotations

import math
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moecore.expert_bank import has_experts_interface
from moecore.layer import MoE
from moecore.ledger import total
from moecore.precision import accumulation_dtype
from moecore.routing.pooling import GroupPeers
from moecore.routing.protocol import Peers
from moecore.routing.router import Router
from moecore.routing.tally import Tally

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _layers(model: nn.Module) -> dict[str, MoE]:
    layers = {name: module for name, module in model.named_modules() if isinstance(module, MoE)}
    if not layers:
        raise ValueError(f"this {type(model).__name__} holds no moecore.MoE layer")
    return layers


def _built_in_routers(layer: MoE) -> list[Router]:
    """An adapter's wrapper holds the router further down, and PEFT's ``modules_to_save`` a copy too."""
    router = layer.router
    return [module for module in (router.modules() if router._modules else (router,)) if isinstance(module, Router)]


def aux_loss(model: nn.Module) -> Tensor:
    """The sum of the routers' losses from the last forward pass, each times its coefficient. Add it to your loss.

    Call it after the forward pass and before the backward pass. If a layer's output turns out not to be a part of that
    backward pass, its loss gets no gradient, and is subtracted from the returned tensor.
    """
    layers = list(_layers(model).values())
    accounts = [total.Account(layer.ledger, layer.training, layer.router) for layer in layers]
    expected = any(router.has_loss for layer in layers for router in _built_in_routers(layer))
    if torch.compiler.is_compiling():
        from moecore.ledger.compiled import collect

        parameters = list(model.parameters())
        # Any trained parameter makes the compiler trace the sum's backward step; a router's lets autograd.grad find it.
        trained = [each for layer in layers for each in layer.router.parameters() if each.requires_grad]
        trained = trained or [each for each in parameters if each.requires_grad][:1]
        like = torch.zeros((), dtype=accumulation_dtype(parameters[-1].dtype), device=parameters[-1].device)
        return collect(accounts, expected, like, trained)
    collection = total.collect(accounts, expected, torch.is_grad_enabled())
    if collection is None:
        return torch.zeros((), device=next(layers[0].parameters()).device)
    return total.differentiable(collection)


def attach_aux_loss(model: nn.Module, scale: float | Tensor = 1.0) -> None:
    """Make each layer add the gradient of its auxiliary loss, times ``scale``, during the backward pass.

    This is for pipeline stages and for trainers that own the loss. ``aux_loss`` is then only for logging.
    ``scale`` is whatever multiplies your loss before ``backward``, such as 1 / n for n accumulated batches. A tensor is
    read again in each backward pass.
    """
    if isinstance(scale, Tensor) and scale.numel() == 1:
        scale = scale.detach().view(())
    elif isinstance(scale, bool) or not isinstance(scale, Real) or not 0 <= scale < math.inf:
        raise ValueError(f"scale must be a finite number that is not negative, or a tensor of one value, not {scale!r}")
    for layer in _layers(model).values():
        layer.ledger.attached, layer.ledger.wanted = scale, True


def pool_aux_loss(model: nn.Module, group: dist.ProcessGroup | None = None) -> None:
    """Compute each layer's training loss over the tokens of all ranks in ``group``, by default every rank.

    Every rank of the group calls this, and then makes the same calls of each layer in training mode.
    """
    layers = _layers(model)
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return
    if group is None:
        _require_the_same_layers(layers, "pool_aux_loss")
    peers = GroupPeers(group)
    for layer in layers.values():
        layer.pool = peers


def update_bias(model: nn.Module, group: dist.ProcessGroup | None = None) -> None:
    """Loss-free balancing: after each optimizer step, favour the experts that were chosen less since the last one.

    The counts are summed over ``group``, by default over all ranks that hold the same layers. Each of them calls this.
    """
    layers = {name: module for name, module in model.named_modules() if isinstance(module, MoE)}
    balanced = [(layer, router) for layer in layers.values() for router in _built_in_routers(layer) if router.demand]
    everyone: Peers | None = None
    if group is not None or (dist.is_available() and dist.is_initialized()):
        everyone = GroupPeers(group)
        unsharded = not balanced or any(layer.peers is None and layer.pool is None for layer, _ in balanced)
        if group is None and unsharded and not (balanced and all(router.has_replicas for _, router in balanced)):
            _require_the_same_layers(layers, "update_bias")
            for _, router in balanced:
                router.has_replicas = True
    if not balanced:
        raise ValueError("no MoE layer has a bias to update; build them with bias_update_rate, such as 0.001")

    by_peers: dict[Peers | None, list[Any]] = {}
    for layer, router in balanced:
        peers = everyone if group is not None else layer.pool or layer.peers or everyone
        by_peers.setdefault(peers, []).append(router)
    for peers, routers in by_peers.items():
        counts = [router.demand.read(reset=True) for router in routers]
        if peers is not None and peers.size > 1:
            message = torch.cat([each.to(counts[0].device) for each in counts])
            counts = list(peers.add_up(message).split([router.num_experts for router in routers]))
        for router, each in zip(routers, counts, strict=True):
            router.update_bias(each)


def _require_the_same_layers(layers: dict[str, MoE], function: str) -> None:
    """Pipeline stages may hold layers of the same names and sizes, so the routers' values are compared too."""
    if dist.get_world_size() == 1:
        return
    own = {name: [layer.num_experts, *map(_fingerprint, layer.router.parameters())] for name, layer in layers.items()}
    theirs: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(theirs, repr(own))
    if strangers := [rank for rank, each in enumerate(theirs) if each != theirs[0]]:
        raise ValueError(
            f"ranks 0 and {strangers[0]} hold different MoE layers or routers, as the stages of a pipeline do. Give "
            f"moecore.{function} the ranks that hold copies of this rank's layers, as group="
        )


def _fingerprint(parameter: Tensor) -> object:
    if (mesh := getattr(parameter, "device_mesh", None)) is not None:
        return sorted(mesh.mesh.flatten().tolist())  # FSDP2 shares one parameter among these ranks.
    if parameter.dim() < 2 or parameter.is_meta:
        return None  # FSDP1 and ZeRO-3 leave each rank another flat piece.
    return parameter.detach().flatten()[:64].tolist()


def _over_ranks(layer: MoE, counts: Tensor) -> Tensor:
    return counts if layer.peers is None else layer.peers.add_up(counts)


class Load(NamedTuple):
    """One layer's load, on its device."""

    tokens: Tensor  # [E], int64: how many each expert computed
    dropped: Tensor  # the share of the chosen slots that no expert computed


def expert_load(model: nn.Module, *, reset: bool = False) -> dict[str, Load]:
    """The load of each layer that has ``track_load``, by name, since it was last reset. Never waits for the device.

    A transformers model starts counting when it is sharded, or at the first call with ``reset=True``.
    """
    if banks := {name: module for name, module in model.named_modules() if has_experts_interface(module)}:
        return {name: _transformers_load(bank, reset) for name, bank in banks.items()}
    loads = {}
    for name, layer in _layers(model).items():
        if layer.tallies is not None:
            chosen, served = _over_ranks(layer, torch.stack([tally.read(reset) for tally in layer.tallies]))
            loads[name] = Load(served, (chosen - served).sum() / chosen.sum().clamp(min=1))
    if not loads:
        raise ValueError("no MoE layer counts its load; build them with track_load=True")
    return loads


def _transformers_load(bank: Any, reset: bool) -> Load:
    if bank.config._experts_implementation != "moecore":
        raise ValueError('a transformers model counts its load only with experts_implementation="moecore"')
    device = next(bank.parameters()).device
    if "tally" not in vars(bank):
        if not reset:
            raise ValueError("call moecore.expert_load(model, reset=True) once, to make a transformers model count")
        bank.tally = Tally(bank.down_proj.shape[0], device)
    bank.tally.move(device)
    counts, sharding = bank.tally.read(reset), vars(bank).get("sharding")
    return Load(counts if sharding is None else sharding.add_up(counts), torch.zeros((), device=device))


def plot_load(model: nn.Module) -> Figure:
    """A heat map of :func:`expert_load`, layers by experts. Needs matplotlib."""
    from moecore.plot import load_figure

    return load_figure(expert_load(model))
