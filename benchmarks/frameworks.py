"""moecore's adapters beside the experts of torchtitan, Megatron-Core and DeepSpeed, where those are installed."""

from __future__ import annotations

import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click
import shapes
import timing
import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.moecore.integrations import frameworks

CASES = {
    "torchtitan": frameworks.torchtitan,
    "torchtitan, sorted rows": partial(frameworks.torchtitan, postprocess=True),
    "Megatron SequentialMLP": frameworks.megatron,
    "DeepSpeed AutoEP": frameworks.autoep,
    "DeepSpeed MoE": frameworks.deepspeed,
}


def train(module: torch.nn.Module, arguments: Any, keywords: Any) -> None:
    y = frameworks.output(module, arguments, keywords)
    torch.autograd.grad(y, [arguments[0], *module.parameters()], y.detach())


@click.command(help=__doc__)
@click.option("--shape", default="olmoe", show_default=True, help="A name from shapes.py, or T,H,I,E,K.")
@click.option("--rounds", type=click.IntRange(min=1), default=5, show_default=True)
def main(shape: str, rounds: int) -> None:
    if not torch.cuda.is_available():
        raise click.UsageError("torch finds no GPU.")
    sizes, like = shapes.parse(shape), {"device": "cuda", "dtype": torch.bfloat16}
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    click.echo(f"{sizes} on {torch.cuda.get_device_name()}, torch {torch.__version__}: forward and backward, ms")
    for name, build in CASES.items():
        try:
            theirs, ours, *inputs = build(*sizes[:5], like)
        except ImportError as error:
            click.echo(f"{name:<26}skipped: {error}")
            continue
        works = {"its own": partial(train, theirs, *inputs), "moecore": partial(train, ours, *inputs)}
        times = timing.interleaved_ms(works, rounds)
        click.echo(f"{name:<26}" + "".join(f"{who:>10}{time:>8.2f}" for who, time in times.items()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
