"""Takes the quantised weights out of a checkpoint before transformers loads the rest, and puts them back on saving.

Experts stay packed. Other quantised layers, a few percent of such a model, are expanded, so that they run on any device
with no kernel of their own; their stored tensors wait on the CPU.
"""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import core_model_loading as loader

from moecore import packed
from moecore.expert_bank import has_experts_interface
from moecore.hf import stored
from moecore.hf.forward import matrix_names
from moecore.hf.stored import StoredWeight
from moecore.weights import QuantizedWeights, quantize
from moecore.weights.format import Block


@dataclass
class SourceTensors:
    """What saving needs to give the checkpoint's own tensors back."""

    blocks: Sequence[Block] = ()
    experts: dict[str, list[list[StoredWeight]]] = field(default_factory=dict)  # by parameter, as `stored.join` takes
    dense: list[StoredWeight] = field(default_factory=list)
    dtype: torch.dtype = torch.float32


class _Expanded:
    """Stands in for one of safetensors' slices, so that a weight is expanded only if the model has a place for it."""

    def __init__(self, weight: StoredWeight, state: Mapping[str, Any], sources: SourceTensors) -> None:
        self.weight, self.state, self.sources = weight, state, sources

    def get_dtype(self) -> str:
        return "F32"

    def get_shape(self) -> list[int]:
        raise NotImplementedError(_SPLIT)

    def __getitem__(self, index: Any) -> Tensor:
        self.sources.dense.append(self.weight)
        return _expand(self.weight, self.state, self.sources)[index]


def _expand(weight: StoredWeight, state: Mapping[str, Any], sources: SourceTensors) -> Tensor:
    parts = stored.read_parts(weight, state, sources.blocks, keeps_all=True)
    values = QuantizedWeights.from_parts(**parts).dequantize(sources.dtype)
    return values[0] if weight.kept[weight.keys["codes"]].dim() == 2 else values


_SPLIT = "transformers' tensor and expert parallelism cannot split moecore's quantised weights. Use a device_map"


