import dataclasses
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import moecore
from moecore import functional, reference, selftest
from moecore.activations import ACTIVATIONS, activate
from moecore.backends import portable
from moecore.backends.portable import grouped

GPT_OSS = moecore.Activation("silu", gated=True, alpha=1.702, limit=0.7, up_offset=1.0)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def draw(tokens=5, hidden=4, inner=3, experts=3, top_k=2, gated=True, dtype=torch.float64, device="cpu"):
    """Ids repeat within a token, and fall outside 0..E-1 on both sides."""
    torch.manual_seed(0)
    width = inner * (1 + gated)
    shapes = {
        "x": (tokens, hidden),
        "weights": (tokens, top_k),
        "w_in": (experts, width, hidden),
        "w_out": (experts, hidden, inner),
        "b_in": (experts, width),
        "b_out": (experts, hidden),
    }
    inputs = {name: torch.randn(shape).to(device, dtype).requires_grad_() for name, shape in shapes.items()}
    return inputs | {"expert_ids": torch.randint(-1, experts + 1, (tokens, top_k)).to(device)}


def output_and_gradients(experts, inputs, **options):
    y = experts(**inputs, **options)
    d_y = torch.arange(y.numel(), device=y.device).sin().view_as(y).to(y.dtype)
    leaves = [tensor for tensor in inputs.values() if tensor.requires_grad]
    return [y, *torch.autograd.grad(y, leaves, d_y)]


def test_activations_mean_what_their_names_say():
    z = torch.randn(7, 6)
    gate, up = z[:, :3], z[:, 3:]
    expected = {
        "swiglu": gate * gate.sigmoid() * up,
        "geglu": gate * (1 + torch.erf(gate / 2**0.5)) / 2 * up,
        "relu": z.clamp(min=0),
        "gelu": F.gelu(z, approximate="none"),
        "silu": z * z.sigmoid(),
        "relu2": z.clamp(min=0) ** 2,
    }
    torch.testing.assert_close({name: activate(z, value, False) for name, value in ACTIVATIONS.items()}, expected)
    gate, up = z[:, ::2].clamp(max=0.7), z[:, 1::2].clamp(-0.7, 0.7)
    torch.testing.assert_close(activate(z, GPT_OSS, True), (up + 1) * gate * torch.sigmoid(1.702 * gate))


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    sizes=st.tuples(st.integers(0, 9), st.integers(1, 6), st.integers(1, 5), st.integers(1, 7), st.integers(0, 4)),
    activation=st.sampled_from([*ACTIVATIONS.values(), GPT_OSS]),
    interleaved=st.booleans(),
    transposed=st.sets(st.sampled_from(["x", "weights", "expert_ids", "w_in", "w_out", "b_in", "b_out"])),
    absent=st.sets(st.sampled_from(["b_in", "b_out"])),
    id_type=st.sampled_from([torch.int32, torch.int64]),
)
def test_matches_the_reference(sizes, activation, interleaved, transposed, absent, id_type):
    inputs = draw(*sizes, gated=activation.gated)
    inputs["expert_ids"] = inputs["expert_ids"].to(id_type)
    inputs = {
        name: tensor.mT.contiguous().mT if name in transposed else tensor
        for name, tensor in inputs.items()
        if name not in absent
    }
    options = {"activation": activation, "interleaved": interleaved and activation.gated}
    torch.testing.assert_close(
        output_and_gradients(moecore.experts, inputs, **options),
        output_and_gradients(reference.experts, inputs, **options),
    )


@pytest.mark.parametrize("activation", [*ACTIVATIONS.values(), GPT_OSS])
def test_first_and_second_derivatives(activation):
    inputs = draw(gated=activation.gated)
    expert_ids = inputs.pop("expert_ids")

    def run(x, *rest):
        return moecore.experts(x, expert_ids, *rest, activation)

    assert torch.autograd.gradcheck(run, tuple(inputs.values()))
    assert torch.autograd.gradgradcheck(run, tuple(inputs.values()), fast_mode=True)


def test_empty_slots_and_idle_experts_ignore_nan():
    inputs = draw(tokens=3)
    inputs["expert_ids"] = torch.tensor([[0, -1], [3, 2**40], [-(2**40), 2]])
    clean = output_and_gradients(moecore.experts, inputs)
    with torch.no_grad():
        inputs["weights"][(inputs["expert_ids"] != 0) & (inputs["expert_ids"] != 2)] = torch.nan
        for name in "x", "w_in", "w_out", "b_in", "b_out":
            inputs[name][1] = torch.nan
    poisoned = output_and_gradients(moecore.experts, inputs)
    torch.testing.assert_close(poisoned, clean, rtol=0, atol=0)
    assert not any(result[1].any() for result in poisoned)


