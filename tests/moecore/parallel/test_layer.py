import copy
import math
import os
import re
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import moecore
from moecore import parallel
from moecore.parallel import experts as sharded_experts
from tests.moecore.parallel import cases
from tests.moecore.parallel.cases import H, assert_same, assert_same_gradients, batches, layer, pair, shard, size_of
from tests.ranks import Ranks

ALL_LOSSES = {"balance_loss": 0.3, "z_loss": 0.1, "importance_loss": 0.2, "load_loss": 0.1, "noise": 0.5}


def compare(plain, sharded, counts=(7, 0, 19, 1), call=lambda model, x: model(x)):
    """Outputs, the auxiliary loss and every gradient, against one process on the whole batch."""
    rank, size = dist.get_rank(), dist.get_world_size()
    xs = batches(counts)
    x, own = torch.cat(xs).requires_grad_(), xs[rank].requires_grad_()
    expected, y = plain(x), call(sharded, own)
    assert_same(y, expected.split(counts[:size])[rank], "y")
    assert_same(moecore.aux_loss(sharded), moecore.aux_loss(plain), "loss")
    (expected.sin().sum() / size + moecore.aux_loss(plain)).backward()
    (y.sin().sum() + moecore.aux_loss(sharded)).backward()
    assert_same(own.grad / size, x.grad.split(counts[:size])[rank], "dx")
    assert_same_gradients(sharded, plain)


@mock.patch("torch.randn_like", lambda logits: (50 * logits.detach()).sin())  # A token has one noise on any rank.
def matches_one_process(mesh, options, chunks):
    plain, sharded = pair(layer(**options), mesh, chunks=chunks, force_dispatch=True)
    assert isinstance(sharded.experts.w_in, DTensor) and list(sharded.state_dict()) == list(plain.state_dict())
    for counts in (7, 0, 19, 1), (0, 0, 0, 0), (0, 1, 0, 0), (16, 16, 16, 16):  # The gradients add up over these.
        compare(plain, sharded, counts)


@pytest.mark.parametrize(
    ("mesh", "options", "chunks"),
    [
        ("expert=1", {"shared_experts": 1}, None),
        ("expert=2", {}, None),
        ("expert=2", {"num_experts": 5, "top_k": 5, "bias": True, **ALL_LOSSES}, 3),
        ("expert=2", {"activation": nn.PReLU(dtype=torch.float64), "scorer": "cosine"}, 2),
        ("replica=2", {"shared_experts": 1}, None),
        ("expert=4", {"top_k": 1}, None),
        ("expert=4", {"num_experts": 7, "top_k": 3, "shared_experts": 2, "bias": True, **ALL_LOSSES}, 2),
        ("expert=4", {"score": "sigmoid", "groups": 4, "top_groups": 2, "activation": "relu2"}, 8),
        ("replica=2 expert=2", {"bias": True, **ALL_LOSSES}, 2),
        ("expert=2 replica=2", {}, None),
        ("node=2 expert=2", {"num_experts": 7, "top_k": 3, "shared_experts": 1, "bias": True, **ALL_LOSSES}, 2),
        ("node=2 expert=2", {"num_experts": 5, "top_k": 1}, None),
        ("node=2 expert=1 width=2", {"num_experts": 3, "bias": True}, None),
        ("width=2", {"num_experts": 1, "top_k": 1, "bias": True}, None),
        ("width=3", {"num_experts": 2, "bias": True}, 2),
        ("width=4", {"num_experts": 3, "bias": True}, None),
        ("expert=2 width=2", {"num_experts": 2, "top_k": 1, "bias": True}, 2),
        ("width=2 expert=2", {"num_experts": 4, "activation": "gelu", "bias": True}, None),
        ("replica=2 expert=1 width=2", {"num_experts": 2, "activation": "geglu"}, None),
    ],
)
def test_matches_one_process(on_ranks, mesh, options, chunks):
    on_ranks(size_of(mesh), matches_one_process, mesh, options, chunks)


