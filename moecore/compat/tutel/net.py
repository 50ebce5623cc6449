"""In place of ``tutel.net``, on torch.distributed. The ``simple_`` collectives have no gradient; the others do."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from moecore.compat import collectives
from moecore.compat.collectives import Step, with_gradient

get_world_size, get_world_rank = collectives.group_size, collectives.group_rank
simple_split, simple_all_gather = collectives.own_part, collectives.gather_parts
_SUM = dist.ReduceOp.SUM


@dataclass
class DistributedProperties:
    """The processes as ``group_count`` model groups of consecutive ranks, and the data groups across those."""

    global_size: int
    global_rank: int
    local_size: int
    local_rank: int
    local_device: torch.device
    group_count: int
    is_distributed: bool
    global_group: Any = None
    data_group: Any = None
    model_group: Any = None

    def __post_init__(self) -> None:
        self.model_size, self.is_cuda = self.global_size // self.group_count, self.local_device.type == "cuda"
        self.data_rank, self.model_rank = divmod(self.global_rank, self.model_size)

    def dist_print(self, *values: object) -> None:
        if self.global_rank == 0:
            print(*values)


_backend: list[str] = []  # The one that was asked for, once one has been.


def create_groups_from_world(
    group_count: int, include_init: str | None = None, parent_group: Any = None
) -> DistributedProperties:
    """A negative ``group_count`` gives the size of a model group. ``include_init`` names a back end to start."""
    if 1 < get_world_size(parent_group) < get_world_size():
        raise NotImplementedError("as in Tutel, only all the processes can be divided; use torch.distributed.new_group")
    if include_init is not None:
        _start(include_init)
    size, distributed = get_world_size(), collectives.is_distributed()
    if group_count == 0 or size % group_count:
        raise ValueError(f"{size} processes cannot be divided evenly with {group_count=}")
    rows = group_count if group_count > 0 else size // -group_count
    backend = _backend[0] if _backend else dist.get_backend() if distributed else "gloo"
    device = torch.device("cuda", _local_gpu()) if "nccl" in backend else torch.device("cpu")
    groups = (dist.group.WORLD, *collectives.world_as_grid(dist.group.WORLD, rows)) if distributed else ()
    local = int(os.getenv("LOCAL_WORLD_SIZE", "1")), _local_rank()
    return DistributedProperties(size, get_world_rank(), *local, device, rows, distributed, *groups)


def _local_rank() -> int:
    return int(os.getenv("LOCAL_RANK") or os.getenv("OMPI_COMM_WORLD_LOCAL_RANK") or 0)


def _local_gpu() -> int:
    return min(_local_rank(), torch.cuda.device_count() - 1)  # Each process may see only its own.


def _start(backend: str) -> None:
    if backend not in ("nccl", "gloo"):
        raise ValueError(f"backend must be nccl or gloo, not {backend!r}")
    if backend == "nccl" and not torch.cuda.is_available():
        warnings.warn("torch finds no GPU, so this runs on the CPU, over gloo", RuntimeWarning, stacklevel=4)
        backend = "gloo"
    _backend[:] = [backend]
    if backend == "nccl":
        torch.cuda.set_device(_local_gpu())
    if collectives.is_distributed():
        return
    if "LOCAL_RANK" not in os.environ and "OMPI_COMM_WORLD_SIZE" in os.environ:
        os.environ.setdefault("MASTER_PORT", "23456")
        rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
        dist.init_process_group(backend, rank=rank, world_size=size)
    elif int(os.getenv("WORLD_SIZE", "1")) > 1 or {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= {*os.environ}:
        dist.init_process_group(backend)


def create_standalone_group() -> Any:
    """A group of this process alone."""
    return dist.new_group([get_world_rank()], use_local_synchronization=True) if collectives.is_distributed() else None


def barrier(group: Any = None) -> None:
    if get_world_size(group) > 1:
        dist.barrier(group)


def simple_broadcast(input: Tensor, src: int = 0, group: Any = None) -> Tensor:
    if get_world_size(group) > 1:
        dist.broadcast(input, src, group)
    return input


def simple_all_reduce(input: Tensor, group: Any = None, op: Any = _SUM, inplace: bool = False) -> Tensor:
    if get_world_size(group) == 1:
        return input
    output = input if inplace else input.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(output, op, group)
    return output


def simple_all_to_all(input: Tensor, group: Any = None, background: bool = False) -> Any:
    """With ``background``, also a function to call before the result is read."""
    output = input = input.contiguous()
    if get_world_size(group) > 1:
        output = torch.empty_like(input)
        work = dist.all_to_all_single(output, input.detach(), group=group, async_op=background)
        if background:
            return output, work.wait
    return (output, lambda: None) if background else output


def simple_reduce_scatter(input: Tensor, group: Any = None, op: Any = _SUM) -> Tensor:
    if get_world_size(group) == 1 or not input.is_cuda:  # gloo has no such collective in older releases.
        return simple_split(simple_all_reduce(input, group, op), group)
    output = torch.empty_like(simple_split(input, group))
    dist.reduce_scatter_tensor(output, input.detach().contiguous(), op, group)
    return output


def _along(
    dim: int, input: Tensor, group: Any, forward: Callable[..., Tensor], backward: Callable[..., Tensor]
) -> Tensor:
    if get_world_size(group) == 1:
        return input
    steps: list[Step] = [partial(step, group=group) for step in (forward, backward)]
    return with_gradient(input.swapaxes(0, dim), *steps).swapaxes(0, dim)


def all_to_all_single(input: Tensor, group: Any = None) -> Tensor:
    return _along(0, input, group, simple_all_to_all, simple_all_to_all)


def all_to_all(
    input: Tensor, input_dim: int, output_dim: int, group: Any = None, background: bool = False, use_2dh: bool = False
) -> Any:
    """Divide ``output_dim`` among the ranks, and join their parts along ``input_dim``.

    With ``background`` it returns a function that gives the result. ``use_2dh`` never changes the result.
    """
    input_dim, output_dim, size = input_dim % input.dim(), output_dim % input.dim(), get_world_size(group)
    if size > 1 and input_dim != output_dim:
        if input.shape[output_dim] % size:
            raise ValueError(f"{size} processes cannot divide dimension {output_dim} of {list(input.shape)} evenly")
        parts = input.unflatten(output_dim, (size, input.shape[output_dim] // size)).movedim(output_dim, 0)
        input = all_to_all_single(parts, group).movedim(0, input_dim).flatten(input_dim, input_dim + 1).contiguous()
    return (lambda: input) if background else input


def all_gather(input: Tensor, dim: int, fused: bool = False, group: Any = None) -> Tensor:
    """The gradient is this rank's part of its own or, if ``fused``, of the sum of all the ranks'."""
    return _along(dim, input, group, simple_all_gather, simple_reduce_scatter if fused else simple_split)


def spatial_split(input: Tensor, dim: int, group: Any = None) -> Tensor:
    return _along(dim, input, group, simple_split, simple_all_gather)


def reduce_scatter(input: Tensor, dim: int, group: Any = None) -> Tensor:
    return _along(dim, input, group, simple_reduce_scatter, simple_all_gather)


def allreduce_forward(input: Tensor, op: Any = _SUM, group: Any = None) -> Tensor:
    return with_gradient(input, partial(simple_all_reduce, group=group, op=op), Tensor.detach)


def allreduce_backward(input: Tensor, op: Any = _SUM, group: Any = None) -> Tensor:
    return with_gradient(input, Tensor.detach, partial(simple_all_reduce, group=group, op=op))


def zero_gather(input: Tensor, full_shape: Sequence[int] | None = None, group: Any = None) -> Tensor:
    """The whole of a parameter that `zero_scatter` divided."""
    whole = all_gather(input, 0, fused=True, group=group)
    return whole.flatten()[: torch.Size(full_shape).numel()].view(tuple(full_shape)) if full_shape else whole


def zero_scatter(input: Tensor, scatter_fn: Callable[..., Tensor], group: Any = None) -> tuple[Tensor, torch.Size]:
    """``scatter_fn`` of the flat tensor, padded so that the ranks can divide it, and the tensor's shape."""
    flat, padding = input.flatten(), -input.numel() % get_world_size(group)
    return scatter_fn(F.pad(flat, (0, padding)) if padding else flat, group=group), input.shape


