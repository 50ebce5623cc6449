import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import moecore
from moecore.compat import tutel
from moecore.compat.tutel.experts import FusedExpertsNetwork
from tests.moecore.layers import seed, with_gradients  # noqa: F401

H, E = 8, 4
# Recorded from Tutel ac0e51b on the CPU.
CURVES = [
    ("top", "ffn", [8.030526, 1.042296, 1.029399]),
    ("cosine_top", "ffn", [7.989333, 1.533221, 1.116111]),
    ("top", "llama_ffn", [4.47721, 4.471331, 4.460068]),
]


def build(gate=(), experts=(), model_dim=H, **options):
    experts = {"type": "ffn", "num_experts_per_device": E, "hidden_size_per_expert": 6, **dict(experts)}
    return moecore.compat.tutel.moe_layer({"type": "top", "k": 2, **dict(gate)}, model_dim, experts, **options)


def with_biases(layer):
    for bias in layer.experts.batched_fc1_bias, layer.experts.batched_fc2_bias:
        nn.init.normal_(bias)
    return layer


def expert(layer, index, x):
    ffn = layer.experts
    hidden = ffn.activation_fn(x @ ffn.batched_fc1_w[index].T + ffn.batched_fc1_bias[index])
    return hidden @ ffn.batched_fc2_w[index] + ffn.batched_fc2_bias[index]


def by_loops(layer, x, capacity, top_k=2, compute=expert):
    weights, ids = (x @ layer.gates[0].wg.weight.T).softmax(1).topk(top_k)
    order = weights[:, 0].argsort(descending=True) if layer.batch_prioritized_routing else range(len(x))
    if layer.normalize_gate and top_k > 1:
        weights = weights / weights.sum(1, keepdim=True)
    room, rows = [capacity] * E, [0 * compute(layer, 0, row) for row in x]
    for choice in range(top_k):
        for token in order:
            index, weight = ids[token, choice], weights[token, choice]
            room[index] -= 1
            if room[index] >= 0:
                before, after = (1, weight) if layer.is_postscore else (weight, 1)
                rows[token] = rows[token] + after * compute(layer, index, before * x[token])
    return torch.stack(rows)


@pytest.mark.parametrize(("gate", "kind", "curve"), CURVES)
def test_the_same_seeds_give_the_real_tutels_losses(gate, kind, curve):
    experts = {"type": kind, "hidden_size_per_expert": 24, "activation_fn": lambda x: F.relu(x)}
    layer = build({"type": gate}, experts, model_dim=16, seeds=(1, 2, 3))
    x, optimizer = 4 * torch.randn(2, 32, 16), torch.optim.SGD(layer.parameters(), lr=0.1)
    for expected in curve:
        optimizer.zero_grad()
        loss = F.nll_loss(layer(x).sum(2).log_softmax(1), torch.zeros(2, dtype=torch.long)) + layer.l_aux
        loss.backward()
        optimizer.step()
        assert loss.item() == pytest.approx(expected, rel=1e-5)


def test_only_a_lambda_that_does_nothing_but_call_is_fused():
    def twice(x):
        return F.relu(F.relu(x))

    for function, fused in (lambda x: F.gelu(x), F.gelu), (lambda z: torch.nn.functional.silu(z), F.silu):
        assert build(experts={"activation_fn": function}).experts.activation_fn is fused
    for function in twice, lambda x: F.relu(-x), lambda x: F.gelu(x, approximate="tanh"), lambda x: F.elu(x):
        assert build(experts={"activation_fn": function}).experts.activation_fn is function


@pytest.mark.parametrize(
    ("options", "call", "capacity"),
    [
        ({}, {}, 16),
        ({"gate": {"capacity_factor": 0}}, {}, 99),
        ({"gate": {"capacity_factor": -0.5}}, {}, 8),
        ({"gate": {"capacity_factor": 0.5}}, {"capacity_factor": 0}, 99),
        ({"gate": {"capacity_factor": 0.1}}, {}, 0),
        ({"a2a_ffn_overlap_degree": 5}, {"capacity_factor": 0.5}, 10),
        ({"normalize_gate": False, "batch_prioritized_routing": True}, {"top_k": 3, "capacity_factor": 0.7}, 15),
        ({"is_postscore": False}, {"capacity_factor": 0.5}, 8),
        ({"experts": {"output_dim": 3}}, {}, 16),
        ({"experts": {"output_dim": 11, "activation_fn": nn.Sequential(nn.ReLU(inplace=True))}}, {}, 16),
        ({"experts": {"activation_fn_with_self": lambda z, self: z.tanh() * self.hidden_size}}, {}, 16),
    ],
)
def test_options_follow_tutels_rules(options, call, capacity):
    layer, x = with_biases(build(**options)), torch.randn(30, H, requires_grad=True)
    leaves = x, *layer.parameters()
    expected = by_loops(layer, x, capacity, call.get("top_k", 2))
    assert_close(with_gradients(layer(x, **call), *leaves), with_gradients(expected, *leaves), rtol=1e-4, atol=1e-4)
    assert layer.dispatch_count.sum() == 30 * call.get("top_k", 2)


