import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import moecore
from moecore import parallel
from tests.moecore.parallel.cases import (
    HAS_FSDP,
    assert_same,
    batches,
    mesh_of,
    needs_fsdp,
    network,
    pair,
    shard,
    size_of,
    whole,
)

BALANCED = {"bias_update_rate": 0.01, "balance_loss": 0.1, "z_loss": 0.01}


def wrap(model, wrapper, **options):
    if wrapper == "ddp":
        return parallel.ddp(model)
    if wrapper == "fsdp along replicas":
        for moe in model[1], model[3]:
            fully_shard(moe.experts, mesh=moe.experts.w_in.device_mesh["replica"], **options)
        return fully_shard(model, mesh=mesh_of(f"data={dist.get_world_size()}"), **options)
    options |= {"mesh": mesh_of(f"data={dist.get_world_size()}"), "ignored_params": parallel.expert_parameters(model)}
    fully_shard(model[1], **options)
    return fully_shard(model, **options)


def step(model, optimizer, x, share, clip=parallel.clip_grad_norm_):
    """Two micro-batches. `share` makes the mean of the ranks' losses the one process's loss."""
    optimizer.zero_grad()
    for scale in 1, -0.5:
        (model(scale * x).sin().sum() * share + moecore.aux_loss(model)).backward()
    norm = clip(model.parameters(), 0.5)
    optimizer.step()
    moecore.update_bias(model)
    return norm


def trains_like_one_process(mesh, wrapper, options):
    plain, sharded = pair(network(**BALANCED), mesh, chunks=2)
    model = wrap(sharded, wrapper)
    ours = torch.optim.AdamW(parallel.param_groups(model), lr=0.01, **options)
    theirs = torch.optim.AdamW(plain.parameters(), lr=0.01)
    for seed in range(3):
        xs = batches(seed=seed)
        expected = step(plain, theirs, torch.cat(xs), 1 / len(xs), nn.utils.clip_grad_norm_)
        assert expected > 0.5
        assert_same(step(model, ours, xs[dist.get_rank()], 1), expected, "norm")
    for (name, parameter), reference in zip(sharded.named_parameters(), plain.parameters(), strict=True):
        assert_same(parameter.grad, reference.grad, f"the gradient of {name}")
    for name, value in sharded.state_dict().items():
        assert_same(value, plain.state_dict()[name], name)


@pytest.mark.parametrize("wrapper", ["ddp", pytest.param("fsdp", marks=needs_fsdp)])
@pytest.mark.parametrize(
    ("mesh", "option"),
    [("expert=2", "foreach"), ("expert=4", "fused"), ("replica=2 expert=2", "foreach"), ("width=2", "fused")],
)
def test_trains_like_one_process(on_ranks, mesh, wrapper, option):
    on_ranks(size_of(mesh), trains_like_one_process, mesh, wrapper, {option: True})


@needs_fsdp
@pytest.mark.parametrize("mesh", ["replica=2 expert=2", "replica=2"])
def test_fsdp_also_divides_the_experts_among_their_replicas(on_ranks, mesh):
    on_ranks(size_of(mesh), trains_like_one_process, mesh, "fsdp along replicas", {"foreach": True})


def starts_on_meta(wrapper, num_experts):
    with torch.device("meta"):
        model = wrap(shard(network(num_experts=num_experts), "replica=2 expert=2"), wrapper)
    bank = model.to_empty(device="cpu")[1].experts
    torch.manual_seed(1)
    bank.reset_parameters()
    return len(bank.w_in.to_local()), whole(bank.w_in).tolist()


@needs_fsdp
def test_and_each_rank_then_holds_and_draws_only_its_slice(on_ranks):
    (_, expected), *_ = on_ranks(4, starts_on_meta, "fsdp", 8)
    assert on_ranks(4, starts_on_meta, "fsdp along replicas", 8) == [(2, expected)] * 4


def test_eight_ranks_with_all_three_roles(on_ranks):
    on_ranks(8, trains_like_one_process, "expert=2 replica=2 width=2", "ddp", {})


def one_stage_of_a_pipeline():
    stage = mesh_of("stage=2 expert=2 width=2")["expert", "width"]
    plain = network()
    sharded = parallel.shard_experts(copy.deepcopy(plain), stage, width_dim="width")
    x = batches()[dist.get_rank()]
    assert_same(sharded(x), plain(x))


def test_a_slice_of_a_larger_mesh(on_ranks):
    on_ranks(8, one_stage_of_a_pipeline)


