"""The auxiliary loss and the selection bias across ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.testing import assert_close

import moecore
from moecore import parallel
from tests.moecore.parallel.cases import mesh_of, needs_fsdp


def network(**options):
    return nn.Sequential(*(moecore.MoE(8, 8, 4, 2, **options) for _ in range(2)))


def replicas_train_like_one_process(wrapper):
    model = network(bias_update_rate=0.01, balance_loss=0.5, sequence_balance_loss=0.5, z_loss=0.1)
    plain, alone = copy.deepcopy(model), [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    wrapped = (
        nn.parallel.DistributedDataParallel(model) if wrapper == "ddp" else fully_shard(model, mesh=mesh_of("data=2"))
    )
    moecore.pool_aux_loss(wrapped)
    for xs in torch.randn(3, 2, 3, 6, 8) + torch.tensor([-1, 1]).view(2, 1, 1, 1):
        for each, x, group in (wrapped, xs[dist.get_rank()], None), (plain, xs, alone):
            (each(x).square().mean() + moecore.aux_loss(each)).backward()
            moecore.update_bias(each, group)
    for ours, theirs in zip(model, plain, strict=True):
        gradient = ours.router.weight.grad
        assert_close(gradient if wrapper == "ddp" else gradient.full_tensor(), theirs.router.weight.grad)
        assert_close(ours.router.selection_bias, theirs.router.selection_bias)


@pytest.mark.parametrize("wrapper", ["ddp", pytest.param("fsdp", marks=needs_fsdp)])
def test_replicas_train_like_one_process(on_ranks, wrapper):
    on_ranks(2, replicas_train_like_one_process, wrapper)


def pipeline_stages():
    whole, x, rank = network(balance_loss=1.0, bias_update_rate=0.01), torch.randn(32, 8), dist.get_rank()
    stage = copy.deepcopy(whole[rank])
    for part in x.chunk(4):
        ((whole(part).square().mean() + moecore.aux_loss(whole)) / 4).backward()
    # torch 2.6 does not divide the gradients, and over gloo its 1F1B hangs.
    scaled = torch.__version__ >= "2.7"
    moecore.attach_aux_loss(stage, 1.0 if scaled else 0.25)
    schedule = (Schedule1F1B if scaled else ScheduleGPipe)(
        PipelineStage(stage, rank, 2, torch.device("cpu")), 4, lambda y, _: y.square().mean() / (1 if scaled else 4)
    )
    schedule.step(x) if rank == 0 else schedule.step(target=x)
    assert_close(stage.router.weight.grad, whole[rank].router.weight.grad)
    with pytest.raises(ValueError, match="group="):
        moecore.update_bias(stage)


def test_every_pipeline_stage_gets_its_loss_and_is_asked_for_its_group(on_ranks):
    on_ranks(2, pipeline_stages)


def one_rank_keeps_outputs():
    model, x, kept = parallel.shard_experts(network(), mesh_of("expert=2")), torch.randn(8, 8), []
    for training in False, True:
        sample = model.train(training)(x)
        kept.append(sample if dist.get_rank() == 0 else None)
        del sample
        (model.train()(x).sum() + moecore.aux_loss(model)).backward()
        with torch.no_grad():
            model(x)
        assert moecore.aux_loss(model) > 0
    return model[0].router.weight.grad.tolist()


def test_ranks_make_the_same_collectives_whatever_outputs_they_keep(on_ranks):
    first, second = on_ranks(2, one_rank_keeps_outputs)
    assert_close(first, second)
