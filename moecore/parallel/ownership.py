"""Which tensors differ from rank to rank, and over which ranks.

`shard_experts` makes DTensors, which say so themselves. A layer whose experts are plain parameters of each rank's own
has to be declared here.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moecore.parallel.experts import Sharding

Groups = tuple[dist.ProcessGroup, ...]

_declared: WeakKeyDictionary[nn.Module, dist.ProcessGroup] = WeakKeyDictionary()


def declare_plain_experts(layer: nn.Module, group: dist.ProcessGroup) -> None:
    """Say that ``layer.experts`` has other values on each rank of ``group``."""
    _declared[layer] = group


def plain_experts() -> Iterator[tuple[nn.Module, dist.ProcessGroup]]:
    """The experts of every declared layer that is alive."""
    return ((layer.experts, group) for layer, group in list(_declared.items()) if hasattr(layer, "experts"))  # type: ignore[misc]


def plain_parameters() -> dict[Tensor, dist.ProcessGroup]:
    return {parameter: group for experts, group in plain_experts() for parameter in experts.parameters()}


def spread_tensors(model: nn.Module) -> dict[Tensor, list[int]]:
    """Each parameter or buffer that differs from rank to rank, and the ranks whose tokens reach it or a replica."""
    found: dict[Tensor, list[int]] = {}
    for module in model.modules():
        if isinstance(sharding := getattr(module, "sharding", None), Sharding):
            own = (parameter for parameter in module.parameters(recurse=False) if isinstance(parameter, DTensor))
            found |= dict.fromkeys(own, sorted(sharding.layout.ranks.flatten().tolist()))
        elif module in _declared:
            experts, ranks = module.get_submodule("experts"), sorted(dist.get_process_group_ranks(_declared[module]))
            found |= dict.fromkeys((*experts.parameters(), *experts.buffers()), ranks)
    return found


def local_parts(gradients: Iterable[Tensor]) -> dict[Groups, list[Tensor]]:
    """This rank's part of each gradient, by the groups over which the rest of it is spread."""
    plain = {parameter.grad: group for parameter, group in plain_parameters().items()}
    by_groups: dict[Groups, list[Tensor]] = {}
    for gradient in gradients:
        groups: Groups = (plain[gradient],) if gradient in plain else ()
        if isinstance(gradient, DTensor):
            split = (dim for dim, placement in enumerate(gradient.placements) if not placement.is_replicate())
            groups += tuple(gradient.device_mesh.get_group(dim) for dim in split)
            gradient = gradient.to_local()
        by_groups.setdefault(groups, []).append(gradient)
    return by_groups
