import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import moecore
from tests.moecore.layers import seed  # noqa: F401


def plainly(function, x):
    return function(x)


def compiled(module, **options):
    torch._dynamo.reset()
    return torch.compile(module, fullgraph=True, backend="aot_eager", **options)


WRAPPERS = {
    "plain": plainly,
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
}
wrappers = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


class Model(nn.Module):
    """Calls its first layer three times, two of them inside one checkpoint."""

    def __init__(self, wrap=plainly, **options):
        super().__init__()
        options = {"balance_loss": 0.5, "z_loss": 0.1, **options}
        self.wrap, self.stem = wrap, nn.Linear(8, 8)
        self.first, self.second = (moecore.MoE(8, 4, 4, 2, **options) for _ in range(2))

    def forward(self, x):
        x = self.wrap(lambda x: x + self.first(x + self.first(x)), self.stem(x))
        return self.wrap(lambda x: (x + self.first(x + self.second(x))).tanh(), x)

    def by_hand(self, x):
        x, losses = self.stem(x), []

        def call(layer, x):
            y, loss = layer(x, return_loss=True)
            losses.append(loss)
            return y

        x = x + call(self.first, x + call(self.first, x))
        return (x + call(self.first, x + call(self.second, x))).tanh(), sum(losses)


def accumulate(model, run, batches, together=False):
    """Each micro-batch has its own loss scale. Returns the auxiliary losses and the gradients."""
    model.zero_grad()
    torch.manual_seed(1)
    values, totals = [], []
    for place, x in enumerate(batches):
        y, aux = run(x)
        values.append(aux.detach())
        totals.append((y.square().mean() + aux) * 2.0**place)
        if not together:
            totals.pop().backward()
    if together:
        sum(totals).backward()
    return values, [parameter.grad for parameter in model.parameters()]


@wrappers
@pytest.mark.parametrize("together", [False, True], ids=["accumulated", "one-backward"])
def test_aux_loss_under_checkpointing_accumulation_scaling_and_repeated_calls(wrap, together):
    model, batches = Model(wrap, noise=0.5, importance_loss=0.2), torch.randn(3, 20, 8)
    expected = accumulate(model, model.by_hand, batches)
    assert_close(accumulate(model, lambda x: (model(x), moecore.aux_loss(model)), batches, together), expected)


@pytest.mark.parametrize("style", ["model", "step", "layers", "checkpointed-layers"])
def test_aux_loss_under_torch_compile(style):
    model = Model(WRAPPERS["checkpoint"] if style == "checkpointed-layers" else plainly)
    batches = [torch.randn(tokens, 8) for tokens in (20, 31, 9)]
    expected = accumulate(model, model.by_hand, batches)
    torch._dynamo.mark_dynamic(batches[0], 0)
    forward = compiled(model) if style == "model" else model

    def step(x):
        return forward(x), moecore.aux_loss(model)

    if style.endswith("layers"):
        torch._dynamo.reset()
        for layer in model.first, model.second:
            layer.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(accumulate(model, compiled(step) if style == "step" else step, batches), expected)


def test_a_checkpoint_inside_torch_compile():
    layer, x = moecore.MoE(8, 4, 4, 2, track_load=True), torch.randn(1, 20, 8)
    expected = accumulate(layer, functools.partial(layer, return_loss=True), x)
    returning = compiled(lambda x: checkpoint(lambda x: layer(x, return_loss=True), x, use_reentrant=False))
    assert_close(accumulate(layer, returning, x), expected)
    inside = compiled(lambda x: checkpoint(layer, x, use_reentrant=False))
    assert_close(accumulate(layer, lambda x: (inside(x), moecore.aux_loss(layer)), x), expected)
    step = compiled(lambda x: (checkpoint(layer, x, use_reentrant=False), moecore.aux_loss(layer)), dynamic=True)
    assert_close(accumulate(layer, step, x), expected)
    assert moecore.expert_load(layer)[""].tokens.sum() == 4 * 40


@wrappers
def test_only_the_last_pass_counts(wrap):
    model, (old, new) = Model(wrap, balance_loss=None, z_loss=0), torch.randn(2, 20, 8)
    expected = model.by_hand(new)[1]
    model(old)
    finished = model(old).sum()
    finished.backward()
    y = model(new)
    with torch.no_grad():
        model.second(old)
        logged = moecore.aux_loss(model)
    total = moecore.aux_loss(model)
    assert total.requires_grad
    (y.sum() + total).backward()
    assert_close([logged, total, moecore.aux_loss(model)], [expected] * 3)


