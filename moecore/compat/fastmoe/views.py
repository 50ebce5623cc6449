"""One expert of a stacked projection, as the module that FastMoE has for it. What is written reaches the stack."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from moecore.compat.fastmoe.linear import FMoELinear
from moecore.torch_private import CountsAsParameter, no_torch_function


class OneExpertsLinear(FMoELinear):
    def __init__(self, stacked: FMoELinear, index: int) -> None:
        nn.Module.__init__(self)
        self.num_expert, self.in_feat, self.out_feat, self.rank = 1, stacked.in_feat, stacked.out_feat, stacked.rank
        self._parameters = _Slices(stacked, slice(index, index + 1))


class _Slices(dict[str, Any]):
    """A module's table of parameters, which is where loaders put the tensors that they have read."""

    def __init__(self, linear: FMoELinear, run: slice) -> None:
        super().__init__({name: _Slice.of(getattr(linear, name), run) for name in ("weight", "bias")})
        self.linear, self.run = linear, run

    def __setitem__(self, name: str, value: Tensor) -> None:
        stacked = getattr(self.linear, name)
        if stacked.is_meta and not value.is_meta:
            stacked = nn.Parameter(value.new_zeros(stacked.shape), stacked.requires_grad)
            setattr(self.linear, name, stacked)
        stacked.detach()[self.run].copy_(value.detach())
        if hasattr(value, "_is_hf_initialized"):  # transformers' mark on what it has loaded
            stacked._is_hf_initialized = value._is_hf_initialized  # type: ignore[attr-defined]
        super().__setitem__(name, _Slice.of(stacked, self.run))


class _Slice(CountsAsParameter, Tensor):
    __torch_function__ = no_torch_function  # type: ignore[assignment]
    stacked: Tensor
    run: slice

    @classmethod
    def of(cls, stacked: Tensor, run: slice) -> _Slice:
        part = stacked[run].as_subclass(cls)
        part.stacked, part.run = stacked, run
        return part

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.stacked.data[self.run]

    @data.setter
    def data(self, values: Tensor) -> None:
        self.data.copy_(values)

    @property
    def grad(self) -> Tensor | None:  # type: ignore[override]
        return None if self.stacked.grad is None else self.stacked.grad[self.run]

    @property
    def _is_hf_initialized(self) -> bool:
        return getattr(self.stacked, "_is_hf_initialized", False)

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, value: bool) -> None:
        self.stacked._is_hf_initialized = value  # type: ignore[attr-defined]


def with_own_storage(part: Tensor) -> Tensor:
    """A slice that still shares its memory, but whose storage ends where it does, which safetensors insists on."""
    if type(part) is not Tensor or part.is_meta or part.requires_grad or not part.is_contiguous():
        return part
    start = part.storage_offset() * part.element_size()
    return part.new_empty(0).set_(part.untyped_storage()[start : start + part.nbytes], 0, part.shape)  # type: ignore[call-overload]
