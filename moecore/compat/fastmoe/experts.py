"""FastMoE's experts, stacked for the kernels, and the two layouts of their checkpoints.

``fused`` (FastMoE 1.0.0) has ``htoh4.weight`` [E, I, H]. ``per_expert`` (since then) has ``0.htoh4.weight``
[1, I, H] and so on, and repeats the activation's own parameters for each expert.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn

from moecore.activations import RowFunction
from moecore.compat.common import check_shapes, fused_name, unwrap_lambda
from moecore.compat.fastmoe.layers import _fmoe_general_global_forward
from moecore.compat.fastmoe.linear import FMoELinear
from moecore.compat.fastmoe.views import OneExpertsLinear, with_own_storage
from moecore.functional import experts
from moecore.sorted import sorted_experts
from moecore.torch_private import is_unaltered

Layout = Literal["per_expert", "fused"]
ADVICE = (
    "Check num_expert, d_model and d_hidden. One rank's file of a run with several holds only that rank's experts; "
    "`python -m moecore.checkpoint` merges and splits such files."
)


class _Expert(nn.Module):
    """Two projections of ``num_expert`` experts, for rows that are in the order of their experts."""

    def __init__(
        self, num_expert: int, d_model: int, d_hidden: int, activation: RowFunction, rank: int = 0, *, draw: bool = True
    ) -> None:
        super().__init__()
        self.htoh4 = FMoELinear(num_expert, d_model, d_hidden, rank=rank, draw=draw)
        self.h4toh = FMoELinear(num_expert, d_hidden, d_model, rank=rank, draw=draw)
        self.activation = activation

    def _matrices_and_biases(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None] | None:
        """None where a projection has to be called."""
        first, second = self.htoh4, self.h4toh
        if is_unaltered(first, FMoELinear) and is_unaltered(second, FMoELinear):
            return first.weight, second.weight, first.bias, second.bias
        return None

    def forward(self, inp: Tensor, fwd_expert_count: Tensor) -> Tensor:
        if (parameters := self._matrices_and_biases()) is None:
            return self.h4toh(self.activation(self.htoh4(inp, fwd_expert_count)), fwd_expert_count)
        # The activation is not fused, so that a half type is rounded where FastMoE rounds it.
        return sorted_experts(inp.type_as(parameters[0]), fwd_expert_count, *parameters, self.activation)


class _OneExpert(_Expert):
    def __init__(self, experts: Experts, index: int) -> None:
        nn.Module.__init__(self)
        self.htoh4, self.h4toh = OneExpertsLinear(experts.htoh4, index), OneExpertsLinear(experts.h4toh, index)
        self.activation = experts.activation

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(self, name) and name in ("htoh4", "h4toh", "activation"):
            raise AttributeError(f"moecore's experts are stacked and share one {name}: set layer.experts.{name}")
        super().__setattr__(name, value)


class Experts(_Expert):
    """All of a layer's experts. ``experts[e]`` stands for the module that FastMoE has for each."""

    def __init__(self, num_expert: int, d_model: int, d_hidden: int, activation: RowFunction, layout: Layout) -> None:
        if layout not in ("per_expert", "fused"):
            raise ValueError(f"checkpoint_layout must be per_expert or fused, not {layout!r}")
        super().__init__(num_expert, d_model, d_hidden, unwrap_lambda(activation), draw=False)
        self.num_expert, self.layout = num_expert, layout
        self.register_state_dict_post_hook(_save_in_layout)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Expert by expert, so that a seed gives the values that it gives in FastMoE."""
        for expert in self:
            expert.htoh4.reset_parameters()
            expert.h4toh.reset_parameters()

    def __len__(self) -> int:
        return self.num_expert

    def __getitem__(self, index: int) -> _Expert:
        return _OneExpert(self, range(self.num_expert)[index])

    def __iter__(self) -> Iterator[_Expert]:
        return (self[index] for index in range(self.num_expert))

    def __getattr__(self, name: str) -> Any:
        """Lets a state dict's key be followed to its tensor."""
        return self[int(name)] if name.isdecimal() and int(name) < self.num_expert else super().__getattr__(name)

    def forward(self, x: Tensor, routing: Tensor, weights: Tensor | None = None, max_filled: int = 0) -> Tensor:  # type: ignore[override]
        """Tokens with their ids as ``routing`` and their ``weights``, or else sorted rows with their counts."""
        if weights is None:
            return super().forward(x, routing)
        if (parameters := self._matrices_and_biases()) is not None:
            activation = fused_name(self.activation) or self.activation
            return experts(x, routing, weights, *parameters, activation, max_filled=max_filled)
        own = routing.masked_fill((routing < 0) | (routing >= self.num_expert), -1).long()
        y_SH = _fmoe_general_global_forward(x, own, super().forward, self.num_expert, 1)
        return (y_SH.unflatten(0, own.shape) * weights.unsqueeze(2)).sum(1).to(x.dtype)

    def _own_state(self) -> dict[str, Tensor]:
        return {
            key: value
            for name, child in self.named_children()
            for key, value in child.state_dict(prefix=f"{name}.").items()
        }

    def stack_checkpoint(self, checkpoint: dict[str, Any], prefix: str) -> None:
        """Check either layout against this module, and leave it fused."""
        own = self._own_state()
        pattern = re.compile(re.escape(prefix) + r"(\d+)\.")
        numbers = {int(match[1]) for key in checkpoint if (match := pattern.match(key))}
        if numbers:
            for name, value in own.items():
                self._stack(checkpoint, prefix, name, value, max(numbers) + 1)
        check_shapes(checkpoint, {prefix + name: value.shape for name, value in own.items()}, ADVICE)

    def _stack(self, checkpoint: dict[str, Any], prefix: str, name: str, own: Tensor, count: int) -> None:
        keys = [f"{prefix}{expert}.{name}" for expert in range(self.num_expert)]
        if count != self.num_expert:
            raise RuntimeError(
                f"The checkpoint does not fit: {prefix}*.{name} is {[count, *own.shape[1:]]} over its {count} experts, "
                f"but {list(own.shape)} in the layer. {ADVICE}"
            )
        missing = [key for key in keys if key not in checkpoint]
        if len(missing) == len(keys):
            return
        shape = own[:1].shape if _is_stacked(name) else own.shape
        if missing:
            raise RuntimeError(f"The checkpoint lacks {missing[0]}, {list(shape)}, but has it for other experts")
        check_shapes(checkpoint, dict.fromkeys(keys, shape), ADVICE)
        parts = [checkpoint.pop(key) for key in keys]
        if not _is_stacked(name) and not all(torch.equal(part, parts[0]) for part in parts):
            raise RuntimeError(f"{prefix}*.{name} differs between the checkpoint's experts, which share one activation")
        checkpoint[prefix + name] = torch.cat(parts) if _is_stacked(name) else parts[0]


def _is_stacked(name: str) -> bool:
    return not name.startswith("activation.")


def _save_in_layout(module: Experts, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    if module.layout == "per_expert":
        fused = {name: state.pop(prefix + name) for name in module._own_state()}
        for expert in range(module.num_expert):
            for name, value in fused.items():
                # safetensors refuses tensors that overlap, so each expert but the first gets a copy of what all share.
                shared = value.clone() if expert and not _is_stacked(name) else value
                part = with_own_storage(value[expert : expert + 1]) if _is_stacked(name) else shared
                state[f"{prefix}{expert}.{name}"] = part