def accumulates_without_sync():
    plain, sharded = pair(network(), "replica=2 expert=2")
    model, xs = parallel.ddp(sharded, find_unused_parameters=True, gradient_as_bucket_view=True), batches()
    with model.no_sync():
        model(xs[dist.get_rank()]).sum().backward()
    model(-xs[dist.get_rank()]).sum().backward()
    (plain(torch.cat([*xs, *(-x for x in xs)])).sum() / 4).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad)


def test_accumulates_without_sync(on_ranks):
    on_ranks(4, accumulates_without_sync)


def mixed_precision_from_meta():
    with torch.device("meta"):
        model = shard(network().float(), "expert=2")
    wrap(model, "fsdp", mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)).to_empty(device="cpu")
    for module in model:
        module.reset_parameters()
    y = model(batches()[0].float())
    y.sum().backward()
    assert y.dtype == torch.bfloat16 and all(parameter.grad.dtype == torch.float32 for parameter in model.parameters())
    assert 0 < parallel.clip_grad_norm_(model, 1.0) < math.inf


@needs_fsdp
def test_fsdps_mixed_precision_from_the_meta_device(on_ranks):
    on_ranks(2, mixed_precision_from_meta)


def clips():
    plain, sharded = pair(network(num_experts=5), "replica=2 expert=2")
    model, xs = parallel.ddp(sharded), batches()
    (plain(torch.cat(xs)).sum() / 4).backward()
    model(xs[dist.get_rank()]).sum().backward()
    for limit, order in (1e9, 2), (3.0, 1), (0.1, 3), (0.001, math.inf):
        expected = nn.utils.clip_grad_norm_(plain.parameters(), limit, order)
        assert_same(parallel.clip_grad_norm_(model, limit, order), expected)
        assert_same(sharded[1].experts.w_in.grad, plain[1].experts.w_in.grad)
    if dist.get_rank() % 2:
        sharded[1].experts.w_in.grad.to_local()[0, 0, 0] = math.nan
    with pytest.raises(RuntimeError, match="is nan"):
        parallel.clip_grad_norm_(model, 1.0, math.inf, error_if_nonfinite=True)


def test_clips_by_any_norm_and_every_rank_sees_a_nan(on_ranks):
    on_ranks(4, clips)


def test_param_groups_keep_the_options_and_split_an_unsharded_model_too():
    model = network()
    matrices = [(name, parameter) for name, parameter in model.named_parameters() if ".w" in name]
    groups = parallel.param_groups(model, [{"params": matrices, "weight_decay": 0.1}, {"params": model[0].bias}])
    assert [group.get("weight_decay") for group in groups] == [0.1, 0.1, None]
    assert [name for name, _ in groups[1]["params"]] == [
        f"{n}.experts.w_{end}" for n in (1, 3) for end in ("in", "out")
    ]
    assert not parallel.expert_parameters(model)


def resumes(mesh, wrapper, folder, first, steps=1):
    """Load the checkpoint of step `first`, train on one fixed batch however many ranks share it, and save."""
    torch.manual_seed(first)
    model = network(**BALANCED)
    rank, size = (dist.get_rank(), dist.get_world_size()) if mesh else (0, 1)
    model = wrap(shard(model, mesh), wrapper) if mesh else model
    optimizer = torch.optim.AdamW(parallel.param_groups(model), lr=0.01)
    if first:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder / str(first))
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for seed in range(first, first + steps):
        step(model, optimizer, batches((24,), seed)[0].tensor_split(size)[rank], size)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder / str(first + steps))
    return {name: whole(value).tolist() for name, value in state["model"].items()}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_moves_between_meshes_and_wrappers_and_into_one_process(on_ranks, tmp_path):
    meshes = ["expert=4", "expert=2", "expert=2 width=2", "node=2 expert=2", None, "replica=2 expert=2", "width=3"]
    for index, mesh in enumerate(meshes):
        wrapper = "fsdp along replicas" if "replica" in str(mesh) else ("ddp", "fsdp")[index % 2]
        arguments = mesh, wrapper if HAS_FSDP else "ddp", tmp_path, index
        last = on_ranks(size_of(mesh), resumes, *arguments)[0] if mesh else resumes(*arguments)
    for name, expected in resumes(None, None, tmp_path / "unbroken", 0, steps=len(meshes)).items():
        assert_same(*(torch.tensor(values, dtype=torch.float64) for values in (last[name], expected)), name)
