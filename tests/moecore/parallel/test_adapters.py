"""Quantised experts and PEFT's adapters on several ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close

import moecore
from moecore import parallel
from tests.moecore.parallel.cases import HAS_FSDP, mesh_of, whole


def network():
    return nn.Sequential(moecore.MoE(32, 32, 5, 2, bias=True))


def quantised_experts_shard(folder):
    plain, xs, mesh = network(), torch.randn(2, 7, 32), mesh_of("expert=2")
    first = parallel.shard_experts(moecore.quantize_experts(copy.deepcopy(plain), "nvfp4"), mesh)
    second = moecore.quantize_experts(parallel.shard_experts(copy.deepcopy(plain), mesh), "nvfp4")
    loaded = parallel.shard_experts(moecore.quantize_experts(network(), "nvfp4"), mesh)
    set_model_state_dict(second, get_model_state_dict(first))
    dcp.save(first.state_dict(), checkpoint_id=folder)
    dcp.load(loaded.state_dict(), checkpoint_id=folder)
    x = xs[dist.get_rank()].requires_grad_()
    expected = moecore.quantize_experts(plain, "nvfp4")(x)
    expected = expected, torch.autograd.grad(expected.sum(), x)
    for model in first, second, loaded:
        assert_close((y := model(x), torch.autograd.grad(y.sum(), x)), expected)
    with pytest.raises(NotImplementedError, match="quantised"):
        parallel.shard_experts(plain, mesh, width_dim=0)


def test_quantised_experts_shard(on_ranks, tmp_path):
    on_ranks(2, quantised_experts_shard, tmp_path)


def adapters_train_like_one_process(way, format):
    import peft

    def adapted(model):
        torch.manual_seed(1)
        targets = ["experts.w_in", "experts.w_out"]
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_parameters=targets, init_lora_weights=False))

    base, xs = network(), torch.randn(2, 7, 32)
    base = moecore.quantize_experts(base, format) if format else base
    plain = adapted(copy.deepcopy(base))
    if way == "fsdp":
        inner = adapted(base)
        model = fully_shard(inner, mesh=mesh_of("data=2"), mp_policy=MixedPrecisionPolicy(torch.float64))
    elif way == "adapted first":
        model = parallel.ddp(inner := parallel.shard_experts(adapted(base), mesh_of("expert=2")))
    else:
        model = parallel.ddp(inner := adapted(parallel.shard_experts(base, mesh_of(f"{way}=2"), **{f"{way}_dim": 0})))
    plain(xs).square().mean().backward()
    model(xs[dist.get_rank()]).square().mean().backward()
    gradients = ([whole(each.grad) for each in one.parameters() if each.requires_grad] for one in (inner, plain))
    assert_close(*gradients, rtol=1e-4, atol=1e-6)
    if way == "expert" and not format:
        assert_close(inner.merge_and_unload()(xs[0]), plain(xs[0]))


def test_adapters_train_like_one_process(on_ranks):
    pytest.importorskip("peft")
    for way in "expert", "width", "replica", "adapted first", *["fsdp"] * HAS_FSDP:
        takes_integers = way == "expert" or (way == "fsdp" and torch.__version__ >= "2.12")
        for format in (None, "int4") if takes_integers else (None,):
            on_ranks(2, adapters_train_like_one_process, way, format)
