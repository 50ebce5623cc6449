"""Tutel's experts. Their parameters have Tutel's names, layouts, order and random initial values."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moecore.activations import RowFunction
from moecore.compat.common import fused_name, unwrap_lambda
from moecore.functional import experts
from moecore.initialization import SelfInitializing


class BuiltInExperts(SelfInitializing):
    sharded_count: int

    def forward(
        self,
        x: Tensor,
        ctx: Any,
        weights: Tensor | None = None,
        whole: Callable[[], dict[str, Tensor]] | None = None,
        max_filled: int = 0,
    ) -> Tensor:
        """The layer passes tokens, their ids as ``ctx``, and ``weights``. Tutel's ``(padded batch, layer)`` serves too.

        ``whole`` gives the parameters of an expert that several processes share.
        """
        if weights is not None:
            return self._compute(self if whole is None else SimpleNamespace(**whole()), x, ctx, weights, max_filled)
        shared = partial(ctx._expert_group.gather, self) if self.sharded_count > 1 else None
        expert_ids = torch.arange(x.shape[0], device=x.device).repeat_interleave(x.shape[1]).unsqueeze(1)
        ones = torch.ones_like(expert_ids, dtype=x.dtype)
        return BuiltInExperts.forward(self, x.flatten(0, 1), expert_ids, ones, shared).unflatten(0, x.shape[:2])

    def _compute(self, parameters: Any, x: Tensor, expert_ids: Tensor, weights: Tensor, max_filled: int) -> Tensor:
        raise NotImplementedError


class FusedExpertsNetwork(BuiltInExperts):
    """``ffn``."""

    def __init__(
        self,
        model_dim: int,
        hidden_size_per_expert: int,
        num_experts_per_device: int,
        sharded_count: int,
        activation_fn: RowFunction | None = None,
        activation_fn_with_self: Callable[[Tensor, nn.Module], Tensor] | None = None,
        output_dim: int | None = None,
        has_fc1_bias: bool = True,
        has_fc2_bias: bool = True,
    ) -> None:
        super().__init__()
        if activation_fn_with_self is not None:
            if activation_fn is not None:
                raise ValueError("give activation_fn or activation_fn_with_self, not both")
            activation_fn = partial(_with_module, activation_fn_with_self, self)
        self.activation_fn = F.relu if activation_fn is None else unwrap_lambda(activation_fn)
        self.model_dim, self.output_dim = model_dim, output_dim or model_dim
        if hidden_size_per_expert % sharded_count:
            raise ValueError(f"{sharded_count} processes cannot share {hidden_size_per_expert=} evenly")
        self.hidden_size, self.hidden_size_per_expert = hidden_size_per_expert // sharded_count, hidden_size_per_expert
        self.local_experts, self.sharded_count = num_experts_per_device, sharded_count

        def stacked(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts_per_device, *shape))

        self.batched_fc1_w = stacked(self.hidden_size, model_dim)
        self.batched_fc2_w = stacked(self.hidden_size, self.output_dim)
        self.batched_fc1_bias = stacked(self.hidden_size) if has_fc1_bias else None
        self.batched_fc2_bias = stacked(-(-self.output_dim // sharded_count)) if has_fc2_bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        matrices = (self.batched_fc1_w, self.model_dim), (self.batched_fc2_w, self.hidden_size)
        for expert in range(self.local_experts):
            for matrix, fan_in in matrices:
                if not getattr(matrix, "_is_hf_initialized", False):  # transformers has loaded it.
                    bound = 1 / math.sqrt(fan_in)
                    drawn = torch.rand(matrix.shape[1:], dtype=torch.float32, device=matrix.device)
                    matrix.detach()[expert] = drawn * (2 * bound) - bound
        for bias in self.batched_fc1_bias, self.batched_fc2_bias:
            if bias is not None:
                nn.init.zeros_(bias)

    def join(self, name: str, slices: Tensor) -> Tensor:
        """One expert's whole parameter, from the stacked slices of the processes that share it."""
        whole = slices.transpose(0, 1).flatten(1, 2)
        return whole[:, : self.output_dim] if name == "batched_fc2_bias" else whole

    def _compute(self, parameters: Any, x: Tensor, expert_ids: Tensor, weights: Tensor, max_filled: int) -> Tensor:
        w_in, w_out = parameters.batched_fc1_w, parameters.batched_fc2_w
        b_in, b_out = getattr(parameters, "batched_fc1_bias", None), getattr(parameters, "batched_fc2_bias", None)
        # moecore.experts keeps a token's width, so the narrower side is padded with zeros.
        growth = self.output_dim - self.model_dim
        if growth > 0:
            x, w_in = F.pad(x, (0, growth)), F.pad(w_in, (0, growth))
        elif growth < 0:
            w_out, b_out = F.pad(w_out, (0, -growth)), None if b_out is None else F.pad(b_out, (0, -growth))
        activation = fused_name(self.activation_fn) or self.activation_fn
        y = experts(x, expert_ids, weights, w_in, w_out.mT, b_in, b_out, activation, max_filled=max_filled)
        return y[:, : self.output_dim].contiguous() if growth < 0 else y


class LlamaFFNNetwork(BuiltInExperts):
    """``llama_ffn``: flat parameters for the gate, up and down projections."""

    def __init__(
        self,
        model_dim: int,
        hidden_size_per_expert: int,
        num_experts_per_device: int,
        sharded_count: int,
        activation_fn: RowFunction = F.silu,
    ) -> None:
        super().__init__()
        self.activation_fn, self.sharded_count = unwrap_lambda(activation_fn), sharded_count
        self.sizes = num_experts_per_device, model_dim, hidden_size_per_expert
        length = -(-math.prod(self.sizes) // sharded_count)
        self.W_fc1, self.W_fc2, self.W_fc3 = (nn.Parameter(torch.empty(length)) for _ in range(3))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for matrix in self.W_fc1, self.W_fc2, self.W_fc3:
            nn.init.normal_(matrix, std=0.01)

    def join(self, name: str, slices: Tensor) -> Tensor:
        return slices.flatten()[: math.prod(self.sizes)]

    def _compute(self, parameters: Any, x: Tensor, expert_ids: Tensor, weights: Tensor, max_filled: int) -> Tensor:
        num_experts, hidden, intermediate = self.sizes
        w_in = torch.cat((parameters.W_fc1.view(self.sizes), parameters.W_fc2.view(self.sizes)), dim=2).mT
        w_out = parameters.W_fc3.view(num_experts, intermediate, hidden).mT
        fused = {"silu": "swiglu", "gelu": "geglu"}.get(fused_name(self.activation_fn) or "")
        return experts(x, expert_ids, weights, w_in, w_out, activation=fused or self._gate, max_filled=max_filled)

    def _gate(self, z: Tensor) -> Tensor:
        gate, up = z.chunk(2, dim=1)
        return self.activation_fn(gate.clone()) * up  # The activation may work in place.


def _with_module(function: Callable[[Tensor, nn.Module], Tensor], module: nn.Module, z: Tensor) -> Tensor:
    return function(z, module)


EXPERTS = {"ffn": FusedExpertsNetwork, "llama_ffn": LlamaFFNNetwork}
