"""torch's own tools, called by torch's names, on sharded experts and on the compat layers' plain ones."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from moecore import parallel
from tests.moecore.parallel.cases import (
    H,
    assert_same,
    batches,
    layer,
    mesh_of,
    needs_fsdp,
    network,
    pair,
    shard,
    whole,
)
from tests.moecore.parallel.test_compat import fastmoe_layer, gathered, groups_of, tutel_layer

COMPAT = {"tutel": lambda: tutel_layer({"type": "ffn"}, 2, None), "fastmoe": lambda: fastmoe_layer(2, 2)}


def model_of(kind):
    moe = COMPAT[kind]() if kind in COMPAT else shard(layer(), "expert=2")
    return nn.Sequential(nn.Linear(H, H, dtype=torch.float64), moe)


def own_batch(seed=0):
    return batches((7, 12, 3, 5), seed)[dist.get_rank()]


def same_on_all_ranks(tensor):
    return all(torch.equal(theirs, tensor) for theirs in gathered(tensor, None))


def stock_loop_matches_one_process(options):
    plain, sharded = pair(network(), "expert=2")
    models = plain, DistributedDataParallel(sharded)
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.01, **options) for each in models]
    averages = [AveragedModel(each, multi_avg_fn=get_ema_multi_avg_fn(0.5)) for each in (plain, sharded)]
    for step in range(3):
        xs, norms = batches(seed=step), []
        batch = (torch.cat(xs), 0.5), (xs[dist.get_rank()], 1)
        for model, optimizer, average, (x, share) in zip(models, optimizers, averages, batch, strict=True):
            optimizer.zero_grad()
            (model(x).sin().sum() * share).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=options.get("foreach")))
            optimizer.step()
            average.update_parameters(model)
        assert_same(norms[1], norms[0], "norm")
    for theirs, ours in models, averages:
        for expected, actual in zip(theirs.parameters(), ours.parameters(), strict=True):
            assert_same(actual, expected)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_a_loop_that_knows_nothing_of_sharding_matches_one_process(on_ranks, options):
    on_ranks(2, stock_loop_matches_one_process, options)


def optimizer_of_replaced_parameters():
    model = layer()
    optimizer = torch.optim.SGD(model.parameters())
    shard(model, "expert=2")(own_batch()).sum().backward()
    with pytest.raises(RuntimeError, match="Make the optimizer after shard_experts"):
        optimizer.step()


def test_an_optimizer_made_before_shard_experts_raises(on_ranks):
    on_ranks(2, optimizer_of_replaced_parameters)


def stock_ddp_and_clipping(kind):
    model = model_of(kind)
    before = copy.deepcopy(model[1].experts)
    for wrapped in DistributedDataParallel(copy.deepcopy(model)), DistributedDataParallel(model):
        assert all(map(torch.equal, before.parameters(), wrapped.module[1].experts.parameters()))
        wrapped(own_batch()).sum().backward()
        experts = parallel.expert_parameters(wrapped)
        parts = [part for p in wrapped.parameters() for part in (gathered(p.grad, None) if p in experts else [p.grad])]
        expected = nn.utils.get_total_norm(parts)
        assert_same(nn.utils.clip_grad_norm_(wrapped.parameters(), 0.1), expected)
        assert same_on_all_ranks(wrapped.module[0].weight.grad)


@pytest.mark.parametrize("kind", COMPAT)
def test_stock_ddp_and_clipping_keep_each_ranks_experts(on_ranks, kind):
    on_ranks(2, stock_ddp_and_clipping, kind)


def with_replicas():
    model = tutel_layer({"type": "ffn"}, 2, groups_of(2))
    with pytest.raises(ValueError, match="would drift apart"):
        DistributedDataParallel(model)
    replicas = mesh_of("replica=2 expert=2").get_group("replica")
    (wrapped := DistributedDataParallel(model, process_group=replicas))(own_batch()).sum().backward()
    assert torch.equal(*gathered(wrapped.module.experts.batched_fc1_w.grad, replicas))


def test_stock_ddp_averages_plain_experts_only_over_their_replicas(on_ranks):
    on_ranks(4, with_replicas)


def overflows_on_one_rank(kind, scaler_type, options):
    model = parallel.ddp(model_of(kind).float())
    optimizer = torch.optim.Adam(model.parameters(), 0.1, eps=1, **options)  # This eps lets the gradient's size show.
    scaler = scaler_type("cpu", init_scale=4.0)
    first, expert = model.module[0].weight, next(model.module[1].experts.parameters())
    for overflows in True, False:
        optimizer.zero_grad()
        before = first.clone(), whole(expert).clone()
        model(own_batch().float()).square().mean().backward()
        expected = before[1] - (0 if overflows else 0.1) * whole(expert.grad) / (whole(expert.grad).abs() + 1)
        optimizer.zero_grad()
        scaler.scale(model(own_batch().float()).square().mean()).backward()
        if overflows and dist.get_rank() == 1:
            getattr(expert.grad, "_local_tensor", expert.grad).view(-1)[0] = math.inf
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 2 and torch.equal(first, before[0]) == overflows and same_on_all_ranks(first)
        torch.testing.assert_close(whole(expert), expected)


@pytest.mark.parametrize("scaler", [parallel.GradScaler, torch.amp.GradScaler])
@pytest.mark.parametrize(("kind", "options"), [("sharded", {}), ("sharded", {"fused": True}), ("tutel", {})])
def test_all_ranks_skip_a_step_together(on_ranks, kind, scaler, options):
    on_ranks(2, overflows_on_one_rank, kind, scaler, options)


def overflows_in_another_stage():
    weight, scaler = nn.Parameter(torch.ones(1)), parallel.GradScaler("cpu")
    scaler.scale(weight.sum() * (math.inf if dist.get_rank() else 1)).backward()
    scaler.step(torch.optim.SGD([weight], 0.1))
    return weight.item()


def test_the_scaler_also_joins_ranks_that_share_no_parameter(on_ranks):
    assert on_ranks(2, overflows_in_another_stage) == [1, 1]


def only_the_experts_train():
    plain = network()
    for name, parameter in plain.named_parameters():
        parameter.requires_grad_(".experts." in name)
    _, sharded = pair(plain, "expert=2")
    sharded[0].weight.add_(dist.get_rank())
    with pytest.raises(ValueError, match=r"Use moecore\.parallel\.ddp"):
        DistributedDataParallel(sharded)
    model, xs = parallel.ddp(sharded), batches()
    with model.no_sync():
        model(xs[dist.get_rank()]).sum().backward()
    (plain(torch.cat(xs)).sum() / 2).backward()
    assert_same(sharded[1].experts.w_in.grad, plain[1].experts.w_in.grad)
    assert get_model_state_dict(copy.deepcopy(model.eval())).keys() == plain.state_dict().keys()


def test_ddp_when_only_the_experts_train(on_ranks):
    on_ranks(2, only_the_experts_train)


def fsdp_refuses(kind):
    with pytest.raises(ValueError, match=r"ignored_params=moecore\.parallel\.expert_parameters"):
        fully_shard(model_of(kind), mesh=mesh_of("data=2"))
    torch.manual_seed(0)
    model = model_of(kind)
    expected = model(own_batch())
    fully_shard(model, mesh=mesh_of("data=2"), ignored_params=parallel.expert_parameters(model))
    assert_same(model(own_batch()), expected)


@needs_fsdp
@pytest.mark.parametrize("kind", ["sharded", *COMPAT])
def test_fsdp_refuses_to_mix_different_experts(on_ranks, kind):
    on_ranks(2, fsdp_refuses, kind)


def checkpoint_refuses(kind, folder):
    model = model_of(kind)
    optimizer = torch.optim.Adam(model.parameters())
    copies = {key: value.clone() for key, value in model.state_dict().items()}
    for state in get_model_state_dict(model), {"model": copies}, get_optimizer_state_dict(model, optimizer):
        with pytest.raises(dcp.CheckpointException, match=r"python -m moecore\.checkpoint"):
            dcp.save(state, checkpoint_id=folder / "all")
    own = folder / str(dist.get_rank())
    dcp.save_state_dict(copies, dcp.FileSystemWriter(own), no_dist=True)  # torch 2.6's save has no no_dist.
    with pytest.raises(dcp.CheckpointException, match=r"python -m moecore\.checkpoint"):
        dcp.load(copies, checkpoint_id=own)
    dcp.save(model[0].state_dict(), checkpoint_id=folder / "dense")


@pytest.mark.parametrize("kind", COMPAT)
def test_a_distributed_checkpoint_refuses_to_keep_one_ranks_experts(on_ranks, kind, tmp_path):
    on_ranks(2, checkpoint_refuses, kind, tmp_path)


def wrong_tensors():
    plain, sharded = pair(layer(), "expert=2")
    with pytest.raises(TypeError, match=r"Pass x\.to_local\(\)"):
        sharded(DTensor.from_local(batches()[0], mesh_of("expert=2"), [Shard(0)]))
    states = [None, None]
    dist.all_gather_object(states, sharded.state_dict())
    sharded.load_state_dict(states[dist.get_rank()])
    for state, words in (
        (states[1 - dist.get_rank()], "another rank's experts"),
        (plain.state_dict(), "all the experts"),
    ):
        with pytest.raises(ValueError, match=f"{words}.*full_state_dict=True"):
            sharded.load_state_dict(state)


def test_a_dtensor_of_tokens_and_another_ranks_file_are_refused(on_ranks):
    on_ranks(2, wrong_tensors)


def in_different_layers():
    rank, x = dist.get_rank(), own_batch()
    together, one = shard(nn.ModuleList([layer(), layer()]), "expert=2"), shard(layer(), "expert=2")
    pairs = [together, (together[0], one), (one, copy.deepcopy(one)), *((make(), make()) for make in COMPAT.values())]
    for layers in pairs:
        with pytest.raises(ValueError, match="the ranks disagree on which layer they are in"):
            layers[rank](x)
        assert layers[0](x).shape == x.shape
    with pytest.raises(RuntimeError, match="the ranks disagree on which layer they are in"):
        shard(nn.ModuleList([layer(), layer()]), "replica=2")[rank](x).sum().backward()

    group = dist.new_group()
    extra = [tutel_layer({"type": "ffn"}, 2, group) for _ in range(1 + rank)]  # One rank builds a layer alone.
    assert extra[-1](x).shape == x.shape


def test_ranks_that_are_in_different_layers_raise(on_ranks):
    on_ranks(2, in_different_layers)
