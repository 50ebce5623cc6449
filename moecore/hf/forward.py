"""What transformers calls in place of an experts module's own forward pass.

Shape suffixes: T tokens, K slots for each token, S = T * K slots, H hidden size.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from moecore import packed
from moecore.activations import Activation
from moecore.functional import Backend, experts
from moecore.hf.blocks import Deferred
from moecore.hf.gates import activation_of
from moecore.precision import autocast_dtype
from moecore.weights import LoRA, Projection

NAME = "moecore"
FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def experts_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor | Deferred,
    top_k_weights: Any,
    *,
    backend: Backend,
    fp8_activations: bool = False,
    lora_in: LoRA | None = None,
    lora_out: LoRA | None = None,
) -> Tensor:
    """Everything is read from the module at every call, so offloading, FSDP and parametrizations may swap it."""
    first, second = matrix_names(module)
    w_in, w_out = _matrix(module, first), _matrix(module, second)
    b_in = b_out = None
    if module.has_bias:
        b_in, b_out = getattr(module, first + "_bias"), module.down_proj_bias
    activation, interleaved = activation_of(module)
    if fp8_activations:
        fp8_activations = _is_fp8(module, first) and _is_fp8(module, second)
    options: dict[str, Any] = {
        "interleaved": interleaved,
        "lora_in": lora_in,
        "lora_out": lora_out,
        "fp8_activations": fp8_activations or module.__dict__.get("fp8_activations", False),
    }
    tally, sharding = module.__dict__.get("tally"), module.__dict__.get("sharding")
    has_norm = module.__dict__.get("has_post_expert_norm", False)  # Older releases lack the flag.
    compute = experts if sharding is None else sharding.experts

    x, weights = hidden_states, top_k_weights
    like = w_in if isinstance(w_in, Tensor) else w_out if isinstance(w_out, Tensor) else b_in
    if like is not None and x.dtype != like.dtype and autocast_dtype(x) is None:
        x = x.to(like.dtype)  # as transformers' default does, for norms that are kept in float32
    if isinstance(top_k_index, Deferred):
        if backend != "torch" and isinstance(activation, Activation) and tally is sharding is None and not has_norm:
            projections = Projection(w_in, b_in, lora_in), Projection(w_out, b_out, lora_out)
            if (y := top_k_index.run(x, *projections, activation, interleaved, options["fp8_activations"])) is not None:
                return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)
        top_k_index, weights = top_k_index.resolve()
    if tally is not None:
        tally.add(top_k_index.masked_fill(top_k_index >= w_in.shape[0], -1))
    if weights.dtype != x.dtype and weights.dtype != torch.float32:
        weights = weights.float()

    if has_norm:
        # The norm comes between an expert and its weight, so every slot goes through as a token of its own.
        x_SH = x.unsqueeze(1).expand(-1, top_k_index.shape[1], -1).flatten(0, 1)
        ids_S1 = top_k_index.reshape(-1, 1)
        ones_S1 = torch.ones_like(ids_S1, dtype=x.dtype)
        y_SH = compute(x_SH, ids_S1, ones_S1, w_in, w_out, b_in, b_out, activation, backend, **options)
        y = _norm_and_sum(module, y_SH.to(hidden_states.dtype), top_k_index, weights, num_experts=w_in.shape[0])
    else:
        y = compute(x, top_k_index, weights, w_in, w_out, b_in, b_out, activation, backend, **options)
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)


def _matrix(module: Any, name: str) -> Any:
    """[E, N, C], as ``moecore.experts`` takes it."""
    if name in packed.layouts(module):
        return packed.matrix(module, name)
    weight = getattr(module, name)
    if not (type(weight) is nn.Parameter and weight.dtype in FLOAT_TYPES) and module.__dict__.get("sharding") is None:
        _check_plain(module, weight)
    return weight.mT if module.is_transposed else weight


def _is_fp8(module: nn.Module, name: str) -> bool:
    return name in packed.layouts(module) and packed.layouts(module)[name][0].startswith('["fp8"')


def _norm_and_sum(module: Any, y_SH: Tensor, ids_TK: Tensor, weights_TK: Tensor, num_experts: int) -> Tensor:
    filled_TK = (ids_TK >= 0) & (ids_TK < num_experts)
    # An empty slot's row is zero, which a norm may turn into NaN.
    y_SH = torch.where(filled_TK.reshape(-1, 1), y_SH, 1)
    y_SH = module._apply_post_expert_norm(y_SH, ids_TK.clamp(0, num_experts - 1).flatten())
    return (y_SH.unflatten(0, ids_TK.shape) * torch.where(filled_TK, weights_TK, 0).unsqueeze(2)).sum(1)


def _check_plain(module: nn.Module, weight: Any) -> None:
    """A quantised or sharded weight stands for other values than those in its memory."""
    is_tensor = isinstance(weight, Tensor)
    if not is_tensor or weight.dtype not in FLOAT_TYPES or hasattr(type(weight), "__tensor_flatten__"):
        found = f"{type(weight).__name__} of {weight.dtype}" if is_tensor else type(weight).__name__
        raise TypeError(
            f"moecore runs plain float weights and those that it packed itself, but {type(module).__name__} holds "
            f'a {found}. Give from_pretrained experts_implementation="moecore", or use moecore.quantize_experts.'
        )
