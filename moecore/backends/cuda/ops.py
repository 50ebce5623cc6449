"""The passes as torch operators, for autograd, torch.compile and torch.export."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moecore.backends.cuda import passes

_library = torch.library.Library("moecore", "FRAGMENT")
_FUSED = "int function, bool gated, bool interleaved, float alpha, float limit, float up_offset"
_INPUTS = "Tensor x, Tensor weights, Tensor? w_in, Tensor? w_out, Tensor? b_in, Tensor? b_out"
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_watched(first: Tensor, second: Tensor) -> bool:
    """Whether a tracer, a mode or a tensor subclass has to see a call on these."""
    return (
        torch.compiler.is_compiling()
        or type(first) not in _PLAIN_TYPES
        or type(second) not in _PLAIN_TYPES
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._get_tracing_state() is not None
    )


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CUDA")
    torch.library.register_fake(f"moecore::{name}", fake, lib=_library)
    return getattr(torch.ops.moecore, name).default


def _experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    *options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    fused, keeps = options[:-1], options[-1]
    z, plan = passes.new_kept(x, expert_ids, w_in, keeps)
    kept = (z, plan) if keeps else (None, None)
    return passes.infer(x, expert_ids, weights, w_in, w_out, b_in, b_out, fused, kept), z, plan


def _backward(dy: Tensor, z: Tensor | None, plan: Tensor, *rest: Any) -> list[Tensor]:
    """The wanted gradients of the whole layer or, without one of the matrices, of the other's half."""
    inputs, wanted, fused = rest[:6], rest[6], rest[7:]
    if z is not None:
        results = passes.backward(dy, z, plan, inputs, wanted, fused)
    elif inputs[2] is not None:
        results = passes.project_in_backward(dy, plan, inputs, wanted)
    else:
        results = passes.project_out_backward(dy, plan, inputs, wanted)
    return [result for result in results if result is not None]


experts = _define(
    "experts",
    "(Tensor x, Tensor expert_ids, Tensor weights, Tensor w_in, Tensor w_out, Tensor? b_in, Tensor? b_out, "
    f"{_FUSED}, bool keeps) -> (Tensor, Tensor, Tensor)",
    _experts,
    lambda x, expert_ids, weights, w_in, *rest: (x.new_empty(x.shape), *passes.new_kept(x, expert_ids, w_in, rest[-1])),
)
project_in = _define(
    "project_in",
    "(Tensor x, Tensor expert_ids, Tensor weights, Tensor w_in, Tensor? b_in) -> (Tensor, Tensor)",
    passes.project_in,
    lambda x, expert_ids, weights, w_in, b_in: passes.new_kept(x, expert_ids, w_in, keeps=True),
)
project_out = _define(
    "project_out",
    "(Tensor activations, Tensor plan, Tensor weights, Tensor w_out, Tensor? b_out) -> Tensor",
    passes.project_out,
    lambda activations, plan, weights, w_out, b_out: activations.new_empty(weights.shape[0], w_out.shape[1]),
)
experts_backward = _define(
    "experts_backward",
    f"(Tensor dy, Tensor? z, Tensor plan, {_INPUTS}, bool[] wanted, {_FUSED}) -> Tensor[]",
    _backward,
    lambda dy, z, plan, *rest: [result for result in passes.new_gradients(rest[:6], rest[6]) if result is not None],
)


def _save(
    ctx: Any, z: Tensor | None, plan: Tensor, inputs: Sequence[Any], places: Sequence[int | None], fused: Sequence[Any]
) -> None:
    """`places` says which of the op's arguments are x, the routing weights, w_in, w_out, b_in and b_out."""
    ctx.save_for_backward(z, plan, *(None if place is None else inputs[place] for place in places))
    ctx.set_materialize_grads(False)
    ctx.places, ctx.fused, ctx.argument_count = places, fused, len(inputs)


def _save_for_experts(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _, z, plan = output
    ctx.mark_non_differentiable(z)
    _save(ctx, z, plan, inputs, (0, 2, 3, 4, 5, 6), inputs[7:-1])
    ctx.kept = inputs[-1]


def _save_for_project_in(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _save(ctx, None, output[1], inputs, (0, 2, 3, None, 4, None), passes.IDENTITY)


def _save_for_project_out(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    _save(ctx, None, inputs[1], inputs, (0, 2, None, 3, None, 4), passes.IDENTITY)


def _differentiate(ctx: Any, dy: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    if not getattr(ctx, "kept", True):
        raise RuntimeError("this call to moecore was traced without gradients; trace or export it with them enabled")
    by_argument: list[Tensor | None] = [None] * ctx.argument_count
    if dy is not None:
        z, plan, *inputs = ctx.saved_tensors
        wanted = [place is not None and ctx.needs_input_grad[place] for place in ctx.places]
        run = experts_backward if torch.is_grad_enabled() or is_watched(dy, plan) else _backward
        results = iter(run(dy, z, plan, *inputs, wanted, *ctx.fused))
        for place, tensor, want in zip(ctx.places, inputs, wanted, strict=True):
            if want:
                by_argument[place] = next(results).to(tensor.dtype)
    return tuple(by_argument)


class UnwatchedExperts(torch.autograd.Function):
    """The `experts` operator without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        output = _experts(*arguments)
        _save_for_experts(ctx, arguments, output)
        return output

    backward = staticmethod(_differentiate)


def _refuse_second_order(ctx: Any, *_: Any) -> None:
    raise RuntimeError("moecore's kernels have no second derivative; backend='torch' has")


torch.library.register_autograd(experts, _differentiate, setup_context=_save_for_experts, lib=_library)
torch.library.register_autograd(project_in, _differentiate, setup_context=_save_for_project_in, lib=_library)
torch.library.register_autograd(project_out, _differentiate, setup_context=_save_for_project_out, lib=_library)
torch.library.register_autograd(experts_backward, _refuse_second_order, lib=_library)