@pytest.mark.parametrize(("style", "keeps_output"), [("plain", False), *((style, True) for style in WRAPPERS)])
def test_a_discarded_pass_is_not_reported_for_any_layer(style, keeps_output):
    wrap = WRAPPERS[style]
    model, (old, new) = nn.Sequential(Model(wrap), Model(wrap)), torch.randn(2, 20, 8)
    middle, expected = model[0].by_hand(new)
    model(old)
    outputs = [model(new)]
    if not keeps_output:
        outputs.clear()
    assert_close(moecore.aux_loss(model), expected + model[1].by_hand(middle)[1])


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_reports_no_discarded_pass_and_keeps_no_graph(backend):
    torch._dynamo.reset()
    layer = moecore.MoE(8, 4, 4, 2)
    run = torch.compile(layer, fullgraph=True, backend=backend)
    for wrap in WRAPPERS.values():
        dropped, x = (torch.randn(20, 8, requires_grad=True) for _ in range(2))
        wrap(run, dropped)
        alive = weakref.ref(dropped)
        del dropped
        assert alive() is None
        first, second = wrap(run, x), wrap(run, 2 * x)
        assert_close(moecore.aux_loss(layer), layer(x, return_loss=True)[1] + layer(2 * x, return_loss=True)[1])
        del first, second


@wrappers
@pytest.mark.parametrize("attached", [False, True])
def test_the_backward_pass_takes_an_unused_output_out_of_the_value(wrap, attached):
    model, (old, new) = Model(wrap), torch.randn(2, 20, 8)
    expected = model.by_hand(new)[1]
    if attached:
        moecore.attach_aux_loss(model)
    kept = model(old)
    if attached:
        model(new).sum().backward()
    else:
        (model(new).sum() + (logged := moecore.aux_loss(model))).backward()
        assert_close(logged, expected)
    assert_close(moecore.aux_loss(model), expected)
    del kept


@wrappers
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_frozen_layer_stays_in_the_value(wrap):
    frozen, trained = model = nn.Sequential(moecore.MoE(8, 4, 4, 2).requires_grad_(False), moecore.MoE(8, 4, 4, 2))
    middle, expected = frozen(x := torch.randn(20, 8), return_loss=True)
    (trained(wrap(frozen, x)).sum() + (logged := moecore.aux_loss(model))).backward()
    assert_close(logged, expected + trained(middle, return_loss=True)[1])


@pytest.mark.parametrize("whole_step", [False, True])
def test_compiled_evaluation_leaves_no_layer_out(whole_step):
    model, x = nn.Sequential(moecore.MoE(8, 4, 4, 2, z_loss=0.1), moecore.MoE(8, 4, 4, 2)).eval(), torch.randn(20, 8)
    forward = model if whole_step else compiled(model)

    def step(x):
        return forward(x), moecore.aux_loss(model)

    run = compiled(step) if whole_step else step
    with torch.no_grad():
        with pytest.raises(RuntimeError, match=r"balance_loss=0\.01"):
            run(x)
        assert_close(run(x), (model(x), moecore.aux_loss(model)))


def test_a_skipped_layer_adds_nothing():
    model, x = Model(), torch.randn(20, 8)
    (model(x).sum() + moecore.aux_loss(model)).backward()
    model.second(x)
    assert_close(moecore.aux_loss(model), model.second(x, return_loss=True)[1])


def test_the_default_is_a_balance_loss_that_trains_the_router():
    layer, x = moecore.MoE(8, 4, 4, 1), torch.randn(400, 8) + 2
    optimizer, values = torch.optim.Adam(layer.router.parameters(), 0.02), []
    for _ in range(60):
        layer(x)
        values.append(moecore.aux_loss(layer))
        optimizer.zero_grad()
        values[-1].backward()
        optimizer.step()
    assert values[0] > 0.012 and values[-1].item() == pytest.approx(0.01, rel=0.05)
    with torch.inference_mode():
        layer.eval()(x)
        assert moecore.aux_loss(layer).item() == pytest.approx(0.01, rel=0.05)


