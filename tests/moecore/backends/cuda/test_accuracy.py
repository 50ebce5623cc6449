import pytest
import torch
import torch.nn.functional as F

from moecore import reference
from tests.moecore.backends.cuda import cases
from tests.moecore.backends.cuda.cases import Case, assert_accurate, on_kernels, poisoned, results

pytestmark = pytest.mark.gpu
both_families = pytest.mark.parametrize("sizes", [cases.DECODE, cases.LARGE], ids=["decode", "large"])


@pytest.mark.parametrize("case", cases.LAYOUTS + cases.ACTIVATIONS + cases.EDGES + cases.RANDOM, ids=str)
def test_matches_float32_and_repeats_bit_for_bit(case):
    inputs = case.inputs()
    first = poisoned(results, on_kernels, inputs, **case.options)
    assert_accurate(first, inputs, **case.options)
    torch.testing.assert_close(results(on_kernels, inputs, **case.options), first, rtol=0, atol=0)
    assert torch.equal(poisoned(on_kernels, **inputs, **case.options), first["y"])


@pytest.mark.parametrize(
    "sizes", [(24576, 1536, 256, 128, 8), (4000, 512, 64, 200, 6), (4096, 2048, 768, 128, 2), (2, 2048, 768, 32, 8)]
)
def test_repeats_bit_for_bit_under_load(sizes):
    """Tiles go to whichever block is free, and kernels overlap, so a missing barrier shows only now and then."""
    inputs = Case(*sizes).inputs()
    first = results(on_kernels, inputs)
    rival, busy = torch.cuda.Stream(), torch.randn(4096, 4096, device="cuda")
    for round_ in range(200):
        with torch.cuda.stream(rival):
            busy[: round_ % 64 * 64].sort()
        assert all(map(torch.equal, results(on_kernels, inputs).values(), first.values())), round_


@pytest.mark.parametrize("tokens", [64, 2048])
def test_rounds_no_more_often_than_it_must(tokens):
    inputs = Case(tokens, 1024, 512, 16, 4).inputs()
    found = cases.errors(results(on_kernels, inputs), inputs)
    assert found.pop("y")[0] <= 0.003
    assert max(by_norm for by_norm, _ in found.values()) <= 0.004


@both_families
def test_a_clamp_that_bites_passes_no_gradient(sizes):
    # Whole numbers are exact in z, and stay clear of the limit, so the kernels and the loop clamp the same places.
    activation = cases.moecore.Activation("silu", gated=True, limit=2.5)
    inputs = Case(*sizes).inputs()
    inputs.update(x=inputs["x"].round(), w_in=(inputs["w_in"] * 5).round())
    assert_accurate(results(on_kernels, inputs, activation=activation), inputs, activation=activation)


@both_families
@pytest.mark.parametrize("transposed", cases.EITHER)
def test_nan_in_one_expert_reaches_no_other(sizes, transposed):
    inputs = Case(*sizes[:4], top_k=1, biased=True, transposed=transposed).inputs()
    clean = results(on_kernels, inputs)
    sick = inputs["expert_ids"][0, 0]
    spared = inputs["expert_ids"][:, 0] != sick
    inputs["x"][~spared] = torch.nan
    for name in ("w_in", "w_out", "b_in", "b_out"):
        inputs[name][sick] = torch.nan
    found = poisoned(results, on_kernels, inputs)
    assert found["y"][~spared].isnan().all()
    for name, value in found.items():
        others = spared if name in ("y", "x", "weights") else torch.arange(len(value), device="cuda") != sick
        assert torch.equal(value[others], clean[name][others]), name


@both_families
def test_an_empty_slot_ignores_its_weight(sizes):
    inputs = Case(*sizes, biased=True, routing="holes").inputs()
    clean = results(on_kernels, inputs)
    empty = (inputs["expert_ids"] < 0) | (inputs["expert_ids"] >= sizes[3])
    inputs["weights"][empty] = torch.nan
    torch.testing.assert_close(results(on_kernels, inputs), clean, rtol=0, atol=0)
    assert not clean["weights"][empty].any()


