"""Which of transformers' routers the kernels can stand in for.

As with gates, only transformers' own code counts, once it has been seen to agree with moecore's router. Its settings
are read at every call. The product that gives the logits stays torch's, rounded as the model rounds it.
"""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moecore.backends.cuda import RouterSettings
from moecore.hf.gates import StandIn, is_transformers_own
from moecore.precision import autocast_dtype
from moecore.routing import score, select

_SOFTMAX, _SIGMOID = 0, 1


class Form(NamedTuple):
    """A kind of router. DeepSeek's has float32 logits, sigmoid scores, a selection bias, groups and a scale."""

    deepseek: bool
    always_renormalizes: bool  # Otherwise its attribute norm_topk_prob says.
    places: tuple[int, int, int] = (0, 1, 2)  # of the logits, the weights and the ids in its result
    widens_logits: bool = False  # It returns half-type logits as float32.


def logits_of(router: Any, form: Form, x: Tensor) -> Tensor:
    x = x.reshape(-1, x.shape[-1])
    if not form.deepseek:
        logits = F.linear(x, router.weight)
        return logits.float() if form.widens_logits else logits
    if autocast_dtype(x) is None and x.dtype is router.weight.dtype and x.element_size() == 2:
        return score.linear(x, router.weight)
    return F.linear(x.float(), router.weight.float())


def settings_of(router: Any, form: Form) -> tuple[RouterSettings, Tensor | None]:
    """What the kernels need to route as ``router`` does now, and its selection bias."""
    renormalize = form.always_renormalizes or bool(router.norm_topk_prob)
    if not form.deepseek:
        return RouterSettings(router.top_k, score=_SOFTMAX, renormalize=renormalize), None
    groups, top_groups = (router.num_group, router.topk_group) if router.topk_group < router.num_group else (0, 0)
    settings = RouterSettings(
        router.top_k,
        score=_SIGMOID,
        groups=groups,
        top_groups=top_groups,
        renormalize=renormalize,
        scale=float(router.routed_scaling_factor),
    )
    return settings, router.e_score_correction_bias.float()


@functools.cache
def form_of(forward: Any) -> Form | None:
    if not is_transformers_own(forward):
        return None
    kinds = (False, False), (False, True), (True, False)
    forms = [
        Form(*kind, places, widens) for kind in kinds for places in ((0, 1, 2), (2, 1, 0)) for widens in (False, True)
    ]
    # A new thread is outside the caller's inference mode, autocast and checkpointing.
    with ThreadPoolExecutor(1) as thread:
        return next((form for form in forms if thread.submit(_agrees, forward, form).result()), None)


def _route(logits: Tensor, settings: RouterSettings, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The weights and ids that the kernels make of these settings."""
    scores = score.squash(logits.float(), "sigmoid" if settings.score == _SIGMOID else "softmax")
    merit = scores.detach() if bias is None else scores.detach() + bias
    if settings.groups:
        merit = select.within_best_groups(merit, settings.groups, settings.top_groups)
    expert_ids = select.best(merit, settings.top_k)[1]
    weights = scores.gather(1, expert_ids)
    return (select.sum_to_one(weights) if settings.renormalize else weights) * settings.scale, expert_ids


def _agrees(forward: Any, form: Form) -> bool:
    """In each expert's weight and its gradient, under unusual settings, and in how half types round the logits."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    for top_k, renormalize, top_groups in (3, True, 2), (2, False, 1), (1, True, 3):
        x, weight, probe = draw(64, 8) * draw(64, 1).exp().clamp(max=3), draw(12, 8).requires_grad_(), draw(64, 12)
        values: dict[str, Any] = {"top_k": top_k, "hidden_dim": 8, "num_experts": 12}
        if not form.always_renormalizes:
            values["norm_topk_prob"] = renormalize
        if form.deepseek:
            values |= {"num_group": 3, "topk_group": top_groups, "routed_scaling_factor": 1.7}
            values["e_score_correction_bias"] = draw(12) - 1
        router, half = (StandIn({**values, "weight": each}) for each in (weight, weight.detach().bfloat16()))
        try:
            results = []
            theirs = forward(router, x)
            ours = _route(logits_of(router, form, x), *settings_of(router, form))
            for weights, expert_ids in ours, (theirs[form.places[1]], theirs[form.places[2]]):
                table = torch.zeros_like(probe).scatter(1, expert_ids, weights)
                results.append((table, torch.autograd.grad((table * probe).sum(), weight)))
            torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
            rounded = forward(half, x.bfloat16())[form.places[0]]
            torch.testing.assert_close(rounded, logits_of(half, form, x.bfloat16()), rtol=1e-5, atol=1e-5)
        except Exception:  # Whatever it needed or computed, it is not this form.
            return False
    return True
