"""The compat layers across ranks. As in their libraries, each rank's experts are plain parameters of its own."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moecore.compat.collectives import world_as_grid
from moecore.parallel import ownership, torch_patches
from moecore.parallel.agreement import Identity
from moecore.parallel.dispatch import Dispatcher
from moecore.parallel.exchange import all_to_all
from moecore.parallel.transports.all_to_all import MAX_CHUNKS, AllToAll
from moecore.torch_private import wrap

_layers_built: dict[dist.ProcessGroup, list[int]] = defaultdict(lambda: [0])


class ExpertGroup:
    """Each rank has ``local_experts`` experts, or ``sharing`` consecutive ranks store a slice each of one.

    Building one sends nothing, because those libraries let one rank build a layer alone.
    """

    def __init__(self, group: dist.ProcessGroup | None, local_experts: int, sharing: int = 1) -> None:
        group = dist.group.WORLD if group is None else group
        assert group is not None
        self.group, self.local_experts, self.sharing = group, local_experts, sharing
        self._dispatcher = Dispatcher(AllToAll(group), range(group.size()), local_experts)
        built = _layers_built[group]
        self._identity = Identity(f"the layer that was built as number {built[0]}", built[0], built=built)
        built[0] += 1
        torch_patches.adapt_torch()
        _guard_distributed_checkpoints()

    def __deepcopy__(self, memo: object) -> ExpertGroup:
        return self  # A process group cannot be copied.

    def declare(self, layer: nn.Module) -> None:
        ownership.declare_plain_experts(layer, self.group)

    @torch.compiler.disable
    def describe(self, experts: nn.Module | None, settings: Mapping[str, object]) -> None:
        """What the ranks must agree on, which they compare in each exchange."""
        if not self._identity.settings:
            parameters = () if experts is None else experts.named_parameters()
            shapes = {f"the shape of {name}": list(value.shape) for name, value in parameters}
            name, number = self._identity.name, self._identity.number
            self._identity = Identity(name, number, {**settings, **shapes}, _layers_built[self.group])

    @torch.compiler.disable
    def run(
        self,
        experts: nn.Module,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        chunks: int = 1,
        two_levels: bool = False,
    ) -> Tensor:
        local: Callable[..., Tensor] = experts
        if self.sharing > 1:
            # Tutel's default: the ranks that share an expert gather it, and each serves a part of the senders.
            expert_ids = expert_ids * self.sharing + self.group.rank() % self.sharing
            local = functools.partial(experts, whole=functools.cache(functools.partial(self.gather, experts)))

        def compute(x: Tensor, expert_ids: Tensor, weights: Tensor, max_filled: int, first_expert: int) -> Tensor:
            return local(x, expert_ids - first_expert, weights, max_filled=max_filled)

        trains = any(parameter.requires_grad for parameter in experts.parameters())
        dispatcher = self._by_nodes if two_levels else self._dispatcher
        chunks = min(max(chunks, 1), MAX_CHUNKS)
        return dispatcher(compute, x, expert_ids, weights, layer=self._identity, trains=trains, chunks=chunks)

    @functools.cached_property
    def _by_nodes(self) -> Dispatcher:
        """Two levels, where the group is that of all the processes and covers several nodes."""
        size, local_size = self.group.size(), int(os.getenv("LOCAL_SIZE") or os.getenv("LOCAL_WORLD_SIZE") or 1)
        if size != dist.get_world_size() or size % local_size or local_size in (1, size):
            return self._dispatcher
        across, within = world_as_grid(dist.group.WORLD, size // local_size)
        onward = Dispatcher(AllToAll(within), range(local_size), self.local_experts)
        return Dispatcher(AllToAll(across), range(across.size()), local_size * self.local_experts, onward)

    def gather(self, experts: nn.Module) -> dict[str, Tensor]:
        """The whole parameters of the expert that this rank shares."""
        mine = self.group.rank() // self.sharing
        partners = [int(rank // self.sharing == mine) for rank in range(self.group.size())]
        whole = {}
        for name, part in experts.named_parameters(recurse=False):
            slices = all_to_all(part.expand(self.sharing, *part.shape), partners, partners, self.group)
            whole[name] = experts.join(name, slices)  # type: ignore[operator]
        return whole

    @torch.compiler.disable
    def of_each_rank(self, values: Sequence[int], device: torch.device) -> list[list[int]]:
        """Every rank's ``values``, once all are known to be in this layer."""
        note = self._identity.note()
        table = torch.zeros((self.group.size(), len(note) + len(values)), dtype=torch.int64, device=device)
        table[self.group.rank()] = torch.tensor([*note, *values])
        dist.all_reduce(table, group=self.group)
        rows = table.tolist()
        self._identity.require_same([row[: len(note)] for row in rows], self.group)
        return [row[len(note) :] for row in rows]

    def largest(self, value: int, device: torch.device) -> int:
        return max(self.of_each_rank([value], device))[0]


@functools.cache
def _guard_distributed_checkpoints() -> None:
    from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner

    for planner in DefaultSavePlanner, DefaultLoadPlanner:
        wrap(planner, "create_global_plan", _refuse_experts_under_one_key)


def _refuse_experts_under_one_key(original: Callable[..., Any], planner: Any, *args: Any, **kwargs: Any) -> Any:
    """torch.distributed.checkpoint takes a plain tensor for the same on all ranks that have its key, and keeps one.

    Keys are compared, because the tensors may be copies or an optimizer's state.
    """
    (plans,) = (*args, *kwargs.values())
    shapes = {
        name: value.shape
        for experts, _ in ownership.plain_experts()
        for name, value in (*experts.state_dict().items(), *experts.named_parameters())
    }
    ranks = Counter(
        key for plan in plans for key in {(getattr(item, "index", None) or item.dest_index).fqn for item in plan.items}
    )
    pattern = re.compile(rf"(?:^|\.)experts\.({'|'.join(map(re.escape, shapes))})(?:\.|$)")
    for key, value in planner.state_dict.items() if shapes else ():
        match = pattern.search(key)
        if match and ranks[key] > 1 and type(value) in (Tensor, nn.Parameter) and value.shape == shapes[match[1]]:
            raise ValueError(
                f"{key} holds other experts on each rank, and torch.distributed.checkpoint would keep one rank's. Give "
                "each rank a file of its own with torch.save, which `python -m moecore.checkpoint` merges and splits; "
                "or use moecore.MoE with moecore.parallel.shard_experts"
            )
    return original(planner, *args, **kwargs)
