"""How a module of experts holds quantised matrices in place of float ones.

The matrix ``name`` becomes the frozen integer parameters ``name``, ``name_scales`` and, in some formats,
``name_extra``. So they move, shard, offload and save as any parameter does, and no cast changes them. The state dict
also has ``name_layout``, the bytes of a JSON text that says how to read them.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moecore.torch_private import parameter
from moecore.weights import QuantizedWeights

SUFFIXES = ("", "_scales", "_extra")
LAYOUT = "_layout"
ORDER = 1  # The version of the order in weights/packing.py, which stored state dicts are in.
_LAYOUT_BYTES = 128  # One length for all, since torch.distributed.checkpoint loads in place.


def layouts(module: nn.Module) -> Mapping[str, tuple[str, int]]:
    """The layout and the number of columns of each quantised matrix of ``module``, by name."""
    return module.__dict__.get("packed_layouts", {})


def matrix(module: nn.Module, name: str) -> Any:
    """The module's matrix of that name: its :class:`QuantizedWeights`, or else the attribute as it is."""
    held = layouts(module)
    if name not in held:
        return parameter(module, name)
    own: Any = module._parameters
    if name not in own:
        raise TypeError(f"{name} is quantised, so a parametrization of it would change its codes and not its weights")
    if own[name].dtype is not torch.uint8:
        raise TypeError(f"{name} is quantised, but something has cast its codes to {own[name].dtype}")
    return QuantizedWeights(own[name], own[name + "_scales"], own.get(name + "_extra"), *held[name])


def hold(module: nn.Module, name: str, weights: QuantizedWeights) -> None:
    """Put ``weights`` in the place of the module's parameter ``name``."""
    if not layouts(module):
        module.register_state_dict_post_hook(_save_layouts)
        module.register_load_state_dict_pre_hook(_check_layouts)
    for suffix, tensor in zip(SUFFIXES, (weights.codes, weights.scales, weights.extra), strict=True):
        if tensor is not None:
            setattr(module, name + suffix, nn.Parameter(tensor, requires_grad=False))
    _note_layout(module, name, weights.layout, weights.columns)


def _note_layout(module: nn.Module, name: str, layout: str, columns: int) -> None:
    module.__dict__["packed_layouts"] = {**layouts(module), name: (layout, columns)}
    module.__dict__[name + LAYOUT] = layout  # torch's get_model_state_dict looks up every key as an attribute.


def read_layout(stored: Tensor) -> tuple[str, int]:
    order, layout = json.loads(bytes(stored.to("cpu", torch.uint8).tolist()))
    if order != ORDER:
        raise ValueError(f"these quantised experts are in order {order}, from a newer moecore; this one reads {ORDER}")
    return json.dumps(layout), layout[2]


def _save_layouts(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for name, (layout, _columns) in layouts(module).items():
        text = f"[{ORDER}, {layout}]".ljust(_LAYOUT_BYTES)
        state[prefix + name + LAYOUT] = torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def _check_layouts(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """torch would copy floats, or another format's codes, into tensors of the same shape without a word."""
    for name, (layout, _columns) in layouts(module).items():
        stored = state.pop(prefix + name + LAYOUT, None)
        if prefix + name not in state:
            continue
        ours = json.loads(layout)
        if stored is None:
            raise RuntimeError(
                f"{prefix}{name} is quantised as {ours[0]}, but the state dict's is not. Load it first, and then call "
                "moecore.quantize_experts"
            )
        found, columns = read_layout(stored)
        theirs = json.loads(found)
        if theirs[:3] != ours[:3] or any(
            getattr(state.get(prefix + name + suffix), "shape", None) != getattr(own, "shape", None)
            for suffix in SUFFIXES
            for own in [module._parameters.get(name + suffix)]
        ):
            raise RuntimeError(f"{prefix}{name} is quantised as {layout}, but the state dict's as {found}")
        _note_layout(module, name, found, columns)  # The scales' type may differ.


def refuse_packed_state(module: nn.Module, state: Mapping[str, Any], prefix: str, name: str) -> None:
    """For a module whose matrix ``name`` is still float."""
    if name not in layouts(module) and (stored := state.get(prefix + name + LAYOUT)) is not None:
        format = json.loads(read_layout(stored)[0])[0]
        raise RuntimeError(
            f"the state dict's {prefix}{name} is quantised. Call moecore.quantize_experts(model, {format!r}) before "
            "loading it; on the meta device that costs nothing"
        )
