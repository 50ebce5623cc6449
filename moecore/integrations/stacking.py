"""What the adapters share for frameworks that keep a module for each expert."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn


def stacked(pairs: Sequence[tuple[Any, Any]]) -> list[Any]:
    """``w_in``, ``w_out``, ``b_in`` and ``b_out`` as copies of each expert's two linear layers."""
    parts = (
        [getattr(linear, name) for linear in linears]
        for name in ("weight", "bias")
        for linears in zip(*pairs, strict=True)
    )
    return [None if tensors[0] is None else torch.stack(tensors) for tensors in parts]


def replace_forwards(model: nn.Module, forwards: Mapping[type, Callable[[Any], Callable[..., Any]]]) -> None:
    """For each module of a type in ``forwards``: check it with that function, which returns its new forward pass."""
    found = [(module, forwards[type(module)](module)) for module in model.modules() if type(module) in forwards]
    if not found:
        raise ValueError(f"this {type(model).__name__} holds no {' or '.join(kind.__name__ for kind in forwards)}")
    for module, forward in found:
        module.forward = partial(forward, module)
