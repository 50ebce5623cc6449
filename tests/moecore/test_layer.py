import copy
import pickle
import re

import pytest
import torch
from torch import nn

import moecore
from moecore import reference
from tests.moecore.layers import OPTIONS, seed, with_gradients  # noqa: F401


def test_state_dict_is_the_stored_format():
    def shapes(**options):
        return {key: list(value.shape) for key, value in moecore.MoE(8, 5, 4, 2, **options).state_dict().items()}

    plain = {"router.weight": [4, 8], "experts.w_in": [4, 10, 8], "experts.w_out": [4, 8, 5]}
    assert shapes() == plain
    assert shapes(bias=True) == plain | {"experts.b_in": [4, 10], "experts.b_out": [4, 8]}
    assert shapes(activation="relu") == plain | {"experts.w_in": [4, 5, 8]}
    assert shapes(track_load=True, capacity_factor=1.0, z_loss=0.1) == plain
    assert shapes(shared_experts=2) == plain | {"shared.w_in": [20, 8], "shared.w_out": [8, 10]}
    extras = {"router.bias": [4], "router.noise_weight": [4, 8], "router.selection_bias": [4]}
    assert shapes(router_bias=True, noise="learned", bias_update_rate=0.1) == plain | extras
    cosine = {key.removeprefix("router.scorer.") for key in shapes(scorer="cosine").keys() - plain.keys()}
    assert cosine == {"embeddings", "log_scale", "projection.weight", "projection.bias"}


@pytest.mark.parametrize(
    ("top_k", "renormalize", "sums_to_one"), [(2, None, True), (1, None, False), (2, False, False)]
)
def test_is_softmax_top_k_in_front_of_the_experts(top_k, renormalize, sums_to_one):
    layer = moecore.MoE(8, 5, 4, top_k, renormalize=renormalize, bias=True, dtype=torch.float64)
    x = torch.randn(11, 8, dtype=torch.float64, requires_grad=True)
    weights, expert_ids = (x @ layer.router.weight.T).softmax(-1).topk(top_k)
    if sums_to_one:
        weights = weights / weights.sum(-1, keepdim=True)
    actual, expected = (
        [y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])]
        for y in (layer(x), reference.experts(x, expert_ids, weights, *layer.experts.parameters()))
    )
    torch.testing.assert_close(actual, expected)
    assert all(result.any() for result in actual)


@pytest.mark.parametrize("shape", [(8,), (0, 8), (2, 0, 8), (2, 3, 4, 8)])
def test_keeps_leading_dimensions(shape):
    layer = moecore.MoE(8, 5, 4, 2)
    y = layer(torch.randn(shape))
    y.sum().backward()
    assert y.shape == shape and all(parameter.grad is not None for parameter in layer.parameters())


def test_routes_in_float32_under_autocast():
    layer, x = moecore.MoE(32, 8, 16, 2), torch.randn(200, 32)
    with torch.autocast("cpu", torch.bfloat16):
        routing, y = layer.router(x), layer(x)
    torch.testing.assert_close(routing[:2], layer.router(x)[:2], rtol=0, atol=0)
    assert y.dtype == torch.bfloat16


@pytest.mark.parametrize("name", OPTIONS)
def test_builds_on_the_meta_device(name):
    def build():
        return moecore.MoE(8, 5, 8, 2, **OPTIONS[name]).eval()

    x, real = torch.randn(30, 8), build()
    with torch.device("meta"):
        fresh, loaded = build(), build()
    assert fresh(x.to("meta")).shape == x.shape
    for tensor in fresh.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan)
    fresh.reset_parameters()
    assert all(tensor.isfinite().all() for tensor in (fresh(x), *fresh.state_dict().values()))
    loaded.load_state_dict(real.state_dict(), assign=True)
    assert torch.equal(loaded(x), real(x))
    if real.tallies:
        assert [moecore.expert_load(layer)[""].tokens.sum() for layer in (fresh, loaded)] == [60, 60]