def idle_experts_and_unequal_wishes():
    plain = layer(router_bias=True)
    plain.router.bias.data[:2] = 50  # Every token goes to the first rank.
    compare(*pair(plain, "expert=4"))

    # One rank wants its tokens' gradients, and nothing else has any.
    plain, sharded = pair(layer().requires_grad_(False), "expert=4")
    x = batches()[dist.get_rank()].requires_grad_(dist.get_rank() == 2)
    y = sharded(x)
    y.sum().backward()
    if x.requires_grad:
        assert_same(x.grad, torch.autograd.grad(plain(x).sum(), x)[0])

    # Only the rank with the most tokens splits them.
    with mock.patch.object(sharded_experts, "_FEWEST_VALUES_TO_CHUNK", 10 * H):
        plain, sharded = pair(layer(), "expert=4")
        assert sharded.experts.sharding._chunks_that_pay(torch.empty(19, H), sharded.experts.w_in.to_local()) == 2
        compare(plain, sharded)


def test_idle_experts_and_unequal_wishes(on_ranks):
    on_ranks(4, idle_experts_and_unequal_wishes)


class OwnRouter(nn.Linear):
    def forward(self, x):
        weights, expert_ids = super().forward(x).topk(3)
        return expert_ids - 1, weights  # -1 is an empty slot.


def tied_and_repeated():
    first, second = layer(), layer(router=OwnRouter(H, 10, dtype=torch.float64))
    second.experts.w_in = first.experts.w_in
    plain, sharded = pair(nn.Sequential(first, second, first), "expert=2")
    assert sharded[0].experts.w_in is sharded[1].experts.w_in
    compare(plain, sharded)


def test_tied_weights_a_repeated_layer_and_your_own_router(on_ranks):
    on_ranks(2, tied_and_repeated)


def routes_each_ranks_own_tokens(options):
    plain, sharded = pair(layer(shared_experts=1, **options), "expert=2", chunks=2)
    x = batches((12, 20))[dist.get_rank()].view(2, -1, H)
    mask = x[..., 0] > -0.5
    assert_same(sharded(x, mask), plain(x, mask))
    with torch.inference_mode():
        assert_same(sharded.eval()(x), plain.eval()(x))
    assert_same(copy.deepcopy(sharded).train()(x), plain.train()(x))


@pytest.mark.parametrize("options", [{"capacity_factor": 0.5}, {"select": "expert_choice"}, {"top_k": 1}])
def test_masks_capacity_and_expert_choice_see_each_ranks_own_tokens(on_ranks, options):
    on_ranks(2, routes_each_ranks_own_tokens, options)


def under(wrapper):
    calls = {
        "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
        "reentrant": lambda model, x: checkpoint(model, x, use_reentrant=True),
        "compile": lambda model, x: torch.compile(model, backend="aot_eager")(x),
    }
    compare(*pair(layer(shared_experts=1, balance_loss=0.1), "expert=2", chunks=2), (7, 0), calls[wrapper])


@pytest.mark.parametrize("wrapper", ["checkpoint", "reentrant", "compile"])
def test_under_checkpointing_and_compile(on_ranks, wrapper):
    on_ranks(2, under, wrapper)


def in_half_precision():
    plain, sharded = pair(layer(top_k=4, dtype=torch.float32, bias=True), "expert=2 width=2")
    x = batches((9, 9, 9, 9))[dist.get_rank()].float()
    with torch.autocast("cpu", torch.bfloat16):
        first, second, expected = sharded(x), sharded(x), plain(x)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, expected, atol=0.01, rtol=0.02)
    first.sum().backward()
    assert sharded.experts.w_in.grad.dtype == torch.float32


def test_autocast(on_ranks):
    on_ranks(4, in_half_precision)


def statistics_agree():
    plain, sharded = pair(layer(bias_update_rate=0.01, track_load=True), "replica=2 expert=2")
    for seed in range(3):
        xs = batches(seed=seed)
        plain(torch.cat(xs)), sharded(xs[dist.get_rank()])
        moecore.update_bias(plain), moecore.update_bias(sharded)
    assert plain.router.selection_bias.any() and torch.equal(sharded.router.selection_bias, plain.router.selection_bias)
    assert torch.equal(moecore.expert_load(sharded)[""].tokens, moecore.expert_load(plain)[""].tokens)


def test_the_bias_and_the_load_are_the_whole_batchs(on_ranks):
    on_ranks(4, statistics_agree)


def built_on_meta(mesh):
    with torch.device("meta"):
        large = shard(layer(bias=True), mesh)
    assert large.experts.w_in.to_local().is_meta
    torch.manual_seed(dist.get_rank())  # Replicas agree even so.
    large.to_empty(device="cpu").experts.reset_parameters()
    large.router.reset_parameters()
    assert large(batches()[dist.get_rank()]).isfinite().all()
    return large.experts.w_in.to_local().numel(), [cases.whole(each).tolist() for each in large.experts.parameters()]