def test_llama_experts_with_an_activation_that_is_not_fused():
    fused, x = build(experts={"type": "llama_ffn"}), 10 * torch.randn(30, H)
    unfused = copy.deepcopy(fused)
    unfused.experts.activation_fn = nn.Sequential(nn.SiLU(inplace=True))
    assert_close(*(with_gradients(100 * layer(x), *layer.parameters()) for layer in (unfused, fused)))


class Batched(nn.Module):
    def __init__(self, model_dim, num_experts_per_device, sharded_count, width):
        super().__init__()
        self.w = nn.Parameter(torch.randn(num_experts_per_device, model_dim, width))

    def forward(self, x, ctx):
        assert ctx.num_global_experts == len(x)
        return (x.flatten(2) @ self.w).cos().unflatten(2, (*x.shape[2:-1], -1))


@pytest.mark.parametrize(("factor", "capacity"), [(0.5, 8), (0, 99), (-0.5, 8)])
@pytest.mark.parametrize("is_postscore", [True, False])
def test_custom_experts_get_padded_batches(factor, capacity, is_postscore):
    gate = {"type": "top", "k": 2, "capacity_factor": factor}
    experts = {"type": "custom", "module": Batched, "count_per_node": E, "width": 6}
    layer, x = moecore.compat.tutel.moe_layer(gate, H, experts, is_postscore=is_postscore), torch.randn(30, H)
    expected = by_loops(layer, x, capacity, compute=lambda layer, index, row: (row @ layer.experts.w[index]).cos())
    assert_close(layer(x.view(30, 2, 4), reserve_dims=2), expected.view(30, 2, 3))
    assert_close(with_gradients(layer(x), *layer.parameters()), with_gradients(expected, *layer.parameters()))


def test_a_subclass_of_the_built_in_experts_gets_padded_batches():
    class Doubled(FusedExpertsNetwork):
        def forward(self, x, ctx):
            return 2 * super().forward(x, ctx)

    plain, doubled = (build(experts=kind, seeds=(1, 2, 3)) for kind in ({}, {"type": "custom", "module": Doubled}))
    x = torch.randn(30, H)
    assert_close(doubled(x), 2 * plain(x))


