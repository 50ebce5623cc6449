"""compute-sanitizer over every kernel variant. Run as a program, this file is what it watches."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer on PATH")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_is_clean(tool):
    watch = [
        "compute-sanitizer",
        f"--tool={tool}",
        "--kernel-name=kns=moecore",
        "--error-exitcode=9",
        "--print-limit=6",
    ]
    # Without torch's cache each tensor is its own allocation, whose bounds the tool knows.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [*watch, sys.executable, "-m", "tests.moecore.backends.cuda.test_sanitizer"]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[4], capture_output=True, text=True)
    assert done.returncode == 0 and "all ran" in done.stdout, done.stdout + done.stderr


if __name__ == "__main__":
    import torch

    from tests.moecore.backends.cuda import cases, test_fused

    # Under the tool, autograd's thread can still be running when the interpreter ends, which aborts the process.
    torch.autograd.set_multithreading_enabled(False)
    others = [
        cases.Case(*cases.LARGE, "relu", routing="holes"),
        cases.Case(2500, 72, 8, 100, 2, routing="holes"),  # more tiles than are dealt out at the start
        cases.Case(300, 584, 520, 1, 1),  # deep enough for the warpgroups to take turns
        cases.Case(2, 584, 520, 7, 3, routing="holes"),  # starts before the sort has ended, and refills its stages
    ]
    for case in [*cases.LAYOUTS, *cases.IN_SHARES, *cases.COMBINED_BESIDE[:2], *others]:
        cases.results(cases.on_kernels, case.inputs(), **case.options)
    cases.results(cases.on_kernels, cases.Case(1000, 8, 8, 300, 8).inputs())
    for sizes in cases.DECODE, cases.LARGE:
        for kinds in (
            ("fp8", "mxfp4"),
            ("nvfp4", "int4-half-zeros"),
            ("nf4", "int4"),
            (None, "fp8-channel"),
            (None, None),
        ):
            cases.Variant(cases.Case(*sizes, routing="holes"), kinds, (16, 72)).results()
    cases.Variant(cases.Case(2800, 72, 40, 3, 2), ("fp8", "int4-half-zeros"), (16, 0)).results()
    for tokens in 2000, 6000:  # low and tall tiles, several for each block
        cases.Variant(cases.Case(tokens, 520, 72, 200, 2), ("fp8-three-rows", "nf4")).results()
    for tokens in 2, 150:  # both kinds of short tile
        cases.Variant(cases.Case(tokens, 328, 200, 100, 3, routing="holes"), ("nf4", "fp8")).results()
    for sizes in cases.DECODE, cases.LARGE:
        variant = cases.Variant(cases.Case(*sizes, routing="holes"), (None, "int4"), (8, 8))
        ids = variant.inputs["expert_ids"]
        variant.results(max_filled=int(((ids >= 0) & (ids < sizes[3])).sum()))
    variant = cases.Variant(cases.Case(701, 328, 320, 5, 3), ("fp8", "fp8"))
    variant.on_kernels(**variant.inputs, fp8_activations=True)
    for name, count in ("odd", 1500), ("deepseek", 3), ("by-score", 300), ("next", 2100):
        layer, x = test_fused.layer_and_tokens(name, count)
        if name == "odd":
            layer.shared = None  # It would run in cuBLAS, whose product with a bias faults under racecheck.
        for _ in range(2):
            y, loss = layer(x.requires_grad_(), return_loss=True)
            (y.sum() + loss).backward()
    torch.cuda.synchronize()
    print("all ran")
