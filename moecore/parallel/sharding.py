"""`shard_experts`: check that the ranks agree and that the mesh fits, and only then change the model."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor

from moecore import packed
from moecore.activations import Activation, resolve
from moecore.expert_bank import ExpertBank
from moecore.layer import MoE
from moecore.parallel import stock
from moecore.parallel.agreement import Identity, require_agreement
from moecore.parallel.dispatch import Dispatcher
from moecore.parallel.experts import WIDTH_AXES, Sharding
from moecore.parallel.layout import Dimension, Layout
from moecore.parallel.transports.all_to_all import MAX_CHUNKS, AllToAll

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
    chunks: int | None = None,
    force_dispatch: bool = False,
) -> Model:
    """Make the expert parameters of each ``moecore.MoE`` in ``model`` DTensors on ``mesh``, in place. Returns it.

    Every rank of the mesh calls it, before the model is wrapped or given to an optimizer. The values are the first
    rank's. Each rank then passes its own tokens, and the experts' gradients are the mean over the mesh's ranks.

    Args:
        model: a layer, or a module that holds some. It may be on the meta device.
        mesh: all the ranks that train this model together.
        expert_dim: the mesh's dimension along which the experts differ; by default, the one that is left. Or two,
            across nodes and then within one: a token then crosses the network once for each node.
        replica_dim: the one along which they are copies.
        width_dim: the one along which each expert's intermediate width is split.
        chunks: the parts in which a rank's tokens travel, so that one is computed while the next is under way. By
            default two for a large batch, and otherwise one.
        force_dispatch: exchange tokens even where a rank has every expert, to measure or test that path.
    """
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not {type(mesh).__name__}; DeviceMesh.from_group makes one")
    if mesh.get_coordinate() is None:
        raise ValueError(f"rank {dist.get_rank()} is not in the mesh, which has {mesh.mesh.tolist()}")
    layers = {name or "the layer": module for name, module in model.named_modules() if isinstance(module, MoE)}
    settings: dict[str, object] = {"expert_dim": expert_dim, "replica_dim": replica_dim, "width_dim": width_dim}
    settings |= {"chunks": chunks, "force_dispatch": force_dispatch, "the MoE layers": list(layers)}
    for name, layer in layers.items():
        settings |= {f"{key} of {name}": value for key, value in _settings(layer).items()}
    require_agreement(settings, mesh.get_all_groups())

    # From here on the ranks have the same facts, so what one refuses, all do.
    if not layers:
        raise ValueError(f"this {type(model).__name__} holds no moecore.MoE layer")
    if chunks is not None and not (isinstance(chunks, int) and 1 <= chunks <= MAX_CHUNKS):
        raise ValueError(f"chunks must be from 1 to {MAX_CHUNKS}, not {chunks!r}")
    layout = Layout(mesh, {**_expert_roles(expert_dim), "replica": replica_dim, "width": width_dim})
    for name, layer in layers.items():
        _check_kind(name, layer, mesh)
        _check_sizes(name, layer, layout)
    if "node" in layout.dims:
        chunks = chunks or 1  # The ranks of a node pass on each chunk together, so all need the same number.

    stock.adapt_torch()
    exchange, sharded = layout.exchange(), dict[nn.Parameter, nn.Parameter]()
    for name, layer in layers.items():
        bank: Any = layer.bank
        for key, whole in list(bank.named_parameters(recurse=False)):
            if whole not in sharded:  # Tied parameters stay tied.
                sharded[whole] = _distribute(whole, layout, WIDTH_AXES.get(key, 0))
            setattr(bank, key, sharded[whole])
        number = next(_layer_numbers[tuple(layout.ranks.flatten().tolist())])
        dispatcher = _dispatcher(layout, exchange, layer.num_experts, force_dispatch)
        bank.sharding = Sharding(layout, Identity(f"{name} (sharded layer {number})", number), dispatcher, chunks)
    return model


def _expert_roles(expert_dim: Any) -> dict[str, Dimension]:
    dims = expert_dim if isinstance(expert_dim, (tuple, list)) else [expert_dim]
    if len(dims) not in (1, 2):
        raise ValueError(f"expert_dim must name one or two of the mesh's dimensions, not {expert_dim!r}")
    return dict(zip(("node", "expert")[-len(dims) :], dims, strict=True))


def _distribute(whole: nn.Parameter, layout: Layout, width_axis: int) -> nn.Parameter:
    stock.note_replaced(whole)
    part = distribute_tensor(whole.detach().contiguous(), layout.mesh, layout.placements(width_axis))
    return nn.Parameter(part, whole.requires_grad)


def _dispatcher(
    layout: Layout, exchange: tuple[dist.ProcessGroup, list[int]] | None, num_experts: int, forced: bool
) -> Dispatcher | None:
    dispatcher, of_node = None, layout.block(range(num_experts), "node")
    if exchange is not None and (forced or exchange[0].size() > 1):
        dispatcher = Dispatcher(AllToAll(exchange[0]), exchange[1], len(layout.block(of_node, "expert", 0)))
    if (nodes := layout.size("node")) > 1:
        each = len(layout.block(range(num_experts), "node", 0))
        dispatcher = Dispatcher(AllToAll(layout.groups["node"]), range(nodes), each, onward=dispatcher)
    return dispatcher


def _settings(layer: MoE) -> dict[str, object]:
    settings = {name: getattr(layer, name) for name in ("num_experts", "hidden_size", "intermediate_size", "top_k")}
    activation = getattr(layer.bank, "activation", None)
    settings["experts"] = type(layer.bank).__name__
    settings["activation"] = resolve(activation) if isinstance(activation, (str, Activation)) else "a callable"
    settings["quantisation"] = packed.layouts(layer.bank)
    settings["track_load"] = layer.tallies is not None
    settings["routing"] = getattr(layer.router, "options", type(layer.router).__name__)
    for name, parameter in layer.bank.named_parameters(recurse=False):
        frozen = "" if parameter.requires_grad else ", frozen"
        settings[name] = f"{list(parameter.shape)} ({parameter.dtype}, {parameter.device.type}{frozen})"
    return {key: str(value) for key, value in settings.items()}


def _check_kind(name: str, layer: MoE, mesh: DeviceMesh) -> None:
    bank = layer.bank
    if not isinstance(bank, ExpertBank):
        raise NotImplementedError(
            f"{name} has your own expert modules, which cannot be sharded. Pass shard_experts the other layers"
        )
    if isinstance(bank.w_in, DTensor):
        raise ValueError(f"the experts of {name} are sharded already. Call shard_experts once, and before fully_shard")
    if type(bank) is not ExpertBank:
        raise NotImplementedError(f"the experts of {name} are a {type(bank).__name__}, which cannot be sharded")
    if bank.w_in.device.type not in ("meta", "cpu", mesh.device_type):
        raise ValueError(f"{name} is on {bank.w_in.device.type}, but the mesh is for {mesh.device_type}")


def _check_sizes(name: str, layer: MoE, layout: Layout) -> None:
    nodes, ranks, parts = (layout.size(role) for role in ("node", "expert", "width"))
    of_nodes = (layout.block(range(layer.num_experts), "node", node) for node in range(nodes))
    if not all(layout.block(experts, "expert", ranks - 1) for experts in of_nodes):
        raise ValueError(
            f"{name} has {layer.num_experts} experts, which leaves some of {nodes * ranks} ranks with none. Use a mesh "
            "with another dimension, and give that as width_dim or replica_dim"
        )
    if "width" in layout.dims and packed.layouts(layer.bank):
        raise NotImplementedError(f"width_dim cannot split {name}: quantised experts are sharded whole")
    if parts == 1:
        return
    if not isinstance(resolve(layer.bank.activation), Activation):  # type: ignore[arg-type]
        raise NotImplementedError(f"width_dim cannot split {name}: its callable activation may need all the columns")
    if layer.intermediate_size % parts or (layer.bank.b_out is not None and layer.hidden_size % parts):
        raise ValueError(
            f"width_dim has {parts} ranks, which must divide the intermediate_size of {name}, "
            f"{layer.intermediate_size}, and with biases its hidden_size, {layer.hidden_size}"
        )
