"""The forward and backward passes on real tensors: allocate the results, then make one call.

Python would cost a small call more than its kernels do. So all that follows from the tensors' shapes, strides and types
is worked out once, and found again by those.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from moecore.backends.cuda import shapes
from moecore.backends.cuda.call import Call
from moecore.backends.cuda.shapes import Blank, RouterSettings, Settings, Tensors
from moecore.backends.cuda.strides import ALIGNMENT, fit

_MOST_REMEMBERED = 1024
_KIND = operator.attrgetter("shape", "dtype", "device")


class Pass(NamedTuple):
    call: Call
    blanks: dict[str, Blank]
    zeroed: tuple[str, ...]
    casts: tuple[str, ...] = ()


_passes: dict[tuple[Any, ...], Pass] = {}


def forward(operands: Tensors, settings: Settings, router: RouterSettings, keeps: bool) -> Tensors:
    return _run(_describe_forward, operands, settings, router, keeps)


def backward(tensors: Tensors, wanted: list[str], settings: Settings, router: RouterSettings, sums: Tensors) -> Tensors:
    """The wanted gradients, from the operands, the results and their gradients.

    The gradients of the matrices that ``sums`` names are added to its tensors instead.
    """
    fresh = tuple([name for name in wanted if name not in sums])
    found = _run(_describe_backward, tensors | {"to_" + name: sums[name] for name in sums}, settings, router, fresh)
    return {name: found["to_" + name] for name in fresh}


def known_forward(operands: Tensors, settings: Settings, router: RouterSettings, keeps: bool) -> Pass | None:
    """The pass for operands like some that it has run on as they were, which so need no checking."""
    known = _passes.get(_signature(operands, (settings, router, keeps)))
    return None if known is None or known.casts else known  # Whether a cast is allowed depends on autocast.


def remember(memory: dict[Any, Any], key: object, value: object) -> None:
    """Shapes that never recur must not fill the host's memory."""
    if len(memory) >= _MOST_REMEMBERED:
        memory.clear()
    memory[key] = value


def _run(describe: Callable[..., Pass], given: Tensors, *options: Any) -> Tensors:
    known = _passes.get(_signature(given, options))
    if known is not None and (made := launch(known, given)) is not None:
        return made
    given = fit(given)
    if (known := _passes.get(signature := _signature(given, options))) is None:
        known = describe(given, *options)
        known.call.bind(given | shapes.allocate(known.blanks, shapes.like(given).new_empty(0, device="meta")))
        remember(_passes, signature, known)
    return _launch(known, given, list(map(Tensor.data_ptr, given.values())))


def launch(known: Pass, given: Tensors) -> Tensors | None:
    """On tensors of the kinds that it was described for. None if one of them is not aligned."""
    addresses = list(map(Tensor.data_ptr, given.values()))
    return None if functools.reduce(operator.or_, addresses) % ALIGNMENT else _launch(known, given, addresses)


def _launch(known: Pass, given: Tensors, addresses: list[int]) -> Tensors:
    call, blanks, zeroed, casts = known
    made = shapes.allocate(blanks, shapes.like(given))
    for name in zeroed:
        made[name].zero_()
    for name in casts:
        cast, operand = made["cast_" + name], given[name].detach()
        (cast.as_strided(operand.shape, call.factor_strides[name]) if name in shapes.FACTORS else cast).copy_(operand)
    addresses += map(Tensor.data_ptr, made.values())
    call.run(addresses)
    return made


def _signature(tensors: Tensors, options: tuple[Any, ...]) -> tuple[Any, ...]:
    return options, *tensors, *map(_KIND, tensors.values()), *map(Tensor.stride, tensors.values())


def _new_call(backward: bool, keeps: bool, tensors: Tensors, settings: Settings, router: RouterSettings) -> Call:
    x = shapes.like(tensors)
    return Call(backward, keeps, x.get_device(), x.dtype, shapes.sizes_of(tensors, settings, router), settings, router)


def _describe_forward(operands: Tensors, settings: Settings, router: RouterSettings, keeps: bool) -> Pass:
    call = _new_call(False, keeps, operands, settings, router)
    blanks = shapes.results_of(operands, settings, router, keeps)
    casts = tuple(name for name in operands if "cast_" + name in blanks)
    padded = [
        name
        for name in casts
        if name in shapes.FACTORS and operands[name].numel() < math.prod(blanks["cast_" + name].shape)
    ]
    zeroed = ["cast_" + name for name in padded] + ["z"] * ("z" in blanks and "w_out" not in operands)
    return Pass(call, blanks, tuple(zeroed), casts)


def _describe_backward(tensors: Tensors, settings: Settings, router: RouterSettings, wanted: tuple[str, ...]) -> Pass:
    call = _new_call(True, True, tensors, settings, router)
    zeroed = []
    if "w_out" in tensors and "w_in" not in tensors:
        # The kernels write z's gradient whether it is wanted or not, but no empty slot's.
        wanted, zeroed = (*wanted, "z"), ["to_z"]
    blanks = {"to_" + name: blank for name, blank in shapes.gradients_of(tensors, wanted).items()}
    for projection, side in (call.struct.first, "_in"), (call.struct.second, "_out"):
        routed, shared = "to_w" + side, "to_shared" + side
        projection.d_adds = routed in tensors
        # One kernel writes the routed and the shared experts' gradients, in one way.
        if "shared" + side in tensors and shared not in tensors and (routed in tensors or routed in blanks):
            blanks[shared] = Blank(
                tensors["shared" + side].shape, (tensors[routed] if routed in tensors else blanks[routed]).dtype
            )
            zeroed += [shared] * projection.d_adds
    return Pass(call, blanks, tuple(zeroed))
