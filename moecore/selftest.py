"""Compare each back end with the reference. ``moedoctor selftest`` runs this in a process of its own."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import moecore
from moecore import reference
from moecore.activations import ACTIVATIONS
from moecore.functional import Backend
from moecore.weights.quantized import FORMATS

# The largest relative error allowed: by norm, and in any one row.
TOLERANCES = {torch.float32: (1e-5, 1e-4), torch.bfloat16: (0.005, 0.05), torch.float16: (0.001, 0.01)}
_LORA_SCALE = 0.5


@dataclass(frozen=True)
class Case:
    name: str
    tokens: int
    hidden: int = 512
    intermediate: int = 256
    num_experts: int = 16
    top_k: int = 4
    activation: str = "swiglu"
    gradients: bool = True
    biases: bool = False
    lopsided: bool = False  # empty slots, idle experts, and one expert that has every token
    gpt_oss_layout: bool = False  # transposed matrices, gate and up interleaved
    format: str | None = None  # of quantised weights
    rank: int = 0  # of an adapter on each projection
    routed: bool = False  # the whole layer, with DeepSeek's router and a shared expert


RAGGED = Case("ragged widths, biases, empty slots", 333, 200, 136, 7, 3, "geglu", biases=True, lopsided=True)
UNGATED = Case("ungated relu, biases", 130, 128, 72, 5, 2, "relu", biases=True)
TRANSPOSED = Case("transposed, interleaved", 200, 192, 128, 8, 2, biases=True, gpt_oss_layout=True)
QUANTIZED = tuple(Case(f"{format} weights", 70, 128, 192, 5, 2, biases=True, format=format) for format in FORMATS)
ADAPTED = Case("an adapter", 90, 128, 64, 5, 2, rank=12)
ROUTED = Case("router and shared expert", 150, 128, 64, routed=True)
PORTABLE_CASES = (RAGGED, UNGATED, TRANSPOSED, *QUANTIZED, ADAPTED, ROUTED)
# The kernels choose their family by shape, so the shapes span decoding to training.
KERNEL_CASES = (
    Case("decode, 1 token", 1, gradients=False),
    Case("decode, 3 tokens, ragged", 3, 200, 136, 7, 3, "gelu", gradients=False, biases=True, lopsided=True),
    Case("8 tokens", 8, top_k=8),
    Case("300 tokens", 300),
    Case("4096 tokens", 4096),
    Case("2500 tokens, inference", 2500, activation="relu2", gradients=False),
    Case("3000 tokens, ragged", 3000, 328, 264, 6, 2, "silu", biases=True, lopsided=True),
    *(Case(f"{format} weights, 1 token", 1, gradients=False, format=format) for format in FORMATS),
    *(Case(f"{format} weights, 3000 tokens", 3000, num_experts=4, top_k=2, format=format) for format in FORMATS),
    Case("an adapter over mxfp4 weights", 600, format="mxfp4", rank=16),
    Case("router and shared expert, 1 token", 1, gradients=False, routed=True),
    *PORTABLE_CASES,
)


@dataclass(frozen=True)
class Obstacle:
    """Why some checks cannot run. ``broken`` tells a fault from an absence that may be intended."""

    finding_id: str
    reason: str
    command: str | None
    broken: bool = False


def events() -> Iterator[dict[str, Any]]:
    """Yield what happens as it happens, so that a crash loses only the check that was running."""
    yield {"imported": {"torch": torch.__file__, "torch_version": torch.__version__, "moecore": moecore.__file__}}
    for dtype in torch.float32, torch.bfloat16:
        yield from _checks("torch", "cpu", dtype, PORTABLE_CASES, None)

    yield {"started": "looking for a GPU"}
    no_gpu = _gpu_obstacle()
    if no_gpu is None:
        yield {"imported": {"gpu": torch.cuda.get_device_name()}}
    yield from _checks("torch", "cuda", torch.float16, (RAGGED,), no_gpu)

    yield {"started": "load the library"}
    info = moecore.backend_info()
    yield {"imported": {key: info[key] for key in ("library", "sha256", "archs", "kernels")}}
    no_library = _library_obstacle(info)
    if no_library is None:
        yield _result("load the library", "passed")
    else:
        yield _result("load the library", "failed" if no_library.broken else "skipped", no_library.reason)

    yield {"obstacles": [vars(obstacle) for obstacle in (no_library, no_gpu) if obstacle]}
    for dtype in torch.bfloat16, torch.float16:
        yield from _checks("cuda", "cuda", dtype, KERNEL_CASES, no_gpu or no_library)


def _library_obstacle(info: dict[str, Any]) -> Obstacle | None:
    if info["reason"] is None:
        return None
    absent = info["finding_id"] in ("extension.not-built", "arch.unsupported", "platform.unsupported")
    return Obstacle(info["finding_id"], info["reason"], info["command"], broken=not absent)


def _gpu_obstacle() -> Obstacle | None:
    if torch.version.cuda is None:
        return Obstacle("torch.cpu-only", f"torch {torch.__version__} was built without CUDA", "moedoctor check")
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    details = [str(complaint.message) for complaint in complaints]
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        details.append(f"CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']!r}")
    reason = "; ".join(["torch finds no usable GPU", *details])
    return Obstacle("driver.too-old" if "too old" in reason else "driver.missing", reason, "moedoctor check")


def _checks(
    backend: Backend, device: str, dtype: torch.dtype, cases: tuple[Case, ...], obstacle: Obstacle | None
) -> Iterator[dict[str, Any]]:
    group = "kernels" if backend == "cuda" else f"portable path on {'the CPU' if device == 'cpu' else 'the GPU'}"
    for case in cases:
        name = f"{group}: {case.name}, {str(dtype).removeprefix('torch.')}"
        if obstacle:
            yield _result(name, "skipped", obstacle.reason)
            continue
        yield {"started": name}
        errors = measure(case, backend, device, dtype)
        # An adapter and a shared expert each add steps that round.
        norm_limit, row_limit = (limit * (2 if case.rank or case.routed else 1) for limit in TOLERANCES[dtype])
        excesses = [
            f"{tensor} is off by {by_norm:.2g} by norm (limit {norm_limit:g}) "
            f"and {by_row:.2g} in its worst row (limit {row_limit:g})"
            for tensor, (by_norm, by_row) in errors.items()
            if not (by_norm <= norm_limit and by_row <= row_limit)
        ]
        if excesses:
            yield _result(name, "failed", "; ".join(excesses), mismatch=True)
        else:
            by_norm, by_row = map(max, zip(*errors.values(), strict=True))
            yield _result(name, "passed", error=by_norm, row_error=by_row)


def _result(name: str, status: str, reason: str | None = None, mismatch: bool = False, **errors: float) -> dict:
    return {"check": {"name": name, "status": status, "reason": reason, **errors}, "mismatch": mismatch}


def measure(case: Case, backend: Backend, device: str, dtype: torch.dtype) -> dict[str, tuple[float, float]]:
    """The errors, by norm and in the worst row, of the output and of each gradient."""
    inputs = {name: tensor.to(device) for name, tensor in _draw_inputs(case, dtype).items()}
    if case.routed:
        actual, expected = _measure_layer(case, backend, inputs["x"], inputs["d_y"])
    else:
        exact = {name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in inputs.items()}
        matrices = ("w_in", "w_out") if case.format else ()
        frozen = {name: moecore.quantize(inputs.pop(name), str(case.format)) for name in matrices}
        decoded = {name: frozen[name].dequantize(exact.pop(name).dtype) for name in matrices}
        actual = _evaluate(partial(_with_adapters, backend=backend, **frozen), case, **inputs)
        expected = _evaluate(partial(_with_merged_weights, **decoded), case, **exact)
    return {name: reference.relative_errors(actual[name], expected[name]) for name in expected}


def _with_adapters(**arguments: Any) -> Tensor:
    for side in "in", "out":
        if f"lora_{side}.a" in arguments:
            factors = arguments.pop(f"lora_{side}.a"), arguments.pop(f"lora_{side}.b")
            arguments[f"lora_{side}"] = moecore.LoRA(*factors, _LORA_SCALE)
    return moecore.experts(**arguments)


def _with_merged_weights(**arguments: Any) -> Tensor:
    for side in "in", "out":
        if f"lora_{side}.a" in arguments:
            change = arguments.pop(f"lora_{side}.b") @ arguments.pop(f"lora_{side}.a")
            arguments[f"w_{side}"] = arguments[f"w_{side}"] + _LORA_SCALE * change
    return reference.experts(**arguments)


def _evaluate(
    experts: Callable[..., Tensor], case: Case, expert_ids: Tensor, d_y: Tensor, **inputs: Tensor
) -> dict[str, Tensor]:
    leaves = {name: tensor.detach().requires_grad_(case.gradients) for name, tensor in inputs.items()}
    y = experts(expert_ids=expert_ids, activation=case.activation, interleaved=case.gpt_oss_layout, **leaves)
    return _with_gradients(y, d_y, leaves if case.gradients else {})


def _with_gradients(y: Tensor, d_y: Tensor, leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    gradients = torch.autograd.grad(y, list(leaves.values()), d_y.to(y.dtype)) if leaves else ()
    return {"the output": y} | {f"the gradient of {name}": grad for name, grad in zip(leaves, gradients, strict=True)}


def _measure_layer(case: Case, backend: Backend, x: Tensor, d_y: Tensor) -> list[dict[str, Tensor]]:
    """The results of a whole layer, and of its copy in float64 on the portable path."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        sizes = case.hidden, case.intermediate, case.num_experts, case.top_k
        layer = moecore.MoE(
            *sizes, shared_experts=1, backend=backend, score="sigmoid", groups=4, top_groups=2, scale=2.5
        )
    layer.to(x.device, x.dtype)
    exact: Any = copy.deepcopy(layer).double()
    exact.experts.backend = "torch"
    results = []
    for each, tokens in (layer, x.detach()), (exact, x.double()):
        leaves = {"x": tokens.requires_grad_(), **dict(each.named_parameters())} if case.gradients else {}
        with torch.set_grad_enabled(case.gradients):
            results.append(_with_gradients(each(tokens), d_y, leaves))
    return results


