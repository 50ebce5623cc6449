"""The router, the experts and the shared expert in one call, against the same layer in float32 on the portable path."""

import copy
import random

import pytest
import torch

import moecore
from moecore import fused, reference
from tests.moecore.backends.cuda.cases import assert_same, poisoned

pytestmark = pytest.mark.gpu
H = 136

LAYERS = {  # experts, top-k, options
    "plain": (8, 2, {"balance_loss": 0.01}),
    "olmoe": (64, 8, {"renormalize": False, "balance_loss": 0.01, "z_loss": 0.001, "router_bias": True}),
    "odd": (37, 5, {"balance_loss": 0.01, "scale": 1.5, "bias": True, "shared_experts": 1}),
    "all": (3, 3, {"z_loss": 0.001, "activation": "gelu", "shared_experts": 3}),
    "next": (512, 10, {"balance_loss": 0.01, "shared_experts": 1}),
    "widest": (1024, 16, {"score": "sigmoid", "renormalize": False, "balance_loss": 0.01, "z_loss": 0.001}),
    "deepseek": (256, 8, {"score": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5, "bias_update_rate": 0.001,
                          "shared_experts": 2, "sequence_balance_loss": 0.01}),
    "small-groups": (30, 4, {"groups": 30, "top_groups": 7, "balance_loss": 0.01}),
    "odd-groups": (99, 6, {"score": "sqrtsoftplus", "groups": 3, "top_groups": 1, "balance_loss": 0.01}),
    "root": (130, 4, {"score": "sqrtsoftplus", "renormalize": False, "bias_update_rate": 0.001}),
    "switch": (32, 1, {"activation": "gelu", "capacity_factor": 1.0, "balance_loss": 0.01}),
    "by-position": (16, 3, {"capacity_factor": 0.6, "balance_loss": 0.01, "shared_experts": 1}),
    "by-score": (16, 3, {"capacity_factor": 0.6, "drop": "score", "score": "sigmoid", "balance_loss": 0.01}),
}  # fmt: skip


def layer_and_tokens(name, count, dtype=torch.bfloat16, coarseness=64):
    """On this grid the logits are exact in any order of summation, and a coarse one makes many of them equal."""
    torch.manual_seed(0)
    experts, top_k, options = LAYERS[name]
    layer = moecore.MoE(H, 72, experts, top_k, track_load=True, backend="cuda", device="cuda", dtype=dtype, **options)
    with torch.no_grad():
        for parameter in layer.router.parameters():
            parameter.copy_((torch.randn_like(parameter) * coarseness / 8).round() / coarseness)
        if layer.router.selection_bias is not None:
            layer.router.selection_bias.normal_(std=0.1)
    return layer, ((torch.randn(count, H, device="cuda") * coarseness / 4).round() / coarseness * 4).to(dtype)


def in_float32(layer):
    wide = copy.deepcopy(layer).float()
    wide.experts.backend = "torch"
    return wide


def step(layer, x, mask=None):
    x = x.detach().requires_grad_()
    y, loss = layer(x, mask, return_loss=True)
    dy = torch.randn(y.shape, device="cuda", generator=torch.Generator("cuda").manual_seed(1)).bfloat16()
    leaves = {"x": x, **dict(layer.named_parameters())}
    gradients = torch.autograd.grad((y.float() * dy).sum() + 10 * len(x) * loss, list(leaves.values()))
    return {"y": y.detach(), "loss": loss.detach().view(1), **dict(zip(leaves, gradients, strict=True))}


def assert_near(found, expected, tolerance=0.008):
    errors = {name: reference.relative_errors(value, expected[name])[0] for name, value in found.items()}
    assert errors.pop("loss") < 1e-5 and max(errors.values()) < tolerance, errors


@pytest.mark.parametrize(("count", "masked"), [(1, False), (45, True), (1500, False), (9001, True)])
@pytest.mark.parametrize("name", LAYERS)
def test_equals_the_portable_layer_and_repeats_bit_for_bit(name, count, masked):
    layer, x = layer_and_tokens(name, count, torch.float16 if count == 1500 else torch.bfloat16)
    mask = torch.rand(count, device="cuda") < 0.8 if masked else None
    wide = in_float32(layer)
    found = poisoned(step, layer, x, mask)
    assert_near(found, step(wide, x.float(), mask), 0.03 if count == 1 else 0.008)
    assert_same(moecore.expert_load(layer), moecore.expert_load(wide))
    if layer.router.demand is not None:
        assert_same(layer.router.demand.counts, wide.router.demand.counts)
    assert_same(step(layer, x, mask), found)
    with torch.no_grad():
        assert torch.equal(layer(x, mask), found["y"])
    assert fused.run(layer.router, layer.experts, layer.shared, x, mask, False) is not None


@pytest.mark.parametrize(("count", "masked"), [(0, False), (45, True), (1500, False)])
@pytest.mark.parametrize("name", LAYERS)
def test_the_router_alone_equals_the_portable_one(name, count, masked, monkeypatch):
    layer, x = layer_and_tokens(name, count)
    mask = torch.rand(count, device="cuda") < 0.8 if masked else None
    wide = in_float32(layer)
    expected = step(wide, x.float(), mask)
    layer.experts.register_forward_hook(lambda *_: None)
    monkeypatch.delattr(type(layer.router), "forward")
    found = poisoned(step, layer, x, mask)
    assert_near(found, expected, 0.012) if count else assert_same(found["router.weight"], 0 * layer.router.weight)
    assert_same(moecore.expert_load(layer), moecore.expert_load(wide))


