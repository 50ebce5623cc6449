"""DDP, FSDP2, optimizers, clipping and loss scaling for a model whose experts are spread over ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moecore.expert_bank import ExpertBank
from moecore.parallel import gradients
from moecore.parallel.ownership import local_parts, spread_tensors
from moecore.torch_private import GradScalerWithUnscaleStep, also_ignore_in_ddp, multiply_each


def expert_parameters(model: nn.Module) -> set[nn.Parameter]:
    """The parameters that are spread over ranks, for ``fully_shard(..., ignored_params=...)``."""
    return {tensor for tensor in spread_tensors(model) if isinstance(tensor, nn.Parameter)}


def names_for_ddp_to_ignore(model: nn.Module, group: dist.ProcessGroup, already: Iterable[str] = ()) -> set[str]:
    """The experts' names and those ``already`` ignored, if DDP over ``group`` can serve the rest of the model."""
    spread, names = spread_tensors(model), set(already)
    ranks = sorted(dist.get_process_group_ranks(group)) if spread else []
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        if tensor in spread and name not in names:
            if spread[tensor] != ranks:
                raise ValueError(
                    f"DDP would average over ranks {ranks}, but the experts only over {spread[tensor]}, so their "
                    "copies would drift apart. Give shard_experts the whole mesh with replica_dim, or give "
                    "moecore.parallel.ddp a process_group"
                )
            names.add(name)
    return names


def ddp(model: nn.Module, **options: Any) -> DistributedDataParallel:
    """``DistributedDataParallel(model, **options)`` for all the parameters but the sharded experts'."""
    group: Any = options.get("process_group") or dist.group.WORLD
    names = also_ignore_in_ddp(model, names_for_ddp_to_ignore(model, group))
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if trained and trained <= names:
        return _NothingToAverage(model, group, names)
    return DistributedDataParallel(model, **options)


class _NothingToAverage(DistributedDataParallel):
    """Stands in for DDP, which refuses a model in which only the experts train."""

    def __init__(self, module: nn.Module, group: dist.ProcessGroup, ignored: set[str]) -> None:
        nn.Module.__init__(self)
        self.process_group, self.parameters_to_ignore, self.module = group, ignored, module
        first = dist.get_process_group_ranks(group)[0]
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if name not in ignored:
                dist.broadcast(tensor.detach(), first, group)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.module(*inputs, **options)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        yield

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"process_group": None}

    __setstate__ = nn.Module.__setstate__


def param_groups(model: nn.Module, groups: Iterable[Mapping[str, Any]] | None = None) -> list[dict[str, Any]]:
    """Parameter groups for an optimizer, with the experts in groups of their own.

    Each of ``groups``, by default one with all the parameters, is split in two with the same options: the other
    parameters, then the experts. An unsharded model is split too, so that the optimizer's checkpoints fit both.
    """
    banks = (module for module in model.modules() if isinstance(module, ExpertBank))
    experts = {parameter for bank in banks for parameter in bank.parameters(recurse=False)}
    result = []
    for group in [{"params": model.parameters()}] if groups is None else groups:
        kinds: dict[tuple[bool, object], list[Any]] = {}
        for entry in [group["params"]] if isinstance(group["params"], Tensor) else group["params"]:
            parameter = entry[1] if isinstance(entry, tuple) else entry  # Optimizers also take (name, parameter).
            kinds.setdefault((parameter in experts, getattr(parameter, "device_mesh", None)), []).append(entry)
        result += [{**group, "params": kinds[kind]} for kind in sorted(kinds, key=lambda kind: kind[0])]
    return result


@torch.no_grad()
def clip_grad_norm_(
    parameters: nn.Module | Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Clip the gradients of a model, or of its parameters, by their norm over all ranks. Returns that norm."""
    if isinstance(parameters, (nn.Module, Tensor)):
        parameters = [parameters] if isinstance(parameters, Tensor) else parameters.parameters()
    whole = gradients.of_parameters(parameters)
    total = gradients.total_norm(whole, norm_type, error_if_nonfinite, foreach)
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    parts = [part for some in local_parts(whole).values() for part in some]
    for device, dtype in {(part.device, part.dtype) for part in parts}:
        multiply_each([part for part in parts if (part.device, part.dtype) == (device, dtype)], factor.to(device))
    return total


class GradScaler(GradScalerWithUnscaleStep):
    """``torch.amp.GradScaler``, except that all the ranks of ``group``, by default every rank, skip a step together."""

    def __init__(self, *arguments: Any, group: dist.ProcessGroup | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.group = group

    def unscale_with(self, original: Callable[..., Any], optimizer: Any, *arguments: Any) -> Any:
        _, found_inf, _ = arguments
        found = gradients.unscale(original, optimizer, *arguments)
        return gradients.share(found, [self.group] if dist.is_initialized() else [], found_inf)
