"""The MoE layers in a state dict, and how each library divides their experts among ranks."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

State = Mapping[Any, Any]
_FLAT = ("W_fc1", "W_fc2", "W_fc3")
_TUTEL = re.compile(r"(|.*\.)(?:_num_global_experts|experts\.(?:batched_fc1_w|W_fc1))")
_FASTMOE = re.compile(r"(|.*\.)(?:experts\.(?:\d+\.)?htoh4\.weight|gate\.(?:gate\.weight|w_gate))")


class CheckpointError(Exception):
    """Something that the user can put right."""


class Layer:
    """``merge`` and ``split`` take and give the experts' tensors, by their names after ``experts.``."""

    gate_axes: Mapping[str, int] = {}  # The gates' tensors, and which axis has one entry for each expert.
    activation = ""  # The start of the names of what all experts share.

    def __init__(self, prefix: str, state: State) -> None:
        self.prefix, self.name, self.state = prefix, prefix.rstrip(".") or "the layer", state

    def owns(self, key: object) -> bool:
        start = f"{self.prefix}experts."
        return isinstance(key, str) and key.startswith(start) and not key.startswith(start + self.activation)

    def tensors(self, state: State) -> dict[str, Tensor]:
        return {key.removeprefix(f"{self.prefix}experts."): value for key, value in state.items() if self.owns(key)}

    def total(self) -> int | None:
        """The experts on all ranks together, where the file tells."""
        for name, axis in self.gate_axes.items():
            if (gate := self.state.get(self.prefix + name)) is not None:
                return int(gate.shape[axis])
        return None

    def merge(self, parts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        raise NotImplementedError

    def split(self, whole: dict[str, Tensor], ranks: int) -> list[dict[str, Tensor]]:
        raise NotImplementedError

    def _require_all(self, held: int, ranks: int, sharing: int = 1) -> None:
        total = self.total()
        if total is not None and held * ranks != total * sharing:
            holders = "this file has" if ranks == 1 else f"each of the {ranks} files has"
            too_few = held * ranks < total * sharing
            advice = "Merge the files of all the ranks that made it" if too_few else "Fewer ranks made it"
            raise CheckpointError(f"{self.name} has {total} experts, but {holders} {held}. {advice}")


class TutelLayer(Layer):
    """Ranks hold runs of experts or, with fewer experts than ranks, consecutive ranks hold slices of one."""

    gate_axes = {"gates.0.wg.weight": 0, "gates.0.sim_matrix": 1}  # noqa: RUF012
    activation = "activation_fn."

    def total(self) -> int | None:
        stated = self.state.get(f"{self.prefix}_num_global_experts")
        return super().total() if stated is None else int(stated)

    def _sharing(self, total: int, ranks: int) -> int:
        if total % ranks and ranks % total:
            raise CheckpointError(f"{self.name} has {total} experts, which Tutel cannot divide among {ranks} ranks")
        return max(ranks // total, 1)

    def _stacked(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.dim() == 0:
            raise CheckpointError(f"{self.prefix}experts.{name} has no dimension for the experts")
        return tensor

    def merge(self, parts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        total, whole = self.total(), {}
        sharing = 1 if total is None else self._sharing(total, len(parts))
        for name, first in parts[0].items():
            joined = torch.cat([self._stacked(name, part[name]) for part in parts])
            if name in _FLAT:
                whole[name] = joined if sharing == 1 else self._without_padding(joined.view(len(parts) // sharing, -1))
                continue
            self._require_all(len(first), len(parts), sharing)
            if sharing > 1:
                joined = _as_current(name, joined).unflatten(0, (-1, sharing)).flatten(1, 2)
                if name == "batched_fc2_bias":
                    joined = joined[:, : parts[0]["batched_fc2_w"].shape[2]].clone()
            whole[name] = joined
        return whole

    def _without_padding(self, by_expert: Tensor) -> Tensor:
        """A flat matrix is padded to a multiple of its ranks, and is a multiple of the model's width."""
        gates = (self.state.get(f"{self.prefix}gates.0.{name}.weight") for name in ("wg", "cosine_projector"))
        width = next((gate.shape[1] for gate in gates if gate is not None), 1)
        return by_expert[:, : by_expert.shape[1] // width * width].flatten().clone()

    def split(self, whole: dict[str, Tensor], ranks: int) -> list[dict[str, Tensor]]:
        pieces = {}
        for name, tensor in whole.items():
            total = self.total()
            if name not in _FLAT:
                self._require_all(len(self._stacked(name, tensor)), 1)
                total = len(tensor)
            elif total is None or len(tensor) % total:
                raise CheckpointError(f"{self.name} does not tell how many experts {name} holds, or holds only some")
            if (sharing := self._sharing(total, ranks)) > 1:
                tensor = tensor.view(total, -1) if name in _FLAT else _as_current(name, tensor)
                if name in (*_FLAT, "batched_fc2_bias"):
                    tensor = F.pad(tensor, (0, -tensor.shape[1] % sharing))
                if tensor.dim() < 2 or tensor.shape[1] % sharing:
                    shape = list(tensor.shape)
                    raise CheckpointError(f"{sharing} ranks cannot share {self.prefix}experts.{name}, {shape}, evenly")
                tensor = tensor.flatten() if name in _FLAT else tensor.unflatten(1, (sharing, -1)).flatten(0, 1)
            pieces[name] = tensor.chunk(ranks)
        return [{name: chunks[rank] for name, chunks in pieces.items()} for rank in range(ranks)]


def _as_current(name: str, tensor: Tensor) -> Tensor:
    """Older files have biases [E, 1, n]."""
    return tensor.flatten(1) if name.endswith("_bias") else tensor


class FastMoELayer(Layer):
    """Ranks hold runs of experts, stacked in one tensor or numbered from zero on each rank."""

    gate_axes = {"gate.gate.weight": 0, "gate.w_gate": 1}  # noqa: RUF012
    activation = "activation."

    def _by_expert(self, tensors: dict[str, Tensor]) -> list[dict[str, Tensor]] | None:
        """None for the stacked layout."""
        numbered: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            number, _, name = key.partition(".")
            if not number.isdecimal():
                return None
            numbered.setdefault(int(number), {})[name] = tensor
        if absent := sorted(set(range(max(numbered))) - numbered.keys()):
            raise CheckpointError(f"{self.name} lacks expert {absent[0]}")
        return [numbered[number] for number in range(len(numbered))]

    def _count(self, tensors: dict[str, Tensor]) -> int:
        if (experts := self._by_expert(tensors)) is not None:
            return len(experts)
        counts = {tensor.shape[:1] for tensor in tensors.values()}
        if len(counts) > 1 or counts == {()}:
            raise CheckpointError(f"the tensors of {self.prefix}experts do not all have the experts as first dimension")
        return counts.pop()[0]

    def merge(self, parts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        self._require_all(self._count(parts[0]), len(parts))
        if self._by_expert(parts[0]) is None:
            return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return _numbered([expert for part in parts for expert in self._by_expert(part) or ()])

    def split(self, whole: dict[str, Tensor], ranks: int) -> list[dict[str, Tensor]]:
        total = self._count(whole)
        self._require_all(total, 1)
        if total % ranks:
            raise CheckpointError(f"{self.name} has {total} experts, which FastMoE cannot divide among {ranks} ranks")
        runs = [slice(start, start + total // ranks) for start in range(0, total, total // ranks)]
        if (experts := self._by_expert(whole)) is not None:
            return [_numbered(experts[run]) for run in runs]
        return [{name: tensor[run] for name, tensor in whole.items()} for run in runs]


def _numbered(experts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{number}.{name}": tensor for number, expert in enumerate(experts) for name, tensor in expert.items()}


def find_layers(state: State) -> list[Layer]:
    layers: dict[str, Layer] = {}
    for key in state:
        for pattern, kind in (_TUTEL, TutelLayer), (_FASTMOE, FastMoELayer):
            if isinstance(key, str) and (match := pattern.fullmatch(key)):
                layers.setdefault(match[1], kind(match[1], state))
    return [layer for layer in layers.values() if any(map(layer.owns, state))]
