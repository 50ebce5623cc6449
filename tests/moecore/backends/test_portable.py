"""Quantised weights and adapters on the portable path, against a loop over the matrices that they stand for."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import moecore
from moecore import reference
from tests.moecore.weights.cases import FORMATS

T, H, WIDTH, E, K = 19, 72, 40, 5, 2


def problem(format=None, rank=0, dtype=torch.float32):
    torch.manual_seed(0)
    matrices = [torch.randn(E, 2 * WIDTH, H) * H**-0.5, torch.randn(E, H, WIDTH) * WIDTH**-0.5]
    matrices = [moecore.quantize(w, format) if format else w.to(dtype) for w in matrices]
    leaves = {"x": torch.randn(T, H), "b_in": torch.randn(E, 2 * WIDTH), "b_out": torch.randn(E, H)}
    leaves = {name: value.to(dtype) for name, value in leaves.items()} | {"weights": torch.rand(T, K)}
    for side, (_, rows, columns) in zip(("in", "out"), (w.shape for w in matrices), strict=True):
        if rank:
            leaves[f"lora_a_{side}"] = torch.randn(E, rank, columns) * columns**-0.5
            leaves[f"lora_b_{side}"] = torch.randn(rows, rank, E).permute(2, 0, 1) * rank**-0.5  # as PEFT holds it
    return torch.randint(-1, E, (T, K)), matrices, {name: value.requires_grad_() for name, value in leaves.items()}


def ours(ids, matrices, leaves, **options):
    for side in "in", "out":
        if f"lora_a_{side}" in leaves:
            options[f"lora_{side}"] = moecore.LoRA(leaves[f"lora_a_{side}"], leaves[f"lora_b_{side}"], 0.5)
    return moecore.experts(leaves["x"], ids, leaves["weights"], *matrices, leaves["b_in"], leaves["b_out"], **options)


def merged(ids, matrices, leaves):
    wide = {name: value.double() for name, value in leaves.items()}
    matrices = [w.double() if isinstance(w, torch.Tensor) else w.dequantize(torch.float64) for w in matrices]
    if "lora_a_in" in leaves:
        updates = [0.5 * wide[f"lora_b_{side}"] @ wide[f"lora_a_{side}"] for side in ("in", "out")]
        matrices = [w + update for w, update in zip(matrices, updates, strict=True)]
    return reference.experts(wide["x"], ids, wide["weights"], *matrices, wide["b_in"], wide["b_out"])


def worst_error(function, ids, matrices, leaves, **options):
    dy = torch.randn(T, H).bfloat16()
    outputs = function(ids, matrices, leaves, **options), merged(ids, matrices, leaves)
    found, wanted = ([y, *torch.autograd.grad(y, list(leaves.values()), dy.to(y.dtype))] for y in outputs)
    return max(reference.relative_errors(*pair)[0] for pair in zip(found, wanted, strict=True))


@pytest.mark.parametrize("rank", [0, 1, 12])
@pytest.mark.parametrize("format", [None, *FORMATS])
def test_equals_the_matrices_that_they_stand_for(format, rank):
    assert worst_error(ours, *problem(format, rank)) < 1e-5
    assert worst_error(ours, *problem(format, rank, torch.bfloat16)) < (0.004 if format else 0.006)


def test_fp8_activations_round_and_pass_gradients():
    assert 0.01 < worst_error(ours, *problem("fp8"), fp8_activations=True) < 0.06
    with pytest.raises(ValueError, match="w_in is nf4"):
        ours(*problem("nf4"), fp8_activations=True)


def test_compiles_whole():
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert worst_error(compiled, *problem("int4", 3)) < 1e-5
    assert worst_error(compiled, *problem("fp8"), fp8_activations=True) < 0.06


@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_makes_no_tensor_the_size_of_the_weights(format):
    ids, matrices, leaves = problem(format, rank=2)
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **(keywords or {}))
            if isinstance(result, torch.Tensor) and not function.is_view:
                sizes.append(result.numel())
            return result

    with Watch():
        ours(ids, matrices, leaves).sum().backward()
    assert max(sizes) < E * H * WIDTH


@pytest.mark.parametrize("format", [None, "fp8"])
def test_the_flop_counter_sees_the_experts(format):
    ids, matrices, leaves = problem(format)
    with FlopCounterMode(display=False) as counter:
        moecore.experts(leaves["x"], ids, leaves["weights"], *matrices).sum().backward()
    assert counter.get_total_flops() == 2 * (2 * T * K * 3 * H * WIDTH)


def test_a_misshapen_adapter_is_named():
    ids, matrices, leaves = problem(rank=4)
    with pytest.raises(ValueError, match=r"lora_out needs a of \[5, r, 40\].*\[5, 40, 4\]"):
        ours(ids, matrices, {**leaves, "lora_a_out": leaves["lora_a_out"].mT})