@pytest.mark.parametrize("case", [Case(0, 64, 32, 4, 2, biased=True), Case(5, 64, 32, 4, 0, biased=True)], ids=str)
def test_no_slots_give_zeros(case):
    inputs = case.inputs()
    for name, value in poisoned(results, on_kernels, inputs).items():
        assert value.shape == inputs.get(name, inputs["x"]).shape
        assert not value.any(), name


def test_every_slot_empty_gives_zeros():
    inputs = Case(*cases.LARGE, biased=True).inputs()
    inputs["expert_ids"].fill_(-1)
    assert not any(value.any() for value in poisoned(results, on_kernels, inputs).values())


@both_families
def test_any_activation_between_the_projections(sizes):
    def unfused(**inputs):
        return on_kernels(**inputs, activation=lambda z: F.silu(z.chunk(2, -1)[0]) * z.chunk(2, -1)[1])

    inputs = Case(*sizes, dtype=torch.float16, biased=True, routing="holes").inputs()
    assert_accurate(poisoned(results, unfused, inputs), inputs)


@pytest.mark.parametrize(
    "case", [Case(2**19 + 77, 4104, 8, 4, 1), Case(2**17 + 77, 8, 8200, 4, 2), Case(300, 8200, 2056, 130, 2)], ids=str
)
def test_tensors_past_two_to_the_31_elements(case):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 70 * 2**30:
        pytest.skip("needs 70 GiB of GPU memory")
    inputs = case.inputs()
    # Only the last tokens use the last two experts, so a small problem must give the same numbers for them.
    ids, last = inputs["expert_ids"], slice(-200, None)
    ids %= case.experts - 2
    ids[last] = case.experts - 2 + ids[last] % 2
    leaves = {name: inputs[name].requires_grad_() for name in ("x", "weights", "w_in", "w_out")}
    y = on_kernels(**inputs)
    found = [y.detach(), *torch.autograd.grad(y, list(leaves.values()), y.detach())]
    parts = [last, last, last, slice(-2, None), slice(-2, None)]
    found = [value[part].clone() for value, part in zip(found, parts, strict=True)]

    small = [
        leaf.detach()[part].float().requires_grad_() for leaf, part in zip(leaves.values(), parts[1:], strict=True)
    ]
    exact = reference.experts(small[0], ids[last] - (case.experts - 2), *small[1:])
    expected = [exact, *torch.autograd.grad(exact, small, found[0].float())]
    del inputs, leaves, y
    torch.cuda.empty_cache()
    assert max(reference.relative_errors(*pair)[0] for pair in zip(found, expected, strict=True)) <= 0.005


@pytest.mark.parametrize("sizes", [cases.DECODE, cases.LARGE, (9000, 328, 200, 13, 3)], ids=str)
@pytest.mark.parametrize(
    ("kinds", "ranks", "activation"),
    [
        ((None, None), (0, 0), "gelu"),
        (("int4", "fp8"), (0, 0), "gelu"),
        ((None, "nf4"), (8, 16), torch.sin),
    ],
    ids=["plain", "packed", "adapted-in-two-passes"],
)
def test_memory_for_the_filled_slots_alone(kinds, ranks, activation, sizes):
    case = cases.Case(*sizes, activation="gelu", biased=True, routing="holes")
    variant, options = cases.Variant(case, kinds, ranks), {"activation": activation}
    ids = variant.inputs["expert_ids"]
    ids[:, 1] = -1
    filled = int(((ids >= 0) & (ids < case.experts)).sum())
    found = cases.poisoned(variant.results, max_filled=filled, **options)
    assert all(norm <= 0.008 for norm, _ in variant.errors(found, **options).values())
    with torch.no_grad():
        cases.assert_same(variant.on_kernels(**variant.inputs, max_filled=filled, **options), found["y"])

    def kept(**promise):
        before = torch.cuda.memory_allocated()
        y = variant.on_kernels(**variant.inputs | {"x": variant.inputs["x"].detach().requires_grad_()}, **promise)
        return torch.cuda.memory_allocated() - before - y.nbytes

    assert kept() - kept(max_filled=filled) >= (ids.numel() - filled) * case.intermediate
