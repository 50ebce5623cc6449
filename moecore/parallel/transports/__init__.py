"""A transport moves rows between the ranks of a group. It knows nothing of experts, layers or gradients.

Shape suffixes: T tokens on this rank, W ranks, R rows that reach this rank.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import torch.distributed as dist
from torch import Tensor

Arrival = Callable[[], Sequence[Tensor]]  # Waits for the parts of some rows, and returns them.
Note = tuple[int, ...]


class Route(Protocol):
    """Where some tokens go. Each of the two moves is the other's gradient.

    ``overlaps`` says that other work comes between the start of a move and the wait for it.
    """

    @property
    def num_tokens(self) -> int: ...

    @property
    def load(self) -> int:
        """No more slots than this arrive for this rank. Zero where the host does not know."""
        ...

    def dispatch(self, parts: Sequence[Tensor], overlaps: bool) -> Arrival:
        """[T, n] -> [R, n] for up to three parts: send each token's rows to its ranks. A route may add rows of zeros.

        The last of three may hold integers, which must be exact in the type of the second.
        """
        ...

    def combine(self, parts: Sequence[Tensor], overlaps: bool) -> Arrival:
        """[R, n] -> [T, n] for each part: send a row back for each that came, and sum each token's in a fixed order."""
        ...


Planned = Callable[[], tuple[Sequence[Route], Sequence[Note]]]  # Waits for the routes and the notes.


class Transport(Protocol):
    group: dist.ProcessGroup
    waits_for_host: bool  # If not, torch.compile may trace it.

    def plan(self, loads_WT: Tensor, most: int, chunks: int, note: Note) -> Planned:
        """Start to work out routes for consecutive runs of the tokens, and to fetch every rank's ``note``.

        A transport that cannot read the others' notes fails on the device if they differ, and returns its own.

        Args:
            loads_WT: how many of each token's slots are for each rank. It goes to those with any.
            most: no token goes to more ranks than this.
            chunks: how many routes this rank would like. All ranks get the same number.
            note: integers for the other ranks, equally many on each.
        """
        ...