def _draw_inputs(case: Case, dtype: torch.dtype) -> dict[str, Tensor]:
    """Drawn on the CPU from one seed, so that every machine checks the same numbers."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int, scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=generator) * scale
        if case.activation == "relu":
            # On this grid every sum is exact, so no order of summation can put it on the other side of relu's corner.
            values = (values * 64).round() / 64
        return values.to(dtype)

    def matrices(rows: int, columns: int) -> Tensor:
        values = draw(case.num_experts, rows, columns, scale=columns**-0.5)
        return values.mT.contiguous().mT if case.gpt_oss_layout else values

    weights, expert_ids = torch.rand(case.tokens, case.num_experts, generator=generator).topk(case.top_k)
    if case.lopsided:
        expert_ids[:, 0] = 1
        expert_ids[expert_ids == 2] = -1
        expert_ids[expert_ids == 3] = case.num_experts
    width = case.intermediate * (2 if ACTIVATIONS[case.activation].gated else 1)
    inputs = {
        "x": draw(case.tokens, case.hidden),
        "expert_ids": expert_ids,
        "weights": weights,
        "w_in": matrices(width, case.hidden),
        "w_out": matrices(case.hidden, case.intermediate),
        "d_y": draw(case.tokens, case.hidden),
    }
    if case.biases:
        inputs["b_in"] = draw(case.num_experts, width, scale=0.5)
        inputs["b_out"] = draw(case.num_experts, case.hidden, scale=0.5)
    shapes = {"in": (width, case.hidden), "out": (case.hidden, case.intermediate)}
    for side, (rows, columns) in shapes.items() if case.rank else ():
        inputs[f"lora_{side}.a"] = draw(case.num_experts, case.rank, columns, scale=columns**-0.5)
        inputs[f"lora_{side}.b"] = draw(case.num_experts, rows, case.rank, scale=case.rank**-0.5)
    return inputs
