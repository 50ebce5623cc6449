"""The built-in router, the experts and the shared expert as one call into the kernels, or else the router alone.

Whatever is left out here takes the modules' own ``forward``, which also raises the errors and the warnings.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moecore import packed
from moecore.activations import Activation, resolve
from moecore.arguments import check_matrices
from moecore.backends import cuda
from moecore.expert_bank import ExpertBank, SharedExpert
from moecore.precision import autocast_dtype, autocast_to, without_autocast
from moecore.routing.protocol import Loss, Peers, Routing
from moecore.routing.router import Choices, Router
from moecore.torch_private import parameter, runs_only_its_class
from moecore.weights import Projection

_SCORES = {"softmax": 0, "sigmoid": 1, "sqrtsoftplus": 2}
_PARTS_OF_MATRICES = [name + suffix for name in ("w_in", "w_out") for suffix in packed.SUFFIXES]


class Fused(NamedTuple):
    y: Tensor
    includes_shared: bool
    loss: Loss | None
    counts: Tensor | None  # each expert's chosen slots, and then each one's served slots


def run(
    router: object, bank: object, shared: nn.Module | None, tokens: Tensor, mask: Tensor | None, counts: bool
) -> Fused | None:
    """The layer's output for ``tokens`` [T, H], or None where the kernels cannot run all of it."""
    if type(router) is not Router or type(bank) is not ExpertBank:
        return None
    if bank.backend == "torch" or bank.sharding is not None:
        return None
    activation = resolve(bank.activation)
    if not (isinstance(activation, Activation) and _kernels_route_as(router) and runs_only_its_class(bank)):
        return None
    settings, dtype = _settings(router, counts), autocast_dtype(tokens)
    is_alike = type(shared) is SharedExpert and runs_only_its_class(shared) and resolve(shared.activation) is activation
    own_shared: Any = shared if is_alike else None

    # The checks would take a fifth of a one-token call, so inference first looks whether they have passed before.
    replay = None
    if dtype is None and not torch.is_grad_enabled() and _is_linear(router) and not torch.compiler.is_compiling():
        replay = cuda.Replay(*_all_that_is_read(router, bank, own_shared, tokens, mask, settings))
        if (again := replay.run()) is not None:
            return _fused(router, *again, mask)

    x = tokens if dtype is None else autocast_to(tokens, dtype)
    first = _projection(packed.matrix(bank, "w_in"), bank.b_in, dtype)
    second = _projection(packed.matrix(bank, "w_out"), bank.b_out, dtype)
    if not _kernels_take(x, dtype, first, second, activation, router.num_experts):
        return None
    operands = _router_operands(router, tokens, x, mask)
    if own_shared is not None:
        operands.update(_shared_operands(own_shared, router, activation, first, second))
    y, choices = cuda.routed_experts(operands, settings, first, second, activation, False, bank.fp8_activations, replay)
    return _fused(router, y, choices, "shared_in" in operands, mask)


def route(
    router: object, bank: object, width: int, tokens: Tensor, mask: Tensor | None, counts: bool
) -> tuple[Routing, Tensor | None] | None:
    """The routing alone and its counts, for experts that are sharded, adapted or watched, but do run on the kernels."""
    if type(router) is not Router or not isinstance(bank, ExpertBank) or bank.backend == "torch":
        return None
    dtype = autocast_dtype(tokens)
    x = tokens if dtype is None else autocast_to(tokens, dtype)
    if not _kernels_route_as(router) or cuda.why_not_for(x, router.num_experts, x.shape[1], width):
        return None
    expert_ids, weights, choices = cuda.route(_router_operands(router, tokens, x, mask), _settings(router, counts))
    return Routing(expert_ids, weights, _record(router, choices, mask)), choices.counts


def _all_that_is_read(
    router: Router, bank: ExpertBank, shared: SharedExpert | None, tokens: Tensor, mask: Tensor | None, settings: object
) -> tuple[tuple[Any, ...], list[Tensor | None]]:
    """The options and the tensors on which `run` decides."""
    options = settings, bank.activation, bank.fp8_activations, *packed.layouts(bank).items()
    tensors = [tokens, mask, parameter(router, "weight"), router.bias, router._buffers["selection_bias"]]
    tensors += bank.b_in, bank.b_out, *map(bank._parameters.get, _PARTS_OF_MATRICES)
    if shared is not None:
        tensors += shared.b_in, parameter(shared, "w_in"), parameter(shared, "w_out")
    return options, tensors


def _fused(router: Router, y: Tensor, choices: cuda.RouterResults, includes_shared: bool, mask: Tensor | None) -> Fused:
    return Fused(y, includes_shared, _record(router, choices, mask), choices.counts)


def _record(router: Router, choices: cuda.RouterResults, mask: Tensor | None) -> Loss | None:
    """Note the demand for each expert, and return the way to the loss."""
    logits, chosen_ids, counts, own_loss = choices
    if router.demand is not None and router.training and counts is not None:
        router.demand.add_counts(counts, 0)

    def loss(peers: Peers | None = None, sequence_length: int | None = None) -> Tensor:
        if own_loss is not None and (peers is None or peers.size == 1):
            return own_loss
        assert logits is not None and chosen_ids is not None
        return router.loss(Choices(chosen_ids.long(), None, logits, logits, None, mask), peers, sequence_length)

    return loss if router.has_loss else None