@wrappers
@pytest.mark.parametrize("collects", [False, True])
def test_no_graph_outlives_its_backward_pass(wrap, collects):
    model, x = Model(wrap, balance_loss=None, z_loss=0), torch.randn(20, 8, requires_grad=True)
    gc.disable()
    try:
        total = model(x * 2).sum()
        (total + moecore.aux_loss(model) if collects else total).backward()
        alive = weakref.ref(x)
        del x, total
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("grad", [False, True])
def test_uncollected_calls_do_not_pile_up(grad):
    model = Model()
    with torch.set_grad_enabled(grad):
        for _ in range(30):
            model(torch.randn(20, 8))
    assert len(model.first.ledger.period.calls) <= 30


def test_copies_and_pickles_in_the_middle_of_a_step():
    model, x = Model(track_load=True), torch.randn(20, 8)
    y = model(x)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_close((twin(x), moecore.aux_loss(twin)), (y, moecore.aux_loss(model)))


def test_a_loss_that_would_be_wrong_is_refused():
    model, x = Model(WRAPPERS["reentrant"]), torch.randn(20, 8)
    with pytest.raises(RuntimeError, match="after the forward pass"):
        moecore.aux_loss(model)
    with pytest.raises(ValueError, match=r"this Linear holds no moecore\.MoE"):
        moecore.aux_loss(model.stem)
    y = model(x)
    with pytest.raises(RuntimeError, match="same backward pass"):
        moecore.aux_loss(model).backward()
    del y
    with pytest.raises(ValueError, match="not -1"):
        moecore.attach_aux_loss(model, -1)


@pytest.mark.parametrize("style", [*WRAPPERS, "compiled"])
def test_a_named_loss_that_nobody_collects_raises(style):
    model, x = Model(WRAPPERS.get(style, plainly)), torch.randn(20, 8)
    run = compiled(model) if style == "compiled" else model
    with pytest.raises(RuntimeError, match="attach_aux_loss"):
        run(x).sum().backward()
    y = run(x)
    moecore.aux_loss(model)
    y.sum().backward()
    if style != "compiled":
        run.eval()(x).sum().backward()
        for layer in model.first, model.second:
            layer.router.requires_grad_(False)
        run.train()(x).sum().backward()


def test_autograd_grad_sees_the_loss_or_raises():
    model, x = Model(), torch.randn(20, 8, requires_grad=True)
    layer, weight = model.first, model.first.router.weight
    for leaf in x, weight:
        y, loss = layer(x, return_loss=True)
        expected = [torch.autograd.grad(each, leaf, retain_graph=True) for each in (y.sum() + loss, loss)]
        y, loss = layer(x), moecore.aux_loss(layer)
        assert_close([torch.autograd.grad(each, leaf, retain_graph=True) for each in (y.sum() + loss, loss)], expected)
    for options in {}, {"retain_graph": True}, {"create_graph": True}:
        with pytest.raises(RuntimeError, match="names no router"):
            torch.autograd.grad(model(x).sum() + moecore.aux_loss(model), model.stem.weight, **options)


def test_a_gradient_penalty_may_come_before_the_loss_is_collected():
    model, x = Model(), torch.randn(20, 8, requires_grad=True)

    def gradients(y, collect):
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum() + y.sum() + collect(), list(model.parameters()))

    y, loss = model.by_hand(x)
    expected = gradients(y, lambda: loss)
    assert_close(gradients(model(x), lambda: moecore.aux_loss(model)), expected)


def test_an_unused_branch_gets_no_gradient_and_an_output_may_change_in_place():
    model, x = Model(), torch.randn(20, 8)
    y, loss = model.first(x, return_loss=True)
    expected = torch.autograd.grad(y.relu().sum() + loss, model.first.router.weight)
    y = model.first(x).relu_()
    unused = model.second(y)
    moecore.aux_loss(model.first).item()
    (y.sum() + moecore.aux_loss(model)).backward()
    assert_close((model.first.router.weight.grad,), expected)
    assert model.second.router.weight.grad is None and unused.requires_grad


def test_a_checkpoint_in_a_reentrant_checkpoint():
    model, batches = (
        Model(lambda f, x: WRAPPERS["reentrant"](lambda x: WRAPPERS["reentrant"](f, x), x)),
        torch.randn(3, 9, 8),
    )
    found = accumulate(model, lambda x: (model(x), moecore.aux_loss(model)), batches, together=True)
    assert_close(found, accumulate(model, model.by_hand, batches))


