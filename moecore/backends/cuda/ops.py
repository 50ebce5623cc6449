"""The passes as torch operators, for autograd, torch.compile and torch.export.

An operator takes its tensors as a list with a string of their names, and then the fields of its settings.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from moecore.backends.cuda import accumulation, passes, shapes
from moecore.backends.cuda.shapes import RouterSettings, Settings, Tensors
from moecore.torch_private import count_dispatch_modes, in_functorch_transform, jit_tracing_state

_library = torch.library.Library("moecore", "FRAGMENT")
_SETTINGS = ", ".join(
    f"{kind.__name__} {name}" for each in (Settings, RouterSettings) for name, kind in get_type_hints(each).items()
)
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_ROUTER_INPUTS = ("x", "logits", "router_weight", "router_bias")


def needs_dispatcher(tensors: Iterable[Tensor]) -> bool:
    """Whether a tracer, a mode, a transform or a tensor subclass has to see a call on these."""
    return (
        torch.compiler.is_compiling()
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
        or count_dispatch_modes() > 0
        or jit_tracing_state() is not None
        or in_functorch_transform()
    )


def run(operands: Tensors, settings: Settings, router: RouterSettings) -> Tensors:
    """The forward pass's outputs, with autograd."""
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands.values())
    keeps = trains or "w_in" not in operands or "w_out" not in operands
    if needs_dispatcher(operands.values()):
        outputs = experts(list(operands.values()), " ".join(operands.keys()), keeps, *settings, *router)
        # Not zip, which torch 2.6 compiles as if it were strict.
        return {name: outputs[index] for index, name in enumerate(_output_names(operands, router))}
    results = passes.forward(operands, settings, router, keeps)
    return _with_gradients(operands, results, settings, router) if trains else results


def run_again(operands: Tensors, settings: Settings, router: RouterSettings) -> Tensors | None:
    """`run` on unchecked operands, if it is eager and like an earlier call. Otherwise None."""
    tensors = operands.values()
    if needs_dispatcher(tensors):
        return None
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if (known := passes.known_forward(operands, settings, router, trains)) is None:
        return None
    results = passes.launch(known, operands)
    return _with_gradients(operands, results, settings, router) if trains and results else results


def _with_gradients(operands: Tensors, results: Tensors, settings: Settings, router: RouterSettings) -> Tensors:
    """Enters a pass in the autograd graph while the GPU is already working on it."""
    outputs = _Experts.apply(operands, results, (settings, router), *operands.values())
    return dict(zip(_output_names(operands, router), outputs, strict=True))


def _output_names(operands: Tensors, router: RouterSettings) -> list[str]:
    """The first of a pass's results. The rest are only kept for the backward pass."""
    if not router.top_k:
        return ["y"] if "w_out" in operands else ["z", "plan"]
    names = ["y"] if "w_out" in operands else ["expert_ids", "weights"]
    if router.counts:
        names.append("counts")
    if router.balance_loss or router.z_loss:
        names.append("loss")
    if router.shows_choices:
        names += ["chosen"] if "logits" in operands else ["logits", "chosen"]
    return names


def _unflatten(tensors: Sequence[Any], names: str, fields: Sequence[Any]) -> tuple[Any, Settings, RouterSettings]:
    count = len(Settings._fields)
    return dict(zip(names.split(), tensors, strict=True)), Settings(*fields[:count]), RouterSettings(*fields[count:])


def _forward(tensors: list[Tensor], names: str, keeps: bool, *fields: Any) -> list[Tensor]:
    return list(passes.forward(*_unflatten(tensors, names, fields), keeps).values())


def _new_results(tensors: list[Tensor], names: str, keeps: bool, *fields: Any) -> list[Tensor]:
    operands, settings, router = _unflatten(tensors, names, fields)
    return list(shapes.allocate(shapes.results_of(operands, settings, router, keeps), tensors[0]).values())


def _backward(tensors: list[Tensor], names: str, wanted: str, *fields: Any) -> list[Tensor]:
    named, settings, router = _unflatten(tensors, names, fields)
    return list(passes.backward(named, wanted.split(), settings, router, {}).values())


def _new_gradients(tensors: list[Tensor], names: str, wanted: str, *fields: Any) -> list[Tensor]:
    gradients = shapes.gradients_of(_unflatten(tensors, names, fields)[0], wanted.split())
    return list(shapes.allocate(gradients, tensors[0]).values())


def _flops(tensors: list[Tensor], names: str, wanted: bool | str, *fields: Any, **_: Any) -> int:
    """Each matrix has a product, and in the backward pass another for its own gradient."""
    named, settings, router = _unflatten(tensors, names, fields)
    sizes = shapes.sizes_of(named, settings, router)
    inner, routed = sizes.hidden * sizes.intermediate, sizes.tokens * sizes.top_k
    products = {"w_in": routed * inner * (1 + settings.gated), "w_out": routed * inner}
    for name, tensor in named.items():
        if name.startswith(("shared", "router_weight", "lora")):
            products[name] = tensor.shape[-2] * tensor.shape[-1] * (routed if tensor.dim() == 3 else sizes.tokens)
    counted = [name for name in products if name in named]
    if isinstance(wanted, str):
        only_for_x = () if "x" in wanted.split() else ("w_in", "shared_in", "lora_a_in", "router_weight")
        counted = [name for name in counted if name not in only_for_x] + wanted.split()
    return 2 * sum(products.get(name, 0) for name in counted)


