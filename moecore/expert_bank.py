"""The modules that compute: stacked experts, the user's own, and the shared one. None knows how tokens are routed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moecore import packed
from moecore.activations import Activation, RowFunction, activate, resolve
from moecore.arguments import check_backend
from moecore.backends.portable import sort_slots
from moecore.functional import Backend, experts
from moecore.initialization import SelfInitializing
from moecore.precision import accumulation_dtype
from moecore.weights import LoRA


class _FeedForward(SelfInitializing):
    """Two projections, with ``leading`` dimensions in front of each parameter."""

    def __init__(
        self,
        leading: tuple[int, ...],
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: str | Activation | RowFunction,
        gated: bool | None,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        resolved = resolve(activation)
        if isinstance(resolved, Activation):
            if gated not in (None, resolved.gated):
                raise ValueError(f"{gated=} contradicts {activation=}; it is meant for a callable activation")
            gated = resolved.gated
        self.activation = activation
        width = 2 * intermediate_size if gated else intermediate_size

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(*leading, *shape, device=device, dtype=dtype))

        self.w_in = parameter(width, hidden_size)
        self.w_out = parameter(hidden_size, intermediate_size)
        self.b_in = parameter(width) if bias else None
        self.b_out = parameter(hidden_size) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each expert starts as a pair of ``nn.Linear`` would."""
        for matrix, bias in (self.w_in, self.b_in), (self.w_out, self.b_out):
            bound = matrix.shape[-1] ** -0.5
            nn.init.uniform_(matrix, -bound, bound)
            if bias is not None:
                nn.init.uniform_(bias, -bound, bound)

    def extra_repr(self) -> str:
        hidden_size, intermediate_size = packed.matrix(self, "w_out").shape[-2:]
        return f"{hidden_size=}, {intermediate_size=}, activation={self.activation!r}, bias={self.b_in is not None}"


class Sharding(Protocol):
    """Experts that are spread over ranks, as ``moecore.parallel.shard_experts`` arranges them."""

    size: int  # the ranks that pass tokens to these experts or to a replica of them

    def experts(self, *arguments: Any, meanwhile: Callable[[], object] | None = None, **options: Any) -> Tensor:
        """:func:`moecore.experts` over all the ranks. ``meanwhile`` runs while the tokens travel."""
        ...

    def add_up(self, values: Tensor) -> Tensor:
        """Replace ``values`` with their sum over the ranks."""
        ...

    def reset_parameters(self, bank: ExpertBank) -> None: ...


class ExpertBank(_FeedForward):
    """``moecore.experts`` with its parameters."""

    sharding: Sharding | None = None
    fp8_activations = False  # Set by moecore.quantize_experts.

    def __init__(
        self, hidden_size: int, intermediate_size: int, num_experts: int, *, backend: Backend, **options: Any
    ) -> None:
        check_backend(backend)
        super().__init__((num_experts,), hidden_size, intermediate_size, **options)
        self.backend = backend

    def reset_parameters(self) -> None:
        """Quantised experts are frozen, and become zero until a state dict is loaded."""
        if packed.layouts(self):
            for parameter in self.parameters(recurse=False):
                nn.init.zeros_(parameter)
        elif self.sharding is None:
            super().reset_parameters()
        else:
            self.sharding.reset_parameters(self)

    def forward(
        self,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        meanwhile: Callable[[], object] | None = None,
        lora_in: LoRA | None = None,
        lora_out: LoRA | None = None,
    ) -> Tensor:
        w_in, w_out = packed.matrix(self, "w_in"), packed.matrix(self, "w_out")
        arguments = x, expert_ids, weights, w_in, w_out, self.b_in, self.b_out, self.activation, self.backend
        compute: Any = experts if self.sharding is None else partial(self.sharding.experts, meanwhile=meanwhile)
        return compute(*arguments, lora_in=lora_in, lora_out=lora_out, fp8_activations=self.fp8_activations)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        packed.refuse_packed_state(self, state_dict, prefix, "w_in")
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        format = f", format={packed.matrix(self, 'w_in').format!r}" if packed.layouts(self) else ""
        return f"num_experts={self.w_out.shape[0]}, {super().extra_repr()}, backend={self.backend!r}{format}"


class SharedExpert(_FeedForward):
    """The dense feed-forward that every token visits."""

    def __init__(self, hidden_size: int, intermediate_size: int, **options: Any) -> None:
        super().__init__((), hidden_size, intermediate_size, **options)

    def forward(self, x: Tensor) -> Tensor:
        z = F.linear(x, self.w_in, self.b_in)
        return F.linear(activate(z, resolve(self.activation), interleaved=False), self.w_out, self.b_out)


class ExpertList(nn.ModuleList):
    """The user's own experts, each [n, H] -> [n, H], called one after another as an :class:`ExpertBank` is."""

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        wide = accumulation_dtype(x.dtype)
        token_S, weight_S, bounds = sort_slots(expert_ids, weights.to(wide), len(self))
        sizes = [end - start for start, end in pairwise(bounds.tolist())]
        token_S, weight_S = token_S[: sum(sizes)], weight_S[: sum(sizes)]
        # An expert with no tokens is called too: DDP waits for every parameter's gradient.
        outputs = []
        for index, (expert, rows) in enumerate(zip(self, x.index_select(0, token_S).split(sizes), strict=True)):
            outputs.append(expert(rows))
            if outputs[-1].shape != rows.shape:
                raise ValueError(
                    f"expert {index} must keep the shape {list(rows.shape)}, not {list(outputs[-1].shape)}"
                )
        y_SH = torch.cat(outputs)
        return sum_by_token(y_SH * weight_S.unsqueeze(1), token_S, x.shape[0]).to(y_SH.dtype)


def has_experts_interface(module: object) -> bool:
    """Whether this holds a transformers model's experts. Their decorator leaves these attributes on every instance."""
    return all(name in getattr(module, "__dict__", ()) for name in ("config", "has_gate", "is_transposed"))


def sum_by_token(rows: Tensor, tokens: Tensor, num_tokens: int) -> Tensor:
    wide = rows.to(accumulation_dtype(rows.dtype))
    return wide.new_zeros((num_tokens, rows.shape[1])).index_add(0, tokens, wide).to(rows.dtype)
