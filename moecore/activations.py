"""The activations that the kernels fuse, and what each one means in plain torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

Function = Literal["silu", "gelu", "relu", "relu2"]
_FUNCTIONS = get_args(Function)


@dataclass(frozen=True)
class Activation:
    """``function(z)``, or when gated ``function(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)``.

    ``alpha`` turns silu into ``z * sigmoid(alpha * z)``; the other functions ignore it.
    """

    function: Function
    gated: bool
    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        if self.function not in _FUNCTIONS:
            raise ValueError(f"function must be one of {', '.join(_FUNCTIONS)}, but is {self.function!r}")
        if not self.limit > 0:
            raise ValueError(f"limit must be positive, but is {self.limit}")
        if not self.gated and (self.limit != math.inf or self.up_offset != 0):
            raise ValueError(f"limit={self.limit} and up_offset={self.up_offset} need gated=True")


ACTIVATIONS = {
    "swiglu": Activation("silu", gated=True),
    "geglu": Activation("gelu", gated=True),
    "relu": Activation("relu", gated=False),
    "gelu": Activation("gelu", gated=False),
    "silu": Activation("silu", gated=False),
    "relu2": Activation("relu2", gated=False),
}


# The user's own activation: the first projection's rows [S, N] -> [S, I].
RowFunction = Callable[[Tensor], Tensor]


def resolve(activation: str | Activation | RowFunction) -> Activation | RowFunction:
    if isinstance(activation, str):
        if activation in ACTIVATIONS:
            return ACTIVATIONS[activation]
    elif isinstance(activation, Activation) or (callable(activation) and not isinstance(activation, type)):
        return activation
    raise ValueError(
        f"activation must be one of {', '.join(ACTIVATIONS)}, a moecore.Activation or a function of a tensor, "
        f"not {activation!r}"
    )


def activate(z: Tensor, activation: Activation | RowFunction, interleaved: bool) -> Tensor:
    """[..., 2I] -> [..., I] for a gated activation, else [..., I] -> [..., I]."""
    if not isinstance(activation, Activation):
        return activation(z)
    if not activation.gated:
        return _apply_function(z, activation)
    gate, up = z.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else z.chunk(2, dim=-1)
    if activation.limit != math.inf:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    if activation.up_offset != 0:
        up = up + activation.up_offset
    return _apply_function(gate, activation) * up


def check_activated(activated: Tensor, z: Tensor, w_out_shape: torch.Size) -> None:
    if activated.shape != (z.shape[0], w_out_shape[2]):
        raise ValueError(
            f"the activation turned {list(z.shape)} into {list(activated.shape)}, "
            f"but w_out {list(w_out_shape)} needs {w_out_shape[2]} columns"
        )


def _apply_function(z: Tensor, activation: Activation) -> Tensor:
    if activation.function == "silu":
        return F.silu(z) if activation.alpha == 1 else z * torch.sigmoid(activation.alpha * z)
    if activation.function == "gelu":
        return F.gelu(z)
    return F.relu(z) if activation.function == "relu" else F.relu(z).square()
