"""The compat layers over several ranks, against one process that loads their merged state dicts."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner
from torch import nn

from moecore import parallel
from moecore.checkpoint.__main__ import main
from moecore.compat import fastmoe, tutel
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


def tutel_matches(experts, count, size, options):
    group = None if size == dist.get_world_size() else groups_of(size)
    spread = tutel_layer(experts, count, group, **options)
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
