"""Quantised weights and adapters on the kernels, against a float32 loop over the matrices that they stand for."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import moecore
from moecore import reference
from tests.moecore.backends.cuda import cases
from tests.moecore.backends.cuda.cases import CLAMPED, DECODE, LARGE, LONG, Case, Variant, assert_same, poisoned
from tests.moecore.weights.cases import CHECKPOINTS, FORMATS

pytestmark = pytest.mark.gpu
ONE_TOKEN = (1, 2056, 584, 6, 3)
LOW_TILES = (2000, 328, 200, 300, 3)  # on Hopper: many experts, with some twenty rows each


def assert_right_and_repeatable(variant, **options):
    found = poisoned(variant.results, **options)
    errors = variant.errors(found, **options)
    if variant.case.tokens == 1:
        assert errors.pop("weights")[0] < 0.05  # These are three sums whose terms cancel.
    by_norm, by_row = (0.006, 0.05) if variant.case.dtype == torch.bfloat16 else (0.001, 0.004)
    assert not {name: (norm, row) for name, (norm, row) in errors.items() if not (norm <= by_norm and row <= by_row)}
    assert_same(variant.results(**options), found)
    with torch.no_grad():
        assert torch.equal(poisoned(variant.on_kernels, **variant.inputs, **options), found["y"])


@pytest.mark.parametrize("dtype", cases.HALF_TYPES, ids=str)
@pytest.mark.parametrize("sizes", [ONE_TOKEN, DECODE, LOW_TILES, LARGE, LONG], ids=str)
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_every_checkpoint(kind, sizes, dtype):
    assert_right_and_repeatable(Variant(Case(*sizes, dtype=dtype), (kind, kind)))


@pytest.mark.parametrize("sizes", [DECODE, LOW_TILES, LARGE, LONG], ids=str)
@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        (("mxfp4", "mxfp4"), {"activation": CLAMPED, "interleaved": True}),
        (("nf4", "fp8"), {"activation": "gelu"}),
        ((None, "int4"), {"activation": "geglu"}),
        (("nvfp4", None), {"transposed": True}),
        (("fp8-tensor", "fp8-channel"), {"activation": CLAMPED, "interleaved": True}),
    ],
    ids=str,
)
def test_biases_activations_and_mixed_formats(kinds, options, sizes):
    assert_right_and_repeatable(Variant(Case(*sizes, biased=True, routing="holes", **options), kinds))


@pytest.mark.parametrize("kinds", [("nf4", "fp8"), ("fp8-channel", "nvfp4")], ids=str)
def test_every_number_of_rows(kinds):
    """Expert e has e rows, which meets every height of a tile and every way to cut rows into tiles."""
    ids = torch.arange(600, device="cuda").repeat_interleave(torch.arange(600, device="cuda"))
    variant = Variant(Case(len(ids), 136, 72, 600, 1), kinds)
    variant.inputs["expert_ids"][:, 0] = ids[torch.randperm(len(ids), device="cuda")]
    assert_right_and_repeatable(variant)


@pytest.mark.parametrize("routing", ["one", "holes"])
def test_weights_too_large_to_decode_at_once(routing):
    """On Hopper, w_in takes two unequal batches of experts."""
    case = Case(6000, 4104, 4136, 9, 2, biased=True, routing=routing)
    assert_right_and_repeatable(Variant(case, ("nf4", "int4"), (8, 8)))


def test_two_streams_decode_and_multiply_at_once():
    """A product waits for its own decoding alone, so neither blocks the other, whatever share of the GPU it gets."""
    variants = [Variant(Case(7000, 1024, 512, 16, 4), (kind, kind)) for kind in ("nf4", "fp8")]
    expected, found = [variant.results() for variant in variants], []
    streams = [torch.cuda.Stream() for _ in variants]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)  # so that both queues fill before either starts
    for stream, variant in 4 * list(zip(streams, variants, strict=True)):
        with torch.cuda.stream(stream):
            found.append(variant.results())
    torch.cuda.synchronize()
    for results, alone in zip(found, 4 * expected, strict=True):
        assert_same(results, alone)


def assert_within_four_thousandths(inputs, formats, **options):
    """The output and every gradient."""
    packed = {name: moecore.quantize(inputs.pop(name), format) for name, format in formats.items()}
    exact = {name: w.dequantize() for name, w in packed.items()}
    found = cases.results(partial(cases.on_kernels, **packed), inputs, **options)
    errors = cases.errors(found, inputs, partial(reference.experts, **exact), **options)
    assert not {name: norm for name, (norm, _) in errors.items() if not norm <= 0.004}


@pytest.mark.parametrize("tokens", [16, 128, 512, 4096, 8192])
@pytest.mark.parametrize(
    ("widths", "options"),
    [((1024, 512), {}), ((2880, 2880), {"activation": CLAMPED, "interleaved": True, "biased": True})],
    ids=["qwen", "gpt-oss"],
)
@pytest.mark.parametrize("format", FORMATS)
def test_results_are_within_four_thousandths(format, widths, options, tokens):
    case = Case(tokens, *widths, 16, 4, **options)
    assert_within_four_thousandths(case.inputs(), {"w_in": format, "w_out": format}, **case.options)


@pytest.mark.parametrize("tokens", [4, 20, 300, 4000])
def test_one_scale_for_a_matrix_is_not_rounded_into_the_weights(tokens):
    """Of all scales, this one rounds FP8's eight mantissas worst."""
    inputs, scales = Case(tokens, 1024, 512, 1, 1).inputs(), torch.full((1, 1, 1), 1.246 * 2**-11, device="cuda")
    packed = {}
    for name in "w_in", "w_out":
        codes = (inputs[name] / scales).to(torch.float8_e4m3fn)
        packed[name] = moecore.QuantizedWeights.from_parts("fp8", codes, scales, block=codes.shape[1:])
    exact = cases.in_float32(inputs) | {name: w.dequantize() for name, w in packed.items()}
    assert reference.relative_errors(cases.on_kernels(**inputs | packed), reference.experts(**exact))[0] <= 0.003