@pytest.mark.parametrize(("factor", "capacity"), [(0.5, 9), (0, None), (-0.5, 9)])
@pytest.mark.parametrize("is_postscore", [True, False])
def test_a_layer_made_of_the_routing_functions(factor, capacity, is_postscore):
    layer = with_biases(build(is_postscore=is_postscore, batch_prioritized_routing=True))
    x = torch.randn(30, H, requires_grad=True)
    scores = layer.gates[0](x).softmax(1)
    critical, loss = tutel.top_k_routing(scores, 2, capacity_factor=factor, batch_prioritized_routing=True, alignment=3)
    ids, counts = tutel.get_topk_selection(critical)
    assert torch.equal(ids, scores.topk(2).indices) and torch.equal(counts, ids.flatten().bincount())
    assert_close(loss, E * (F.one_hot(ids[:, 0], E).float().mean(0) * scores.mean(0)).sum())

    batch = tutel.fast_encode(x, critical, is_postscore)
    assert batch.shape == (E, capacity or -(-counts.max() // 3) * 3, H)
    y = tutel.fast_decode(torch.stack([expert(layer, *each) for each in enumerate(batch)]), critical, is_postscore)
    leaves = x, *layer.parameters()
    assert_close(with_gradients(y, *leaves), with_gradients(by_loops(layer, x, batch.shape[1]), *leaves))

    tokens, choices = (tutel.get_reversed_sample_ids(critical, kind) for kind in ("sample_id", "top_id"))
    filled = tokens >= 0
    assert torch.equal(filled.sum(1), counts.clamp(max=batch.shape[1])) and torch.equal(filled, choices >= 0)
    assert torch.equal(ids[tokens[filled], choices[filled]], filled.nonzero()[:, 0])
    assert torch.equal(tutel.fast_encode(x, critical), x[tokens] * filled.unsqueeze(2))


def test_a_dispatcher_for_routing_of_your_own():
    ids, x = torch.tensor([1, 0, 1, 1]), torch.arange(1.0, 5).unsqueeze(1)
    places = (tutel.fast_cumsum_sub_one(F.one_hot(ids)) * F.one_hot(ids)).sum(1)
    dispatcher = tutel.fast_dispatcher(2, 2, 1, torch.float32)
    dispatcher.update([ids], [places], [torch.full((4,), 0.5)])
    assert dispatcher.encode(x).flatten().tolist() == [2, 0, 1, 3]
    assert dispatcher.decode(dispatcher.encode(x)).flatten().tolist() == [0.5, 1, 1.5, 0]


def test_system(tmp_path, monkeypatch, capsys):
    system = tutel.system
    for name in "WORLD_SIZE", "RANK", "OMPI_COMM_WORLD_SIZE":
        monkeypatch.delenv(name, raising=False)
    session = system.init_data_model_parallel(backend="gloo")
    assert system.get_local_session() is session and not session.is_distributed
    assert (session.global_size, session.model_group, session.local_device.type) == (1, None, "cpu")
    session.dist_print("once")
    assert system.record_time() <= system.record_time() and system.perform(lambda: None, 2) > 0
    assert capsys.readouterr().out.startswith("once")
    path = system.apply_rank_size_from_pattern(str(tmp_path / "{size}/{rank}.npy"), 1, 8)
    system.save(torch.arange(3), path)
    assert system.load(tmp_path / "8/1.npy").tolist() == [0, 1, 2]
    system.cache().set("a", 1)
    assert (system.cache().get("a"), system.cache().get(), system.cache().reset(), system.cache().get()) == (
        1,
        [1],
        None,
        [],
    )


def test_several_gates_and_a_custom_one():
    class Gate(nn.Module):
        def __init__(self, model_dim, num_global_experts, favourite):
            super().__init__()
            self.top_k, self.capacity_factor, self.logits = 1, 0, 99 * torch.eye(num_global_experts)[favourite]

        def forward(self, x):
            return self.logits.expand(len(x), -1)

    gates = [{"type": "top", "k": 9}, {"type": "custom", "module": Gate, "favourite": 3}]
    experts = {"type": "ffn", "count_per_node": E, "hidden_size_per_expert": 6}
    before, x = copy.deepcopy((gates, experts)), torch.randn(10, H)
    layer = moecore.compat.tutel.moe_layer(gates, H, experts, result_func=lambda y: (y, y.l_aux))
    assert_close(layer(x, gate_index=1), (expert(layer, 3, x), torch.tensor(4.0)))
    assert layer.gates[0].top_k == E and (gates, experts) == before
    assert moecore.compat.tutel.moe_layer("Top2Gate", H, experts).gates[0].top_k == 2


def test_the_load_and_importance_loss():
    layer, x = build({"gate_noise": 2.0}, is_gshard_loss=False), torch.randn(50, H)
    torch.manual_seed(1)
    logits = x @ layer.gates[0].wg.weight.T
    threshold = (logits + 2.0 / E * torch.randn(50, E)).topk(2).values[:, 1:]
    load = torch.distributions.Normal(0, 2.0 / E).cdf(logits.softmax(1) - threshold).sum(0)
    torch.manual_seed(1)
    assert_close(layer(x).l_aux, sum(t.var() / t.mean() ** 2 for t in (load, logits.softmax(1).sum(0))) / 2)


def test_seeds_and_scan_expert_func():
    first, second = (
        build(seeds=(1, expert_seed, 7), scan_expert_func=lambda name, p: setattr(p, "skip_allreduce", name))
        for expert_seed in (2, 3)
    )
    assert torch.initial_seed() == 7 and torch.equal(first.gates[0].wg.weight, second.gates[0].wg.weight)
    assert not torch.equal(first.experts.batched_fc1_w, second.experts.batched_fc1_w)
    assert all(p.skip_allreduce == name for name, p in first.get_parameter_iterator("local_experts"))
    assert [hasattr(p, "skip_allreduce") for _, p in first.get_parameter_iterator("gate")] == [False]


def test_an_fp32_gate_stays_so_in_a_half_model():
    layer = build({"fp32_gate": True}).bfloat16()
    assert layer(torch.randn(5, H)).dtype == torch.float32 == layer.gates[0].wg.weight.dtype


def test_loads_a_legacy_checkpoint_and_refuses_another_expert_count():
    source, layer = build().state_dict(), build()
    legacy = {key: value.unsqueeze(1) if "bias" in key else value for key, value in source.items() if key[0] != "_"}
    layer.load_state_dict(legacy)
    assert_close(layer.state_dict(), source)
    with pytest.raises(RuntimeError, match="_num_global_experts is 8 in the checkpoint, but 4"):
        layer.load_state_dict(source | {"_num_global_experts": torch.tensor(8)})


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: build({"type": "hash"}), "top, cosine_top, or custom with a 'module', not 'hash'"),
        (lambda: build({"jitter": 1}), "does not take: 'jitter'"),
        (lambda: build(experts={"num_experts_per_device": -2}), "n divides the 1 processes, not -2"),
        (lambda: build(experts={"implicit_dropout_p": 0.1}), "use nn.Dropout in activation_fn"),
        (lambda: build(is_gshard_loss=False)(torch.zeros(2, H)), "needs a positive 'gate_noise'"),
        (lambda: build()(torch.zeros(2, 2, 4), reserve_dims=2), "reserve_dims=2 needs custom experts"),
        (lambda: build()(torch.zeros(2, 4)), "[samples, ..., 8], but is [2, 4]"),
    ],
)
def test_what_cannot_be_honoured_names_the_alternative(call, words):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=re.escape(words)):
        call()


def test_tutels_environment_variables_are_not_ignored(monkeypatch):
    monkeypatch.setenv("CAP_FACTOR", "2")
    with pytest.raises(ValueError, match=r"CAP_FACTOR=2 is set.*'capacity_factor' in gate_type"):
        build()
