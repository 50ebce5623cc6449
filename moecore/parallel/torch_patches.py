"""Makes torch's own training tools right on experts that are spread over ranks, or makes them refuse.

Programs and frameworks call these tools by torch's names, and on such experts they would lose data without a word.
torch has public hooks for DDP and optimizers. The rest has none, so a few of its functions are wrapped, from the moment
that the first layer is spread. Each wrapper leaves other models to torch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from moecore.parallel import gradients
from moecore.parallel.experts import Sharding
from moecore.parallel.ownership import plain_parameters, spread_tensors
from moecore.parallel.training import names_for_ddp_to_ignore
from moecore.torch_private import set_ddp_parameters, wrap_training_steps


@functools.cache
def adapt_torch() -> None:
    nn.modules.module.register_module_module_registration_hook(_leave_experts_out_of_ddp)
    register_optimizer_step_pre_hook(_refuse_replaced_parameters)
    wrap_training_steps(
        group_tensors=_group_by_mesh_too,
        total_norm=_norm_over_ranks,
        unscale=_unscale_over_ranks,
        take_fsdp_parameter=_fsdp_along_replicas_only,
    )


def _leave_experts_out_of_ddp(parent: Any, name: str, model: nn.Module | None) -> None:
    """DDP takes in its model before it broadcasts the first rank's parameters."""
    if not (isinstance(parent, DistributedDataParallel) and name == "module" and model is not None):
        return
    ranks = set(dist.get_process_group_ranks(parent.process_group))
    if all(type(each) is not DTensor and len(ranks & set(over)) == 1 for each, over in spread_tensors(model).items()):
        return  # Any plain experts are replicas of each other here, which DDP rightly averages.
    names = names_for_ddp_to_ignore(model, parent.process_group, parent.parameters_to_ignore)
    if names != parent.parameters_to_ignore:
        rest = [parameter for key, parameter in model.named_parameters() if key not in names]
        if not any(parameter.requires_grad for parameter in rest):
            raise ValueError("only the experts train, which DistributedDataParallel refuses. Use moecore.parallel.ddp")
        if getattr(getattr(model, "_trainer", None), "checkpoint_callbacks", None):
            raise ValueError(
                "under DDP, Lightning would save only the first rank's experts. Use its ModelParallelStrategy with "
                "moecore.parallel.shard_experts, as docs/frameworks.md shows, or pass enable_checkpointing=False"
            )
        parent.parameters_to_ignore = names
        set_ddp_parameters(parent, rest)


def note_replaced(parameter: nn.Parameter) -> None:
    """Mark a parameter that has left its model, and that an optimizer may still hold."""
    parameter._replaced_by_sharding = True  # type: ignore[attr-defined]


def _refuse_replaced_parameters(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        if hasattr(parameter, "_replaced_by_sharding"):
            raise RuntimeError(
                "this optimizer holds parameters that moecore.parallel.shard_experts has since replaced, so the "
                "experts would not train. Make the optimizer after shard_experts"
            )


def _meshes(tensors: Sequence[Tensor | None]) -> set[object]:
    return {tensor.device_mesh if isinstance(tensor, DTensor) else None for tensor in tensors if tensor is not None}


class _DistinctKey(tuple):  # type: ignore[type-arg]
    """Unpacks as (device, dtype), and equals no other key."""

    __hash__, __eq__ = object.__hash__, object.__eq__


def _group_by_mesh_too(original: Callable[..., Any], lists: Sequence[Any], with_indices: bool = False) -> Any:
    """A foreach or fused operation, as in optimizers and weight averaging, cannot mix meshes and plain tensors."""
    if not lists or len(_meshes(lists[0])) < 2:
        return original(lists, with_indices)
    places: dict[object, list[int]] = {}
    for place, tensor in enumerate(lists[0]):
        places.setdefault(getattr(tensor, "device_mesh", None), []).append(place)
    groups = {}
    for chosen in places.values():
        alike = [[tensors[place] for place in chosen] if tensors else [] for tensors in lists]
        for key, (tensors, indices) in original(alike, with_indices).items():
            groups[_DistinctKey(key)] = tensors, [chosen[index] for index in indices]
    return groups


def _norm_over_ranks(original: Callable[..., Tensor], tensors: Any, *args: Any, **kwargs: Any) -> Tensor:
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    plain = {parameter.grad for parameter in plain_parameters()}
    if len(_meshes(tensors)) < 2 and plain.isdisjoint(tensors):
        return original(tensors, *args, **kwargs)
    whole = [each.full_tensor() if _is_partial(each) else each for each in tensors]
    return gradients.total_norm(whole, *args, **kwargs)


def _is_partial(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements)


def _unscale_over_ranks(original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any) -> Any:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    if _meshes(parameters) <= {None} and plain_parameters().keys().isdisjoint(parameters):
        return original(scaler, optimizer, *args)
    return gradients.unscale(functools.partial(original, scaler), optimizer, *args)


def _fsdp_along_replicas_only(
    original: Callable[..., None], self: Any, parameter: Any, owner: Any, mesh_info: Any, *args: Any, **kwargs: Any
) -> None:
    """FSDP2 takes a parameter to be the same on all its ranks, and keeps only a slice of each rank's."""
    ranks, fits = set(mesh_info.mesh.mesh.flatten().tolist()), True
    if isinstance(sharding := getattr(owner.module, "sharding", None), Sharding) and isinstance(parameter, DTensor):
        layout = sharding.layout
        if "replica" in layout.dims and ranks == set(dist.get_process_group_ranks(layout.groups["replica"])):
            parameter = layout.without_replicas(parameter)
        else:
            fits = "replica" not in layout.dims and len(ranks & set(layout.ranks.flatten().tolist())) == 1
    elif (group := plain_parameters().get(parameter)) is not None:
        fits = len(ranks & set(dist.get_process_group_ranks(group))) == 1
    if not fits:
        raise ValueError(
            f"fully_shard would take {owner.param_name} for the same on ranks {sorted(ranks)}, which hold different "
            "experts. Pass it ignored_params=moecore.parallel.expert_parameters(model), or first call it on each "
            "layer's experts with the mesh of their replicas"
        )
    original(self, parameter, owner, mesh_info, *args, **kwargs)
