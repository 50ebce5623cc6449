"""Time moecore, the floor and whichever peers are installed, interleaved. docs/performance.md gives the method.

python benchmarks/experts.py [SHAPE ...] [--only NAME ...] [--json FILE] [--chart FILE]
"""

from __future__ import annotations

import argparse
import functools
import json
import sys
from pathlib import Path
from typing import Any

import torch
from contenders import MAKERS, READS_BACK_TO_HOST, Experts
from shapes import SHAPES, Problem, Shape, draw, make_problem, parse
from timing import Work, as_graph, interleaved_ms, wall_clock_ms
from torch import Tensor

from moecore import reference

Figures = dict[str, dict[str, float]]  # by measure, then by contender


def forward(run: Experts, problem: Problem) -> Tensor:
    with torch.no_grad():
        return run(*problem)


def train(run: Experts, problem: Problem, dy: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(run(*problem), [tensor for tensor in problem if tensor.requires_grad], dy)


def floor_products(shape: Shape) -> tuple[Work, Work]:
    """The same matrix products alone, perfectly balanced, through cuBLAS."""
    tokens, hidden, intermediate, experts, top_k, _ = shape
    rows = tokens * top_k // experts
    x, z, a, y = (draw(experts, rows, width) for width in (hidden, 2 * intermediate, intermediate, hidden))
    w_in, w_out = draw(experts, 2 * intermediate, hidden), draw(experts, hidden, intermediate)
    return (
        lambda: (x @ w_in.mT, a @ w_out.mT),
        lambda: (x @ w_in.mT, a @ w_out.mT, y @ w_out, y.mT @ a, z @ w_in, z.mT @ x),
    )


def kept_mib(run: Experts, problem: Problem) -> float:
    before = torch.cuda.memory_allocated()
    y = run(*problem)
    return (torch.cuda.memory_allocated() - before - y.nbytes) / 2**20


def errors(runs: dict[str, Experts], problem: Problem, dy: Tensor | None) -> Figures:
    def distance(found: Tensor, expected: Tensor) -> float:
        return float((found.float() - expected).norm() / expected.norm())

    exact = Problem(*(t.detach().float().requires_grad_() if t.requires_grad else t for t in problem))
    y = forward(reference.experts, exact)
    figures = {"output error": {name: distance(forward(run, problem), y) for name, run in runs.items()}}
    if dy is not None:
        gradients = train(reference.experts, exact, dy.float())
        figures["gradient error"] = {
            name: max(map(distance, train(run, problem, dy), gradients)) for name, run in runs.items()
        }
    return figures


def measure_training(runs: dict[str, Experts], shape: Shape, problem: Problem, rounds: int) -> Figures:
    dy = torch.randn_like(problem.x)
    floor_forward, floor_train = floor_products(shape)
    forwards = {name: functools.partial(forward, run, problem) for name, run in runs.items()}
    steps = {name: functools.partial(train, run, problem, dy) for name, run in runs.items()}
    return {
        "forward": interleaved_ms({"floor": floor_forward, **forwards}, rounds),
        "forward+backward": interleaved_ms({"floor": floor_train, **steps}, rounds),
        "kept MiB": {name: kept_mib(run, problem) for name, run in runs.items()},
        **errors(runs, problem, dy),
    }


def measure_decode(runs: dict[str, Experts], problem: Problem, rounds: int) -> Figures:
    forwards = {name: functools.partial(forward, run, problem) for name, run in runs.items()}
    graphs = {name: as_graph(work) for name, work in forwards.items() if name not in READS_BACK_TO_HOST}
    source, target = torch.empty(2, 1 << 30, dtype=torch.int8, device="cuda")
    replays = interleaved_ms({"floor": lambda: target.copy_(source), **graphs}, rounds)
    # The floor is the chosen experts' bytes at the rate of that copy, which moved its bytes twice.
    chosen_bytes = len(problem.expert_ids.unique()) * (problem.w_in[0].nbytes + problem.w_out[0].nbytes)
    replays["floor"] *= chosen_bytes / (2 * source.nbytes)
    with torch.no_grad():
        eager = wall_clock_ms({name: functools.partial(run, *problem) for name, run in runs.items()})
    return {"graph replay": replays, "eager ms": eager, **errors(runs, problem, None)}


def measure(shape: Shape, names: list[str], rounds: int) -> Figures:
    problem, runs = make_problem(shape), {}
    for name in list(names):
        try:
            run = MAKERS[name](problem)
            forward(run, problem)
            if not shape.is_decode:
                train(run, problem, problem.x.detach())
            runs[name] = run
        except ImportError as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
            names.remove(name)
        except Exception as error:
            if name == "moecore":
                raise
            print(f"{name} fails on this shape: {type(error).__name__}: {str(error)[:200]}", file=sys.stderr)
    return measure_decode(runs, problem, rounds) if shape.is_decode else measure_training(runs, shape, problem, rounds)


def show(name: str, figures: Figures) -> None:
    print(f"\n{name}")
    for label, values in figures.items():
        floor = values.get("floor")
        cells = [f"{who} {value / floor:.2f}x" if floor else f"{who} {value:.4g}" for who, value in values.items()]
        print(f"  {label:18}", ", ".join([f"floor {floor:.3g} ms", *cells[1:]] if floor else cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help="names, or T,H,I,E,K[,SKEW]")
    parser.add_argument("--only", nargs="+", choices=list(MAKERS), default=list(MAKERS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--json", type=Path, help="write every figure here")
    parser.add_argument("--chart", type=Path, help="draw the chart here; needs matplotlib")
    options = parser.parse_args()
    try:
        shapes = {text: parse(text) for text in options.shapes}
    except ValueError as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        parser.error(f"this needs a GPU, and torch {torch.__version__} sees none")

    results: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "shapes": {}}
    print(f"{results['gpu']}, torch {results['torch']}")
    for name, shape in shapes.items():
        results["shapes"][name] = measure(shape, options.only, options.rounds)
        show(name, results["shapes"][name])
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n")
        torch.cuda.empty_cache()
    if options.chart:
        from chart import draw_chart

        draw_chart(results, options.chart)


if __name__ == "__main__":
    main()
