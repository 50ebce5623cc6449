"""Time quantised experts and adapters, each beside plain frozen experts. docs/performance.md gives the method.

python benchmarks/quantized.py [formats] [adapters] [model]     # the last two need transformers and PEFT
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial

import torch
from shapes import SHAPES, draw
from timing import as_graph, interleaved_ms, peak_mib, run_parts
from torch import Tensor

import moecore
from moecore import reference
from moecore.weights.quantized import FORMATS

EXPERT_MATRICES = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def _with_gradient(experts: Callable[..., Tensor], x: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
    y = experts(leaf := x.detach().requires_grad_(), *rest)
    return y.detach(), torch.autograd.grad(y, leaf, x)[0]


def _with_float32_scales(weights: moecore.QuantizedWeights) -> moecore.QuantizedWeights:
    parts = weights.parts()
    return moecore.QuantizedWeights.from_parts(**{**parts, "scales": parts["scales"].float()})


def _time_formats(name: str, counts: tuple[int, ...]) -> None:
    _, hidden, width, experts, top_k, _ = SHAPES[name]
    plain = draw(experts, 2 * width, hidden) * hidden**-0.5, draw(experts, hidden, width) * width**-0.5
    stacks = {"bf16": plain, **{format: [moecore.quantize(w, format) for w in plain] for format in FORMATS}}
    for format in "fp8", "nf4":
        stacks[f"{format} (float32 scales)"] = [_with_float32_scales(w) for w in stacks[format]]

    def routed(tokens: int) -> tuple[Tensor, ...]:
        weights, ids = torch.randn(tokens, experts, device="cuda").softmax(-1).topk(top_k)
        return draw(tokens, hidden), ids, weights

    for tokens in counts:
        inputs = routed(tokens)
        works = {format: partial(moecore.experts, *inputs, *matrices) for format, matrices in stacks.items()}
        if tokens >= 2048:
            works["fp8 activations"] = partial(works["fp8"], fp8_activations=True)
        times = interleaved_ms({format: as_graph(work) for format, work in works.items()}, 10)
        print(f"{name} T={tokens}, us:", ", ".join(f"{format} {1000 * ms:.0f}" for format, ms in times.items()))
    inputs = routed(8192)
    works = {format: partial(_with_gradient, moecore.experts, *inputs, *stack) for format, stack in stacks.items()}
    times = interleaved_ms(works, 5)
    ratios = (f"{format} {ms / times['bf16']:.2f}" for format, ms in times.items())
    print(f"{name} T=8192, forward and backward, over {times['bf16']:.2f} ms:", ", ".join(ratios))
    x, *routing = routed(2048)
    for format in FORMATS:
        exact = _with_gradient(reference.experts, x.float(), *routing, *(w.dequantize() for w in stacks[format]))
        found = _with_gradient(moecore.experts, x, *routing, *stacks[format])
        errors = (f"{reference.relative_errors(*pair)[0]:.4f}" for pair in zip(found, exact, strict=True))
        print(f"{name} in {format}, errors of y and dx against float32:", *errors)


def formats() -> None:
    """Each weight format by graph replay, and with the gradient of x."""
    _time_formats("qwen3", (1, 16, 256, 2048, 16384))
    _time_formats("gpt-oss", (1, 16, 256, 8192))


def _with_adapters(model: torch.nn.Module) -> torch.nn.Module:
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=16, target_modules=[], target_parameters=EXPERT_MATRICES))


def adapters() -> None:
    """A transformers block with qwen3's experts, forward and backward: frozen, and with PEFT's LoRA of rank 16."""
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    moecore.hf.register(backend="cuda")
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
    config, blocks = Qwen3MoeConfig(**sizes, num_hidden_layers=1, vocab_size=256), {}
    for implementation, adapted in ("moecore", False), ("moecore", True), ("grouped_mm", True):
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), dtype=torch.bfloat16, experts_implementation=implementation
            )
        blocks[f"{implementation} {'LoRA' if adapted else 'frozen'}"] = model.requires_grad_(False).model.layers[0].mlp
        if adapted:
            _with_adapters(model)
    for tokens in 2048, 8192:
        x = draw(1, tokens, 2048).requires_grad_()
        works = {name: lambda block=block, x=x: block(x).backward(x.detach()) for name, block in blocks.items()}
        times = interleaved_ms(works, 8)
        cells = (
            f"| {n} {ms:.2f} ms ({ms / times['moecore frozen']:.2f}), {peak_mib(works[n])} MiB"
            for n, ms in times.items()
        )
        print(f"T={tokens}", *cells)


def model() -> None:
    """A training step of a model of gpt-oss-20b's shape in MXFP4, with rank 16, 2,048 tokens and checkpointing."""
    from transformers import AutoModelForCausalLM, GptOssConfig

    moecore.hf.register(backend="cuda")
    config = GptOssConfig(num_hidden_layers=24, num_local_experts=32)
    with torch.device("cuda"):
        built = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="moecore")
    moecore.quantize_experts(built, "mxfp4")
    built.gradient_checkpointing_enable()
    adapted = _with_adapters(built).train()
    optimizer = torch.optim.AdamW([each for each in adapted.parameters() if each.requires_grad], fused=True)
    tokens = torch.randint(config.vocab_size, (1, 2048), device="cuda")

    def step() -> None:
        adapted(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    ms = interleaved_ms({"step": step}, 1)["step"]
    peak = peak_mib(step) + torch.cuda.memory_allocated() / 2**20
    print(f"{ms:.0f} ms, and {peak / 1024:.1f} GiB at its peak, with the model and AdamW's state")


if __name__ == "__main__":
    run_parts(__doc__, formats, adapters, model)
