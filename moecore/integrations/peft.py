"""Makes PEFT's ``target_parameters`` hand its two factors to moecore's experts, instead of forming the merged stack.

PEFT has no interface for that, so methods of its ``ParamWrapper`` are wrapped, when the first one is put around
experts. Around any other module they do what they did. PEFT is never imported here.
"""

from __future__ import annotations

import warnings
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from moecore import packed
from moecore.expert_bank import ExpertBank, has_experts_interface
from moecore.hf.forward import NAME, matrix_names
from moecore.torch_private import constant_when_compiled
from moecore.weights import LoRA

_warned: set[str] = set()


def adapt_when_used() -> None:
    """Look out for wrappers, so that it does not matter which of PEFT and moecore is imported first."""
    nn.modules.module.register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "base_layer" and (isinstance(child, ExpertBank) or has_experts_interface(child)):
        kind = type(parent)
        if kind.__name__ == "ParamWrapper" and kind.__module__.startswith("peft.") and "_for_moecore" not in vars(kind):
            _adapt(kind)


def _adapt(kind: Any) -> None:
    kind._for_moecore = True
    stock_forward, stock_param, stock_merge, stock_delta = (
        kind.forward,
        kind.get_param,
        kind.merge,
        kind.get_delta_weight,
    )

    @wraps(stock_forward)
    def forward(wrapper: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        base = wrapper.get_base_layer()
        keyword = _keyword(base, wrapper.parameter_name)
        adapters = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
        if keyword is None or not adapters or wrapper.disable_adapters or wrapper.merged or "adapter_names" in kwargs:
            return stock_forward(wrapper, x, *args, **kwargs)
        if (reason := _why_slow(wrapper, base)) is not None:
            if wrapper.parameter_name in packed.layouts(base):
                raise NotImplementedError(f"moecore cannot apply this adapter to quantised experts: {reason}")
            _warn_once(reason)
            return stock_forward(wrapper, x, *args, **kwargs)
        return wrapper.base_layer(x, *args, **kwargs, **{keyword: _lora(wrapper, base, adapters)})

    @wraps(stock_param)
    def get_param(wrapper: Any) -> Tensor:
        """PEFT reads the shape, type and device of this, so quantised experts get a stand-in that takes no memory."""
        base = wrapper.get_base_layer()
        if wrapper.parameter_name not in packed.layouts(base):
            return stock_param(wrapper)
        weights = packed.matrix(base, wrapper.parameter_name)
        stand_in = torch.zeros((), dtype=torch.float32, device=weights.device).expand(weights.shape)
        return stand_in.mT if getattr(base, "is_transposed", False) else stand_in

    @wraps(stock_merge)
    def merge(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        if wrapper.parameter_name in packed.layouts(wrapper.get_base_layer()):
            raise NotImplementedError(
                "an adapter cannot be merged into quantised experts, which would round it away. Keep it beside them, "
                "or merge it into the unquantised model and then call moecore.quantize_experts"
            )
        stock_merge(wrapper, *args, **kwargs)

    @wraps(stock_delta)
    def get_delta_weight(wrapper: Any, *args: Any, **kwargs: Any) -> Tensor:
        delta, weight = stock_delta(wrapper, *args, **kwargs), wrapper.get_param()
        if getattr(wrapper.get_base_layer(), "sharding", None) is None or not hasattr(weight, "device_mesh"):
            return delta
        whole = delta if hasattr(delta, "device_mesh") else weight.from_local(delta, weight.device_mesh)
        return whole.redistribute(weight.device_mesh, weight.placements)

    kind.forward, kind.get_param, kind.merge, kind.get_delta_weight = forward, get_param, merge, get_delta_weight


def _keyword(base: Any, parameter_name: str) -> str | None:
    """The argument of ``moecore.experts`` for an adapter on this parameter, if moecore runs the module."""
    if isinstance(base, ExpertBank):
        names = "w_in", "w_out"
    elif has_experts_interface(base) and base.config._experts_implementation == NAME:
        names = matrix_names(base)
    else:
        return None
    return "lora_in" if parameter_name == names[0] else "lora_out" if parameter_name == names[1] else None


def _why_slow(wrapper: Any, base: Any) -> str | None:
    # transformers' decorator wraps the forward pass that it hands to moecore.
    if not (type(base).forward is ExpertBank.forward or hasattr(type(base).forward, "__wrapped__")):
        return (
            f"{type(base).__name__.removeprefix('Parametrized')} has a forward pass of its own, which takes no factors"
        )
    if getattr(base, "sharding", None) is None and hasattr(base._parameters.get(wrapper.parameter_name), "device_mesh"):
        return "transformers has split the experts over ranks"
    return None


def _lora(wrapper: Any, base: Any, adapters: list[str]) -> LoRA:
    """Views of PEFT's parameters. Several active adapters become one, whose rank is the sum of theirs."""
    count, each = wrapper.num_experts, []
    for name in adapters:
        a = wrapper.lora_A[name].weight.unflatten(0, (count, -1))
        b = wrapper.lora_B[name].weight.unflatten(1, (-1, count)).permute(2, 0, 1)  # The expert runs fastest in B.
        if getattr(base, "is_transposed", False) == getattr(wrapper, "_did_swap_in_out_features", False):
            a, b = b.mT, a.mT  # Before 0.19, PEFT took every stack for [E, in, out].
        each.append(LoRA(a, b, float(wrapper.scaling[name])))
    if len(each) == 1:
        return each[0]
    return LoRA(torch.cat([lora.a for lora in each], 1), torch.cat([lora.b * lora.scale for lora in each], 2))


@constant_when_compiled
def _warn_once(reason: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        message = f"PEFT forms the experts' merged weights at every call, which is slow: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
