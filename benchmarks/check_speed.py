"""Time `moedoctor check` beside `python -m torch.utils.collect_env`, on one environment.

python benchmarks/check_speed.py [--rounds 5] [--python EXE]
"""

from __future__ import annotations

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

PEER = "collect_env"
CHECK = ("moedoctor", "check")
# In the order of a round, which starts with an empty store.
CASES = {
    PEER: ("torch.utils.collect_env",),
    "check, first run": CHECK,
    "check, later runs": CHECK,
    "check --quick": (*CHECK, "--quick"),
}


def measure(arguments: tuple[str, ...], home: str, python: str) -> tuple[float, float]:
    """Seconds on the clock, and of processor time."""
    is_check = arguments[: len(CHECK)] == CHECK
    command = [sys.executable, "-m", *arguments, "--python", python] if is_check else [python, "-m", *arguments]
    start, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(command, env={**os.environ, "MOECORE_HOME": home}, capture_output=True, text=True)
    if done.returncode > 1 or not done.stdout:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--python", default=sys.executable, help="the interpreter to examine")
    options = parser.parse_args()
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in CASES}
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as home:
            for name, arguments in CASES.items():
                samples[name].append(measure(arguments, home, options.python))
    medians = {
        name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in samples.items()
    }
    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}\n")
    print("| Command | Seconds | Processor seconds |\n|---|---|---|")
    for name, row in medians.items():
        cells = (f"{own:.2f} ({own / peer:.2f})" for own, peer in zip(row, medians[PEER], strict=True))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
