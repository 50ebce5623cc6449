"""`shard_experts`: check that the ranks agree and that the mesh fits, and only then change the model."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor

from moecore.parallel import torch_patches
from moecore.parallel.agreement import Identity, require_agreement
from moecore.parallel.dispatch import Dispatcher
from moecore.parallel.experts import WIDTH_AXES, Sharding
from moecore.parallel.layout import Dimension, Layout
from moecore.parallel.shardable import ShardableLayer, find_shardable_layers
from moecore.parallel.transports import Transport
from moecore.parallel.transports.all_to_all import MAX_CHUNKS, AllToAll
from moecore.parallel.transports.peer import Peer
from moecore.routing.tally import Tally

Model = TypeVar("Model", bound=nn.Module)

# For each set of ranks, which shard their layers together and so number them alike.
_layer_numbers: dict[tuple[int, ...], Iterator[int]] = defaultdict(itertools.count)


def shard_experts(
    model: Model,
    mesh: DeviceMesh,
    *,
    expert_dim: Dimension | tuple[str | int, str | int] = None,
    replica_dim: Dimension = None,
    width_dim: Dimension = None,
    transport: Literal["all_to_all", "peer"] = "all_to_all",
    max_tokens: int = 16384,
    chunks: int | None = None,
    force_dispatch: bool = False,
) -> Model:
    """Make the expert parameters in ``model`` DTensors on ``mesh``, in place. Returns it.

    Every rank of the mesh calls it, before the model is wrapped or given to an optimizer. The values are the first
    rank's. Each rank then passes its own tokens, and the experts' gradients are the mean over the mesh's ranks.

    Args:
        model: a ``moecore.MoE``, a module that holds some, or a transformers model that runs on moecore.
            It may be on the meta device.
        mesh: all the ranks that train this model together.
        expert_dim: the mesh's dimension along which the experts differ; by default, the one that is left. Or two,
            across nodes and then within one: a token then crosses the network once for each node.
        replica_dim: the one along which they are copies.
        width_dim: the one along which each expert's intermediate width is split.
        transport: ``all_to_all``, or ``peer``, which reads rows from symmetric memory and never waits for the host.
        max_tokens: under ``peer``, the most tokens that a rank may pass in one call. Time and memory grow with it.
        chunks: the parts in which a rank's tokens travel, so that one is computed while the next is under way. By
            default two for a large batch, and otherwise one.
        force_dispatch: exchange tokens even where a rank has every expert, to measure or test that path.
    """
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not {type(mesh).__name__}; DeviceMesh.from_group makes one")
    if mesh.get_coordinate() is None:
        raise ValueError(f"rank {dist.get_rank()} is not in the mesh, which has {mesh.mesh.tolist()}")
    layers = find_shardable_layers(model)
    settings: dict[str, object] = {"expert_dim": expert_dim, "replica_dim": replica_dim, "width_dim": width_dim}
    settings |= {"transport": transport, "max_tokens": max_tokens, "chunks": chunks, "force_dispatch": force_dispatch}
    settings["the MoE layers"] = [layer.name for layer in layers]
    for layer in layers:
        settings |= layer.settings()
    require_agreement(settings, mesh.get_all_groups())

    # From here on the ranks have the same facts, so what one refuses, all do.
    if not layers:
        raise ValueError(f"this {type(model).__name__} holds no moecore.MoE layer, and no transformers experts")
    _check_options(transport, max_tokens, chunks)
    layout = Layout(mesh, {**_expert_roles(expert_dim), "replica": replica_dim, "width": width_dim})
    for layer in layers:
        layer.check_kind(mesh)
        layer.check_sizes(layout)
    if "node" in layout.dims:
        chunks = chunks or 1  # The ranks of a node pass on each chunk together, so all need the same number.
    carrier: Transport | None = None
    group, blocks = layout.exchange() or (None, [])
    if group is not None and (force_dispatch or group.size() > 1):
        limit, row_bytes = max_tokens * layout.size("node"), max(map(_row_bytes, layers))
        carrier = Peer(group, limit, row_bytes, mesh.device_type) if transport == "peer" else AllToAll(group)

    torch_patches.adapt_torch()
    sharded: dict[nn.Parameter, nn.Parameter] = {}
    for layer in layers:
        num_experts = layer.second_matrix().shape[0]
        for key, whole in layer.parameters().items():
            if whole not in sharded:  # Tied parameters stay tied.
                sharded[whole] = _distribute(whole, layout, WIDTH_AXES.get(key, 0))
            setattr(layer.bank, key, sharded[whole])
        number = next(_layer_numbers[tuple(layout.ranks.flatten().tolist())])
        identity = Identity(f"{layer.name} (sharded layer {number})", number)
        layer.bank.sharding = Sharding(layout, identity, _dispatcher(layout, carrier, blocks, num_experts), chunks)
        layer.block.register_forward_pre_hook(_refuse_dtensors)
        layer.bank.register_load_state_dict_pre_hook(_refuse_another_ranks_part)
        if not layer.is_moe:
            layer.bank.tally = Tally(num_experts, "cpu")
    return model


def _check_options(transport: str, max_tokens: int, chunks: int | None) -> None:
    if transport not in ("all_to_all", "peer"):
        raise ValueError(f"transport must be all_to_all or peer, not {transport!r}")
    if not isinstance(max_tokens, int) or max_tokens < 1:
        raise ValueError(f"max_tokens must be a positive integer, not {max_tokens!r}")
    if chunks is not None and not (isinstance(chunks, int) and 1 <= chunks <= MAX_CHUNKS):
        raise ValueError(f"chunks must be from 1 to {MAX_CHUNKS}, not {chunks!r}")
    if transport == "peer" and chunks not in (None, 1):
        raise ValueError(f"transport='peer' moves all of a rank's tokens at once, so it cannot take {chunks=}")


def _row_bytes(layer: ShardableLayer) -> int:
    """The most that a token takes to travel, as itself or as its ids and weights."""
    num_experts, hidden, _ = layer.second_matrix().shape
    floats = [each.element_size() for each in layer.block.parameters() if each.is_floating_point()]
    size = max(floats, default=4)
    return max(hidden * size, 2 * num_experts * max(size, 4))


def _refuse_dtensors(block: nn.Module, inputs: tuple[object, ...]) -> None:
    if [each for each in inputs if isinstance(each, DTensor)]:  # torch 2.6 cannot compile a generator here.
        raise TypeError(
            "after moecore.parallel.shard_experts each rank passes its own tokens, not a DTensor. Pass x.to_local(), "
            "and wrap the output with DTensor.from_local; PrepareModuleInput(use_local_output=True) does the first"
        )


def _refuse_another_ranks_part(bank: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, own in bank.named_parameters(recurse=False):
        found = state.get(prefix + name)
        if not isinstance(own, DTensor) or found is None:
            continue
        if not isinstance(found, DTensor) or found.device_mesh.get_coordinate() != own.device_mesh.get_coordinate():
            whose = "another rank's" if isinstance(found, DTensor) else "all the"
            raise ValueError(
                f"{prefix}{name} holds {whose} experts, but after "
                "moecore.parallel.shard_experts each rank holds its own part. Use torch.distributed.checkpoint, or "
                "get_model_state_dict and set_model_state_dict with StateDictOptions(full_state_dict=True)"
            )


def _expert_roles(expert_dim: Any) -> dict[str, Dimension]:
    dims = expert_dim if isinstance(expert_dim, (tuple, list)) else [expert_dim]
    if len(dims) not in (1, 2):
        raise ValueError(f"expert_dim must name one or two of the mesh's dimensions, not {expert_dim!r}")
    return dict(zip(("node", "expert")[-len(dims) :], dims, strict=True))


def _distribute(whole: nn.Parameter, layout: Layout, width_axis: int) -> nn.Parameter:
    torch_patches.note_replaced(whole)
    part = distribute_tensor(whole.detach().contiguous(), layout.mesh, layout.placements(width_axis))
    return nn.Parameter(part, whole.requires_grad)


def _dispatcher(layout: Layout, carrier: Transport | None, blocks: list[int], num_experts: int) -> Dispatcher | None:
    of_node = layout.block(range(num_experts), "node")
    dispatcher = None if carrier is None else Dispatcher(carrier, blocks, len(layout.block(of_node, "expert", 0)))
    if (nodes := layout.size("node")) > 1:
        each = len(layout.block(range(num_experts), "node", 0))
        dispatcher = Dispatcher(AllToAll(layout.groups["node"]), range(nodes), each, onward=dispatcher)
    return dispatcher
