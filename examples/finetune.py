"""Fine-tune a published MoE model's experts on a text file with PEFT's LoRA, on a GPU if there is one.

\b
python examples/finetune.py notes.txt adapter/
python examples/finetune.py notes.txt adapter/ --quantize nf4
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import moecore

TARGETS = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]
COUNT = click.IntRange(min=1)


def read_windows(path: Path, tokenizer: Any, context: int) -> list[dict[str, torch.Tensor]]:
    try:
        ids = torch.tensor(tokenizer(path.read_text("utf-8-sig"), verbose=False)["input_ids"])
    except UnicodeDecodeError as error:
        raise click.UsageError(f"{path} is not UTF-8 text: {error}") from error
    if len(ids) < context:
        raise click.UsageError(f"The text has {len(ids)} tokens, fewer than --context, which is {context}.")
    return [{"input_ids": window, "labels": window} for window in ids.unfold(0, context, context)]


@click.command(help=__doc__)
@click.argument("text_file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("adapter_folder", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--model",
    "name",
    default="ibm-granite/granite-3.1-1b-a400m-instruct",
    show_default=True,
    help="A name on the Hugging Face Hub, or a folder. It may be quantised.",
)
@click.option("--quantize", type=click.Choice(["fp8", "mxfp4", "nvfp4", "int4", "nf4"]), help="Pack the experts first.")
@click.option("--rank", type=COUNT, default=16, show_default=True)
@click.option("--steps", type=COUNT, default=100, show_default=True)
@click.option("--context", type=click.IntRange(min=2), default=256, show_default=True, help="Tokens in a sequence.")
@click.option("--batch-size", type=COUNT, default=4, show_default=True)
@click.option("--learning-rate", type=click.FloatRange(0, 1), default=2e-4, show_default=True)
@click.option("--checkpointing", is_flag=True, help="Recompute activations, to save memory.")
@click.option("--stock", is_flag=True, help="Use transformers' own experts and PEFT's merged weights, to compare.")
def main(
    text_file: Path,
    adapter_folder: Path,
    name: str,
    quantize: str | None,
    rank: int,
    steps: int,
    context: int,
    batch_size: int,
    learning_rate: float,
    checkpointing: bool,
    stock: bool,
) -> None:
    if stock and quantize:
        raise click.UsageError("--quantize needs moecore's experts, which --stock leaves out.")
    on_gpu = torch.cuda.is_available()
    in_bfloat16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    moecore.hf.register()
    try:
        windows = read_windows(text_file, AutoTokenizer.from_pretrained(name), context)
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype="bfloat16" if in_bfloat16 else "float32", experts_implementation="eager" if stock else "moecore"
        )
        if quantize:
            moecore.quantize_experts(model, quantize)
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from error
    model.config.use_cache = False

    set_seed(0)
    targets = [each for each in TARGETS if any(key.endswith(f".{each}") for key, _ in model.named_parameters())]
    config = LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules=[], target_parameters=targets
    )
    model = get_peft_model(model, config)
    model.print_trainable_parameters()
    arguments = TrainingArguments(
        output_dir=str(adapter_folder),
        max_steps=steps,
        per_device_train_batch_size=batch_size,
        learning_rate=learning_rate,
        bf16=in_bfloat16,
        gradient_checkpointing=checkpointing,
        logging_steps=max(1, steps // 10),
        save_strategy="no",
        report_to="none",
        dataloader_pin_memory=on_gpu,
        disable_tqdm=False,
    )
    trainer = Trainer(model=model, args=arguments, train_dataset=windows)
    trainer.train()
    trainer.save_model()
    trainer.save_state()  # The losses, in trainer_state.json.
    click.echo(f"Saved the adapter in {adapter_folder}")


if __name__ == "__main__":
    main()
