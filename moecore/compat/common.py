"""What the two adapters share."""

from __future__ import annotations

import dis
import re
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moecore.activations import RowFunction
from moecore.torch_private import COMPILED_CALL, is_unaltered

if TYPE_CHECKING:
    from moecore.compat.expert_group import ExpertGroup

_FUNCTIONS = ((F.relu, "relu"), (torch.relu, "relu"), (F.gelu, "gelu"), (F.silu, "silu"))
_MODULES = ((nn.ReLU, "relu"), (nn.GELU, "gelu"), (nn.SiLU, "silu"))
_ONLY_CALLS_A_GLOBAL = re.compile(
    r"(RESUME )?LOAD_GLOBAL (LOAD_ATTR |LOAD_METHOD |PUSH_NULL )*LOAD_FAST(_BORROW)? (PRECALL )?CALL\w* RETURN_VALUE"
)


def fused_name(activation: RowFunction) -> str | None:
    """The kernels' name for a function or module that they fuse. Any other runs between the two GEMMs."""
    if isinstance(activation, nn.Module):
        exact = getattr(activation, "approximate", "none") == "none"
        for kind, name in _MODULES:
            if exact and is_unaltered(activation, kind):
                return name
    for function, name in _FUNCTIONS:
        if activation is function:
            return name
    return None


def unwrap_lambda(activation: RowFunction) -> RowFunction:
    """``F.relu`` for ``lambda x: F.relu(x)``, as Tutel's manual writes it, and so for each function that is fused."""
    if not isinstance(activation, FunctionType) or activation.__code__.co_argcount != 1:
        return activation
    steps = " ".join(step.opname for step in dis.get_instructions(activation))
    if not _ONLY_CALLS_A_GLOBAL.fullmatch(steps):
        return activation
    first, *rest = (step.argval for step in dis.get_instructions(activation) if step.opcode in dis.hasname)
    called: Any = activation.__globals__.get(first)
    for name in rest:
        called = getattr(called, name, None) if isinstance(called, ModuleType) else None
    return called if any(called is function for function, _ in _FUNCTIONS) else activation


class Layer(nn.Module):
    """A layer whose ``experts`` may be each rank's own."""

    _expert_group: ExpertGroup | None = None

    def _join_expert_group(self, group: Any, local_experts: int, sharing: int = 1) -> None:
        # It takes a second to import, which one process can do without.
        from moecore.compat.expert_group import ExpertGroup

        self._expert_group = ExpertGroup(group, local_experts, sharing)
        self._expert_group.declare(self)

    def __getstate__(self) -> dict[str, Any]:
        return without_graphs(self.__dict__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._expert_group is not None:
            self._expert_group.declare(self)


def check_shapes(checkpoint: Mapping[str, Any], expected: Mapping[str, torch.Size], advice: str) -> None:
    """Refuse before anything is copied. torch reports a missing key itself, and leaves that parameter as it is."""
    faults = [
        f"{key} is {list(checkpoint[key].shape)} in the checkpoint, but {list(shape)} in the layer"
        for key, shape in expected.items()
        if isinstance(checkpoint.get(key), Tensor) and checkpoint[key].shape != shape
    ]
    if faults:
        more = f" (and {len(faults) - 4} more)" if len(faults) > 4 else ""
        raise RuntimeError(f"The checkpoint does not fit: {'; '.join(faults[:4])}{more}. {advice}")


def without_graphs(state: dict[str, Any]) -> dict[str, Any]:
    """A module's ``__dict__`` for a copy or a pickle, which the graph of its last loss would stop."""
    return {
        name: value.detach() if isinstance(value, Tensor) else value
        for name, value in state.items()
        if name != COMPILED_CALL
    }
