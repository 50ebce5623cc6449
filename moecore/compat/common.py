"""What the two adapters share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from moecore.activations import RowFunction

if TYPE_CHECKING:
    from moecore.compat.spread import Spread

_FUNCTIONS = ((F.relu, "relu"), (torch.relu, "relu"), (F.gelu, "gelu"), (F.silu, "silu"))


def fused_name(activation: RowFunction) -> str | None:
    """The kernels' name for a function or module that they fuse. Any other runs between the two GEMMs."""
    kind = type(activation)
    if kind is nn.GELU:
        return "gelu" if getattr(activation, "approximate", "none") == "none" else None
    if kind is nn.ReLU or kind is nn.SiLU:
        return "relu" if kind is nn.ReLU else "silu"
    for function, name in _FUNCTIONS:
        if activation is function:
            return name
    return None


def group_size(group: Any) -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


class Layer(nn.Module):
    """A layer whose ``experts`` may be each rank's own."""

    _spread: Spread | None = None

    def _spread_over(self, group: Any, local_experts: int, sharing: int = 1) -> None:
        from moecore.compat.spread import Spread  # It takes a second to import, which one process can do without.

        self._spread = Spread(group, local_experts, sharing)
        self._spread.declare(self)

    def __getstate__(self) -> dict[str, Any]:
        return without_graphs(self.__dict__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._spread is not None:
            self._spread.declare(self)


def check_shapes(checkpoint: Mapping[str, Any], expected: Mapping[str, torch.Size], advice: str) -> None:
    """Refuse before anything is copied. torch reports a missing key itself, and leaves that parameter as it is."""
    faults = [
        f"{key} is {list(checkpoint[key].shape)} in the checkpoint, but {list(shape)} in the layer"
        for key, shape in expected.items()
        if isinstance(checkpoint.get(key), Tensor) and checkpoint[key].shape != shape
    ]
    if faults:
        more = f" (and {len(faults) - 4} more)" if len(faults) > 4 else ""
        raise RuntimeError(f"The checkpoint does not fit: {'; '.join(faults[:4])}{more}. {advice}")


def without_graphs(state: dict[str, Any]) -> dict[str, Any]:
    """A module's ``__dict__`` for a copy or a pickle, which the graph of its last loss would stop."""
    return {
        name: value.detach() if isinstance(value, Tensor) else value
        for name, value in state.items()
        if name != "_compiled_call_impl"
    }


def absent_names(module: str, alternatives: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """A module's ``__getattr__`` that says what replaces each name that it lacks."""

    def refuse(name: str) -> NoReturn:
        if name in alternatives:
            # ``from module import name`` would drop an AttributeError's message.
            raise ImportError(f"{module} has no {name}; use {alternatives[name]}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return refuse
