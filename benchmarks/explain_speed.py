"""Time and peak memory of `moedoctor explain`, beside `grep -ci error` on the same file. Needs Linux.

The targets are 0.5 s for an ordinary log and 30 s for 100 MB.
"""

from __future__ import annotations

import argparse
import base64
import itertools
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

CAUSE = "\na.cu:1:10: fatal error: nccl.h: No such file or directory\n"


def build_step(n: int) -> str:
    return (
        f"[{n}/90000] /usr/local/cuda-12.4/bin/nvcc -I/env/lib/python3.11/site-packages/torch/include -std=c++17 "
        f"-D_GLIBCXX_USE_CXX11_ABI=0 -gencode=arch=compute_90,code=sm_90 -c csrc/kernel_{n}.cu -o build/kernel_{n}.o\n"
        f'csrc/kernel_{n}.cu({n % 900}): warning #177-D: variable "tile_{n}" was declared but never referenced\n'
        f"ptxas info    : Used {n % 255} registers, {n % 4096} bytes smem\n"
    )


def failed_install(n: int) -> str:
    return f"""{build_step(n)}FAILED: build/kernel_{n}.o
/usr/include/c++/11/bits/std_function.h:435:145: error: parameter packs not expanded with '...':
ninja: build stopped: subcommand failed.
Traceback (most recent call last):
  File "/env/lib/python3.11/site-packages/torch/utils/cpp_extension.py", line 2107, in _run_ninja_build
subprocess.CalledProcessError: Command '['ninja', '-v']' returned non-zero exit status 1.
RuntimeError: Error compiling objects for extension
ERROR: Could not build wheels for ext, which is required to install pyproject.toml-based projects
"""


def word() -> str:
    return "".join(random.choices(string.ascii_lowercase, k=8))


KINDS: dict[str, Callable[[int], str]] = {
    "build": build_step,
    "one line": lambda n: build_step(n).replace("\n", " "),
    "training": lambda n: f"[rank{n % 8}]: 2025-06-15 21:37:54 INFO step {n} loss {random.random():.5f} lr 3e-4\n",
    "errors": lambda n: f'[rank{n % 8}]: csrc/kernel.cu({n}): error: identifier "tile_{n % 50}" is undefined\n',
    "installs": failed_install,
    "restarts": lambda n: failed_install(n % 100),
    "no repeats": lambda n: f"csrc/{word()}/{word()}.cu({n}): error: {word()} is not a {word()}\n",
    "new names": lambda n: f'csrc/{word()}.cu({n}): error: identifier "{word()}" is undefined\n',
    "gcc errors": lambda n: f"csrc/{word()}.cpp:{n}:5: error: '{word()}' was not declared in this scope\n",
    "base64": lambda n: base64.b64encode(random.randbytes(750)).decode(),
}


def write(path: Path, piece: Callable[[int], str], size: int) -> None:
    with path.open("w") as log:
        for n in itertools.count():
            size -= log.write(piece(n))
            if size <= 0:
                break
        log.write(CAUSE)


def measure(*command: str | Path) -> tuple[float, float, int, str]:
    """Wall seconds, processor seconds, peak MiB and the output."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout
        output = child.stdout.read()
        _, _, usage = os.wait4(child.pid, 0)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=100, help="the size of the large logs")
    large = parser.parse_args().megabytes
    random.seed(0)
    print(f"{'log':12}{'MB':>7}{'wall s':>9}{'CPU s':>8}{'MiB':>6}{'grep s':>9}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "build.log")
        for kind, megabytes in [("build", 0.1), *((kind, large) for kind in KINDS)]:
            write(path, KINDS[kind], int(megabytes * 1e6))
            wall, processor, memory, report = measure(sys.executable, "-m", "moedoctor", "explain", path)
            if "nccl.headers-missing" not in report:
                sys.exit(f"The cause at the end of the {kind} log was missed:\n{report}")
            grep = measure("grep", "-ci", "error", path)[0]
            print(f"{kind:12}{megabytes:7g}{wall:9.2f}{processor:8.2f}{memory:6}{grep:9.2f}", flush=True)


if __name__ == "__main__":
    main()
