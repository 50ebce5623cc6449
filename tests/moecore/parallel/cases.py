"""Meshes, models and batches that every rank builds alike, so that each can compute the one-process answer too."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import moecore
from moecore import parallel

H, WIDTH = 12, 12
HAS_FSDP = torch.__version__ >= "2.7"
needs_fsdp = pytest.mark.skipif(not HAS_FSDP, reason="before torch 2.7, FSDP2 needs a GPU and has no ignored_params")


@functools.cache
def mesh_of(description):
    """As in "replica=2 expert=2"."""
    names, sizes = zip(*(part.split("=") for part in description.split()), strict=True)
    return init_device_mesh("cpu", tuple(map(int, sizes)), mesh_dim_names=names)


def size_of(description):
    return int(torch.tensor([int(part.split("=")[1]) for part in description.split()]).prod())


def shard(model, description, **options):
    mesh = mesh_of(description)
    roles = {f"{name}_dim": name for name in mesh.mesh_dim_names}
    if roles.pop("node_dim", None):
        roles["expert_dim"] = ("node", "expert")
    return parallel.shard_experts(model, mesh, **roles, **options)


def layer(num_experts=8, top_k=2, **options):
    return moecore.MoE(H, WIDTH, num_experts, top_k, **{"dtype": torch.float64, **options})


def network(**options):
    options = {"bias": True, "shared_experts": 1, "num_experts": 4, **options}
    return nn.Sequential(nn.Linear(H, H), layer(**options), nn.LayerNorm(H), layer(num_experts=4)).double()


def pair(model, description, **options):
    """The model, and a sharded copy."""
    return model, shard(copy.deepcopy(model), description, **options)


def batches(counts=(7, 0, 19, 1, 3, 0, 2, 9), seed=0):
    """Tokens for every rank."""
    generator = torch.Generator().manual_seed(seed)
    size = dist.get_world_size() if dist.is_initialized() else len(counts)
    return [torch.randn(count, H, dtype=torch.float64, generator=generator) for count in counts[:size]]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def mean_over_ranks(tensor):
    total = tensor.clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


def assert_same(actual, expected, what=""):
    torch.testing.assert_close(whole(actual), expected, rtol=1e-9, atol=1e-10, msg=lambda text: f"{what}: {text}")


def assert_same_gradients(sharded, plain):
    """Without DDP, only the experts' gradients are averaged already."""
    for (name, ours), theirs in zip(sharded.named_parameters(), plain.parameters(), strict=True):
        if theirs.grad is not None:
            assert_same(ours.grad if isinstance(ours, DTensor) else mean_over_ranks(ours.grad), theirs.grad, name)