@pytest.mark.parametrize("dtype", cases.HALF_TYPES, ids=str)
@pytest.mark.parametrize("tokens", [8, 100, 2000])
@pytest.mark.parametrize("format", FORMATS)
def test_decoding_errors_do_not_add_up_along_a_row(format, tokens, dtype):
    """Both x and the output's gradient are ones, so a mean error of the weights would count 64 times."""
    inputs = Case(tokens, 4096, 512, 1, 1, dtype=dtype).inputs()
    x = torch.ones_like(inputs.pop("x"), requires_grad=True)
    packed = {name: moecore.quantize(inputs[name], format) for name in ("w_in", "w_out")}
    found = cases.on_kernels(x, **inputs | packed)
    expected = reference.experts(x.float(), **inputs | {name: w.dequantize() for name, w in packed.items()})
    gradients = [torch.autograd.grad(y.sum(), x)[0] for y in (found, expected)]
    for pair in (found, expected), gradients:
        assert reference.relative_errors(*pair)[0] < (0.008 if dtype == torch.bfloat16 else 0.0015)


@pytest.mark.parametrize("sizes", [DECODE, LARGE, LONG], ids=str)
def test_relu_keeps_the_sign_of_the_smallest_values(sizes):
    """MXFP4 is decoded exactly, so no slope should differ from float32's."""
    case = Case(*sizes, "relu")
    assert_within_four_thousandths(case.inputs(), {"w_in": "mxfp4", "w_out": "mxfp4"}, **case.options)


@pytest.mark.parametrize("sizes", [DECODE, LARGE, LONG], ids=str)
@pytest.mark.parametrize("size", [1e-9, 1e6])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("scaled", ["w_in", "w_out"])
def test_scales_far_from_one(scaled, format, size, sizes):
    inputs = Case(*sizes, "relu2").inputs()
    inputs[scaled] *= size
    assert_within_four_thousandths(inputs, {"w_in": format, "w_out": format}, activation="relu2")


@pytest.mark.parametrize("sizes", [DECODE, LOW_TILES, LARGE, LONG], ids=str)
def test_nan_in_one_token_reaches_no_other(sizes):
    variant = Variant(Case(*sizes), ("int4", "fp8"), (8, 8))
    clean = variant.results()
    variant.inputs["x"][3] = torch.nan
    found, spared = poisoned(variant.results), torch.arange(sizes[0], device="cuda") != 3
    assert found["y"][3].isnan().all()
    assert all(torch.equal(found[name][spared], clean[name][spared]) for name in ("y", "x", "weights"))


def test_a_group_size_that_the_kernels_lack_is_named():
    inputs = Case(*DECODE).inputs()
    with pytest.raises(RuntimeError, match="multiple of 32 columns, not 16"):
        cases.on_kernels(**inputs | {"w_out": moecore.quantize(inputs["w_out"], "int4", block=(1, 16))})