def _kernels_route_as(router: Router) -> bool:
    options = router.options
    is_random = router.training and (options.noise or options.random_second)
    if options.select != "top_k" or options.importance_loss or is_random:
        return False
    return cuda.takes_router(router.num_experts, router.top_k, options.groups or 0, 0) and runs_only_its_class(router)


def _projection(matrix: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Projection:
    return Projection(matrix, bias if bias is None or dtype is None else autocast_to(bias, dtype))


def _kernels_take(
    x: Tensor, autocast: torch.dtype | None, first: Projection, second: Projection, activation: Activation, experts: int
) -> bool:
    parameters = first.matrix, second.matrix, first.bias, second.bias
    if not _fit(x, autocast, *parameters) or cuda.why_not(x, first, second) is not None:
        return False
    check_matrices(x.shape[1], *parameters, activation, False)
    return second.matrix.shape[0] == experts


def _fit(x: Tensor, autocast: torch.dtype | None, *parameters: Any) -> bool:
    """Whether they are on x's device, and have its type or one that autocast casts."""
    device, dtype = x.device, x.dtype
    for each in parameters:
        if each is not None:
            own = getattr(each, "dtype", dtype)  # Quantised weights have none.
            if each.device != device or (own is not dtype and (autocast is None or own is not torch.float32)):
                return False
    return True


def _is_linear(router: Router) -> bool:
    return parameter(router, "weight") is not None and not (router.training and router.options.jitter)


def _router_operands(router: Router, tokens: Tensor, x: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
    """The kernels multiply half types. Other logits, as those of a float32 router under autocast, come from torch."""
    weight, bias = parameter(router, "weight"), router.bias
    on_kernels = _is_linear(router) and tokens.dtype is x.dtype and _fit(x, None, weight, bias)
    if on_kernels and weight.shape == (router.num_experts, x.shape[1]):
        operands = {"x": x, "router_weight": weight}
        if bias is not None:
            operands["router_bias"] = bias
    else:
        with without_autocast(tokens):
            operands = {"x": x, "logits": router.score(tokens)[0].float()}
    if (selection_bias := router._buffers["selection_bias"]) is not None:
        in_place = selection_bias.dtype is torch.float32 and selection_bias.device == x.device
        operands["selection_bias"] = selection_bias if in_place else selection_bias.to(x.device, torch.float32)
    if mask is not None:
        operands["mask"] = mask
    return operands


def _shared_operands(
    shared: SharedExpert, router: Router, activation: Activation, first: Projection, second: Projection
) -> dict[str, Tensor]:
    """Its matrices, where the kernels can take it as so many more experts of the same kind."""
    if shared.b_in is not None or not _are_plain(first, second):
        return {}
    w_in, w_out = parameter(shared, "w_in"), parameter(shared, "w_out")
    if not (_is_like(w_in, first.matrix) and _is_like(w_out, second.matrix)):
        return {}
    (_, width, hidden), intermediate = first.matrix.shape, second.matrix.shape[2]
    count = w_out.shape[1] // intermediate
    fits = w_in.shape == (count * width, hidden) and w_out.shape == (hidden, count * intermediate)
    if not (fits and cuda.takes_router(router.num_experts, router.top_k, 0, count)):
        return {}
    if count > 1 and activation.gated:  # It holds all the gates and then all the ups.
        w_in = w_in.reshape(2, count, -1).transpose(0, 1).reshape(w_in.shape)
    return {"shared_in": w_in, "shared_out": w_out}


def _are_plain(first: Projection, second: Projection) -> bool:
    return isinstance(first.matrix, Tensor) and isinstance(second.matrix, Tensor) and first.bias is second.bias is None


def _is_like(own: Tensor, routed: Any) -> bool:
    """One kernel serves both, and it makes the shared experts' gradient only beside the routed experts'."""
    is_beside = own.dtype is routed.dtype and own.device == routed.device and routed.is_contiguous()
    return is_beside and (routed.requires_grad or not own.requires_grad)


def _settings(router: Router, counts: bool) -> cuda.RouterSettings:
    options, training = router.options, router.training
    capacity = router.capacities[training]
    # Inference seldom asks for its loss, which torch can work out later from the logits.
    sums_loss = router.has_loss and not options.sequence_balance_loss and (training or torch.is_grad_enabled())
    return cuda.RouterSettings(
        router.top_k,
        counts or sums_loss or capacity is not None or (training and router.demand is not None),
        _SCORES[options.score],
        options.groups or 0,
        options.top_groups or 0,
        router.renormalize,
        float(options.scale),
        *(capacity or (0, 1)),
        capacity is not None and options.drop == "score",
        float(options.balance_coefficient) if sums_loss else 0.0,
        float(options.z_loss) if sums_loss else 0.0,
        router.has_loss,
    )
