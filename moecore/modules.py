"""Doing a module's work without calling it: when that is allowed, and reading its parameters."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.modules import module as _torch_module


def parameter(module: nn.Module, name: str) -> Any:
    """``getattr``, which on a module takes a microsecond."""
    own = module._parameters
    return own[name] if name in own else getattr(module, name)


def trained_parameters(module: nn.Module) -> list[nn.Parameter]:
    """``parameters()`` takes ten microseconds, so a module with no children is read directly."""
    held = module.parameters() if module._modules else module._parameters.values()
    return [each for each in held if each is not None and each.requires_grad]


def runs_only_its_class(module: nn.Module) -> bool:
    """Whether a call would run the class's ``forward`` and nothing else. A hook expects its call too."""
    return "forward" not in module.__dict__ and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _torch_module._global_forward_hooks
        or _torch_module._global_forward_pre_hooks
        or _torch_module._global_backward_hooks
        or _torch_module._global_backward_pre_hooks
    )


def is_unaltered(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether this is exactly a ``kind``, on which no subclass, wrapper or hook has a say."""
    return type(module) is kind and runs_only_its_class(module)