@pytest.mark.parametrize("seed", range(200))
def test_any_mix_of_autocast_hooks_formats_and_frozen_parts(seed):
    pick = random.Random(seed).choice
    name, count, half = pick(list(LAYERS)), pick([20, 300, 4000]), pick([torch.bfloat16, torch.float16])
    autocast, format = pick([False, True]), pick([None, None, None, "fp8", "mxfp4", "int4", "nf4"])
    layer, x = layer_and_tokens(name, count, torch.float32 if autocast else half)
    x, mask = x.to(half).to(pick([half, x.dtype])), pick([None, torch.rand(count, device="cuda") < 0.8])
    for parameter in layer.parameters():
        parameter.requires_grad_(pick([True, True, False]))
    if format:
        moecore.quantize_experts(layer, format)
    wide, x_trains = in_float32(layer), pick([True, True, False])
    if watched := pick([None, layer.experts, layer.experts, layer.router, layer.shared]):
        watched.register_forward_hook(lambda *_: None)

    def twice(layer, x, autocast):
        """The second backward pass adds to the gradients of the first."""
        x = x.detach().requires_grad_(x_trains)
        for scale in 1, 2:
            with torch.autocast("cuda", half, enabled=autocast):
                y, loss = layer(x, mask, return_loss=True)
            total = (y.float() * dy).sum() * scale + len(x) * loss
            if total.requires_grad:
                total.backward()
        gradients = {name: leaf.grad for name, leaf in (("x", x), *layer.named_parameters()) if leaf.grad is not None}
        return {"y": y.detach(), "loss": loss.detach().view(1), **gradients}

    dy = torch.randn(x.shape, device="cuda").bfloat16()
    found, expected = poisoned(twice, layer, x, autocast), twice(wide, x.float(), False)
    assert found.keys() == expected.keys()
    assert_near(found, expected, 0.025)


@pytest.mark.parametrize("name", LAYERS)
def test_breaks_ties_as_the_portable_router_does(name):
    layer, x = layer_and_tokens(name, 700, coarseness=4)
    x[::9] = 0
    wide = in_float32(layer)
    assert reference.relative_errors(layer(x), wide(x.float()))[1] < 0.03
    assert_same(moecore.expert_load(layer), moecore.expert_load(wide))


@pytest.mark.parametrize("name", ["olmoe", "deepseek"])
def test_evaluation_reports_the_same_loss(name):
    layer, x = layer_and_tokens(name, 300)
    expected = layer(x, return_loss=True)[1]
    with torch.no_grad():
        torch.testing.assert_close(layer.eval()(x, return_loss=True)[1], expected)


@pytest.mark.parametrize("name", ["next", "by-position"])
def test_float32_parameters_under_autocast(name):
    layer, x = layer_and_tokens(name, 2000)
    expected = step(in_float32(layer), x.float())
    with torch.autocast("cuda", torch.bfloat16):
        assert_near(poisoned(step, layer.float(), x.float()), expected)


@pytest.mark.parametrize("routes_alone", [False, True])
def test_the_loss_alone_reaches_only_the_router(routes_alone):
    layer, x = layer_and_tokens("olmoe", 300)
    if routes_alone:
        layer.experts.register_forward_hook(lambda *_: None)
    wide = in_float32(layer)
    for each, tokens in (layer, x), (wide, x.float()):
        each(tokens, return_loss=True)[1].backward()
    assert layer.experts.w_in.grad is None
    assert reference.relative_errors(layer.router.weight.grad, wide.router.weight.grad)[0] < 0.008


@pytest.mark.parametrize("name", ["odd", "by-position"])
def test_no_tokens_and_only_padding_give_zeros(name):
    layer, x = layer_and_tokens(name, 40)
    for found in (
        poisoned(step, layer, x[:0]),
        poisoned(step, layer, x, torch.zeros(40, dtype=torch.bool, device="cuda")),
    ):
        assert not any(value.any() for value in found.values())


@pytest.mark.parametrize("name", ["plain", "deepseek", "by-score"])
def test_nan_in_one_token_reaches_no_other(name):
    layer, x = layer_and_tokens(name, 300)
    clean = layer.eval()(x)
    x[0] = torch.nan
    found = layer(x)
    assert found[0].isnan().all() and torch.equal(found[1:], clean[1:])


@pytest.mark.parametrize("part", ["router", "experts", "shared"])
def test_a_hook_is_called(part):
    layer, x = layer_and_tokens("by-position", 300)
    expected, calls = step(layer, x), []
    getattr(layer, part).register_forward_hook(lambda *_: calls.append(part))
    assert_near(step(layer, x), expected, 0.012)
    assert calls == [part]


def test_long_inference_runs_in_chunks_of_bounded_memory():
    layer = moecore.MoE(2048, 64, 16, 8, shared_experts=1, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(70001, 2048, device="cuda", dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        found = poisoned(layer, x)
    assert torch.cuda.max_memory_allocated() - before - found.nbytes < 1024 * 2**20
    assert torch.equal(found, layer(x))
