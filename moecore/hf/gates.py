"""Which function stands between an experts module's two projections, and whether the kernels can fuse it.

Neither the interface's flags nor the config say: a model may define any ``_apply_gate``, and a user may replace it or
``act_fn`` at any time. So only the code of transformers and torch is ever fused, a gate only once it has been seen to
agree with the fused formula, and its settings are read at every call. The rest is called as it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from moecore.activations import Activation, Function, activate
from moecore.torch_private import constant_when_compiled, runs_only_its_class


class GateFormula(NamedTuple):
    """A gate as a fused activation. ``limit`` and ``alpha`` name the attributes that hold them."""

    uses_act_fn: bool  # otherwise it is silu
    limit: str | None = None
    alpha: str | None = None
    up_offset: float = 0.0
    interleaved: bool = False


_FORMULAS = {
    "default": GateFormula(uses_act_fn=True),
    "DeepSeek-V4": GateFormula(uses_act_fn=True, limit="limit"),
    "GLM-5": GateFormula(uses_act_fn=False, limit="swiglu_limit"),
    "gpt-oss": GateFormula(uses_act_fn=False, limit="limit", alpha="alpha", up_offset=1.0, interleaved=True),
    "gpt-oss in halves": GateFormula(uses_act_fn=False, limit="limit", alpha="alpha", up_offset=1.0),
    "MiniMax-M3": GateFormula(uses_act_fn=False, limit="swiglu_limit", alpha="swiglu_alpha", up_offset=1.0),
}
_ACTIVATION_CLASSES: dict[str, Function] = {
    "torch.nn.modules.activation.GELU": "gelu",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.ReLUSquaredActivation": "relu2",
    "transformers.activations.SiLUActivation": "silu",
}
_GATED = {function: Activation(function, gated=True) for function in _ACTIVATION_CLASSES.values()}
_UNGATED = {function: Activation(function, gated=False) for function in _ACTIVATION_CLASSES.values()}


def activation_of(module: Any) -> tuple[Activation | Callable[[Tensor], Tensor], bool]:
    """The ``activation`` and ``interleaved`` arguments of ``moecore.experts``."""
    if not module.has_gate:
        act_fn = module.act_fn
        function = _function_of(act_fn)
        return act_fn if function is None else _UNGATED[function], False

    gate = module._apply_gate  # Read from the instance, so that torch.compile notices a replacement there.
    name = None if "_apply_gate" in module.__dict__ else _formula_of(type(module)._apply_gate)
    if name == "default" and not module.is_concatenated:
        raise ValueError(
            f"{type(module).__name__} declares gate and up interleaved (is_concatenated=False), but its _apply_gate "
            "takes them in halves. Give it an _apply_gate that matches its layout."
        )
    if name is not None:
        formula = _FORMULAS[name]
        function = _function_of(module.act_fn) if formula.uses_act_fn else "silu"
        fused = None if function is None else _fused(formula, function, module)
        if fused is not None:
            return fused, formula.interleaved
    return gate, False


def _fused(formula: GateFormula, function: Function, settings: Any) -> Activation | None:
    if formula.limit is None:
        return _GATED[function]
    limit = getattr(settings, formula.limit)
    alpha = 1.0 if formula.alpha is None else getattr(settings, formula.alpha)
    if not (isinstance(limit, (int, float)) and isinstance(alpha, (int, float)) and limit > 0):
        return None  # a tensor, which may be learned, or a value that stands for "off"
    return Activation(function, True, float(alpha), float(limit), formula.up_offset)


def _function_of(act_fn: Any) -> Function | None:
    if not isinstance(act_fn, torch.nn.Module):
        return "silu" if act_fn is F.silu else "relu" if act_fn is F.relu else "gelu" if act_fn is F.gelu else None
    function = _function_of_class(type(act_fn), type(act_fn).forward)
    if function is None or not isinstance(act_fn.forward, MethodType) or not runs_only_its_class(act_fn):
        return None
    if function == "gelu":
        exact = act_fn.approximate == "none" if type(act_fn) is torch.nn.GELU else act_fn.act is F.gelu
        return function if exact else None
    return function


_Decision = TypeVar("_Decision", bound=Callable[..., Any])


def _decided_once(decide: _Decision) -> _Decision:
    """A cache that torch.compile calls while it traces. It would trace through functools.cache."""
    answers: dict[tuple[Any, ...], Any] = {}

    @constant_when_compiled
    def answer(*arguments: Any) -> Any:
        if arguments not in answers:
            answers[arguments] = decide(*arguments)
        return answers[arguments]

    return answer  # type: ignore[return-value]


def _written_in(function: Any) -> str:
    """The module that holds its code. ``__module__`` would not do: functools.wraps copies it to a replacement."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def is_transformers_own(function: Any) -> bool:
    """Whether it is transformers' code, and depends on no enclosing function's variables."""
    return _written_in(function).startswith("transformers.") and not function.__closure__


@_decided_once
def _function_of_class(cls: type, forward: Any) -> Function | None:
    if _written_in(forward) != cls.__module__ or forward.__qualname__ != f"{cls.__qualname__}.forward":
        return None
    return _ACTIVATION_CLASSES.get(f"{cls.__module__}.{cls.__qualname__}")


@_decided_once
def _formula_of(gate: Any) -> str | None:
    if not is_transformers_own(gate):
        return None
    # A new thread is outside the caller's inference mode, autocast, checkpointing and tracing.
    with ThreadPoolExecutor(1) as thread:
        return next(
            (name for name, formula in _FORMULAS.items() if thread.submit(_agrees, gate, formula).result()), None
        )


class StandIn:
    """Stands in for the module. Code that looks for anything else fails, even through getattr with a default."""

    def __init__(self, values: dict[str, Any]) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> Any:
        raise LookupError(name)


def _agrees(gate: Callable[[Any, Tensor], Tensor], formula: GateFormula) -> bool:
    """In values and gradients, on every pair of inputs from 0.01 to 10,000 of either sign, with unusual settings."""
    magnitudes = torch.logspace(-2, 4, 32, dtype=torch.float32, device="cpu")
    values = torch.cat([-magnitudes, magnitudes])
    pairs = torch.cartesian_prod(values, values).view(-1, 4, 2)
    z = (pairs if formula.interleaved else pairs.mT).flatten(1).requires_grad_()
    trials: tuple[tuple[Function, float, float], ...] = ("gelu", 1.3, 0.6), ("relu2", 45.0, 1.9), ("silu", math.inf, 1)
    for function, limit, alpha in trials:
        named = {name: value for name, value in ((formula.limit, limit), (formula.alpha, alpha)) if name is not None}
        act_fn = partial(activate, activation=_UNGATED[function], interleaved=False)
        settings = StandIn({**named, "act_fn": act_fn} if formula.uses_act_fn else named)
        fused = _fused(formula, function if formula.uses_act_fn else "silu", settings)
        assert fused is not None
        expected = activate(z, fused, formula.interleaved)
        try:
            actual = gate(settings, z)
            torch.testing.assert_close(actual, expected)
            torch.testing.assert_close(torch.autograd.grad(actual.sum(), z), torch.autograd.grad(expected.sum(), z))
        except Exception:  # Whatever it needed or computed, it is not this formula.
            return False
    return True
