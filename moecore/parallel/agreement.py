"""Ranks that disagree would hang, or mix up each other's data. They compare first, and all raise the same error."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch.distributed as dist

Settings = Mapping[str, object]
WHICH_LAYER = "which layer they are in (all must call the same layers in the same order, so give layer drop one seed)"


class Identity:
    """Tells one layer from the others on the same ranks, in three integers that travel with each of its calls.

    ``number`` is the layer's place in the order of building. Where a rank may build layers alone, ``built`` is a list
    that holds how many it has built, and the numbers are compared only if the ranks have built equally many.
    """

    def __init__(self, name: str, number: int, settings: Settings | None = None, built: Sequence[int] = (0,)) -> None:
        self.name, self.number, self.settings, self._built = name, number, settings or {}, built
        self._digest = zlib.crc32(repr(self.settings).encode())

    def __deepcopy__(self, memo: object) -> Identity:
        name = f"a copy of {self.name}"
        return Identity(name, zlib.crc32(f"{name} {self.number}".encode()), self.settings, self._built)

    def note(self) -> tuple[int, int, int]:
        return self.number, self._built[0], self._digest

    def require_same(self, notes: Iterable[Sequence[int]], group: dist.ProcessGroup) -> None:
        """Raise unless every rank's note is that of this layer. All the ranks of ``group`` must pass the same notes."""
        numbers, built, digests = (set(values) for values in zip(*notes, strict=True))
        if len(numbers) > 1 and len(built) == 1:
            require_agreement({WHICH_LAYER: self.name}, [group])
        if len(digests) > 1:
            require_agreement(self.settings, [group])


def require_agreement(settings: Settings, groups: Iterable[dist.ProcessGroup]) -> None:
    """Compare with every rank that can be reached through ``groups``, such as a mesh's dimensions."""
    by_rank = {dist.get_rank(): settings}
    for group in groups:
        gathered: list[Any] = [None] * group.size()
        dist.all_gather_object(gathered, by_rank, group)
        by_rank = {rank: theirs for part in gathered for rank, theirs in part.items()}
    compare(by_rank)


def compare(by_rank: Mapping[int, Settings]) -> None:
    ranks = sorted(by_rank)
    for name in dict.fromkeys(name for rank in ranks for name in by_rank[rank]):
        holders: dict[str, list[int]] = {}
        for rank in ranks:
            holders.setdefault(str(by_rank[rank].get(name, "absent")), []).append(rank)
        if len(holders) > 1:
            values = "; ".join(f"{value} on {_listed(ranks)}" for value, ranks in holders.items())
            raise ValueError(f"the ranks disagree on {name}: {values}")


def _listed(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"
