"""Running counts of slots, kept on the device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from moecore.routing import limit
from moecore.torch_private import backward_pass_id, count_dispatch_modes, is_exporting, without_dispatch_modes


def in_backward_pass() -> bool:
    """True while activation checkpointing repeats a forward pass."""
    return not torch.compiler.is_compiling() and backward_pass_id() != -1


def unseen_by_checkpoints(tensor: Tensor) -> AbstractContextManager[object]:
    """Hide side effects from a selective checkpoint, which replays saved results by counting each operator's calls."""
    if torch.compiler.is_compiling() or not count_dispatch_modes() or type(tensor) is not Tensor:
        return nullcontext()
    return without_dispatch_modes()


class Tally:
    """Not a buffer: DDP would overwrite it with the first rank's, and ``to_empty`` would fill it with garbage."""

    def __init__(self, num_experts: int, device: torch.device | str | None) -> None:
        with torch.inference_mode(False):
            self.counts = torch.zeros(num_experts, dtype=torch.int64, device=device)

    def __setstate__(self, state: dict[str, Tensor]) -> None:
        with torch.inference_mode(False):
            self.counts = state["counts"].clone()

    def move(self, device: torch.device) -> None:
        if self.counts.device != device:
            with torch.inference_mode(False):  # An inference tensor could not be added to in training.
                known = not self.counts.is_meta
                self.counts = self.counts.to(device) if known else torch.zeros_like(self.counts, device=device)

    def add(self, expert_ids: Tensor) -> None:
        """Count a call's slots, unless a checkpoint is repeating it."""
        self._add(expert_ids, lambda: limit.count(expert_ids, self.counts.shape[0]))

    def add_counts(self, counts: Tensor, part: int) -> None:
        """The same from one of several counts for each expert that lie one after another."""
        self._add(counts, lambda: counts.narrow(0, part * self.counts.shape[0], self.counts.shape[0]))

    def _add(self, source: Tensor, count: Callable[[], Tensor]) -> None:
        if in_backward_pass() or is_exporting():
            return
        with unseen_by_checkpoints(source):
            self.move(source.device)
            counts = count()
            if torch.compiler.is_compiling() and torch.is_grad_enabled():
                counts = torch.ops.moecore.unless_repeated(counts)
            self.counts.add_(counts)

    def read(self, reset: bool) -> Tensor:
        counts = self.counts.clone()
        if reset:
            self.counts.zero_()  # In place, for the CUDA graphs that add to it.
        return counts


def _unless_repeated(counts: Tensor) -> Tensor:
    """Compiled code learns only when it runs whether a checkpoint around it is repeating it."""
    return torch.zeros_like(counts) if in_backward_pass() else counts.clone()


# A CUDA graph's replay would skip an operator's Python.
PYTHON_OPERATOR = (torch.Tag.pt2_compliant_tag, *filter(None, [getattr(torch.Tag, "cudagraph_unsafe", None)]))
_library = torch.library.Library("moecore", "FRAGMENT")
_library.define("unless_repeated(Tensor counts) -> Tensor", tags=PYTHON_OPERATOR)
_library.impl("unless_repeated", _unless_repeated, "CompositeExplicitAutograd")
torch.library.register_fake("moecore::unless_repeated", lambda counts: torch.empty_like(counts), lib=_library)
