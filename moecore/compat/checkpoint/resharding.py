"""Merging and splitting whole checkpoints: state dicts at any depth, beside whatever else a training loop saved."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moecore.compat.checkpoint.layers import CheckpointError, Layer, State, find_layers

Report = Callable[[str], None]


def has_layers(value: object) -> bool:
    return isinstance(value, Mapping) and (bool(find_layers(value)) or any(map(has_layers, value.values())))


def merge(files: Mapping[str, State], note: Report, mismatch: Report, path: str = "") -> State:
    """``files`` are the ranks' contents by name, in order. ``mismatch`` hears of what should be alike and is not."""
    if layers := find_layers(next(iter(files.values()))):
        return _merge_state(files, layers, mismatch, path)
    merged = {}
    for key in dict.fromkeys(key for content in files.values() for key in content):
        values = {name: content[key] for name, content in files.items() if key in content}
        value = next(iter(values.values()))
        if holder := next((name for name, theirs in values.items() if has_layers(theirs)), None):
            for name in files:
                if not has_layers(values.get(name)):
                    raise CheckpointError(f"{name} has no MoE layer under {path}{key}, as {holder} has")
            merged[key] = merge(
                {name: content[key] for name, content in files.items()}, note, mismatch, f"{path}{key}/"
            )
        elif _has_optimizer(value):
            note(_optimizer_note(f"{path}{key}"))
        elif all(_same(theirs, value) for theirs in values.values()):
            merged[key] = value
        else:
            note(f"Left out {path}{key}, which differs between the ranks.")
    return merged


def _merge_state(files: Mapping[str, State], layers: list[Layer], mismatch: Report, path: str) -> State:
    (first_name, first), *others = files.items()
    expert_keys = {key for key in first if any(layer.owns(key) for layer in layers)}
    for name, state in others:
        if odd := sorted(map(str, state.keys() ^ first.keys())):
            raise CheckpointError(f"{name} does not match {first_name}: only one of them has {path}{odd[0]}")
        for key, value in first.items():
            if (theirs := _kind(state[key])) != _kind(value):
                raise CheckpointError(f"{path}{key} is {theirs} in {name}, but {_kind(value)} in {first_name}")
    _check_values(files, expert_keys, mismatch, path)
    merged = [layer.merge([layer.tensors(state) for state in files.values()]) for layer in layers]
    return _with_experts(first, layers, merged)


def _check_values(files: Mapping[str, State], expert_keys: set[str], mismatch: Report, path: str) -> None:
    names, states = list(files), list(files.values())
    for key in (key for key in states[0] if key not in expert_keys):
        # Measured against the commonest value, so that a stale first file is the one named.
        alike: list[list[int]] = []
        for rank, state in enumerate(states):
            if (group := next((group for group in alike if _same(states[group[0]][key], state[key])), None)) is None:
                alike.append(group := [])
            group.append(rank)
        if len(alike) > 1:
            usual, *_, odd = sorted(alike, key=len, reverse=True)
            mismatch(
                f"{path}{key} in {names[odd[0]]} differs from {names[usual[0]]}, though it is no expert's. "
                "The files may be of different steps or runs"
            )
    for rank, state in enumerate(states):
        for earlier in range(rank):
            if all(_same(state[key], states[earlier][key]) for key in expert_keys):
                mismatch(f"{names[rank]} has the same experts as {names[earlier]}, and may be a copy of it")
                break


def split(content: State, ranks: int, note: Report, path: str = "") -> list[State]:
    if layers := find_layers(content):
        by_layer = [layer.split(layer.tensors(content), ranks) for layer in layers]
        return [_with_experts(content, layers, [parts[rank] for parts in by_layer]) for rank in range(ranks)]
    files: list[Any] = [{} for _ in range(ranks)]
    for key, value in content.items():
        if not has_layers(value) and _has_optimizer(value):
            note(_optimizer_note(f"{path}{key}"))
            continue
        parts = split(value, ranks, note, f"{path}{key}/") if has_layers(value) else [value] * ranks
        for file, part in zip(files, parts, strict=True):
            file[key] = part
    return files


def with_master(master: State, own: State, note: Report, path: str = "") -> State:
    """One rank's experts, put among the rest of the model, which a run saved once."""
    joined: Any = copy.copy(master)
    for key, value in own.items():
        if isinstance(value, Mapping) and isinstance(master.get(key), Mapping):
            value = with_master(master[key], value, note, f"{path}{key}/")
        elif key in master and not _same(master[key], value):
            note(f"Left out the master file's {path}{key}, which a rank's file has too, with another value.")
        joined[key] = value
    return joined


def master_and_experts(content: State) -> tuple[State, State]:
    """The reverse of `with_master`."""
    layers, master, own = find_layers(content), {}, {}
    for key, value in content.items():
        if has_layers(value):
            master[key], own[key] = master_and_experts(value)
        else:
            (own if any(layer.owns(key) for layer in layers) else master)[key] = value
    return master, own


def _with_experts(state: State, layers: Sequence[Layer], tensors: Sequence[dict[str, Tensor]]) -> State:
    """``state`` with other experts in the same place. It keeps its type, and the module versions that torch notes."""
    result: Any = copy.copy(state)
    result.clear()
    waiting = dict(zip(layers, tensors, strict=True))
    for key, value in state.items():
        if (owner := next((layer for layer in layers if layer.owns(key)), None)) is None:
            result[key] = value
        else:
            result.update({f"{owner.prefix}experts.{name}": part for name, part in waiting.pop(owner, {}).items()})
    return result


def _has_optimizer(value: object) -> bool:
    if isinstance(value, Mapping):
        return "param_groups" in value or any(map(_has_optimizer, value.values()))
    return isinstance(value, (list, tuple)) and any(map(_has_optimizer, value))


def _optimizer_note(where: str) -> str:
    return f"Left out {where}: an optimizer's state does not say which of its tensors are the experts'."


def _kind(value: object) -> str:
    return f"{list(value.shape)} of {value.dtype}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _same(one: Any, other: Any) -> bool:
    if _kind(one) != _kind(other):
        return False
    if isinstance(one, Tensor):
        # By their bytes, so that NaN equals NaN.
        return torch.equal(*(each.detach().flatten().contiguous().view(torch.uint8) for each in (one, other)))
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(_same(value, other[key]) for key, value in one.items())
    if isinstance(one, (list, tuple)):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, argparse.Namespace):
        return _same(vars(one), vars(other))
    equal = one == other
    return bool(equal.all() if hasattr(equal, "all") else equal)
