"""Train a small Mixture-of-Experts language model on the bytes of a text file, on a GPU if there is one.

Under torchrun the ranks share the experts and each batch, and the losses are those of one process.
"""

from __future__ import annotations

import dataclasses
import importlib.util
import math
import os
import statistics
import sysconfig
import zlib
from pathlib import Path

import click
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lm_checkpoints import Checkpoints
from lm_model import LanguageModel, ModelConfig
from rich.console import Console
from rich.progress import Progress, TextColumn
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

import moecore
from moecore import parallel

MODELS = {
    "cpu": ModelConfig(context=64, hidden_size=64, intermediate_size=64),
    "cuda": ModelConfig(context=128, hidden_size=256, intermediate_size=256),
}
BATCH_SIZE = 32
LEARNING_RATE = 2e-3
CURVE_POINTS = 10


def read_text(path: Path | None) -> bytes:
    if path is not None:
        return path.read_bytes()
    return b"".join(module.read_bytes() for module in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


def draw_batch(text: Tensor, context: int, seed: int, step: int) -> Tensor:
    """[batch, context + 1] bytes. They depend on the seed and the step alone, not on what ran before."""
    generator = torch.Generator().manual_seed(hash((seed, step)))
    starts = torch.randint(len(text) - context, (BATCH_SIZE, 1), generator=generator)
    return text[starts + torch.arange(context + 1)].long()


def learning_rate(step: int, steps: int) -> float:
    warm_up = min(1.0, (step + 1) / (0.1 * steps))
    return LEARNING_RATE * warm_up * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def say(line: str) -> None:
    if rank_and_size()[0] == 0:
        click.echo(line)


def join_the_other_ranks(device: str) -> None:
    if device == "cuda":
        if (ranks := int(os.environ["LOCAL_WORLD_SIZE"])) > (gpus := torch.cuda.device_count()):
            raise click.UsageError(f"{ranks} ranks on this machine need a GPU each, and it has {gpus}.")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    click.get_current_context().call_on_close(dist.destroy_process_group)


def spread(model: nn.Module, config: ModelConfig, device: str, transport: str) -> nn.Module:
    """The experts go over as many ranks as divide them, and further ranks hold copies."""
    owners = math.gcd(config.num_experts, dist.get_world_size())
    mesh = init_device_mesh(device, (dist.get_world_size() // owners, owners), mesh_dim_names=("replica", "expert"))
    most = math.ceil(BATCH_SIZE / dist.get_world_size()) * config.context
    return parallel.ddp(
        parallel.shard_experts(model, mesh, replica_dim="replica", transport=transport, max_tokens=most)
    )


def train(
    text: Tensor,
    config: ModelConfig,
    device: str,
    steps: int,
    seed: int,
    label: str,
    plot: Path | None,
    checkpoints: Checkpoints | None,
    transport: str,
) -> list[float]:
    """Return each step's loss, in nats for each byte."""
    torch.manual_seed(seed)
    model = LanguageModel(dataclasses.replace(config, track_load=plot is not None)).to(device)
    rank, size = rank_and_size()
    if dist.is_initialized():
        model = spread(model, config, device, transport)
    optimizer = torch.optim.AdamW(parallel.param_groups(model), betas=(0.9, 0.95))
    in_bfloat16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    losses = [] if checkpoints is None else checkpoints.resume(model, optimizer)
    if losses:
        say(f"Resuming after step {len(losses)}")
    columns = (*Progress.get_default_columns(), TextColumn("loss {task.fields[loss]:.3f}"))
    with Progress(*columns, console=Console(stderr=True), disable=rank > 0) as progress:
        task = progress.add_task(label, total=steps, completed=len(losses), loss=math.nan)
        for step in range(len(losses), steps):
            if plot is not None and step == steps - math.ceil(steps / CURVE_POINTS):
                moecore.expert_load(model, reset=True)
            batch = draw_batch(text, config.context, seed, step).tensor_split(size)[rank].to(device)
            with torch.autocast(device, torch.bfloat16, enabled=in_bfloat16):
                logits = model(batch[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten(), reduction="sum")
            loss = loss * size / (BATCH_SIZE * config.context)  # The ranks' mean is the batch's, even in unequal parts.
            optimizer.zero_grad()
            (loss + moecore.aux_loss(model)).backward()
            parallel.clip_grad_norm_(model, 1.0)
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(step, steps)
            optimizer.step()
            if size > 1:
                dist.all_reduce(loss := loss.detach())
            losses.append(loss.item() / size)
            progress.update(task, advance=1, loss=losses[-1])
            if checkpoints is not None and (len(losses) % checkpoints.every == 0 or len(losses) == steps):
                checkpoints.save(model, optimizer, losses)
    if plot is not None:
        figure = moecore.plot_load(model)  # Every rank adds its counts.
        if rank == 0:
            figure.savefig(plot)
    return losses


def print_curves(curves: dict[str, list[float]], steps: int) -> None:
    """Print the mean loss over each tenth of the run and, for two runs, the relative gap between them."""
    compared = len(curves) == 2
    say("".join(f"{title:>10}" for title in ("step", *curves, *(["gap"] if compared else []))))
    stride = math.ceil(steps / CURVE_POINTS)
    gaps = []
    for start in range(0, steps, stride):
        means = [statistics.fmean(losses[start : start + stride]) for losses in curves.values()]
        line = f"{min(start + stride, steps):>10}" + "".join(f"{mean:>10.4f}" for mean in means)
        if compared:
            gaps.append(abs(means[0] - means[1]) / max(means[1], 1e-9))
            line += f"{gaps[-1]:>10.2%}"
        say(line)
    if compared:
        say(f"largest gap: {torch.tensor(gaps).max().item():.2%}")  # torch's max, unlike Python's, keeps a NaN


@click.command(help=f"{__doc__} The default TEXT_FILE is Python's own library.")
@click.argument("text_file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--steps", type=click.IntRange(min=1), default=200, show_default=True)
@click.option("--device", type=click.Choice(list(MODELS)), help="The CPU trains a smaller model.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
@click.option("--compare", is_flag=True, help="Train on the kernels and on the portable path, and print the gap.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw the experts' load into this file.")
@click.option("--checkpoints", "folder", type=click.Path(file_okay=False, path_type=Path), help="Save and resume here.")
@click.option("--save-every", type=click.IntRange(min=1), default=50, show_default=True, help="Steps between saves.")
@click.option("--transport", type=click.Choice(["all_to_all", "peer"]), default="all_to_all", help="Under torchrun.")
def main(
    text_file: Path | None,
    steps: int,
    device: str | None,
    seed: int,
    compare: bool,
    plot: Path | None,
    folder: Path | None,
    save_every: int,
    transport: str,
) -> None:
    if compare and folder is not None:
        raise click.UsageError("--compare trains twice, and --checkpoints holds one run.")
    if plot is not None and (plot.suffix not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise click.UsageError(f"--plot needs a .png, .svg or .pdf file in a folder that exists, not {plot}.")
    if plot is not None and not importlib.util.find_spec("matplotlib"):
        raise click.UsageError("--plot needs matplotlib: python -m pip install matplotlib")
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise click.UsageError("torch finds no GPU; `moedoctor check` says why.")
    if transport == "peer" and device != "cuda":
        raise click.UsageError("--transport peer needs GPUs.")
    if compare and device != "cuda":
        raise click.UsageError("--compare runs the CUDA kernels, so it needs a GPU.")
    if compare and (reason := moecore.backend_info()["reason"]):
        raise click.UsageError(f"--compare needs the CUDA kernels: {reason}")

    config = MODELS[device]
    content = read_text(text_file)
    if len(content) <= config.context:
        raise click.UsageError(f"The text has {len(content)} bytes, and training needs at least {config.context + 1}.")
    text = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    if dist.is_torchelastic_launched():
        join_the_other_ranks(device)
    say(f"Training on {len(text):,} bytes, on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")

    runs = {"loss": config}
    if compare:
        runs = {
            "kernels": dataclasses.replace(config, backend="cuda"),
            "portable": dataclasses.replace(config, backend="torch"),
        }
    settings = {"steps": steps, "seed": seed, "device": device, "text checksum": zlib.crc32(content)}
    checkpoints = None if folder is None else Checkpoints(folder, save_every, settings)
    curves = {
        label: train(text, run, device, steps, seed, label, plot, checkpoints, transport) for label, run in runs.items()
    }
    print_curves(curves, steps)


if __name__ == "__main__":
    main()
