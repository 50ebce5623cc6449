"""Each router against its paper's rule, written out as plain loops."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import moecore
from moecore import reference
from moecore.routing import score
from tests.moecore.layers import OPTIONS, seed, with_gradients  # noqa: F401

T, H, E = 40, 16, 8


def router(top_k=2, **options):
    return moecore.MoE(H, 4, E, top_k, dtype=torch.float64, **options).router


def tokens(count=T):
    return torch.randn(count, H, dtype=torch.float64)


def dense(routing):
    """[T, E] weights, whatever the order of the slots."""
    table = routing.logits.new_zeros(len(routing.logits), E + 1)
    rows = torch.arange(len(table)) if routing.tokens is None else routing.tokens
    return table.index_put((rows[:, None], routing.expert_ids), routing.weights)[:, :E]


def only_best(scores, k, merit=None):
    merit = scores if merit is None else merit
    return scores * (merit >= merit.topk(k).values[:, -1:])


def test_softmax_after_top_k_with_a_bias():
    gpt_oss, x = router(4, router_bias=True), tokens()
    torch.nn.init.normal_(gpt_oss.bias)
    best, ids = (x @ gpt_oss.weight.T + gpt_oss.bias).topk(4)
    assert_close(dense(gpt_oss(x)), torch.zeros(T, E).double().scatter(1, ids, best.softmax(1)))


def test_deepseek_v3():
    deepseek, x = router(3, score="sigmoid", groups=2, top_groups=1, scale=2.5, bias_update_rate=1e-3), tokens()
    deepseek.selection_bias.normal_(-2, 0.2)  # Negative merits must still beat the excluded groups.
    expected = torch.zeros(T, E).double()
    for token, scores in enumerate((x @ deepseek.weight.T).sigmoid()):
        merit = (scores + deepseek.selection_bias).tolist()
        group = max((range(4), range(4, 8)), key=lambda members: sum(sorted(merit[e] for e in members)[-2:]))
        chosen = sorted(group, key=merit.__getitem__)[-3:]
        expected[token, chosen] = 2.5 * scores[chosen] / scores[chosen].sum()
    assert_close(dense(deepseek(x)), expected)


@pytest.mark.parametrize("options", [{}, {"score": "sigmoid", "groups": 4, "top_groups": 2}, {"renormalize": False}])
def test_ties_go_to_the_lowest_index_and_the_best_comes_first(options):
    tied = router(3, router_bias=True, **options)
    assert tied(0 * tokens(1)).expert_ids.tolist() == [[0, 1, 2]]
    torch.nn.init.constant_(tied.bias[5:6], 1)
    assert tied(0 * tokens(1)).expert_ids.tolist() == [[5, 0, 1]]


@pytest.mark.parametrize("renormalize", [False, True])
def test_sqrtsoftplus(renormalize):
    rooted, x = router(score="sqrtsoftplus", renormalize=renormalize), tokens()
    expected = only_best(F.softplus(x @ rooted.weight.T).sqrt(), 2)
    expected = F.normalize(expected, p=1) if renormalize else expected
    assert_close(with_gradients(dense(rooted(x)), rooted.weight), with_gradients(expected, rooted.weight))


@pytest.mark.parametrize("kind", ["sigmoid", "sqrtsoftplus"])
def test_tiny_scores_cannot_switch_the_layer_off(kind):
    layer, x, results = moecore.MoE(H, 4, E, 2, score=kind, router_bias=True), tokens().float(), []
    for shift in -25, -300:
        torch.nn.init.constant_(layer.router.bias, shift)
        y, loss = layer(x, return_loss=True)
        results.append([loss, *with_gradients(y + loss, layer.router.weight)])
    assert_close(*results, rtol=1e-3, atol=1e-4)


def test_the_sequence_wise_loss_is_the_mean_over_sequences_that_are_not_all_padding():
    layer = moecore.MoE(H, 4, E, 2, score="sigmoid", sequence_balance_loss=0.5, dtype=torch.float64)
    x, lengths, weight, each = tokens(40).view(4, 10, H), (10, 0, 3, 7), layer.router.weight, []
    for sequence, length in zip(x, lengths, strict=True):
        if length:
            scores = (sequence[:length] @ weight.T).sigmoid()
            shares = scores.topk(2).indices.flatten().bincount(minlength=E).double() * E / (2 * length)
            each.append((shares * F.normalize(scores, p=1).mean(0)).sum())
    loss = layer(x, torch.arange(10) < torch.tensor(lengths)[:, None], return_loss=True)[1]
    assert_close(with_gradients(loss, weight), with_gradients(0.5 * sum(each) / 3, weight))


def test_cosine():
    cosine, x = router(scorer=moecore.CosineScorer(H, E, 5, temperature=0.25, dtype=torch.float64)), tokens()
    angles = F.cosine_similarity(cosine.scorer.projection(x)[:, None], cosine.scorer.embeddings, dim=2)
    assert_close(cosine(x).logits, 4 * angles)
    torch.nn.init.constant_(cosine.scorer.log_scale, 50)
    assert_close(cosine(x).logits, 100 * angles)


def test_switch_jitters_the_input_in_training_only():
    switch, x = router(1, jitter=0.1), torch.eye(H).double().repeat(50, 1)
    clean = x @ switch.weight.T
    ratios = switch(x).logits / clean
    assert 0.9 <= ratios.min() < 0.91 and 1.09 < ratios.max() <= 1.1
    assert_close(dense(switch.eval()(x)), only_best(clean.softmax(1), 1))


def test_gshard_keeps_the_second_choice_by_twice_its_weight():
    gshard, x = router(random_second=True), (3 * tokens(1)).expand(20_000, -1)
    routing = gshard(x)
    assert (routing.expert_ids[:, 0] == routing.logits.argmax(1)).all()
    assert (routing.expert_ids[:, 1] >= 0).double().mean() == pytest.approx(2 * routing.weights[0, 1].item(), abs=0.01)
    assert (gshard.eval()(x).expert_ids >= 0).all()


@pytest.mark.parametrize(("noise", "deviation"), [(0.3, 0.3), ("learned", math.log(2) + 0.01)])
def test_noise_in_training_only(noise, deviation):
    noisy, x = router(noise=noise), tokens(5000)
    routing = noisy(x)
    assert (routing.noisy_logits - routing.logits).std().item() == pytest.approx(deviation, rel=0.02)
    assert_close(dense(routing), F.normalize(only_best(routing.noisy_logits.softmax(1), 2), p=1))
    assert torch.equal(noisy.eval()(x).noisy_logits, routing.logits)


def test_expert_choice():
    layer, x = moecore.MoE(H, 4, E, 2, select="expert_choice", dtype=torch.float64), tokens(41).requires_grad_()
    weights = only_best((x @ layer.router.weight.T).softmax(1).T, math.ceil(41 * 2 / E)).T
    expected = reference.experts(x, torch.arange(E).expand(41, E), weights, *layer.experts.parameters())
    assert_close(with_gradients(layer(x), x, *layer.parameters()), with_gradients(expected, x, *layer.parameters()))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.integers(0, 60), st.integers(1, 4), st.sampled_from([1, 5, 10, 11, 25]), st.sampled_from(["position", "score"])
)
def test_capacity(count, top_k, tenths, drop):
    torch.manual_seed(count)
    limited, x = router(top_k, capacity_factor=tenths / 10, drop=drop), tokens(count)
    scores, ids = (x @ limited.weight.T).softmax(1).topk(top_k)
    queue = [(token, choice) for choice in range(top_k) for token in range(count)]
    if drop == "score":
        queue.sort(key=lambda slot: -scores[slot])
    room = [-(-tenths * top_k * count // (10 * E))] * E
    for slot in queue:
        room[ids[slot]] -= 1
        if room[ids[slot]] < 0:
            ids[slot] = -1
    assert torch.equal(limited(x).expert_ids, ids)
    assert (limited.eval()(x).expert_ids >= 0).all()


def test_evaluation_has_its_own_capacity_and_it_is_exact():
    limited, x = router(1, eval_capacity_factor=1.1), tokens(1).expand(800, -1)
    assert (limited(x).expert_ids >= 0).sum() == 800
    assert (limited.eval()(x).expert_ids >= 0).sum() == 110


@pytest.mark.parametrize("name", [name for name in OPTIONS if name != "noisy"])
def test_padding_is_as_if_it_were_not_there(name):
    layer, x = moecore.MoE(H, 4, E, 2, dtype=torch.float64, **OPTIONS[name]), tokens(60).view(1, 60, H)
    mask = torch.rand(1, 60) < 0.6
    x = x.masked_fill(~mask[..., None], math.nan).requires_grad_()
    y, loss = layer(x, mask.long(), return_loss=True)
    alone, loss_alone = layer(x[mask], return_loss=True)
    leaves = x, *layer.parameters()
    assert_close(with_gradients(y[mask] + loss, *leaves), with_gradients(alone + loss_alone, *leaves))
    assert not y[~mask].any()


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("count", [0, 5])
def test_no_real_tokens_give_zeros(name, count):
    layer = moecore.MoE(H, 4, E, 2, **OPTIONS[name])
    y, loss = layer(torch.randn(count, H), torch.zeros(count, dtype=torch.bool) if count else None, return_loss=True)
    assert not any(result.any() for result in with_gradients(y.sum() + loss, *layer.parameters()))


def test_balance_and_z_loss():
    lossy, x = router(balance_loss=0.5, z_loss=0.25, capacity_factor=0.1), tokens()
    logits = x @ lossy.weight.T
    shares = logits.topk(2).indices.flatten().bincount(minlength=E).double() / (2 * T)
    expected = 0.5 * E * (shares * logits.softmax(1).mean(0)).sum() + 0.25 * logits.exp().sum(1).log().square().mean()
    assert_close(with_gradients(lossy(x).loss(), lossy.weight), with_gradients(expected, lossy.weight))


def test_load_and_importance_loss():
    noisy, x = router(noise="learned", load_loss=2.0, importance_loss=3.0), tokens()
    torch.nn.init.normal_(noisy.noise_weight, std=0.1)
    routing = noisy(x)
    load = []
    for expert in range(E):
        rivals = routing.noisy_logits[:, torch.arange(E) != expert].topk(2).values[:, 1]
        spread = F.softplus(x @ noisy.noise_weight[expert]) + 0.01
        load.append((1 - torch.distributions.Normal(routing.logits[:, expert], spread).cdf(rivals)).sum())
    expected = sum(c * t.var() / t.mean() ** 2 for c, t in ((2, torch.stack(load)), (3, dense(routing).sum(0))))
    assert_close(routing.loss(), expected)
    leaves = list(noisy.parameters())
    assert_close(*(torch.autograd.grad(loss, leaves, retain_graph=True) for loss in (routing.loss(), expected)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_score_in_float32(dtype):
    x, weight = (torch.randn(rows, H, dtype=dtype, requires_grad=True) for rows in (T, E))
    actual, expected = (with_gradients(y, x, weight) for y in (score.linear(x, weight), x.float() @ weight.float().T))
    assert torch.equal(actual[0], expected[0])
    assert all(reference.relative_errors(a, e)[1] < 0.01 for a, e in zip(actual, expected, strict=True))
    torch.library.opcheck(score.wide_product, (x, weight))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"score": "tanh"}, "score must be one of softmax, sigmoid, sqrtsoftplus, not 'tanh'"),
        ({"capacity_factor": 0}, "None drops none"),
        ({"z_loss": -1}, "z_loss must be a finite number that is not negative, not -1"),
        ({"balance_loss": math.nan}, "not nan"),
        ({"noise": "gaussian"}, "or 'learned', not 'gaussian'"),
        ({"groups": 4}, "groups=4 and top_groups=None"),
        ({"groups": 3, "top_groups": 1}, "groups=3 does not divide num_experts=8"),
        ({"groups": 8, "top_groups": 1}, "too few for top_k=2"),
        ({"load_loss": 0.1}, "set noise="),
        ({"select": "expert_choice", "capacity_factor": 1.0}, "capacity_factor=1.0 does not apply"),
        ({"scorer": "cosine", "router_bias": True}, "built-in linear scorer"),
        ({"top_k": 3, "random_second": True}, "needs top_k=2, not 3"),
    ],
)
def test_options_that_cannot_work_are_refused(options, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        router(**options)