class Reader:
    """One pass over a checkpoint. ``rest`` is what is left for transformers."""

    def __init__(
        self, model: Any, state: Mapping[str, Any], config: Any, sources: SourceTensors, to_nf4: Sequence[str]
    ) -> None:
        self.model, self.state, self.config, self.sources, self.to_nf4 = model, state, config, sources, to_nf4
        self.rest = dict(state)
        self.matrices = {
            f"{path}.{name}": (module, name)
            for path, module in model.named_modules()
            if has_experts_interface(module)
            for name in matrix_names(module)
            if name not in packed.layouts(module)
        }
        transforms = copy.deepcopy(config.weight_mapping or [])
        self._renamings = [each for each in transforms if isinstance(each, loader.WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, loader.WeightConverter)]
        self._names = dict.fromkeys(model.state_dict(), True)
        # For each matrix and each of its projections, the tensors that it is made of.
        self.quantized: dict[str, dict[int, list[StoredWeight]]] = defaultdict(lambda: defaultdict(list))
        self.floats: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        self.own: dict[str, str] = {}
        self._sort()

    def _sort(self) -> None:
        for key in [key.removesuffix(packed.LAYOUT) for key in self.state if key.endswith(packed.LAYOUT)]:
            if (target := self._place(key)[0]) in self.matrices:
                self.own[target] = key
                for suffix in (*packed.SUFFIXES, packed.LAYOUT):
                    self.rest.pop(key + suffix, None)
        for weight in sorted(stored.find_weights(self.rest), key=lambda each: loader.dot_natural_key(each.name)):
            for key in weight.keys.values():
                self.rest.pop(key, None)
            target, projection = self._place(weight.name)
            if target not in self.matrices:
                self.rest[weight.name] = _Expanded(weight, self.state, self.sources)
            elif projection is None:
                raise ValueError(f"transformers rearranges {weight.name}, which moecore cannot do to packed weights")
            else:
                self.quantized[target][projection].append(weight)
        for key in sorted(self.rest, key=loader.dot_natural_key):
            value = self.rest[key]
            if "expert" in key or self.to_nf4 or not stored.is_wide_float(value):
                target, projection = self._place(key)
                if target in self.matrices and not stored.is_wide_float(value):
                    raise ValueError(f"{key} is quantised, but the checkpoint has no scales for it that moecore knows")
                if target in self.to_nf4 and target in self.matrices and projection is not None:
                    self.floats[target][projection].append(key)
                    del self.rest[key]

    @property
    def found_any(self) -> bool:
        return bool(self.own or self.quantized or any(isinstance(each, _Expanded) for each in self.rest.values()))

    def _place(self, key: str) -> tuple[str, int | None]:
        """The parameter that ``key`` goes into, and as which projection: None unless it is only stacked."""
        prefix = self.model.base_model_prefix
        target, pattern = loader.rename_source_key(key, self._renamings, self._converters, prefix, self._names)
        if target not in self._names and key in self._names:
            return key, 0
        if pattern is None:
            return self._place_linear(target) or (target, 0)
        converter = next(each for each in self._converters if pattern in each.source_patterns)
        simple = len(converter.target_patterns) == 1 and all(
            type(step) in (loader.MergeModulelist, loader.Concatenate) or getattr(step, "check_dims", False)
            for step in converter.operations
        )
        return target, converter.source_patterns.index(pattern) if simple else None

    def _place_linear(self, key: str) -> tuple[str, int] | None:
        """llm-compressor gives each expert linear layers, also in a model whose own checkpoints have stacks."""
        match = re.fullmatch(r"(.+)\.\d+\.(gate|up|down)_proj\.weight", key)
        if match is None or f"{match[1]}.down_proj" not in self.matrices:
            return None
        module, _ = self.matrices[f"{match[1]}.down_proj"]
        if module.has_bias or not module.is_concatenated:
            return None
        name = matrix_names(module)[match[2] == "down"]
        return f"{match[1]}.{name}", int(match[2] == "up" and module.has_gate)

    def load_experts(self, missing: set[str]) -> set[str]:
        """Pack one matrix at a time, on its own device. Returns the names of those that were loaded."""
        loaded = set()
        for target, (module, name) in self.matrices.items():
            given = target in self.own or target in self.quantized or target in self.floats
            empty = getattr(module, name)
            if not given and target in missing and self.found_any:
                raise ValueError(f"this quantised checkpoint has no tensors that transformers' names lead to {target}")
            if not given and (target not in self.to_nf4 or empty.is_meta):
                continue
            device = loader.get_device(self.config.device_map or {"": "cpu"}, target)
            if hasattr(empty, "device_mesh") or device == "disk":
                raise NotImplementedError(
                    _SPLIT if device != "disk" else f"{target} is quantised, and cannot go to disk"
                )
            shape = empty.mT.shape if module.is_transposed else empty.shape
            try:
                weights = self._pack(target, module, shape, device) if given else self._quantize(empty, module, shape)
            except (ValueError, TypeError) as error:
                raise ValueError(f"moecore cannot load {target}: {error}") from error
            if weights.shape != shape:
                raise ValueError(
                    f"the checkpoint gives {target} as {list(weights.shape)}, but it must be {list(shape)}"
                )
            packed.hold(module, name, weights)
            for suffix in packed.SUFFIXES:
                if (parameter := getattr(module, name + suffix, None)) is not None:
                    parameter._is_hf_initialized = True
            loaded.add(target)
        return loaded

    def _pack(self, target: str, module: Any, shape: torch.Size, device: Any) -> QuantizedWeights:
        if (key := self.own.get(target)) is not None:
            codes, scales, extra = (self.state.get(key + suffix) for suffix in packed.SUFFIXES)
            held = (
                stored.read(codes).unflatten(1, (shape[1], -1)),
                stored.read(scales),
                None if extra is None else stored.read(extra),
            )
            layout = packed.read_layout(stored.read(self.state[key + packed.LAYOUT]))
            return QuantizedWeights(*held, *layout).map(lambda tensor: tensor.to(device, copy=True))
        if target not in self.quantized:
            rows = [[stored.read(self.state[key]) for key in row] for _, row in sorted(self.floats[target].items())]
            stack = torch.cat([row[0] if row[0].dim() == 3 else torch.stack(row) for row in rows], 1)
            return self._quantize(stack.to(device), module, shape)
        grid = self.sources.experts[target] = [row for _, row in sorted(self.quantized[target].items())]
        if len({len(row) for row in grid}) > 1:
            raise ValueError(f"its projections have {' and '.join(str(len(row)) for row in grid)} quantised experts")
        if len(grid) == len(grid[0]) == 1 and grid[0][0].keys["codes"] == grid[0][0].name:
            whole = stored.read(self.state[grid[0][0].name])
            grid[0][0].transposed = whole.dtype == torch.float8_e4m3fn and _is_transposed(whole, module, shape)
        parts = [[stored.read_parts(weight, self.state, self.sources.blocks) for weight in row] for row in grid]
        return stored.join(parts, device)

    @staticmethod
    def _quantize(stack: Tensor, module: Any, shape: torch.Size) -> QuantizedWeights:
        return quantize(stack.mT if _is_transposed(stack, module, shape) else stack, "nf4")


def _is_transposed(stack: Tensor, module: Any, shape: torch.Size) -> bool:
    return module.is_transposed if shape[1] == shape[2] else stack.shape[1:] == (shape[2], shape[1])


def state_to_save(model: nn.Module, sources: SourceTensors) -> dict[str, Tensor]:
    """The model's tensors under the names, and in the forms, that its files are to have."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    state = model.state_dict()
    experts: dict[str, Tensor] = {}
    if offloaded := next((key for key, tensor in state.items() if tensor.is_meta), None):
        raise NotImplementedError(f"{offloaded} is offloaded, and a quantised model must be whole to be saved")
    for path, module in model.named_modules():
        for name in packed.layouts(module):
            key = f"{path}.{name}"
            own = {key + end: state.pop(key + end) for end in (*packed.SUFFIXES, packed.LAYOUT) if key + end in state}
            if key in sources.experts:
                experts |= stored.split(packed.matrix(module, name), sources.experts[key])
            else:  # Flat, so that a loader without moecore cannot take the codes for weights.
                experts |= own | {key: own[key].flatten(1)}
    state = loader.revert_weight_conversion(model, remove_tied_weights_from_state_dict(state, model))

    prefix = f"{model.base_model_prefix}."
    for weight in sources.dense:
        names = weight.name, prefix + weight.name, weight.name.removeprefix(prefix)
        present = next((state.pop(name) for name in names if name in state), None)
        if present is None or not torch.equal(present.cpu(), _expand(weight, weight.kept, sources).to(present.dtype)):
            raise ValueError(
                f"{weight.name} came from a quantised checkpoint and has changed since, so it cannot be saved in that "
                "format. Save what you trained as an adapter, without merging it"
            )
        state |= weight.kept
    return state | experts
