"""Inference of a whole layer without the steps that lead from its modules to a pass, once it has taken them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from moecore.backends.cuda import ops, passes
from moecore.backends.cuda.shapes import RouterResults, RouterSettings, Settings, Tensors, router_results

_KIND = operator.attrgetter("shape", "dtype", "device", "requires_grad")
_learned: dict[tuple[Any, ...], tuple[passes.Pass, dict[str, int]]] = {}  # with each operand's place among the tensors


class Replay:
    """One call without gradients, whose steps depend only on ``options`` and on the kinds of ``tensors``."""

    def __init__(self, options: tuple[Any, ...], tensors: Sequence[Tensor | None]) -> None:
        self._tensors = present = [each for each in tensors if each is not None]
        self._key: tuple[Any, ...] = ()
        if not ops.needs_dispatcher(present):
            self._key = options, *map(type, tensors), *map(_KIND, present), *map(Tensor.stride, present)

    def run(self) -> tuple[Tensor, RouterResults, bool] | None:
        """The output, the choices, and whether shared experts ran. None where the caller has to take its steps."""
        if (learned := _learned.get(self._key)) is None:
            return None
        operands = {name: self._tensors[place] for name, place in learned[1].items()}
        results = passes.launch(learned[0], operands)
        return None if results is None else (results["y"], router_results(results), "shared_in" in operands)

    def learn(self, operands: Tensors, settings: Settings, router: RouterSettings) -> None:
        """Remember where the steps led, if they only picked out some of the tensors."""
        places = {id(tensor): place for place, tensor in enumerate(self._tensors)}
        are_distinct = len(places) == len(self._tensors)
        if not (self._key and are_distinct and all(id(operand) in places for operand in operands.values())):
            return
        if (known := passes.known_forward(operands, settings, router, False)) is not None:
            chosen = {name: places[id(operand)] for name, operand in operands.items()}
            passes.remember(_learned, self._key, (known, chosen))