def test_the_matrices_may_start_at_any_expert():
    inputs = draw(tokens=20)
    later = inputs | {"expert_ids": inputs["expert_ids"] + 5}
    found = output_and_gradients(moecore.experts, later, first_expert=5)
    torch.testing.assert_close(found, output_and_gradients(moecore.experts, inputs), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"first_expert .* not -1"):
        moecore.experts(**inputs, first_expert=-1)


def test_no_tokens_give_zero_gradients():
    y, *gradients = output_and_gradients(moecore.experts, draw(tokens=0))
    assert y.shape == (0, 4)
    assert len(gradients) == 6 and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("device", DEVICES)
def test_repeats_bit_for_bit(device):
    inputs = draw(2000, 64, 32, 3, 6, dtype=torch.float32, device=device)
    first, second = (output_and_gradients(moecore.experts, inputs, backend="torch") for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_half_types_sum_their_slots_in_float32():
    ones = torch.ones(600, 1, 1, dtype=torch.bfloat16)
    y = moecore.experts(ones[0], torch.arange(600)[None], torch.ones(1, 600), ones, ones, activation="relu")
    assert y.dtype == torch.bfloat16 and y.item() == 600  # a bfloat16 sum stalls at 256


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_half_types_stay_within_tolerance(activation, dtype):
    errors = selftest.measure(dataclasses.replace(selftest.UNGATED, activation=activation), "torch", "cpu", dtype)
    assert max(by_norm for by_norm, _ in errors.values()) <= selftest.TOLERANCES[dtype][0]


def test_autocast_casts_like_linear():
    inputs = draw(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        y, *gradients = output_and_gradients(moecore.experts, inputs)
        assert moecore.experts(**draw()).dtype == torch.float64
    cast = {name: t if name in ("weights", "expert_ids") else t.bfloat16() for name, t in inputs.items()}
    expected_y, *expected_gradients = output_and_gradients(moecore.experts, cast)
    torch.testing.assert_close([y, *gradients], [expected_y, *(g.float() for g in expected_gradients)], rtol=0, atol=0)


@pytest.mark.parametrize("transposed", [False, True])
def test_weight_gradients_are_laid_out_like_the_weights(transposed):
    inputs = draw()
    if transposed:
        inputs |= {name: inputs[name].mT.contiguous().mT for name in ("w_in", "w_out")}
    matrices = inputs["w_in"], inputs["w_out"]
    gradients = torch.autograd.grad(moecore.experts(**inputs).sum(), matrices)
    assert [gradient.stride() for gradient in gradients] == [matrix.stride() for matrix in matrices]


def test_compiles_once_for_every_token_count():
    compiled = torch.compile(moecore.experts, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in 11, 17, 40:
            inputs = draw(tokens)
            torch.testing.assert_close(
                output_and_gradients(compiled, inputs), output_and_gradients(reference.experts, inputs)
            )


def test_operators_pass_opcheck():
    inputs = draw()
    tokens, _, bounds = portable.sort_slots(inputs["expert_ids"], inputs["weights"], 3)
    x, w, rows = inputs["x"], inputs["w_in"], torch.randn(10, 6, dtype=torch.float64, requires_grad=True)
    torch.library.opcheck(grouped.gather_matmul, (x, w, tokens, bounds, inputs["b_in"]))
    torch.library.opcheck(grouped.matmul_scatter, (rows, w, tokens, bounds, 5))
    torch.library.opcheck(grouped.gather_outer, (rows, x, tokens, bounds, True))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"x": torch.zeros(1, 5, 4)}, ValueError, "x must be [T, H], but is [1, 5, 4]"),
        ({"expert_ids": torch.zeros(6, 2).long()}, ValueError, "T=5 as in x, but is [6, 2]"),
        ({"weights": torch.zeros(5, 3)}, ValueError, "must be [5, 2] like expert_ids, but is [5, 3]"),
        ({"w_out": torch.zeros(3, 3, 4)}, ValueError, "H=4 as in x, but is [3, 3, 4]"),
        ({"w_out": torch.zeros(0, 4, 3)}, ValueError, "at least 1, but w_out [E, H, I] is [0, 4, 3]"),
        ({"activation": "relu"}, ValueError, "ungated activation, which is [3, 3, 4] beside w_out [3, 4, 3]"),
        ({"b_in": torch.zeros(6)}, ValueError, "b_in must be [3, 6]"),
        ({"b_out": torch.zeros(3, 5)}, ValueError, "[3, 4], but is [3, 5]"),
        ({"w_in": torch.zeros(3, 6, 4, device="meta")}, ValueError, "w_in is on meta, but x is on cpu"),
        ({"activation": "swish"}, ValueError, "not 'swish'"),
        ({"backend": "triton"}, ValueError, "not 'triton'"),
        ({"x": torch.zeros(5, 4).long()}, TypeError, "but is torch.int64"),
        ({"expert_ids": torch.zeros(5, 2)}, TypeError, "int32 or int64, but is torch.float32"),
        ({"weights": torch.zeros(5, 2).half()}, TypeError, "but is torch.float16"),
        ({"b_out": torch.zeros(3, 4)}, TypeError, "b_out is torch.float32, but x is torch.float64"),
        ({"weights": None}, TypeError, "weights must be a torch.Tensor, not NoneType"),
        ({"b_in": "relu"}, TypeError, "b_in must be a torch.Tensor, not str"),
        ({"backend": "cuda"}, RuntimeError, "backend='cuda' cannot run"),
    ],
)
def test_errors_quote_the_values(change, error, words):
    with pytest.raises(error) as raised:
        moecore.experts(**draw() | change)
    assert words in str(raised.value)


