"""One, two and four ranks on one card, over NCCL and gloo. The same checks run on the CPU, which keeps them working."""

import copy
import itertools
import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import moecore
from moecore import parallel
from moecore.parallel.transports.all_to_all import AllToAll
from moecore.parallel.transports.kernels import DTYPES
from tests.moecore.parallel.cases import mean_over_ranks
from tests.moecore.parallel.test_peer import files_as_symmetric_memory
from tests.ranks import Ranks

H, WIDTH, E, K = 256, 128, 8, 3
PEER = {"transport": "peer", "max_tokens": 320}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("cuda", "nccl", 1), marks=pytest.mark.gpu, id="nccl-1"),
        pytest.param(("cuda", "nccl", 2), marks=pytest.mark.gpu, id="nccl-2"),
        pytest.param(("cuda", "nccl", 4), marks=pytest.mark.gpu, id="nccl-4"),
        pytest.param(("cuda", "gloo", 2), marks=pytest.mark.gpu, id="gloo-2"),
        pytest.param(("cpu", "gloo", 2), id="cpu-2"),
    ],
)
def on_device(request):
    device, backend, size = request.param
    ranks = Ranks(size, backend, timeout=30)
    yield lambda function, *arguments: ranks.run(function, device, *arguments)
    ranks.stop()


def build(device, dtype, balance_loss=None, **sharding):
    if device == "cuda":
        torch.cuda.set_device(0)
    backend = "cuda" if device == "cuda" else "torch"
    plain = moecore.MoE(
        H,
        WIDTH,
        E,
        K,
        bias=True,
        shared_experts=1,
        balance_loss=balance_loss,
        backend=backend,
        device=device,
        dtype=dtype,
    )
    # Some releases of init_device_mesh add NCCL to a gloo group, and NCCL refuses two ranks on one card.
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    with files_as_symmetric_memory() if device == "cpu" else nullcontext():
        return plain, parallel.shard_experts(copy.deepcopy(plain), mesh, force_dispatch=True, **sharding)


def assert_near(actual, expected, what, tolerance=0.02):
    """Row by row. A DTensor is compared in this rank's part: gloo cannot gather one on a GPU."""
    if isinstance(actual, DTensor):
        expected = expected.chunk(dist.get_world_size(), actual.placements[0].dim)[dist.get_rank()]
        actual = actual.to_local()
    assert actual.shape == expected.shape, what
    if expected.numel():
        errors, sizes = (actual.float() - expected.float()).norm(dim=-1), expected.float().norm(dim=-1)
        worst = (errors / (sizes + sizes.mean() + 1e-20)).max().item()
        assert worst <= tolerance, f"{what} is off by {worst}"


def matches_the_plain_layer(device, sharding):
    plain, sharded = build(device, torch.bfloat16, **sharding)
    rank, size = dist.get_rank(), dist.get_world_size()
    for counts in (300, 77, 1, 190), (130, 0, 0, 9), (0, 0, 0, 0):
        xs = [torch.randn(count, H, device=device, dtype=torch.bfloat16, requires_grad=True) for count in counts[:size]]
        dys = [torch.randn_like(x) for x in xs]
        plain.zero_grad()
        expected = [plain(x) for x in xs]  # Rank by rank, so that the router's product rounds as it does there.
        torch.autograd.backward(expected, dys)
        runs = []
        for _ in range(2):
            sharded.zero_grad()
            x = xs[rank].detach().requires_grad_()
            y = sharded(x)
            y.backward(dys[rank])
            runs.append((y.detach(), x.grad, sharded.experts.w_in.grad.to_local()))
        assert all(map(torch.equal, *runs)), "two runs differ"
        assert_near(y.detach(), expected[rank].detach(), f"y for {counts}")
        assert_near(x.grad, xs[rank].grad, f"dx for {counts}")
        for (name, ours), theirs in zip(sharded.named_parameters(), plain.parameters(), strict=True):
            gradient = ours.grad if isinstance(ours, DTensor) else mean_over_ranks(ours.grad.float())
            assert_near(gradient, theirs.grad / size, f"the gradient of {name} for {counts}")


@pytest.mark.parametrize(
    "sharding", [{}, {"chunks": 2}, {"width_dim": 0}, PEER], ids=["experts", "chunks", "width", "peer"]
)
def test_matches_the_plain_layer(on_device, sharding):
    on_device(matches_the_plain_layer, sharding)


