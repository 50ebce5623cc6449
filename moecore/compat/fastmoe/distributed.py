"""In place of ``fmoe.distributed`` and ``fmoe.utils``."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def get_torch_default_comm() -> Any:
    if not dist.is_initialized():
        raise RuntimeError("there is no default process group; call torch.distributed.init_process_group first")
    return dist.group.WORLD


def get_rank_0_in_comm(comm: Any) -> int:
    return dist.get_process_group_ranks(comm)[0]


class DistributedGroupedDataParallel(nn.Module):
    """Keeps each parameter alike over the group that its ``dp_comm`` names: ``NAME_group=`` gives the group NAME.

    The groups ``dp``, ``gate``, ``moe`` and ``world`` are all the processes unless given, and a parameter with no mark
    is in ``dp``. Call `allreduce_params` after the backward pass.
    """

    def __init__(self, module: nn.Module, auto_allreduce: bool = False, need_sync: bool = True, **kwargs: Any) -> None:
        super().__init__()
        if auto_allreduce:
            raise NotImplementedError("as in FastMoE, auto_allreduce is not supported; use moecore.parallel.ddp")
        self.module = module
        given = {name.removesuffix("_group"): group for name, group in kwargs.items() if name.endswith("_group")}
        self.comms = dict.fromkeys(("dp", "gate", "moe", "world")) | given
        self.comms = {name: group or get_torch_default_comm() for name, group in self.comms.items()}
        if need_sync:
            self._sync_params()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def _by_group(self, parameters: Iterable[Tensor]) -> list[tuple[Any, list[Tensor]]]:
        from moecore.parallel.ownership import plain_parameters  # It takes a second to import.

        spread, kinds = plain_parameters(), dict[tuple[str, torch.dtype], list[Tensor]]()
        for parameter in parameters:
            name = getattr(parameter, "dp_comm", None)
            if name is None:  # A copy loses its mark, and that must not mix different ranks' experts.
                different = dist.get_process_group_ranks(spread[parameter]) if parameter in spread else ()
                name = "none" if len({*different} & {*dist.get_process_group_ranks(self.comms["dp"])}) > 1 else "dp"
            if name in self.comms:
                kinds.setdefault((name, parameter.dtype), []).append(parameter)
        return [(self.comms[name], alike) for (name, _), alike in kinds.items()]

    def _sync_params(self) -> None:
        for group, parameters in self._by_group(self.module.parameters()):
            _in_one_message(parameters, partial(dist.broadcast, src=get_rank_0_in_comm(group), group=group))

    def allreduce_gradients(
        self, no_scale: bool = False, reduce_after: bool = False, fp32_allreduce: bool = False
    ) -> None:
        """Average the gradients or, with ``no_scale``, sum them. ``reduce_after`` divides after the sum, not before."""

        def reduce(flat: Tensor, group: Any) -> None:
            divisor = 1 if no_scale else group.size()
            wide = (flat.float() if fp32_allreduce else flat) / (1 if reduce_after else divisor)
            dist.all_reduce(wide, group=group)
            flat.copy_(wide.div_(divisor) if reduce_after else wide)

        trained = (each for each in self.module.parameters() if each.requires_grad and each.grad is not None)
        for group, parameters in self._by_group(trained):
            _in_one_message([each.grad for each in parameters], partial(reduce, group=group))  # type: ignore[misc]

    allreduce_params = allreduce_gradients


@torch.no_grad()
def _in_one_message(tensors: list[Tensor], update: Callable[[Tensor], object]) -> None:
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    update(flat)
    for tensor, values in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(values.view_as(tensor))