@pytest.mark.parametrize("name", OPTIONS)
def test_compiles_once_for_any_token_count(name):
    torch._dynamo.reset()
    layer = moecore.MoE(8, 5, 8, 2, **OPTIONS[name])
    # dynamic=True makes every size and setting symbolic too, which takes twice as long to compile.
    all_dynamic = name in ("default", "by-position")
    compiled = torch.compile(layer, fullgraph=True, dynamic=all_dynamic or None, backend="aot_eager")
    for place, tokens in enumerate((37, 50, 301)):
        x, mask, results = torch.randn(tokens, 8, requires_grad=True), torch.rand(tokens) < 0.8, []
        for tensor in x, mask:
            torch._dynamo.mark_dynamic(tensor, 0)
        for run in compiled, layer:
            torch.manual_seed(place)
            with torch._dynamo.config.patch(error_on_recompile=place > 0):
                y = run(x, mask if name in ("deepseek", "by-score") else None)
            results.append(with_gradients(y + moecore.aux_loss(layer), x, *layer.parameters()))
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", OPTIONS)
def test_copies_pickles_and_exports(name):
    layer, x = moecore.MoE(8, 5, 8, 2, **OPTIONS[name]).eval(), torch.randn(3, 7, 8)
    exported = torch.export.export(layer, (x,), dynamic_shapes=({1: torch.export.Dim.AUTO},)).module()
    x = torch.randn(3, 19, 8)
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), exported:
        torch.testing.assert_close(twin(x), layer(x))


