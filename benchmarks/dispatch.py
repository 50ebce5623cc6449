"""What expert parallelism's dispatch adds to the plain layer, on one rank, where every token is sent to itself."""

from __future__ import annotations

import copy
import os
import timeit
from collections.abc import Mapping
from functools import partial

import click
import shapes
import timing
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import moecore

AIMS = {"dispatch": (0.15, 0.12), "peer": (0.10, 0.08)}  # the most to add to the forward pass, and to both
TINY = shapes.Shape(256, 32, 16, 8, 2)


def milliseconds(works: Mapping[str, timing.Work], device: str, rounds: int) -> dict[str, float]:
    if device == "cuda":
        return timing.interleaved_ms(works, rounds)
    return {name: 1000 * min(timeit.repeat(work, number=1, repeat=rounds)) for name, work in works.items()}


@torch.no_grad()
def infer(layer: nn.Module, x: Tensor) -> None:
    layer(x)


def train(layer: nn.Module, x: Tensor, dy: Tensor) -> None:
    layer(x).backward(dy)
    x.grad = None
    layer.zero_grad()


@torch.no_grad()
def steps_of_dispatch(layer: moecore.MoE, x: Tensor) -> dict[str, timing.Work]:
    """The forward pass's own steps. The backward pass repeats all but the first, in the other direction."""
    transport, x = layer.experts.sharding.dispatcher.transport, x.detach()
    plan = partial(transport.plan, torch.ones(1, len(x), dtype=torch.int64, device=x.device), 1, 1, (0,) * 9)
    (route,), _ = plan()()
    weights, copied = torch.rand(len(x), layer.top_k, device=x.device), torch.empty_like(x)
    parts = x, weights, weights.int()
    return {
        "plan, exchange counts, wait for them": lambda: plan()(),
        "gather tokens and send them": lambda: route.dispatch(parts, False)(),
        "send answers back and combine them": lambda: route.combine([x], False)(),
        "for scale: an all-to-all of x": lambda: dist.all_to_all_single(copied, x),
        "for scale: a copy of x": lambda: copied.copy_(x),
    }


def report(shape: shapes.Shape, device: str, rounds: int) -> None:
    torch.manual_seed(0)
    like = {"device": device, "dtype": torch.bfloat16 if device == "cuda" else torch.float32}
    backend = "cuda" if device == "cuda" else "torch"
    layers = {"plain": moecore.MoE(*shape[1:5], backend=backend, **like)}
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    for name, options in (
        ("sharded, no dispatch", {}),
        ("dispatch", {"force_dispatch": True}),
        ("dispatch, 2 chunks", {"force_dispatch": True, "chunks": 2}),
        *[("peer", {"force_dispatch": True, "transport": "peer", "max_tokens": shape.tokens})] * (device == "cuda"),
    ):
        layers[name] = moecore.parallel.shard_experts(copy.deepcopy(layers["plain"]), mesh, **options)
    x, dy = (torch.randn(shape.tokens, shape.hidden, **like) for _ in range(2))
    x.requires_grad_()
    with torch.no_grad():
        for name in AIMS.keys() & layers.keys():
            torch.testing.assert_close(layers[name](x), layers["sharded, no dispatch"](x))

    forward = milliseconds({name: partial(infer, layer, x) for name, layer in layers.items()}, device, rounds)
    both = milliseconds({name: partial(train, layer, x, dy) for name, layer in layers.items()}, device, rounds)
    click.echo(f"{'ms':<22}{'forward':>18}{'forward+backward':>18}")
    for name in layers:
        cells = (f"{times[name]:>10.3f}{times[name] / times['plain'] - 1:>+8.1%}" for times in (forward, both))
        click.echo(f"{name:<22}{''.join(cells)}")
    for name in (name for name in AIMS if name in layers):
        for title, times, aim in zip(("forward", "forward+backward"), (forward, both), AIMS[name], strict=True):
            met = times[name] <= (1 + aim) * times["plain"]
            click.echo(f"{name}, {title}: the aim of at most {aim:.0%} is {'met' if met else 'missed'}")

    steps = milliseconds(steps_of_dispatch(layers["dispatch"], x), device, rounds)
    added = forward["dispatch"] - forward["plain"]
    own = sum(time for name, time in steps.items() if not name.startswith("for scale"))
    click.echo(f"\nThe forward pass's added {added:.3f} ms, each step timed alone:")
    for name, time in {**steps, "unexplained, such as idling after the wait": added - own}.items():
        click.echo(f"  {name:<44}{time:>8.3f}")


@click.command(help=__doc__)
@click.option("--shape", default="olmoe", show_default=True, help="A name from shapes.py, or T,H,I,E,K.")
@click.option("--rounds", type=click.IntRange(min=1), default=10, show_default=True)
@click.option("--cpu", is_flag=True, help="Try the script on a tiny layer over gloo. The times mean nothing.")
def main(shape: str, rounds: int, cpu: bool) -> None:
    if not cpu and not torch.cuda.is_available():
        raise click.UsageError("torch finds no GPU; --cpu tries the script without one.")
    try:
        sizes = TINY if cpu else shapes.parse(shape)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if not cpu:
        torch.cuda.set_device(0)
    click.echo(f"{sizes} on {'the CPU' if cpu else torch.cuda.get_device_name()}, torch {torch.__version__}")
    dist.init_process_group("gloo" if cpu else "nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        report(sizes, "cpu" if cpu else "cuda", rounds)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
