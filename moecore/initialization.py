"""A base class for modules that never run on uninitialised memory.

A framework that builds a model on the meta device initialises only the kinds of module that it knows.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

_draws = itertools.count(1)


class SelfInitializing(nn.Module):
    """Calls its ``reset_parameters`` when its own tensors come off the meta device with no values."""

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def _own_tensors(self) -> Iterable[Tensor]:
        return (each for each in (*self._parameters.values(), *self._buffers.values()) if each is not None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_meta = {tensor.is_meta for tensor in self._own_tensors()} == {True}
        super()._apply(fn, recurse)
        if was_meta and not any(tensor.is_meta for tensor in self._own_tensors()):
            self._initialize()
        return self

    @property
    def _is_hf_initialized(self) -> bool:
        """transformers asks this just before a model's ``_init_weights``, which so has the last word.

        It marks each tensor that it has loaded with the same name, and makes ``nn.init`` pass over those.
        """
        if vars(self).get("_is_hf_initialized", False):
            return True
        guarded = nn.init.uniform_.__module__.startswith("transformers.")
        if guarded and not all(getattr(tensor, "_is_hf_initialized", tensor.is_meta) for tensor in self._own_tensors()):
            self._initialize()
        return False

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, value: bool) -> None:
        vars(self)["_is_hf_initialized"] = value

    def _initialize(self) -> None:
        """The values follow the global seed but use up none of its numbers, which a later initialiser counts on."""
        device = next(iter(self._own_tensors())).device
        seed = hash((torch.initial_seed(), next(_draws))) % 2**63
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus, device_type="cuda"):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(seed)
            self.reset_parameters()