@pytest.mark.parametrize("name", OPTIONS)
def test_runs_in_half_precision(name):
    layer, x = moecore.MoE(8, 5, 8, 2, **OPTIONS[name]), torch.randn(30, 8)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = layer(x, return_loss=True)
    for y, loss in mixed, copy.deepcopy(layer).bfloat16()(x.bfloat16(), return_loss=True):
        assert (y.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
        (y.sum() + loss).backward()


def test_shared_experts_are_experts_that_every_token_visits():
    layer, x = moecore.MoE(8, 5, 4, 2, shared_experts=2, bias=True), torch.randn(11, 8)
    stacked = (parameter[None] for parameter in layer.shared.parameters())
    shared = reference.experts(x, torch.zeros(11, 1), torch.ones(11, 1), *stacked)
    routed = layer.experts(x, *layer.router(x)[:2])
    torch.testing.assert_close(layer(x), routed + shared)
    own = moecore.MoE(8, 5, 4, 2, shared_experts=nn.Tanh(), bias=True)
    own.load_state_dict(layer.state_dict(), strict=False)
    torch.testing.assert_close(own(x), routed + x.tanh())


def test_own_expert_modules_all_get_gradients():
    modules = [nn.Sequential(nn.Linear(8, 3 + width), nn.Tanh(), nn.Linear(3 + width, 8)) for width in range(6)]
    layer, x = moecore.MoE(8, 5, 6, 2, experts=modules), torch.randn(3, 8, requires_grad=True)
    mask = torch.tensor([True, False, True])
    ids, weights = layer.router(x)[:2]
    rows = [sum(weights[t, k] * modules[ids[t, k]](x[t]) for k in range(2)) * mask[t] for t in range(3)]
    leaves = x, *layer.parameters()
    torch.testing.assert_close(with_gradients(layer(x, mask), *leaves), with_gradients(torch.stack(rows), *leaves))
    layer(x).sum().backward()
    assert all(parameter.grad is not None for parameter in layer.parameters())


class RoundRobin(nn.Module):
    def forward(self, x, mask=None):
        return torch.arange(len(x))[:, None] % 5, x[:, :1].sigmoid(), x[1:].square().mean()


def test_own_router():
    layer, x = moecore.MoE(8, 5, 4, 1, router=RoundRobin(), track_load=True), torch.randn(10, 8)
    ids, weights, loss = layer.router(x)
    expected = reference.experts(x, ids, weights, *layer.experts.parameters())
    expected[0] = 0
    torch.testing.assert_close((layer(x, torch.arange(10)), moecore.aux_loss(layer)), (expected, loss))
    assert moecore.expert_load(layer)[""].tokens.tolist() == [1, 2, 2, 2]


@pytest.mark.parametrize("gated", [False, True])
def test_an_upcycled_layer_starts_as_the_dense_one(gated):
    gate, up, down, x = nn.Linear(8, 5, bias=False), nn.Linear(8, 5), nn.Linear(5, 8), torch.randn(11, 8)
    parts = {"gate": gate, "activation": "swiglu"} if gated else {"activation": nn.Mish()}
    layer = moecore.MoE.from_dense(up=up, down=down, **parts, num_experts=4, top_k=2, shared_experts=1)
    hidden = nn.functional.silu(gate(x)) * up(x) if gated else nn.functional.mish(up(x))
    torch.testing.assert_close(layer(x), down(hidden))


def test_every_submodule_is_called():
    layer = moecore.MoE(8, 5, 4, 2, scorer="cosine", activation=nn.Mish(), shared_experts=1)
    called = set()
    for module in layer.modules():
        module.register_forward_hook(lambda module, *_: called.add(module))
    layer(torch.randn(3, 8))
    assert called == set(layer.modules())


def test_to_empty_leaves_no_memory_uninitialised_and_the_seed_alone():
    with torch.device("meta"):
        model = nn.Sequential(*(moecore.MoE(8, 5, 8, 2, scorer="cosine", **OPTIONS["deepseek"]) for _ in range(2)))
    state = torch.get_rng_state()
    model._apply(lambda tensor: torch.full_like(tensor, 99, device="cpu"))  # to_empty, with known rubbish
    assert all(tensor.abs().max() < 1 for tensor in model.state_dict().values())
    assert not torch.equal(model[0].experts.w_in, model[1].experts.w_in) and torch.equal(state, torch.get_rng_state())


def test_from_pretrained_initialises_what_the_checkpoint_lacks(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.layer = moecore.MoE(8, 5, 8, 2, bias=True, **OPTIONS["deepseek"])
            self.post_init()

    saved = Model(transformers.PretrainedConfig())
    kept = {"layer.experts.w_in": saved.layer.experts.w_in}
    saved.save_pretrained(tmp_path, state_dict=dict(kept))
    monkeypatch.setattr(torch, "empty_like", lambda tensor, **options: torch.full_like(tensor, 99, **options))
    loaded = Model.from_pretrained(tmp_path).state_dict()
    assert all(tensor.abs().max() < 1 for tensor in loaded.values())
    torch.testing.assert_close({key: loaded[key] for key in kept}, kept)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: moecore.MoE(8, 5, 4, 5), "top_k=5 is more than num_experts=4"),
        (lambda: moecore.MoE(8, 5, 0, 1), "num_experts must be a positive integer, not 0"),
        (lambda: moecore.MoE(8, 5.5, 4, 1), "intermediate_size must be a positive integer, not 5.5"),
        (lambda: moecore.MoE(8, 5, 4, 1, activation="tanh"), "not 'tanh'"),
        (lambda: moecore.MoE(8, 5, 4, 1, backend="gpu"), "not 'gpu'"),
        (lambda: moecore.MoE(8, 5, 4, 1)(torch.zeros(2, 16)), "H=8, but is [2, 16]"),
        (lambda: moecore.MoE(8, 5, 4, 1)(torch.zeros(2, 8, device="meta")), "x is on meta, but the layer is on cpu"),
        (lambda: moecore.MoE(8, 5, 4, 1)(torch.zeros(2, 3, 8), torch.ones(3, 2) > 0), "mask must be [2, 3] on cpu"),
        (lambda: moecore.MoE(8, 5, 4, 1, experts=[nn.Tanh()]), "1 modules, but num_experts=4"),
        (lambda: moecore.MoE(8, 5, 1, 1, experts=[nn.Linear(8, 3)])(torch.zeros(2, 8)), "[2, 8], not [2, 3]"),
        (lambda: moecore.MoE(8, 5, 4, 1, scorer=nn.Linear(8, 3))(torch.zeros(2, 8)), "[2, 4], not [2, 3]"),
        (lambda: moecore.MoE(8, 5, 4, 1, router=RoundRobin(), z_loss=0.1), "z_loss has no effect"),
        (lambda: moecore.MoE(8, 5, 4, 1, activation="relu", gated=True), "gated=True contradicts activation='relu'"),
    ],
)
def test_errors_quote_the_values(call, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        call()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: moecore.MoE(8, 5, 4, 1, capacity=2), "unexpected keyword argument 'capacity'"),
        (lambda: moecore.MoE(8, 5, 4, 1)(torch.zeros(2, 8), torch.zeros(2)), "mask must be bool or integer"),
        (lambda: moecore.MoE(8, 5, 4, 1, router=nn.Linear(8, 4))(torch.zeros(2, 8)), "goes in scorer="),
    ],
)
def test_wrong_types_are_refused(call, words):
    with pytest.raises(TypeError, match=words):
        call()
