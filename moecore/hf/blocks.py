"""Lets transformers' MoE blocks leave their routing to the kernels.

The block's own ``forward`` runs, but its router only works out the logits. It returns a `Deferred` in place of the ids
and the weights, and the experts then route in their own call. That is for blocks whose code does nothing with the two
but hand them to the experts.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moecore.activations import Activation
from moecore.arguments import check_lora, check_matrices
from moecore.backends import cuda
from moecore.expert_bank import has_experts_interface
from moecore.hf import routers
from moecore.hf.gates import is_transformers_own
from moecore.precision import autocast_dtype, autocast_to
from moecore.torch_private import forward_hooks, has_other_than_forward_hooks, runs_only_its_class
from moecore.weights import Projection


class Deferred(NamedTuple):
    """A router's call that has gone no further than its logits."""

    router: Any
    form: routers.Form
    x: Tensor
    logits: Tensor

    def resolve(self) -> tuple[Tensor, Tensor]:
        """The ids and weights from the router's own code, for experts that do not run on the kernels."""
        result = self.router.forward(self.x)
        return result[self.form.places[2]], result[self.form.places[1]]

    def run(
        self, x: Tensor, first: Projection, second: Projection, activation: Activation, interleaved: bool, fp8: bool
    ) -> Tensor | None:
        """Route and compute in one call, or give None, and leave the reason to ``moecore.experts``."""
        if (dtype := autocast_dtype(x)) is not None:
            x = autocast_to(x, dtype)
            first, second = (
                p if p.bias is None else p._replace(bias=autocast_to(p.bias, dtype)) for p in (first, second)
            )
        for part in (*first[:2], *second[:2]):
            castable = not isinstance(part, Tensor) or part.dtype is x.dtype or (dtype and part.dtype is torch.float32)
            if part is not None and not (castable and part.device == x.device):
                return None
        settings, bias = routers.settings_of(self.router, self.form)
        count = second.matrix.shape[0]
        eligible = count // settings.groups * settings.top_groups if settings.groups else count
        if (
            self.logits.shape != (x.shape[0], count)
            or self.logits.device != x.device
            or not 0 < settings.top_k <= eligible
            or count % (settings.groups or 1)
            or not cuda.takes_router(count, settings.top_k, settings.groups, 0)
            or cuda.why_not(x, first, second) is not None
        ):
            return None
        check_matrices(x.shape[1], first.matrix, second.matrix, first.bias, second.bias, activation, interleaved)
        for name, projection in ("lora_in", first), ("lora_out", second):
            if projection.lora is not None:
                check_lora(name, projection.lora, projection.matrix)
        operands = {"x": x, "logits": self.logits.float()}
        if bias is not None:
            operands["selection_bias"] = bias.to(x.device)
        return cuda.routed_experts(operands, settings, first, second, activation, interleaved, fp8)[0]


class _Block:
    """The ``self`` of a block's ``forward``: the block, with another router."""

    def __init__(self, block: nn.Module, name: str, router: Callable[[Tensor], tuple[Any, ...]]) -> None:
        self.__dict__.update({"_block": block, name: router})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)


def offer_fused_routing(model: nn.Module, implementation: str) -> None:
    """Wrap the ``forward`` of each class of block in ``model`` that allows it. Every call checks its own block."""
    for kind in {type(block) for block in model.modules() if "experts" in block._modules}:
        if is_transformers_own(kind.forward) and (use := _use_of_router(kind.forward)) is not None:
            kind.forward = _deferring(kind.forward, *use, implementation)  # type: ignore[method-assign]


def _use_of_router(forward: Any) -> tuple[str, tuple[int, int]] | None:
    """The router's attribute, and the places of the weights and ids in its result, if only the experts get those."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(forward)))))
    except OSError:
        return None
    names = [node.id for node in nodes if isinstance(node, ast.Name)]
    own = [node for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"]
    if len(own) != names.count("self") or not all(isinstance(node.ctx, ast.Load) for node in own):
        return None  # It needs the real block.
    calls = [node for node in nodes if isinstance(node, ast.Call) and node.func in own and not node.keywords]
    to_experts = [call.args for call in calls if ast.unparse(call.func) == "self.experts"]
    if len(to_experts) != 1 or len(to_experts[0]) != 3:
        return None
    ids, weights = map(ast.unparse, to_experts[0][1:])
    for node in nodes:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple) and node.value in calls:
            call: Any = node.value
            results = list(map(ast.unparse, node.targets[0].elts))
            used_once = [each.attr for each in own].count(call.func.attr) == 1 and len(call.args) == 1
            if used_once and len(results) == 3 and all(n in results and names.count(n) == 2 for n in (ids, weights)):
                return (call.func.attr, (results.index(weights), results.index(ids)))
    return None


def _deferring(forward: Any, name: str, places: tuple[int, int], implementation: str) -> Any:
    @wraps(forward)
    def deferring(block: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not (args and _is_on_a_gpu(args[0])):
            return forward(block, *args, **kwargs)
        router = block._modules.get(name)
        fits = router is not None and _takes_deferred(block.experts, implementation)
        form = routers.form_of(type(router).forward) if fits else None
        if form is None or form.places[1:] != places or not _only_logits_are_watched(router, form):
            return forward(block, *args, **kwargs)

        def route(x: Tensor) -> tuple[Any, ...]:
            deferred = Deferred(router, form, x, routers.logits_of(router, form, x))
            result: list[Any] = [deferred] * 3
            result[form.places[0]] = deferred.logits
            for hook in forward_hooks(router):
                hook(router, (x,), tuple(result))
            return tuple(result)

        return forward(_Block(block, name, route), *args, **kwargs)

    return deferring


def _is_on_a_gpu(x: object) -> bool:
    return type(x) is Tensor and x.is_cuda


def _takes_deferred(experts: Any, implementation: str) -> bool:
    """Whether a call of ``experts`` reaches moecore, through PEFT's wrappers at most, with nothing else to see it."""
    while type(experts).__name__ == "ParamWrapper" and runs_only_its_class(experts):
        experts = experts.base_layer
    return (
        has_experts_interface(experts)
        and experts.config._experts_implementation == implementation
        and type(experts).forward.__globals__["__name__"] == "transformers.integrations.moe"
        and runs_only_its_class(experts)
    )


def _only_logits_are_watched(router: Any, form: routers.Form) -> bool:
    """transformers records ``router_logits`` with a hook, which is called with them as ever."""
    if type(router.weight) is not nn.Parameter:
        return False
    if not forward_hooks(router):
        return runs_only_its_class(router)
    others = "forward" in vars(router) or has_other_than_forward_hooks(router)
    return not others and all(_recorded_place(hook) == form.places[0] for hook in forward_hooks(router))


def _recorded_place(hook: Any) -> int | None:
    if getattr(hook, "__globals__", {}).get("__name__") != "transformers.utils.output_capturing":
        return None
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    return cells["index"].cell_contents if "index" in cells else None