def rows_arrive_bit_for_bit(device):
    if device == "cuda":
        torch.cuda.set_device(0)
    rank, size, tokens = dist.get_rank(), dist.get_world_size(), 333
    for dtype, width in itertools.product(DTYPES, (1, 12, 64, 1031)):
        goes = torch.rand(size, size, tokens, device=device) < 0.6  # by sender and receiver
        parts = (
            torch.randn(size, tokens, width, device=device).to(dtype),
            torch.randn(size, tokens, 5, device=device),
            torch.randint(2**31, (size, tokens, 5), device=device, dtype=torch.int32),
        )
        (route,), _ = AllToAll(dist.group.WORLD).plan(goes[rank].long(), size, 1, ())()
        senders = sorted(range(size), key=lambda sender: sender == rank)
        for part, arrived in zip(parts, route.dispatch([part[rank] for part in parts], False)(), strict=True):
            expected = torch.cat([part[sender][goes[sender, rank]] for sender in senders])
            assert torch.equal(arrived[: len(expected)], expected) and not arrived[len(expected) :].any()


def test_rows_of_any_type_and_width_arrive_bit_for_bit(on_device):
    on_device(rows_arrive_bit_for_bit)


def captured(device, how, sharding):
    _, sharded = build(device, torch.bfloat16, balance_loss=0, **PEER, **sharding)
    x = torch.randn(100 + dist.get_rank(), H, device=device, dtype=torch.bfloat16, requires_grad=True)

    def step(model=sharded):
        y = model(x)
        gradients = torch.autograd.grad(y.float().square().sum(), (x, sharded.experts.w_in, sharded.router.weight))
        return y.detach(), gradients[0], gradients[1].to_local(), gradients[2]

    if how == "compile":
        compiled = torch.compile(sharded, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
        for found, expected in zip(step(compiled), step(), strict=True):
            assert_near(found, expected, "compiled")
    elif device == "cuda":
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            step(), step()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                results = step()
            for _ in range(2):
                x.detach().normal_()
                graph.replay()
                assert all(map(torch.equal, results, step()))
            stream.synchronize()


@pytest.mark.parametrize(
    ("how", "sharding"),
    [("graph", {}), ("compile", {}), ("compile", {"width_dim": 0})],
    ids=["graph", "compile", "width"],
)
def test_the_peer_transport_is_captured_forward_and_backward(on_device, how, sharding):
    on_device(captured, how, sharding)


def lose_a_peer():
    _, sharded = build("cuda", torch.bfloat16, balance_loss=0, **PEER)
    if dist.get_rank() == 1:
        time.sleep(600)
    sharded(torch.zeros(8, H, device="cuda", dtype=torch.bfloat16)).cpu()


@pytest.mark.gpu
def test_a_lost_peer_ends_the_others():
    ranks = Ranks(2, timeout=10)
    try:
        ranks.send(lose_a_peer)
        assert ranks.pipes[0].poll(90), "the survivor still waits"
        assert "CUDA" in ranks.pipes[0].recv()[0]
    finally:
        ranks.stop()


def trains(device, option):
    plain, sharded = build(device, torch.float32)
    model = parallel.ddp(sharded)
    optimizers = [torch.optim.AdamW(parallel.param_groups(each), **{option: True}) for each in (plain, model)]
    x = torch.randn(dist.get_world_size(), 200, H, device=device)
    before = sharded.experts.w_in.to_local().detach().clone()
    for step in range(3):
        results = []
        for each, optimizer, tokens in zip((plain, model), optimizers, (x, x[dist.get_rank()]), strict=True):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                loss = (each(tokens).float() - tokens).square().mean()
            (loss + moecore.aux_loss(each)).backward()
            results.append(torch.stack((loss.detach(), parallel.clip_grad_norm_(each, 0.01))))
            optimizer.step()
        torch.testing.assert_close(mean_over_ranks(results[1]), results[0], rtol=0.02, atol=0, msg=f"{step} {results}")
    assert not torch.equal(sharded.experts.w_in.to_local(), before)


@pytest.mark.parametrize("option", ["foreach", "fused"])
def test_trains_under_ddp_and_autocast(on_device, option):
    on_device(trains, option)


def starts_on_meta_and_saves(device, folder):
    plain, _ = build(device, torch.bfloat16)
    large = moecore.MoE(H, WIDTH, E, K, bias=True, shared_experts=1, device="meta", dtype=torch.bfloat16)
    parallel.shard_experts(large, DeviceMesh.from_group(dist.group.WORLD, device))
    large.to_empty(device=device).reset_parameters()
    dcp.save(large.state_dict(), checkpoint_id=folder)
    dcp.load(plain.state_dict(), checkpoint_id=folder)
    assert plain.experts.w_in.float().std().item() == pytest.approx((3 * H) ** -0.5, rel=0.05)
    assert_near(large.experts.w_in.detach(), plain.experts.w_in.detach(), "w_in", tolerance=0)


def test_starts_on_meta_and_saves(on_device, tmp_path):
    on_device(starts_on_meta_and_saves, tmp_path)