@pytest.mark.parametrize("saves", ["scatter_add", "mm", "sort", "add", "clone", "zeros", ""])
def test_selective_checkpointing_with_any_policy(saves):
    def policy(context, operator, *arguments, **options):
        return CheckpointPolicy.MUST_SAVE if saves in operator.__name__ else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    wrap = functools.partial(checkpoint, use_reentrant=False, context_fn=contexts)
    model, x = Model(wrap, track_load=True, bias_update_rate=0.1, capacity_factor=0.9), torch.randn(1, 20, 8)
    assert_close(
        accumulate(model, lambda x: (model(x), moecore.aux_loss(model)), x), accumulate(model, model.by_hand, x)
    )
    assert moecore.expert_load(model)["second"].tokens.sum() <= 2 * 40


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("way", ["assign", "to_empty", "copy", "framework"])
def test_the_bias_and_the_counts_survive_loading_and_casting(way, inference):
    def build():
        return moecore.MoE(8, 4, 4, 2, bias_update_rate=1e-3, track_load=True).requires_grad_(False)

    state, x = (
        {key: value.bfloat16().fill_(1) for key, value in build().state_dict().items()},
        torch.ones(5, 8).bfloat16(),
    )
    with torch.inference_mode(inference):
        with torch.device("meta" if way in ("assign", "to_empty") else "cpu"):
            layer = build().bfloat16()
        if way == "to_empty":
            layer.to_empty(device="cpu")
        layer.load_state_dict(state, assign=way == "assign")
        if way == "framework":
            layer.router.selection_bias = layer.router.selection_bias.bfloat16()
        layer = copy.deepcopy(layer) if way == "copy" else layer
        assert not moecore.expert_load(layer)[""].tokens.any()
        layer.eval()(x)
    layer.train()(x)
    moecore.update_bias(layer)
    assert_close(layer.router.selection_bias, torch.tensor([0.999, 0.999, 1.001, 1.001]))
    assert moecore.expert_load(layer)[""].tokens.tolist() == [10, 10, 0, 0]


def test_the_bias_balances_a_skewed_router_and_stays_in_float32():
    layer = moecore.MoE(8, 4, 4, 1, score="sigmoid", bias_update_rate=5e-3, track_load=True)
    x, spreads = torch.randn(800, 8) + 2, []
    for _ in range(150):
        layer(x)
        moecore.update_bias(layer)
        spreads.append(moecore.expert_load(layer, reset=True)[""].tokens.max())
    assert spreads[0] > 400 and spreads[-1] < 240 and moecore.aux_loss(layer) == 0
    bias = layer.router.selection_bias.clone()
    layer.bfloat16().eval()(x.bfloat16())
    moecore.update_bias(layer)
    assert_close(layer.state_dict()["router.selection_bias"], bias, rtol=0, atol=0)


@wrappers
def test_load_counts_each_call_once(wrap):
    model = Model(wrap, track_load=True, capacity_factor=0.1)
    for _ in range(2):
        (model(torch.randn(40, 8)).sum() + moecore.aux_loss(model)).backward()
    loads = moecore.expert_load(model, reset=True)
    assert {name: load.tokens.tolist() for name, load in loads.items()} == {"first": [12] * 4, "second": [4] * 4}
    assert loads["first"].dropped.item() == pytest.approx(0.9)
    assert not any(value.any() for value in moecore.expert_load(model)["first"])


def test_plots_layers_by_experts(tmp_path):
    pytest.importorskip("matplotlib")
    model = nn.Sequential(moecore.MoE(8, 4, 4, 2, track_load=True), moecore.MoE(8, 4, 6, 2, track_load=True))
    model(torch.randn(30, 8))
    figure = moecore.plot_load(model)
    figure.savefig(tmp_path / "load.png")
    cells = figure.axes[0].images[0].get_array()
    assert cells[1].tolist() == pytest.approx((moecore.expert_load(model)["1"].tokens / 10).tolist())
    assert cells.mask[0].tolist() == [False] * 4 + [True] * 2


def test_what_was_not_asked_for_names_its_option():
    with pytest.raises(ValueError, match="track_load=True"):
        moecore.expert_load(Model())
    with pytest.raises(ValueError, match="bias_update_rate"):
        moecore.update_bias(Model())
