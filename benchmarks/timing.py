"""Timing several things on one GPU fairly. The card throttles on power, so only interleaved times compare."""

from __future__ import annotations

import argparse
import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Work = Callable[[], object]


def interleaved_ms(works: Mapping[str, Work], rounds: int) -> dict[str, float]:
    """The median of single calls, each with L2 emptied. Every round times each twice, in a new order."""
    cache_filler = torch.empty(128 << 20, dtype=torch.int8, device="cuda")
    marks: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in works}
    shuffler = random.Random(0)
    for work in works.values():
        work()
    for _ in range(rounds):
        for name in shuffler.sample(list(works), len(works)):
            works[name]()  # so that the clock has felt this work, and not only the one before
            for _ in range(2):
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                cache_filler.zero_()
                start.record()
                works[name]()
                end.record()
                marks[name].append((start, end))
    torch.cuda.synchronize()
    return {name: statistics.median(start.elapsed_time(end) for start, end in marks[name]) for name in works}


def wall_clock_ms(works: Mapping[str, Work], rounds: int = 20) -> dict[str, float]:
    """From an idle GPU to the finished result. The host's speed drifts, so each takes ten calls in turn."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for name in list(works) * rounds:
        for _ in range(10):
            torch.cuda.synchronize()
            start = time.perf_counter()
            works[name]()
            torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(each) for name, each in times.items()}


def peak_mib(work: Work) -> int:
    """The most memory that it holds at once, beyond what was held before."""
    work()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) >> 20


def count_launches(work: Work) -> int:
    work()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


def run_parts(description: str | None, *parts: Callable[[], None]) -> None:
    """The command line of a benchmark whose parts each print a table."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(by_name), help="by default all")
    names = parser.parse_args().parts
    if unknown := [name for name in names if name not in by_name]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(by_name)}")
    if not torch.cuda.is_available():
        parser.error(f"this needs a GPU, and torch {torch.__version__} sees none")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in names:
        print(f"\n{by_name[name].__doc__}", flush=True)
        torch.manual_seed(0)
        by_name[name]()
        torch.cuda.empty_cache()


def as_graph(work: Work) -> Work:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay
