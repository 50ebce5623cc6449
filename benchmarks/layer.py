"""Time what surrounds the experts, each beside its plain counterpart. docs/performance.md gives the method.

python benchmarks/layer.py [layer] [gradients] [between] [memory] [launches]
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from experts import floor_products, forward, train
from shapes import SHAPES, Shape, draw, make_problem
from timing import as_graph, count_launches, interleaved_ms, peak_mib, run_parts, wall_clock_ms

import moecore

DEEPSEEK_ROUTER = {"score": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5, "bias_update_rate": 1e-3}
LAYERS: dict[str, tuple[tuple[int, int, int, int], dict[str, Any]]] = {
    "olmoe": ((2048, 1024, 64, 8), {"renormalize": False, "balance_loss": 0.01, "z_loss": 1e-3}),
    "qwen3": ((2048, 768, 128, 8), {"balance_loss": 0.01}),
    "qwen3-next": ((2048, 512, 512, 10), {"balance_loss": 0.01, "shared_experts": 1}),
    "deepseek-mini": ((2048, 512, 256, 8), {**DEEPSEEK_ROUTER, "shared_experts": 1}),
    "switch": ((768, 3072, 32, 1), {"activation": "relu", "capacity_factor": 1.25, "balance_loss": 0.01}),
}


def _compare(times: dict[str, float]) -> str:
    plain, other = times.values()
    return f"{other:.3f} ms ({other / plain:.2f})"


def _step(moe: moecore.MoE, x: torch.Tensor) -> None:
    y, loss = moe(x), moecore.aux_loss(moe)
    outputs = (y, loss)[: 1 + loss.requires_grad]
    torch.autograd.grad(outputs, [x, *moe.parameters()], (x.detach(), None)[: len(outputs)])


def _time_layer(moe: moecore.MoE, tokens: int) -> str:
    x, dy = draw(tokens, moe.hidden_size).requires_grad_(), draw(tokens, moe.hidden_size)
    with torch.no_grad():
        ids, weights = moe.router(x)[:2]
    leaves = x, weights.requires_grad_(), moe.experts.w_in, moe.experts.w_out
    alone = partial(moecore.experts, x, ids, *leaves[1:], activation=moe.experts.activation)
    if tokens == 1:
        with torch.no_grad():
            works = {"alone": alone, "layer": partial(moe.eval(), x)}
            graphs = interleaved_ms({name: as_graph(work) for name, work in works.items()}, 25)
            return f"graph {_compare(graphs)}, eager {_compare(wall_clock_ms(works))}"

    works = {"alone": lambda: torch.autograd.grad(alone(), leaves, dy), "layer": partial(_step, moe.train(), x)}
    return _compare(interleaved_ms(works, 10))


def layer() -> None:
    """moecore.MoE with its router and loss, and as a multiple of its routed experts alone."""
    for name, (sizes, options) in LAYERS.items():
        moe = moecore.MoE(*sizes, backend="cuda", device="cuda", dtype=torch.bfloat16, **options)
        print(name, *(f"| T={tokens}: {_time_layer(moe, tokens)}" for tokens in (1, 2048, 16384)))


def launches() -> None:
    """Kernel launches in a training step. The profiler slows every later launch, so this comes last."""
    for name, (sizes, options) in LAYERS.items():
        moe = moecore.MoE(*sizes, backend="cuda", device="cuda", dtype=torch.bfloat16, **options)
        print(name, count_launches(partial(_step, moe, draw(2048, moe.hidden_size).requires_grad_())))


def _time_gradients(tokens: int) -> None:
    problem, dy = make_problem(SHAPES["qwen3"]._replace(tokens=tokens)), draw(tokens, 2048)
    summing = make_problem(SHAPES["qwen3"]._replace(tokens=tokens))
    wide = problem._replace(**{name: torch.nn.Parameter(getattr(problem, name).float()) for name in ("w_in", "w_out")})
    in_autocast = torch.autocast("cuda", torch.bfloat16)(moecore.experts)

    def add() -> None:
        summing.x.grad = summing.weights.grad = None
        moecore.experts(*summing).backward(dy)

    works = {"afresh": partial(train, moecore.experts, problem, dy), "added": add}
    times = interleaved_ms({**works, "float32": partial(train, in_autocast, wide, dy)}, 10)
    print(f"T={tokens}", *(f"| {name} {ms:.2f} ms ({ms / times['afresh']:.2f})" for name, ms in times.items()))


def gradients() -> None:
    """qwen3's experts: adding to earlier gradients, and float32 weights under autocast, beside a plain step."""
    for tokens in 4096, 16384:
        _time_gradients(tokens)


def between() -> None:
    """From decode to training, forward / forward and backward, as a multiple of the same products through cuBLAS."""
    for name in "qwen3", "gpt-oss", "mixtral":
        cells = []
        for tokens in 512, 1024, 2048, 4096:
            shape = SHAPES[name]._replace(tokens=tokens, skew=0.0)
            problem = make_problem(shape)
            ours = (
                partial(forward, moecore.experts, problem),
                partial(train, moecore.experts, problem, problem.x.detach()),
            )
            times = [
                interleaved_ms({"floor": floor, "ours": own}, 6)
                for floor, own in zip(floor_products(shape), ours, strict=True)
            ]
            cells.append(f"| T={tokens}: " + " / ".join(f"{each['ours'] / each['floor']:.2f}" for each in times))
        print(name, *cells)


def memory() -> None:
    """qwen3's experts on a long input, which inference takes in chunks and a pass that keeps z takes whole."""
    problem = make_problem(Shape(131072, *SHAPES["qwen3"][1:]))
    works = {"whole": partial(moecore.experts, *problem), "chunks": partial(forward, moecore.experts, problem)}
    print(f"inference peaks at {peak_mib(works['chunks'])} MiB, and takes {_compare(interleaved_ms(works, 4))}")


if __name__ == "__main__":
    run_parts(__doc__, layer, gradients, between, memory, launches)
