"""The compat layers over several ranks, against one process that loads their merged state dicts."""

import copy
import functools
import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner
from torch import nn

from moecore import parallel
from moecore.checkpoint.__main__ import main
from moecore.compat import fastmoe, tutel
from moecore.compat.fastmoe.transformer import _Expert
from moecore.compat.tutel import net
from tests.moecore.parallel.cases import H, assert_same, batches, mean_over_ranks


@functools.cache
def groups_of(size):
    return dist.new_subgroups(size)[0]


def gathered(tensor, group):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, tensor.detach().contiguous(), group)
    return parts


class Custom(nn.Module):
    def __init__(self, model_dim, num_experts_per_device, sharded_count, **_):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(num_experts_per_device, model_dim, model_dim))

    def forward(self, x, ctx):
        return (x @ self.matrix).tanh()


class Sliced(nn.Module):
    """Each of the ranks that share this expert stores a slice of it, as in Tutel's example."""

    def __init__(self, model_dim, local_experts, sharded_count, **_):
        super().__init__()
        self.flat = nn.Parameter(torch.randn(local_experts * model_dim**2 // sharded_count))

    def forward(self, x, ctx):
        sharing = ctx.world_size if ctx.adaptive_degree == 0 else ctx.sharded_count
        whole = net.zero_gather(self.flat, group=net.create_groups_from_world(-sharing).model_group)
        return (x @ whole.view(-1, H, H)).tanh() / max(ctx.adaptive_degree, 1)


def join(parts, like):
    """The ranks' parts in order, less the padding of a bias that they cannot share evenly."""
    if like.dim() == 1:
        return torch.cat(parts)
    return torch.cat(parts).view(like.shape[0], -1, *like.shape[2:])[:, : like.shape[1]]


def compare(spread, plain, group, counts=(7, 0, 19, 1), **call):
    with torch.no_grad():
        for (name, ours), theirs in zip(spread.named_parameters(), plain.parameters(), strict=True):
            theirs.copy_(join(gathered(ours, group), theirs) if name.startswith("experts") else ours)
    xs = [x.requires_grad_() for x in batches(counts)[: dist.get_world_size(group)]]
    expected, rank = [plain(x, **call) for x in xs], dist.get_rank(group)
    own = xs[rank].detach().requires_grad_()
    y = spread(own, **call)
    torch.cat(expected).sin().sum().backward()
    y.sin().sum().backward()
    assert_same(y, expected[rank], "y")
    assert_same(own.grad, xs[rank].grad, "dx")
    for (name, ours), theirs in zip(spread.experts.named_parameters(), plain.experts.parameters(), strict=True):
        assert_same(join(gathered(ours.grad, group), theirs), theirs.grad, name)  # A sum, as in those libraries.


def tutel_layer(experts, count, group, factor=0, **options):
    experts = {"hidden_size_per_expert": 8, "num_experts_per_device": count, **experts}
    gate, seeds = {"type": "top", "k": 2, "capacity_factor": factor}, (1, 2 + dist.get_rank(), 3)
    return tutel.moe_layer(gate, H, experts, group=group, seeds=seeds, **options).double()


@mock.patch.dict(os.environ, LOCAL_SIZE="2")
def tutel_matches(experts, count, size, options):
    group = None if size == dist.get_world_size() else groups_of(size)
    spread = tutel_layer(experts, count, group, **options)
    assert spread.valid_rs == {-2: [0, 1, 2], -4: [0, 1, 2, 4]}.get(count, [0, 1])
    for name, parameter in spread.experts.named_parameters():
        if "bias" in name:
            nn.init.normal_(parameter, generator=torch.Generator().manual_seed(dist.get_rank()))
    assert spread.num_global_experts == (count * size if count > 0 else size // -count)
    compare(spread, tutel_layer(experts, spread.num_global_experts, groups_of(1), **options), group)


@pytest.mark.parametrize(
    ("experts", "count", "size", "options"),
    [
        ({"type": "ffn"}, 2, 4, {}),
        ({"type": "ffn"}, 3, 2, {"factor": 0.75, "a2a_ffn_overlap_degree": 2}),
        ({"type": "ffn", "output_dim": 5}, -2, 4, {"is_postscore": False}),
        ({"type": "ffn", "activation_fn": nn.Softmax(1)}, -4, 4, {}),
        ({"type": "llama_ffn"}, 1, 4, {}),
        ({"type": "llama_ffn"}, -2, 4, {"a2a_ffn_overlap_degree": 2}),
        ({"type": "custom", "module": Custom}, 2, 4, {}),
        ({"type": "custom", "module": Custom}, 2, 2, {"factor": 1.0}),
        ({"type": "ffn"}, 2, 4, {"use_2dh": True, "a2a_ffn_overlap_degree": 2}),
        ({"type": "ffn"}, -2, 4, {"use_2dh": True, "parallel_type": "model"}),
        *(({"type": "custom", "module": Sliced}, -2, 4, {"parallel_type": f"adaptive:{r}"}) for r in range(3)),
    ],
)
def test_tutel_honours_group(on_ranks, experts, count, size, options):
    on_ranks(4, tutel_matches, experts, count, size, options)


def inequivalent_tokens():
    layer, x = tutel_layer({"type": "ffn"}, 2, None, factor=1.0), batches((2, 64))[dist.get_rank()]
    layer.gates[0].wg.weight.data.zero_()  # Every token has the same two experts.
    return [int(layer(x[:1].expand_as(x), inequivalent_tokens=flag).any(1).sum()) for flag in (False, True)]


def test_tutels_inequivalent_tokens_takes_the_largest_ranks_capacity(on_ranks):
    assert on_ranks(2, inequivalent_tokens) == [[2, 2], [32, 32]]


def collectives(compiled):
    rank, session = dist.get_rank(), tutel.system.init_data_model_parallel(2, "gloo")
    assert (session.data_rank, session.model_rank, session.model_size) == (rank // 2, rank % 2, 2)
    assert net.simple_all_gather(torch.tensor([rank]), session.data_group).tolist() == [rank % 2, rank % 2 + 2]
    assert net.simple_all_reduce(torch.tensor(rank), session.model_group) == rank // 2 * 4 + 1
    assert net.get_world_size(net.create_standalone_group()) == 1 and net.simple_broadcast(torch.tensor(rank), 3) == 3

    xs = torch.randn(4, 4, 8, 3, dtype=torch.float64, requires_grad=True)
    for ours, of_rank in (
        (lambda x: net.all_to_all(x, 1, 0), lambda r: torch.cat(list(xs[:, r : r + 1]), 1)),
        (lambda x: net.all_to_all(x, 2, 1, background=True)(), lambda r: torch.cat(list(xs.chunk(4, 2)[r]), 2)),
        (lambda x: net.all_gather(x, 1, fused=True), lambda r: torch.cat(list(xs), 1)),
        (lambda x: net.reduce_scatter(x, 1), lambda r: xs.sum(0).chunk(4, 1)[r]),
        (lambda x: net.zero_gather(x, (5, 7)), lambda r: xs.flatten()[:35].view(5, 7)),
        (lambda x: net.allreduce_backward(net.allreduce_forward(x)), lambda r: xs.sum(0)),
    ):
        y = (torch.compile(ours, backend="aot_eager") if compiled else ours)(xs[rank])
        assert_same(y, of_rank(rank))
        expected = torch.autograd.grad(sum((of_rank(r) + r).sin().sum() for r in range(4)), xs)[0]
        assert_same(torch.autograd.grad((y + rank).sin().sum(), xs)[0][rank], expected[rank])
    y = net.all_gather(net.spatial_split(xs, 2), 2)
    assert_same((y, torch.autograd.grad(y.sin().sum(), xs)[0]), (xs, xs.cos()))

    (arrived,), sizes = net.batch_all_to_all_v([torch.full((6,), rank)], [0, 1, 2, 3])
    assert arrived.tolist() == sorted([0, 1, 2, 3] * rank) and sizes.tolist() == [rank] * 4
    (joined,), sizes = net.batch_all_gather_v([torch.full((rank,), rank)])
    assert joined.tolist() == [1, 2, 2, 3, 3, 3] and sizes.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("compiled", [False, True])
def test_tutels_groups_and_collectives(on_ranks, compiled):
    on_ranks(4, collectives, compiled)


def distributed_optimizer():
    ours, theirs = (nn.Sequential(tutel_layer({"type": "ffn"}, 1, None), nn.Linear(H, 3)).double() for _ in range(2))
    optimizers = [
        net.TutelDistributedOptimizer(ours.parameters(), average_shared=True).warp_local(torch.optim.Adam, lr=0.1),
        torch.optim.Adam(theirs.parameters(), lr=0.1),
    ]
    for model, optimizer in zip((ours, parallel.ddp(theirs)), optimizers, strict=True):
        for seed in range(3):
            optimizer.zero_grad()
            model(batches((5, 9), seed)[dist.get_rank()]).sin().sum().backward()
            optimizer.step()
    assert_same(ours.state_dict(), theirs.state_dict())


def test_tutels_optimizer_trains_as_ddp_does(on_ranks):
    on_ranks(2, distributed_optimizer)


def fastmoe_layer(count, size, group=None, **options):
    torch.manual_seed(dist.get_rank())
    layer = fastmoe.FMoETransformerMLP(count, H, 8, world_size=size, moe_group=group, **options).double()
    torch.manual_seed(0)
    layer.gate.gate.reset_parameters()
    return layer


def fastmoe_matches(size):
    group = None if size == dist.get_world_size() else groups_of(size)
    compare(fastmoe_layer(2, size, group), fastmoe_layer(2 * size, 1), group)


@pytest.mark.parametrize("size", [2, 4])
def test_fastmoe_honours_world_size_and_moe_group(on_ranks, size):
    on_ranks(4, fastmoe_matches, size)


def own_experts_and_slices():
    def build(count, size, **options):
        layer = fastmoe.FMoE(count, H, size, **options)
        torch.manual_seed(dist.get_rank())
        layer.experts = _Expert(count, H, 8, nn.GELU())
        torch.manual_seed(0)
        layer.gate.gate.reset_parameters()
        return layer.double()

    plain = build(8, 1)
    compare(build(2, 4), plain, None)
    x = batches((10, 6))[dist.get_rank() // 2].requires_grad_()
    outputs = plain(x), build(2, 4, slice_group=groups_of(2))(x)
    assert_same(*((y, *torch.autograd.grad(y.sin().sum(), x)) for y in outputs))


def test_fmoe_over_ranks_and_with_a_slice_group(on_ranks):
    on_ranks(4, own_experts_and_slices)


def grouped_data_parallel():
    rank, layer = dist.get_rank(), fastmoe_layer(2, 4)
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(H, H), copy.deepcopy(layer), nn.Linear(H, H)).double()  # The copy has no marks.
    model[2].weight.dp_comm = "mp"
    wrapped = fastmoe.DistributedGroupedDataParallel(model, mp_group=groups_of(2))
    assert torch.equal(model[1].experts.htoh4.weight, layer.experts.htoh4.weight)
    wrapped(batches((3, 4, 5, 6))[rank]).sum().backward()
    groups = {model[0].weight: None, model[2].weight: groups_of(2), model[1].experts.htoh4.weight: groups_of(1)}
    expected = [torch.stack(gathered(parameter.grad, group)).mean(0) for parameter, group in groups.items()]
    wrapped.allreduce_params()
    assert_same([parameter.grad for parameter in groups], expected)
    assert all(
        torch.equal(each, parameter) for parameter, group in groups.items() for each in gathered(parameter, group)
    )


def test_fastmoes_data_parallel_follows_each_parameters_mark(on_ranks):
    on_ranks(4, grouped_data_parallel)


def swipes():
    rank, gate = dist.get_rank(), fastmoe.gates.SwipeGate(H, 2, 4).double()
    fastmoe.functions.ensure_comm(None, None)
    wanted = torch.tensor([[0, 1, 6], [1, 0, 0], [1, 2, 0], [7, 7, 7]])[rank]
    given, room = gate.swipe_once(wanted, torch.tensor(4), 1)
    gate.gate.bias.data[3] = 2
    ids, _ = gate(batches((9, 9, 9, 9))[rank])
    assert (4 * mean_over_ranks((ids // 2).flatten().bincount(minlength=4).double()) == 18).all()
    return given.tolist(), int(room)


def test_swipe_gate_gives_every_rank_the_same_load(on_ranks):
    assert on_ranks(4, swipes) == [([0, 1, 6], 0), ([1, 0, 3], 0), ([3, 2, 3], 4), ([7, 7, 7], 0)]


def switch_capacity():
    layer = fastmoe_layer(2, 2, top_k=1, gate=fastmoe.gates.SwitchGate).eval()
    layer.gate.gate.bias.data[3] = 50
    return int(layer(batches((10, 10))[dist.get_rank()]).any(1).sum())


def test_switch_gates_capacity_is_for_all_senders(on_ranks):
    assert on_ranks(2, switch_capacity) == [10, math.ceil(2.4 * 10 / 2) - 10]


def through_files(kind, count, folder, saves):
    """One rank's layer, saved or loaded, or with `count=None` the whole in one process. Returns its answer."""
    size = 1 if count is None else dist.get_world_size()
    if kind == "fastmoe":
        layer = fastmoe_layer(count or 4, size)
    else:
        layer = tutel_layer({"type": kind}, count or 2, groups_of(size))
    path = folder / f"{dist.get_rank() % size}-of-{size}.pt"
    torch.save(layer.state_dict(), path) if saves else layer.load_state_dict(torch.load(path))
    return layer(batches()[0]).tolist()


@pytest.mark.parametrize(("kind", "of_four", "of_two"), [("fastmoe", 1, 2), ("ffn", -2, 1), ("llama_ffn", -2, 1)])
def test_four_ranks_files_load_into_one_and_into_two(on_ranks, tmp_path, kind, of_four, of_two):
    expected = on_ranks(4, through_files, kind, of_four, tmp_path, True)[0]
    pattern, whole = str(tmp_path / "{rank}-of-{size}.pt"), str(tmp_path / "0-of-1.pt")
    for command in ["merge", pattern, whole, "--ranks=4"], ["split", whole, pattern, "--ranks=2"]:
        assert CliRunner().invoke(main, command).exit_code == 0
    for count in None, of_two:
        torch.testing.assert_close(on_ranks(2, through_files, kind, count, tmp_path, False)[1], expected)


def under_ddp():
    for layer in fastmoe_layer(2, 2), tutel_layer({"type": "ffn"}, 2, None):
        before = [parameter.clone() for parameter in layer.experts.parameters()]
        model = parallel.ddp(layer)
        assert all(map(torch.equal, before, layer.experts.parameters()))
        model(batches()[dist.get_rank()]).sum().backward()
        experts = parallel.expert_parameters(model)
        squares = 0
        for parameter in layer.parameters():
            square = parameter.grad.square().sum()
            squares += 2 * mean_over_ranks(square) if parameter in experts else square
        assert_same(parallel.clip_grad_norm_(model, 1.0), squares.sqrt())

    x = batches()[0]
    with pytest.raises(ValueError, match="num_expert: 1 on rank 0; 2 on rank 1"):
        fastmoe_layer(1 + dist.get_rank(), 2)(x)
    with pytest.raises(ValueError, match="num_global_experts: 2 on rank 0; 4 on rank 1"):
        tutel_layer({"type": "ffn"}, 1 + dist.get_rank(), None)(x)
    with pytest.raises(ValueError, match=r"world_size=4, but torch\.distributed has 2"):
        fastmoe_layer(1, 4)


def test_ddp_clipping_and_refusals(on_ranks):
    on_ranks(2, under_ddp)
