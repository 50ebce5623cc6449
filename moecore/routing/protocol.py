"""What the layer asks of a router: a module that maps tokens [T, H], and a mask [T] if there is one, to a `Routing`."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from torch import Tensor


class Peers(Protocol):
    """Ranks that each route their own tokens through copies of one router."""

    @property
    def size(self) -> int: ...

    def add_up(self, values: Tensor) -> Tensor:
        """Replace ``values`` with their sum over the ranks, and return them."""


class Loss(Protocol):
    def __call__(self, peers: Peers | None = None, sequence_length: int | None = None) -> Tensor:
        """Work out the call's auxiliary loss, over the tokens of all ``peers``. By default they are one sequence."""


class Routing(NamedTuple):
    """Where each token goes, as ``moecore.experts`` takes it."""

    expert_ids: Tensor  # [T, K], the best first; -1 is an empty slot
    weights: Tensor  # [T, K]
    loss: Loss | None = None
    tokens: Tensor | None = None  # Under expert choice the ids and weights are [R, 1], and this gives each row's token.
    chosen_ids: Tensor | None = None  # expert_ids before any slot was dropped
    logits: Tensor | None = None  # [T, E]
    noisy_logits: Tensor | None = None


def from_tuple(result: Any, mask: Tensor | None, num_experts: int) -> Routing:
    """The `Routing` for what a user's router returned: ``(expert_ids, weights)``, with a loss as an optional third."""
    if not isinstance(result, (tuple, list)) or len(result) not in (2, 3):
        raise TypeError(
            "router must return (expert_ids, weights) or (expert_ids, weights, loss); "
            "a module that returns logits goes in scorer="
        )
    expert_ids, weights = result[:2]
    if expert_ids.is_floating_point():
        raise TypeError(f"router must return expert_ids first and then weights, but its first is {expert_ids.dtype}")
    empty = (expert_ids < 0) | (expert_ids >= num_experts)
    expert_ids = expert_ids.masked_fill(empty if mask is None else empty | ~mask.unsqueeze(1), -1)

    def loss(peers: Peers | None = None, sequence_length: int | None = None) -> Tensor:
        return result[2].sum()

    return Routing(expert_ids, weights, loss if len(result) == 3 else None)
