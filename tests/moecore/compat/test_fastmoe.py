import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from moecore.compat import fastmoe
from moecore.compat.fastmoe import functions, gates
from moecore.compat.fastmoe.transformer import _Expert
from tests.moecore.layers import seed, with_gradients  # noqa: F401

T, H, E = 50, 8, 4


def build(num_expert=E, **options):
    return fastmoe.FMoETransformerMLP(num_expert, H, 6, **options)


def first_come(ids, capacity):
    ranks = (F.one_hot(ids.flatten(), E).cumsum(0) - 1).gather(1, ids.view(-1, 1)).view_as(ids)
    return ids.masked_fill(ranks >= capacity, -1)


@pytest.mark.parametrize(("training", "rate"), [(True, 0.5), (False, 0.9)])
def test_gshard_gate(training, rate):
    gate, x = gates.GShardGate(H, E, 1, capacity=(0.5, 0.9)).train(training), torch.randn(T, H)
    logits = gate.gate(x)
    best, ids = logits.topk(2)
    loss = (F.one_hot(ids[:, 0], E).float().mean(0) * logits.softmax(1).mean(0)).mean() * E**2
    ids = first_come(ids, math.ceil(rate * T) * 2 // E)
    torch.manual_seed(1)
    ids[2 * best.softmax(1)[:, 1] < torch.rand(T), 1] = -1
    torch.manual_seed(1)
    assert_close((*gate(x), gate.get_loss()), (ids, best.softmax(1), loss))


def test_dc_gate():
    gate, x = gates.DCGate(H, E, 1, capacity=(0.3, 0.3), random_routing=False), torch.randn(T, H)
    best, ids = gate.gate(x).topk(2)
    assert_close(gate(x), (first_come(ids, math.ceil(0.3 * T)), best.softmax(1)))


def test_zero_gate():
    layer, x = build(gate=gates.ZeroGate), torch.randn(T, H)
    assert_close(layer(x), by_hand(layer.experts, 0, x))


@pytest.mark.parametrize("fraction", [0.1, 0.99])
def test_faster_gate(fraction, monkeypatch):
    monkeypatch.setenv("FMOE_TOPO_GPUS_PER_NODE", "2")
    monkeypatch.setenv("FMOE_TOPO_OUTGOING_FRACTION", str(fraction))
    gate, x = gates.gen_faster_gate(rank=3)(H, 2, 4), torch.randn(T, H)  # Its node has experts 4 to 7.
    logits = gate.gate(x)
    best, expected = logits.topk(2)
    if fraction == 0.1:
        first, expected = expected[:, 0], logits[:, 4:].topk(2).indices + 4
        for token in [token for token in best[:, 0].argsort(descending=True) if first[token] < 4][:5]:
            expected[token, 1] = first[token]
    assert_close(gate(x), (expected, logits.gather(1, expected).softmax(1)))


def by_hand(experts, e, x):
    hidden = experts.activation(x @ experts.htoh4.weight[e].T + experts.htoh4.bias[e])
    return hidden @ experts.h4toh.weight[e].T + experts.h4toh.bias[e]


def dense(layer, x, compute):
    ids, weights = layer.gate(x)
    each = torch.stack([compute(e, x) for e in range(E)], dim=1)
    return (each[torch.arange(len(x))[:, None], ids] * (weights * (ids >= 0))[..., None]).sum(1)


class Own(nn.Linear):
    def forward(self, rows, count):
        assert count.tolist() == [len(rows)]
        return super().forward(rows)


def test_fmoe_with_your_own_experts_and_dropped_slots():
    gate = lambda *sizes: gates.GShardGate(*sizes, capacity=(0.5, 0.5), random_routing=False)  # noqa: E731
    layer, x = fastmoe.FMoE(None, H, gate=gate, expert=[lambda d: Own(d, 3)] * E), torch.randn(T, H, requires_grad=True)
    expected = dense(layer, x, lambda e, x: layer.experts[e](x, torch.tensor([T])))
    assert_close(*(with_gradients(y, x, *layer.parameters()) for y in (layer(x), expected)))


def test_fmoe_with_stacked_experts_and_several_inputs():
    class Both(_Expert):
        def forward(self, inputs, counts):
            return {"fused": super().forward(inputs["a"], counts), "first": self.htoh4(inputs["b"], counts)}

    class Gate(gates.NaiveGate):
        def forward(self, inputs):
            return super().forward(inputs["a"] if isinstance(inputs, dict) else inputs)

    layer, x = fastmoe.FMoE(E, H, gate=Gate), torch.randn(T, H)
    layer.experts = experts = Both(E, H, 6, F.gelu)
    nn.init.normal_(experts.htoh4.bias), nn.init.normal_(experts.h4toh.bias)
    first = dense(layer, x, lambda e, x: -x @ experts.htoh4.weight[e].T + experts.htoh4.bias[e])
    assert_close(
        layer({"a": x, "b": -x}), {"fused": dense(layer, x, lambda e, x: by_hand(experts, e, x)), "first": first}
    )


def test_the_helpers_sort_scatter_and_gather():
    ids, x = torch.tensor([[2, -1], [0, 2], [-1, 0]]), torch.arange(1.0, 4).unsqueeze(1)
    slots, local, arriving, counts, total = functions.prepare_forward(ids, 3, 1)
    assert (slots.tolist(), local.tolist(), counts.tolist(), total) == ([2, 5, 0, 3], [2, 0, 2], [2, 0, 2], 4)
    rows = functions.MOEScatter.apply(x, slots // 2, local, arriving, total, 1)
    assert functions.MOEGather.apply(rows, slots, local, arriving, 6, 1).flatten().tolist() == [1, 0, 2, 2, 0, 3]


def test_a_seed_gives_the_values_of_one_module_for_each_expert():
    torch.manual_seed(1)
    apart = fastmoe.FMoE(E, H, expert=lambda d_model: _Expert(1, d_model, 6, nn.GELU()))
    torch.manual_seed(1)
    stacked, x = build(), torch.randn(T, H)
    assert_close(stacked.state_dict(), apart.state_dict(), rtol=0, atol=0)
    assert_close(stacked(x), apart(x))


def test_an_initialiser_finds_the_projections_and_each_expert_can_be_written():
    layer = build().apply(lambda m: isinstance(m, fastmoe.FMoELinear) and nn.init.ones_(m.weight))
    first, second, third, _ = layer.experts
    first.htoh4.weight.data = torch.full((1, 6, H), 2.0)
    nn.init.constant_(second.htoh4.weight, 3)
    third.htoh4.weight = nn.Parameter(torch.full((1, 6, H), 4.0))
    assert layer.experts.htoh4.weight.mean((1, 2)).tolist() == [2, 3, 4, 1] and (layer.experts.h4toh.weight == 1).all()
    x = torch.randn(T, H)
    y = layer.experts[2](x, torch.tensor([T]))
    assert_close(y, by_hand(layer.experts, 2, x))
    y.sum().backward()
    assert layer.experts[2].htoh4.weight.grad.any() and not layer.experts[1].htoh4.weight.grad.any()


def test_switch_gate_in_training():
    gate, x = gates.SwitchGate(H, E, 1, capacity=(0.9, 2.4)), torch.randn(T, H)
    torch.manual_seed(1)
    scores = (gate.gate(x) + 0.9 + 0.2 * torch.rand(T, E)).softmax(1)
    ids = first_come(scores.argmax(1, keepdim=True), math.ceil(0.9 * T / E))
    kept = ids[ids >= 0]
    loss = E * (kept.bincount(minlength=E) * scores.sum(0)).sum() / len(kept) ** 2
    torch.manual_seed(1)
    assert_close((*gate(x), gate.get_loss()), (ids, scores.amax(1, keepdim=True), loss))


@pytest.mark.parametrize("training", [True, False])
def test_noisy_gate(training):
    gate, x = gates.NoisyGate(H, E, 1, 1).train(training), torch.randn(T, H)
    clean, spread = x @ gate.w_gate, (F.softplus(x @ gate.w_noise) + 0.01) * training
    torch.manual_seed(1)
    top, ids = (clean + spread * torch.randn(T, E)).topk(2)
    chosen = F.one_hot(ids[:, 0], E).bool()
    load = torch.distributions.Normal(0, 1).cdf((clean - torch.where(chosen, top[:, 1:], top[:, :1])) / spread).sum(0)
    loss = sum(total.var() / total.mean() ** 2 for total in (load, chosen.float().sum(0)))
    torch.manual_seed(1)
    assert_close((*gate(x), gate.get_loss()), (ids[:, :1], torch.ones(T, 1), loss))


@pytest.mark.parametrize("gate", [gates.NaiveGate, gates.NoisyGate, gates.GShardGate, gates.SwitchGate, gates.DCGate])
@pytest.mark.parametrize("tokens", [0, T])
def test_trains_under_autocast_and_hands_its_loss_over_once(gate, tokens):
    layer = build(gate=gate, top_k=1 if gate is gates.SwitchGate else 2, expert_dp_comm="dp")
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(torch.randn(tokens, H))
    assert layer.gate.get_loss(clear=False).dtype == torch.float32 and layer.gate.has_loss
    (y.sum() + layer.gate.get_loss()).backward()
    assert not layer.gate.has_loss and all(p.grad.isfinite().all() for p in layer.parameters())
    assert all(p.dp_comm == ("gate" if name.startswith("gate") else "dp") for name, p in layer.named_parameters())


@pytest.mark.parametrize("saved", ["per_expert", "fused"])
def test_both_layouts_load_with_the_activations_parameters(saved):
    source, x = build(activation=nn.PReLU(init=0.7), checkpoint_layout=saved), torch.randn(T, H)
    state = source.state_dict()
    prefix, leading = ("experts.", E) if saved == "fused" else ("experts.3.", 1)
    assert state[f"{prefix}htoh4.weight"].shape == (leading, 6, H) and f"{prefix}activation.weight" in state
    for layout in "per_expert", "fused":
        layer = build(activation=nn.PReLU(), checkpoint_layout=layout)
        layer.load_state_dict(state)
        assert torch.equal(layer(x), source(x))


def test_a_checkpoint_with_other_experts_is_refused():
    with pytest.raises(RuntimeError, match=re.escape("htoh4.weight is [2, 6, 8] over its 2 experts, but [4, 6, 8]")):
        build().load_state_dict(build(2).state_dict(), strict=False)
    state = build().state_dict()
    del state["experts.2.h4toh.bias"]
    with pytest.raises(RuntimeError, match=re.escape("lacks experts.2.h4toh.bias")):
        build().load_state_dict(state, strict=False)


def test_gate_hook_and_mask():
    seen, x, kinds = [], torch.randn(T, H), torch.arange(T) % 3
    layer = build(gate_hook=lambda *arguments: seen.append(arguments), gate_bias=False)
    expected = layer(x) * (kinds == 0)[:, None] + 5 * (kinds == 1)[:, None]
    layer.mask, layer.mask_dict = kinds, {1: torch.full((H,), 5.0)}
    assert_close((layer(x), seen[0]), (expected, (*layer.gate(x), None)))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: build(world_size=2), "pass world_size=1"),
        (lambda: build(gate=gates.SwitchGate), "SwitchGate needs top_k=1, not 2"),
        (lambda: build(top_k=5), "from 1 to the 4 experts, not 5"),
        (lambda: setattr(build().experts[1], "activation", nn.Tanh()), "set layer.experts.activation"),
    ],
)
def test_what_cannot_be_honoured_names_the_alternative(call, words):
    with pytest.raises((ValueError, AttributeError), match=re.escape(words)):
        call()