def test_options_that_need_a_gate_are_refused_without_one():
    with pytest.raises(ValueError, match="needs a gated activation"):
        moecore.experts(**draw(gated=False), activation="relu", interleaved=True)
    with pytest.raises(ValueError, match="need gated=True"):
        moecore.Activation("relu", gated=False, limit=7.0)


def test_the_fallback_warning_does_not_break_a_compiled_graph(monkeypatch):
    monkeypatch.setattr(functional, "_reasons_warned_of", set())

    def fall_back(x):
        functional._warn_once("no build")
        return x + 1

    with pytest.warns(RuntimeWarning, match="no build"):
        assert torch.compile(fall_back, fullgraph=True, backend="eager")(torch.zeros(())) == 1


@pytest.mark.gpu
def test_auto_warns_once_where_the_kernels_do_not_serve(monkeypatch):
    monkeypatch.setattr(functional, "_reasons_warned_of", set())
    inputs = draw(hidden=8, inner=8, device="cuda")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [moecore.experts(**inputs) for _ in range(2)]
    assert sum("portable path" in str(warning.message) for warning in caught) == 1
    torch.testing.assert_close(results[1], reference.experts(**inputs))


@pytest.mark.gpu
def test_the_portable_path_seldom_waits_for_the_gpu():
    inputs = draw(tokens=50, experts=8, top_k=1, device="cuda")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            output_and_gradients(moecore.experts, inputs, backend="torch")
        finally:
            torch.cuda.set_sync_debug_mode("default")
    # Once for the experts' bounds, and once for each of the three sums over a token's slots.
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_portable_path_compiles_on_the_gpu(mode):
    compiled = torch.compile(moecore.experts, fullgraph=True, mode=mode)
    inputs = draw(tokens=50, experts=8, dtype=torch.float32, device="cuda")
    for _ in range(4):
        inputs["expert_ids"] = torch.randint_like(inputs["expert_ids"], 8)
        expected = output_and_gradients(moecore.experts, inputs, backend="torch")
        torch.testing.assert_close(
            output_and_gradients(compiled, inputs, backend="torch"), expected, rtol=1e-4, atol=1e-4
        )


def test_import_leaves_cuda_and_the_compiler_alone():
    code = "import sys, torch, moecore; print(torch.cuda.is_initialized(), 'torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "False"]


def test_import_names_an_old_torch():
    code = "import torch; torch.__version__ = '2.5.1+cu121'; import moecore"
    stderr = subprocess.run([sys.executable, "-c", code], text=True, capture_output=True).stderr
    assert "needs torch 2.6 or newer" in stderr and "2.5.1+cu121" in stderr


def test_a_callable_activation_does_its_own_gating():
    def three_way(z):
        first, second, third = z.chunk(3, dim=-1)
        return first.tanh() * second + third.cos()

    torch.manual_seed(0)
    shapes = (9, 6), (9, 2), (4, 15, 6), (4, 6, 5), (4, 15), (4, 6)
    x, *rest = leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    expert_ids = torch.randint(-1, 5, (9, 2))
    actual, expected = (
        [y, *torch.autograd.grad(y.square().sum(), leaves)]
        for y in (run(x, expert_ids, *rest, activation=three_way) for run in (moecore.experts, reference.experts))
    )
    torch.testing.assert_close(actual, expected)
    with pytest.raises(ValueError, match=r"turned \[18, 15\] into \[18, 15\].* needs 5 columns"):
        moecore.experts(x, expert_ids, *rest, activation=torch.tanh)
    with pytest.raises(ValueError, match="does not apply to a callable"):
        moecore.experts(x, expert_ids, *rest, activation=three_way, interleaved=True)
