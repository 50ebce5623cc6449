"""The peer transport on the CPU, where files that the ranks map stand in for symmetric memory."""

import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from moecore.parallel.transports import peer, symmetric
from tests.moecore.parallel.cases import batches, layer, network, pair, shard, size_of
from tests.moecore.parallel.test_layer import compare

PEER = {"transport": "peer", "max_tokens": 19}


class MappedFiles:
    def __init__(self, group, size):
        self.group, paths = group, [None] * group.size()
        with tempfile.NamedTemporaryFile() as own:
            own.write(b"\xff" * size)  # NaN, wherever a row that was not sent is read.
            own.flush()
            dist.all_gather_object(paths, own.name, group)
            self.memories = [torch.from_file(path, shared=True, size=size, dtype=torch.uint8) for path in paths]
            self.barrier(0)

    def barrier(self, timeout_ms):
        dist.barrier(self.group)

    def get_buffer(self, rank, shape, dtype):
        return self.memories[rank]


def files_as_symmetric_memory():
    def rendezvous(group, size, device_type):
        handle = MappedFiles(group, size)
        return handle, handle.memories[group.rank()]

    return mock.patch.object(symmetric, "_rendezvous", rendezvous)


def matches_one_process(mesh, options):
    with files_as_symmetric_memory():
        plain, sharded = pair(network(**options), mesh, **PEER)
    for counts in (7, 0, 19, 1), (0, 0, 0, 0), (19, 19, 19, 19):
        compare(plain, sharded, counts)
    compare(plain, sharded, call=lambda model, x: checkpoint(model, x, use_reentrant=False))


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("expert=2", {"num_experts": 5, "top_k": 3}),
        ("expert=4", {"num_experts": 7, "top_k": 1}),
        ("replica=2 expert=2", {}),
        ("expert=2 width=2", {}),
        ("node=2 expert=2", {"num_experts": 8, "top_k": 4}),
    ],
)
def test_matches_one_process(on_ranks, mesh, options):
    on_ranks(size_of(mesh), matches_one_process, mesh, options)


def refusals():
    with mock.patch.object(peer, "_buffers", []):
        with pytest.raises(RuntimeError, match="needs torch's symmetric memory, but that is for CUDA"):
            shard(layer(), "expert=2", **PEER)
        with files_as_symmetric_memory():
            layers = [*shard(nn.ModuleList([layer(), layer()]), "expert=2", **PEER), shard(layer(), "expert=2", **PEER)]
        assert len(peer._buffers) == 1
        with pytest.raises(ValueError, match=r"has 20 tokens.*room for 19.*larger max_tokens"):
            layers[0](batches((20,))[0])
        with pytest.raises(RuntimeError, match="disagree on which layer they are in"):
            layers[dist.get_rank()](batches()[0])


def test_layers_share_one_buffer_and_what_cannot_work_raises(on_ranks):
    on_ranks(2, refusals)
