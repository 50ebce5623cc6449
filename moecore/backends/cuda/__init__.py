"""The CUDA back end: whether it can serve a call, and the call."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from moecore.activations import Activation, RowFunction, check_activated
from moecore.backends.cuda import ops
from moecore.backends.cuda.library import backend_info, why_no_library
from moecore.backends.cuda.replay import Replay
from moecore.backends.cuda.shapes import RouterResults, RouterSettings, Settings, router_results
from moecore.torch_private import constant_when_compiled
from moecore.weights import Projection, QuantizedWeights
from moecore.weights.quantized import layout_of

__all__ = [
    "Replay",
    "RouterResults",
    "RouterSettings",
    "backend_info",
    "experts",
    "experts_again",
    "route",
    "routed_experts",
    "takes_router",
    "why_not",
    "why_not_for",
]

MAX_EXPERTS = 4096
_FUNCTION_CODES = {"silu": 1, "gelu": 2, "relu": 3, "relu2": 4}
_IDENTITY = (0, False, False, 1.0, math.inf, 0.0)
_NO_ROUTER = RouterSettings()


def why_not(x: Tensor, first: Projection, second: Projection) -> str | None:
    """None where the kernels serve; otherwise the reason, which never quotes a token count."""
    if (reason := why_not_for(x, *second.matrix.shape)) is not None:
        return reason
    if first.matrix.shape[1] % 8:
        return f"the kernels need widths that are multiples of 8, and w_in has {first.matrix.shape[1]} rows an expert"
    for matrix in first.matrix, second.matrix:
        if isinstance(matrix, QuantizedWeights) and (reason := _why_not_packed(matrix.layout)) is not None:
            return reason
    return None


def why_not_for(x: Tensor, num_experts: int, hidden: int, intermediate: int) -> str | None:
    """The reasons that need no look at the weights."""
    if not x.is_cuda:
        return f"the kernels need tensors on a CUDA device, and x is on {x.device}"
    if x.dtype is not torch.bfloat16 and x.dtype is not torch.float16:
        return f"the kernels take bfloat16 or float16, and x is {x.dtype}. Convert the model, or use torch.autocast"
    if hidden % 8 or intermediate % 8 or not hidden or not intermediate:
        return f"the kernels need widths that are positive multiples of 8, and H={hidden}, I={intermediate}"
    if not 0 < num_experts <= MAX_EXPERTS:
        return f"the kernels take 1 to {MAX_EXPERTS} experts, and there are {num_experts}"
    return why_no_library(x.get_device())


@constant_when_compiled
def _why_not_packed(layout: str) -> str | None:
    return layout_of(layout).why_no_kernel


def experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    first: Projection,
    second: Projection,
    activation: Activation | RowFunction,
    interleaved: bool,
    fp8_activations: bool,
    max_filled: int,
    first_expert: int,
) -> Tensor:
    """``moecore.experts`` on validated arguments that `why_not` accepts."""
    operands = {"x": x, "expert_ids": expert_ids, "weights": weights}
    if isinstance(activation, Activation):
        settings = _add_projections(
            operands, first, second, activation, interleaved, fp8_activations, max_filled, first_expert
        )
        return ops.run(operands, settings, _NO_ROUTER)["y"]

    # Any other activation runs between two passes. It sees rows in expert order, with the empty slots' zeros last.
    operands["weights"] = weights.detach()
    of_first = _add_projection(operands, first, "_in")
    halfway = ops.run(operands, Settings(*_IDENTITY, False, *of_first, "", 1.0, max_filled, first_expert), _NO_ROUTER)
    activated = activation(halfway["z"])
    check_activated(activated, halfway["z"], second.matrix.shape)
    operands = {"z": activated.to(x.dtype), "plan": halfway["plan"], "weights": weights}
    of_second = _add_projection(operands, second, "_out")
    return ops.run(operands, Settings(*_IDENTITY, False, "", 1.0, *of_second, max_filled), _NO_ROUTER)["y"]


def experts_again(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    first: Projection,
    second: Projection,
    activation: Activation,
    interleaved: bool,
    fp8_activations: bool,
    max_filled: int,
    first_expert: int,
) -> Tensor | None:
    """`experts` on unchecked arguments with no adapters, if an earlier call's checks hold for them. Otherwise None."""
    operands = {"x": x, "expert_ids": expert_ids, "weights": weights}
    settings = _add_projections(
        operands, first, second, activation, interleaved, fp8_activations, max_filled, first_expert
    )
    results = ops.run_again(operands, settings, _NO_ROUTER)
    return None if results is None else results["y"]


def takes_router(num_experts: int, top_k: int, groups: int, shared_experts: int) -> bool:
    """A warp holds a token's scores, and one lane each of its slots and groups."""
    return num_experts <= 1024 and top_k <= 16 and top_k + shared_experts <= 32 and groups <= 32


def routed_experts(
    operands: dict[str, Tensor],
    router: RouterSettings,
    first: Projection,
    second: Projection,
    activation: Activation,
    interleaved: bool = False,
    fp8_activations: bool = False,
    replay: Replay | None = None,
) -> tuple[Tensor, RouterResults]:
    """The router, the experts and the shared experts in one pass, where `why_not` and `takes_router` accept them.

    ``operands`` holds ``x`` and then ``router_weight`` of x's type, or float32 ``logits``. It may hold ``router_bias``,
    a float32 ``selection_bias`` and a boolean ``mask``. Beside contiguous plain matrices with no bias or adapter it may
    hold n shared experts: ``shared_in`` [n * N, H], one expert after another, and ``shared_out`` [H, n * I].
    """
    settings = _add_projections(operands, first, second, activation, interleaved, fp8_activations)
    results = ops.run(operands, settings, router)
    if replay is not None:
        replay.learn(operands, settings, router)
    return results["y"], router_results({**operands, **results})


def route(operands: dict[str, Tensor], router: RouterSettings) -> tuple[Tensor, Tensor, RouterResults]:
    """The ids and weights from the router of `routed_experts` alone, for experts that need a call of their own."""
    if "logits" in operands:  # Then x only gives the device and the type, and no kernel would write its gradient.
        operands = {**operands, "x": operands["x"].detach()}
    results = ops.run(operands, Settings(*_IDENTITY, False, "", 1.0, "", 1.0), router)
    return results["expert_ids"], results["weights"], router_results({**operands, **results})


def _add_projections(
    operands: dict[str, Tensor],
    first: Projection,
    second: Projection,
    activation: Activation,
    interleaved: bool,
    fp8_activations: bool,
    max_filled: int = 0,
    first_expert: int = 0,
) -> Settings:
    return Settings(
        _FUNCTION_CODES[activation.function],
        activation.gated,
        interleaved,
        activation.alpha,
        activation.limit,
        activation.up_offset,
        fp8_activations,
        *_add_projection(operands, first, "_in"),
        *_add_projection(operands, second, "_out"),
        max_filled,
        first_expert,
    )


def _add_projection(operands: dict[str, Tensor], projection: Projection, side: str) -> tuple[str, float]:
    """Adds its tensors, and returns its layout and its adapter's scale."""
    matrix, bias, lora = projection
    layout = ""
    if isinstance(matrix, QuantizedWeights):
        operands["scales" + side], layout = matrix.scales, matrix.layout
        if matrix.extra is not None:
            operands["extra" + side] = matrix.extra
        matrix = matrix.codes
    operands["w" + side] = matrix
    if bias is not None:
        operands["b" + side] = bias
    if lora is None:
        return layout, 1.0
    operands["lora_a" + side], operands["lora_b" + side] = lora.a, lora.b
    return layout, lora.scale