def test_the_meta_device_gives_the_same_experts_on_any_mesh(on_ranks):
    ((size, values),) = on_ranks(1, built_on_meta, "expert=1")
    w_in = torch.tensor(values[0])
    assert len(w_in.flatten(1).unique(dim=0)) == 8 and 0.9 * H**-0.5 < w_in.abs().max() <= H**-0.5
    for mesh, parts in ("expert=4", 4), ("replica=2 expert=2", 2), ("expert=2 width=2", 4), ("node=2 expert=2", 4):
        assert on_ranks(4, built_on_meta, mesh) == [(size // parts, values)] * 4


def count_bytes(mesh, num_experts, top_k, tokens):
    sharded = shard(layer(num_experts, top_k, dtype=torch.float32), mesh)
    rank, real, counted = dist.get_rank(), dist.all_to_all_single, [0] * 4

    def counting(output, rows, received=None, sent=None, group=None, *overlaps):
        if overlaps:  # The tokens, and not the counts or the weights.
            for receiver, count in zip(dist.get_process_group_ranks(group), sent, strict=True):
                counted[receiver] += count * rows.shape[1] * rows.element_size()
        return real(output, rows, received, sent, group, *overlaps)

    chosen = torch.rand(dist.get_world_size(), tokens, num_experts).topk(top_k).indices
    x, weights = torch.randn(tokens, H, requires_grad=True), torch.rand(tokens, top_k, requires_grad=True)
    with mock.patch.object(dist, "all_to_all_single", counting):
        sharded.experts(x, chosen[rank], weights).sum().backward()
    return counted, chosen.tolist()


@pytest.mark.parametrize(("mesh", "ranks", "parts"), [("expert=4", 4, 1), ("expert=2 width=2", 2, 2)])
def test_the_bytes_sent_follow_the_formula_in_the_docs(on_ranks, mesh, ranks, parts):
    tokens, experts, top_k = 2000, 16, 4
    results = on_ranks(4, count_bytes, mesh, experts, top_k, tokens)
    blocks = torch.tensor(results[0][1]) // (experts // ranks)
    crossing = torch.stack([(blocks == rank // parts).any(2).sum(1) for rank in range(4)], dim=1).fill_diagonal_(0)
    chance = 1 - math.comb(experts - experts // ranks, top_k) / math.comb(experts, top_k)
    for rank, (counted, _) in enumerate(results):
        going, coming = crossing[rank].sum(), crossing[:, rank].sum()
        assert sum(counted) == going * (2 * H * 4 + 8 * top_k) + coming * (2 * H * 4 + 4 * top_k)
        assert sum(counted) == pytest.approx(tokens * 3 * chance * (4 * H * 4 + 12 * top_k), rel=0.03)


def test_with_two_levels_a_token_crosses_the_network_once_for_each_node(on_ranks):
    tokens, experts, top_k = 2000, 16, 4
    row = 4 * H * 4 + 12 * top_k
    node, rank = (1 - math.comb(experts - experts // parts, top_k) / math.comb(experts, top_k) for parts in (2, 4))
    for me, (counted, _) in enumerate(on_ranks(4, count_bytes, "node=2 expert=2", experts, top_k, tokens)):
        by_distance = [counted[me ^ distance] / row / tokens for distance in range(4)]
        assert by_distance == pytest.approx([0, 2 * rank, node, 0], rel=0.03)


def order_of_work():
    sharded, events, real = shard(layer(shared_experts=1), "expert=2", chunks=2), [], dist.all_to_all_single

    def noting(output, rows, *rest, **options):
        work = real(output, rows, *rest, **options)
        if not rest or rows.shape[1] < H:
            return work
        events.append("send")
        return mock.Mock(wait=lambda: (events.append("wait"), work.wait()))

    def note(name, y):
        events.append(name)
        y.register_hook(lambda _: events.append(name))
        return y

    sharded.shared.register_forward_hook(lambda module, inputs, y: note("shared", y))
    sharded.shared.w_in.register_hook(lambda _: events.append("shared-done"))
    with (
        mock.patch.object(dist, "all_to_all_single", noting),
        mock.patch.object(
            sharded_experts, "experts", lambda *inputs, **rest: note("experts", moecore.experts(*inputs, **rest))
        ),
    ):
        y = sharded(torch.randn(8, H, dtype=torch.float64, requires_grad=True))
        events.append("|")
        y.sum().backward()
    return " ".join(events)


def test_chunks_and_the_shared_expert_are_computed_while_others_travel(on_ranks):
    forward, backward = on_ranks(2, order_of_work)[0].split(" | ")
    assert forward == "send send shared wait experts send wait experts send wait wait"
    assert backward == "send send wait experts send wait experts send shared shared-done wait wait"


def refusals():
    rank, x = dist.get_rank(), torch.zeros(3, H, dtype=torch.float64)
    sharded, square = shard(layer(), "expert=4"), cases.mesh_of("replica=2 expert=2")

    def without_gradients_on_one():
        with torch.set_grad_enabled(rank != 1):
            sharded(x)

    for call, words in (
        (lambda: shard(layer(4 if rank == 3 else 8), "replica=2 expert=2"), "8 on ranks 0, 1, 2; 4 on rank 3"),
        (lambda: shard(layer(top_k=1 + rank % 2), "expert=4"), "top_k of the layer: 1 on ranks 0, 2; 2 on ranks 1, 3"),
        (lambda: shard(layer(z_loss=rank / 10), "expert=4"), "disagree on routing"),
        (lambda: shard(layer() if rank else nn.Linear(1, 1), "expert=4"), "the MoE layers: [] on rank 0"),
        (lambda: shard(nn.Linear(1, 1), "expert=4"), "holds no moecore.MoE"),
        (lambda: shard(layer(2), "expert=4"), "2 experts, which leaves some of 4 ranks with none"),
        (lambda: shard(moecore.MoE(8, 6, 2, 1), "width=4"), "must divide the intermediate_size of the layer, 6"),
        (lambda: shard(layer(activation=torch.tanh), "width=4"), "callable activation"),
        (lambda: shard(layer(experts=[nn.Identity()] * 8), "expert=4"), "your own expert modules"),
        (lambda: shard(layer(), "expert=4", chunks=0), "from 1 to 8, not 0"),
        (lambda: shard(layer(), "expert=4", transport="nvlink"), "all_to_all or peer, not 'nvlink'"),
        (lambda: shard(layer(), "expert=4", transport="peer", chunks=2), "cannot take chunks=2"),
        (lambda: shard(sharded, "expert=4"), "sharded already"),
        (lambda: parallel.shard_experts(layer(), square), "['replica', 'expert'] have no role"),
        (lambda: parallel.shard_experts(layer(), square, width_dim="tp"), "width_dim='tp', but"),
        (lambda: parallel.shard_experts(layer(), square, expert_dim=(1, 0)), "in the mesh's order"),
        (lambda: shard(layer(3), "node=2 expert=2"), "3 experts, which leaves some of 4 ranks with none"),
        (lambda: parallel.shard_experts(layer(), dist.group.WORLD), "must be a DeviceMesh"),
        (lambda: parallel.ddp(parallel.shard_experts(layer(), square["expert"])), "would drift apart"),
        (without_gradients_on_one, "is_grad_enabled(): True on ranks 0, 2, 3; False on rank 1"),
        (lambda: sharded(x.float() if rank else x), "torch.float64 on rank 0; torch.float32 on ranks 1, 2, 3"),
    ):
        with pytest.raises((ValueError, TypeError, NotImplementedError), match=re.escape(words)):
            call()
    assert sharded(x).shape == x.shape  # No rank was left behind in a collective.


def test_what_cannot_work_raises_on_every_rank(on_ranks):
    on_ranks(4, refusals)


def lose_a_rank(how):
    y = shard(layer(), "expert=2")(batches()[0].requires_grad_())
    if dist.get_rank() == 1:
        os._exit(1) if how == "dies" else time.sleep(600)
    y.sum().backward()


@pytest.mark.parametrize("how", ["dies", "stalls"])
def test_a_lost_rank_ends_the_others(how):
    ranks = Ranks(2, timeout=6)
    try:
        ranks.send(lose_a_rank, how)
        assert ranks.pipes[0].poll(90), "the survivor still waits"
        failure, _ = ranks.pipes[0].recv()
        assert "y.sum().backward()" in failure and "gloo" in failure
    finally:
        ranks.stop()