def _define(name: str, option: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    schema = f"{name}(Tensor[] tensors, str names, {option}, {_SETTINGS}) -> Tensor[]"
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CUDA")
    torch.library.register_fake(f"moecore::{name}", fake, lib=_library)
    register_flop_formula(getattr(torch.ops.moecore, name), get_raw=True)(_flops)
    return getattr(torch.ops.moecore, name).default


experts = _define("experts", "bool keeps", _forward, _new_results)
experts_backward = _define("experts_backward", "str wanted", _backward, _new_gradients)


def _save(ctx: Any, operands: Tensors, results: Tensors, settings: Settings, router: RouterSettings) -> None:
    saved = {name: tensor for name, tensor in (operands | results).items() if name not in _NOT_SAVED}
    if "w_in" in operands and "w_out" not in operands:
        saved["z"] = results["plan"]  # It is not read, and the activation may change it in place.
    ctx.save_for_backward(*saved.values())
    ctx.set_materialize_grads(False)
    ctx.names = tuple(operands), tuple(results), tuple(saved)
    ctx.settings = settings, router


# The selection bias may be updated before the backward pass, which does not read it.
_NOT_SAVED = frozenset(("expert_ids", "selection_bias", "mask", "y", "loss"))


def _differentiate(
    ctx: Any, d_results: Sequence[Tensor | None], needed: Sequence[bool], nodes: Sequence[Any] = ()
) -> list[Tensor | None]:
    """``nodes`` are those that autograd gives each operand's gradient to, where it may be added in place."""
    operand_names, result_names, saved_names = ctx.names
    if "plan" not in saved_names and "weights" not in result_names:
        raise RuntimeError("this call to moecore was traced without gradients; trace or export it with them enabled")
    differentiable = ("z",) if result_names[0] == "z" else ("y", "weights", "logits", "loss")
    given = zip(result_names, d_results, strict=False)
    tensors = {"d_" + name: gradient for name, gradient in given if gradient is not None and name in differentiable}
    if not tensors:
        return [None] * len(operand_names)
    tensors.update(zip(saved_names, ctx.saved_tensors, strict=True))
    wanted = [name for name, is_needed in zip(operand_names, needed, strict=True) if is_needed]
    if "y" in result_names and "d_y" not in tensors:
        tensors["d_y"] = torch.zeros_like(tensors["x"])
        wanted = [name for name in wanted if name in _ROUTER_INPUTS]
    if "weights" in result_names and "d_weights" not in tensors:
        tensors["d_weights"] = torch.zeros_like(tensors["weights"])

    settings, router = ctx.settings
    gradients: dict[str, Tensor | None] = {}
    if torch.is_grad_enabled() or needs_dispatcher(tensors.values()):
        found = experts_backward(list(tensors.values()), " ".join(tensors), " ".join(wanted), *settings, *router)
        written = dict(zip(wanted, found, strict=True))
    else:
        by_name = {name: node for name, (node, _) in zip(operand_names, nodes, strict=False) if name in wanted}
        sums = accumulation.find_sums(by_name, shapes.like(tensors).dtype)
        written = passes.backward(tensors, wanted, settings, router, sums)
        gradients = {name: accumulation.after_adding(by_name[name].variable, total) for name, total in sums.items()}
    for name, gradient in written.items():
        gradients[name] = shapes.in_shape(name, gradient, tensors[name])
    return [gradients.get(name) for name in operand_names]


class _Experts(torch.autograd.Function):
    """The `experts` operator without the dispatcher, which would cost a small call as much as its kernels do."""

    @staticmethod
    def forward(
        ctx: Any, operands: Tensors, results: Tensors, options: tuple[Settings, RouterSettings], *_: Tensor
    ) -> tuple[Tensor, ...]:
        _save(ctx, operands, results, *options)
        return tuple([results[name] for name in _output_names(operands, options[1])])

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *_differentiate(ctx, d_outputs, ctx.needs_input_grad[3:], ctx.next_functions)


def _save_for_operator(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    operands, settings, router = _unflatten(inputs[0], inputs[1], inputs[3:])
    names = shapes.results_of(operands, settings, router, inputs[2])
    ctx.mark_non_differentiable(*output[len(_output_names(operands, router)) :])
    _save(ctx, operands, dict(zip(names, output, strict=True)), settings, router)
    ctx.needed = [tensor.requires_grad for tensor in operands.values()]


def _differentiate_operator(ctx: Any, d_results: list[Tensor | None]) -> tuple[Any, ...]:
    return _differentiate(ctx, d_results, ctx.needed), *[None] * (len(ctx.needs_input_grad) - 1)


def _refuse_second_order(ctx: Any, *_: Any) -> None:
    raise RuntimeError("moecore's kernels have no second derivative; backend='torch' has")


torch.library.register_autograd(experts, _differentiate_operator, setup_context=_save_for_operator, lib=_library)
torch.library.register_autograd(experts_backward, _refuse_second_order, lib=_library)