@pytest.mark.parametrize(
    ("kind", "case"),
    [
        ("fp8", Case(701, 328, 320, 5, 3)),
        ("fp8", Case(3000, 1160, 192, 4, 2, CLAMPED, torch.float16, interleaved=True, biased=True, routing="holes")),
        ("fp8-channel", Case(*LARGE, "geglu", biased=True)),
        ("fp8-tensor", Case(*LARGE, "gelu")),
        ("fp8-e8m0", Case(900, 640, 392, 3, 2, "relu2", biased=True)),
    ],
    ids=str,
)
def test_fp8_activations_round_as_the_portable_path_does(kind, case):
    if moecore.backend_info()["kernels"] != "sm90":
        pytest.skip("needs Hopper's kernels")
    variant = Variant(case, (kind, kind))
    found = poisoned(variant.on_kernels, **variant.inputs, fp8_activations=True)
    expected = variant.on_kernels(**variant.inputs, fp8_activations=True, backend="torch")
    assert reference.relative_errors(found, expected)[0] < 0.012
    assert 0.02 < reference.relative_errors(found, variant.on_kernels(**variant.inputs))[0] < 0.07
    assert torch.equal(variant.on_kernels(**variant.inputs, fp8_activations=True), found)


@pytest.mark.parametrize("sizes", [ONE_TOKEN, DECODE, LARGE, LONG, (900, 72, 8, 3, 2)], ids=str)
@pytest.mark.parametrize(
    ("kind", "ranks", "options"),
    [
        (None, (16, 16), {}),
        (None, (1, 256), {"transposed": True, "biased": True, "routing": "holes"}),
        (None, (72, 0), {"activation": CLAMPED, "interleaved": True, "dtype": torch.float16}),
        (None, (0, 37), {"activation": "gelu", "transposed": True}),
        ("mxfp4", (16, 5), {"activation": CLAMPED, "interleaved": True, "biased": True}),
        ("nf4", (256, 136), {"dtype": torch.float16, "routing": "holes"}),
        ("fp8", (8, 0), {"activation": "gelu"}),
        ("fp8-channel", (8, 72), {"biased": True}),
    ],
    ids=str,
)
def test_adapters(kind, ranks, options, sizes):
    assert_right_and_repeatable(Variant(Case(*sizes, **options), (kind, kind), ranks))


@pytest.mark.parametrize(("ranks", "dtype"), [((16, 5), torch.bfloat16), ((256, 136), torch.float16)], ids=str)
def test_adapters_on_low_tiles(ranks, dtype):
    assert_right_and_repeatable(Variant(Case(*LOW_TILES, dtype=dtype, routing="holes"), ("nf4", "fp8"), ranks))


@pytest.mark.parametrize("sizes", [DECODE, LARGE, LONG], ids=str)
@pytest.mark.parametrize("kinds", [(None, None), ("int4", None), (None, "fp8")], ids=str)
def test_any_activation_between_adapted_projections(kinds, sizes):
    variant = Variant(Case(*sizes, dtype=torch.float16, routing="holes"), kinds, (4, 24))
    assert_right_and_repeatable(variant, activation=lambda z: F.mish(z.chunk(2, -1)[0]) * z.chunk(2, -1)[1])


@pytest.mark.parametrize(
    "frozen", [("x", "w_in", "w_out"), ("w_out", "lora_a_in", "lora_b_out"), ("lora_a_out", "weights")]
)
def test_frozen_inputs_change_no_other_gradient(frozen):
    variant = Variant(Case(*LARGE), ranks=(16, 16))
    expected = {name: value for name, value in variant.results().items() if name not in frozen}
    assert_same(poisoned(variant.results, frozen), expected)


@pytest.mark.parametrize("case", [Case(0, 64, 32, 4, 2), Case(5, 64, 32, 4, 0)], ids=str)
def test_no_slots_give_zeros(case):
    assert not any(value.any() for value in poisoned(Variant(case, ("nf4", None), (8, 8)).results).values())


@pytest.mark.parametrize("sizes", [DECODE, LARGE, LONG], ids=str)
def test_compiled_and_captured(sizes):
    torch._dynamo.reset()
    variant = Variant(Case(*sizes), ("nvfp4", "int4"), (16, 3))
    compiled = torch.compile(variant.on_kernels, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(cases.results(compiled, variant.inputs), variant.results())

    def step():
        leaves = {
            name: value.detach().requires_grad_(value.is_floating_point()) for name, value in variant.inputs.items()
        }
        y = variant.on_kernels(**leaves)
        return y.detach(), *torch.autograd.grad(y, [leaves["x"], leaves["lora_b_in"]], variant.inputs["x"])

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    variant.inputs["expert_ids"].random_(0, sizes[3])
    graph.replay()
    assert_same(captured, step())


@pytest.mark.parametrize("kind", [None, "mxfp4"])
def test_makes_nothing_the_size_of_the_weights(kind):
    variant = Variant(Case(64, 1024, 1024, 32, 2), (kind, kind), (8, 8))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    variant.results(("w_in", "w_out"))
    assert torch.cuda.max_memory_allocated() - before < 32 * 1024 * 1024 / 2