def batch_all_to_all_v(datas: Sequence[Tensor], partition_sizes: Any, group: Any = None) -> tuple[list[Tensor], Tensor]:
    """Send each rank its run of every flat tensor. Returns what arrives, and how much came from each rank."""
    sizes = torch.as_tensor(partition_sizes, dtype=torch.int64, device=datas[0].device)
    if sizes.numel() != get_world_size(group):
        raise ValueError(f"partition_sizes needs one size for each of {get_world_size(group)} processes")
    if sizes.numel() == 1:
        return list(datas), sizes
    arriving = simple_all_to_all(sizes, group)
    sent, received = sizes.tolist(), arriving.tolist()
    outputs = [data.new_empty(sum(received)) for data in datas]
    for output, data in zip(outputs, datas, strict=True):
        dist.all_to_all_single(output, data.detach().flatten()[: sum(sent)].contiguous(), received, sent, group)
    return outputs, arriving


def batch_all_gather_v(datas: Sequence[Tensor], group: Any = None) -> tuple[list[Tensor], Tensor]:
    """Join all the ranks' flat tensors, whose lengths may differ. Also returns those lengths."""
    size = get_world_size(group)
    return batch_all_to_all_v([data.flatten().repeat(size) for data in datas], [datas[0].numel()] * size, group)


class TutelDistributedOptimizer:
    """Each rank steps its own experts and a slice of every other parameter, whose gradients are summed or averaged."""

    def __init__(self, params: Iterable[nn.Parameter], group: Any = None, average_shared: bool = False) -> None:
        params = list(params)
        self.params = [each for each in params if not hasattr(each, "_tutel_expert")]
        self.expert_params = [each for each in params if hasattr(each, "_tutel_expert")]
        self.group, self.average_shared = group, average_shared

    def _own_slice(self, parameter: Tensor) -> Tensor:
        return zero_scatter(parameter.detach(), simple_split, self.group)[0]

    def warp_local(self, local_optim: Callable[..., Any], *args: Any, **kwargs: Any) -> TutelDistributedOptimizer:
        self.virt_params = [self._own_slice(each).clone() for each in self.params]
        self.local_optim = local_optim(self.virt_params + self.expert_params, *args, **kwargs)
        return self

    def zero_grad(self) -> None:
        for parameter in self.params + self.expert_params:
            if parameter.grad is not None:
                parameter.grad.detach_().zero_()

    @torch.no_grad()
    def step(self) -> None:
        divisor = get_world_size(self.group) if self.average_shared else 1
        for parameter, own in zip(self.params, self.virt_params, strict=True):
            own.copy_(self._own_slice(parameter))  # A checkpoint may have been loaded since the last step.
            if parameter.grad is not None:
                own.grad = zero_scatter(parameter.grad / divisor, simple_reduce_scatter, self.group)[0]
        self.local_optim.step()
        for parameter, own in zip(self.params, self.virt_params, strict=True):
            parameter.copy_(zero_gather(own, (parameter.numel(),), self.group).view_as(parameter))
            own.grad = None
