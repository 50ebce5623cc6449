"""Sums over one rank's tokens become sums over every rank's."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from moecore.routing.protocol import Peers
from moecore.routing.tally import unseen_by_checkpoints


class GroupPeers:
    """The ranks of a process group, by default all of them."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group, self.size = group, dist.get_world_size(group)

    def __deepcopy__(self, memo: object) -> GroupPeers:
        return self  # A process group cannot be copied.

    def add_up(self, values: Tensor) -> Tensor:
        dist.all_reduce(values, group=self.group)
        return values


def pool(sums: dict[str, Tensor], peers: Peers | None) -> dict[str, Tensor]:
    """Each of ``sums`` over all ``peers``, in one message.

    Every rank will make the same loss of them. The gradient reaches this rank's own part, times the number of ranks,
    so that the mean over ranks is the whole batch's gradient, and the backward pass sends nothing.
    """
    if peers is None or peers.size == 1:
        return sums
    own = torch.cat([value.double().flatten() for value in sums.values()])
    with unseen_by_checkpoints(own):
        totals = peers.add_up(own.detach().clone())
    totals = totals + peers.size * (own - own.detach())
    parts = zip(sums.items(), totals.split([value.numel() for value in sums.values()]), strict=True)
    return {name: part.view_as(value).to(value.dtype) for (name, value), part in parts}
