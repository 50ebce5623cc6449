"""Quantise a published MoE model's experts in each format, and print its size and its perplexity on a text."""

from __future__ import annotations

import math
from pathlib import Path
from pydoc_data.topics import topics

import click
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import moecore

FORMATS = ("bfloat16", "fp8", "mxfp4", "nvfp4", "int4", "nf4")
CONTEXT = 512


@torch.no_grad()
def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    losses = []
    for batch in windows.split(16):
        for logits, window in zip(model(batch, use_cache=False).logits, batch, strict=True):
            losses.append(F.cross_entropy(logits[:-1].float(), window[1:]).item())
    return math.exp(sum(losses) / len(losses))


@click.command(help=f"{__doc__} The default TEXT_FILE is Python's language reference.")
@click.argument("text_file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--model", "name", default="ibm-granite/granite-3.1-1b-a400m-instruct", show_default=True)
@click.option("--windows", "count", type=click.IntRange(min=1), default=8, show_default=True, help="Of 512 tokens.")
@click.option("--format", "formats", type=click.Choice(FORMATS), multiple=True, default=FORMATS)
def main(text_file: Path | None, name: str, count: int, formats: tuple[str, ...]) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = "\n".join(topics.values()) if text_file is None else text_file.read_text("utf-8-sig", "replace")
    ids = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"], device=device)
    if len(ids) < CONTEXT:
        raise click.UsageError(f"The text has {len(ids)} tokens, and needs at least {CONTEXT}.")
    windows = ids[: len(ids) - len(ids) % CONTEXT].view(-1, CONTEXT)
    windows = windows[:: max(1, len(windows) // count)][:count]  # Spread over the whole text.

    moecore.hf.register()
    click.echo(f"{'experts':<10}{'model, MiB':>12}{'perplexity':>12}")
    for format in formats:
        model = AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16", experts_implementation="moecore").to(
            device
        )
        if format != "bfloat16":
            moecore.quantize_experts(model, format)
        size = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
        model.to(torch.float32 if device == "cpu" else torch.bfloat16)  # Most CPUs only emulate bfloat16.
        click.echo(f"{format:<10}{size:>12.0f} {perplexity(model, windows):>11.3f}")
        del model


if __name__ == "__main__":
    main()
