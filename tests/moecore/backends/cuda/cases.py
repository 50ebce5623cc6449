"""Inputs that reach every kernel variant, and the comparison with a float32 loop."""

import functools
import itertools
import random
from dataclasses import dataclass

import torch

import moecore
from moecore import reference
from moecore.activations import resolve
from tests.moecore.weights.cases import checkpoint

CLAMPED = moecore.Activation("silu", gated=True, alpha=1.702, limit=7.0, up_offset=1.0)
on_kernels = functools.partial(moecore.experts, backend="cuda")


@dataclass(frozen=True)
class Case:
    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    activation: object = "swiglu"
    dtype: torch.dtype = torch.bfloat16
    transposed: bool = False
    interleaved: bool = False
    biased: bool = False
    routing: str = "skewed"

    def __str__(self):
        flags = [name for name in ("transposed", "interleaved", "biased") if getattr(self, name)]
        sizes = f"T{self.tokens}-H{self.hidden}-I{self.intermediate}-E{self.experts}-K{self.top_k}"
        name = self.activation if isinstance(self.activation, str) else "clamped"
        return "-".join([sizes, name, str(self.dtype).removeprefix("torch."), self.routing, *flags])

    @property
    def options(self):
        return {"activation": self.activation, "interleaved": self.interleaved}

    def inputs(self):
        torch.manual_seed(0)
        width = self.intermediate * (2 if resolve(self.activation).gated else 1)

        def draw(*shape, scale=1.0):
            return (torch.randn(shape, device="cuda") * scale).to(self.dtype)

        def matrices(rows, columns):
            if self.transposed:
                return draw(self.experts, columns, rows, scale=columns**-0.5).mT
            return draw(self.experts, rows, columns, scale=columns**-0.5)

        scores = torch.randn(self.tokens, self.experts, device="cuda") + torch.randn(self.experts, device="cuda")
        weights, ids = scores.topk(self.top_k)
        if self.routing == "one":
            ids = torch.full_like(ids, self.experts - 1)
        elif self.routing == "holes":
            ids[ids == 1] = -1
            ids[::5, 0] = self.experts
            ids[3::7] = -(2**40)
        inputs = {"x": draw(self.tokens, self.hidden), "expert_ids": ids, "weights": weights.softmax(-1)}
        inputs.update(w_in=matrices(width, self.hidden), w_out=matrices(self.hidden, self.intermediate))
        if self.biased:
            inputs.update(b_in=draw(self.experts, width, scale=0.5), b_out=draw(self.experts, self.hidden, scale=0.5))
        return inputs


def results(function, inputs, frozen=(), **options):
    """The output and every gradient, by name."""
    leaves = {
        name: value.detach().requires_grad_()
        for name, value in inputs.items()
        if value.is_floating_point() and name not in frozen
    }
    y = function(**{**inputs, **leaves}, **options)
    generator = torch.Generator("cuda").manual_seed(1)
    dy = torch.randn(y.shape, device="cuda", generator=generator).bfloat16().to(y.dtype)
    gradients = torch.autograd.grad(y, list(leaves.values()), dy, allow_unused=True, materialize_grads=True)
    return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def in_float32(inputs):
    return {name: value.float() if value.is_floating_point() else value for name, value in inputs.items()}


def errors(actual, inputs, function=reference.experts, **options):
    expected = results(function, in_float32(inputs), **options)
    return {name: reference.relative_errors(value, expected[name]) for name, value in actual.items()}


def assert_accurate(actual, inputs, function=reference.experts, **options):
    by_norm, by_row = (0.005, 0.03) if actual["y"].dtype == torch.bfloat16 else (0.001, 0.004)
    found = errors(actual, inputs, function, **options)
    assert all(norm <= by_norm and row <= by_row for norm, row in found.values()), found


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Variant:
    """A case whose two projections may each be quantised, as a kind of checkpoint, and have an adapter of a rank."""

    def __init__(self, case, kinds=(None, None), ranks=(0, 0)):
        self.case, self.inputs, self.packed = case, case.inputs(), {}
        for side, kind, rank in zip(("in", "out"), kinds, ranks, strict=True):
            experts, rows, columns = self.inputs[f"w_{side}"].shape
            if kind:
                parts = checkpoint(kind, *self.inputs.pop(f"w_{side}").shape, "cuda")
                self.packed[f"w_{side}"] = moecore.QuantizedWeights.from_parts(**parts)
            if rank:  # Values that half types hold exactly, with b as PEFT lays it out.
                a, b = (
                    torch.randn(shape, device="cuda") for shape in ((experts, rank, columns), (rows, rank, experts))
                )
                self.inputs[f"lora_a_{side}"] = (a * columns**-0.5).to(case.dtype).float()
                self.inputs[f"lora_b_{side}"] = (b * rank**-0.5).to(case.dtype).permute(2, 0, 1)

    def on_kernels(self, backend="cuda", **inputs):
        for side in "in", "out":
            if f"lora_a_{side}" in inputs:
                inputs[f"lora_{side}"] = moecore.LoRA(inputs.pop(f"lora_a_{side}"), inputs.pop(f"lora_b_{side}"), 0.7)
        return moecore.experts(**{**self.case.options, **inputs, **self.packed}, backend=backend)

    def merged(self, **inputs):
        inputs.update({name: w.dequantize() for name, w in self.packed.items()})
        for side in "in", "out":
            if f"lora_a_{side}" in inputs:
                update = inputs.pop(f"lora_b_{side}") @ inputs.pop(f"lora_a_{side}")
                inputs[f"w_{side}"] = inputs[f"w_{side}"] + 0.7 * update
        return reference.experts(**{**self.case.options, **inputs})

    def results(self, frozen=(), **options):
        return results(self.on_kernels, self.inputs, frozen, **options)

    def errors(self, actual, **options):
        return errors(actual, self.inputs, self.merged, **options)


def poisoned(function, *arguments, **options):
    """Runs it with every new tensor full of NaN, which is what torch's deterministic mode does."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return function(*arguments, **options)
    finally:
        torch.use_deterministic_algorithms(False)


# Few rows for each expert take the decode kernels, and many take the large tiles. No width is a whole tile.
DECODE, LARGE = (37, 328, 200, 7, 3), (701, 328, 264, 5, 3)
LONG = (3701, 328, 200, 6, 3)  # Hopper decodes quantised weights beside these products.
HALF_TYPES, EITHER = (torch.bfloat16, torch.float16), (False, True)

LAYOUTS = [
    Case(*sizes, dtype=dtype, transposed=transposed, interleaved=interleaved, biased=transposed != interleaved)
    for sizes, dtype, transposed, interleaved in itertools.product((DECODE, LARGE), HALF_TYPES, EITHER, EITHER)
]
ACTIVATIONS = [
    Case(*sizes, activation, dtype, transposed=dtype == torch.float16, biased=True, routing="holes")
    for sizes, dtype in itertools.product((DECODE, LARGE), HALF_TYPES)
    for activation in ("swiglu", "geglu", "relu", "gelu", "silu", "relu2", CLAMPED)
] + [Case(*sizes, CLAMPED, transposed=True, interleaved=True, biased=True) for sizes in (DECODE, LARGE)]
EDGES = [
    Case(1, 512, 192, 16, 8),
    Case(1, 8200, 4040, 2, 2),  # few blocks, and more bytes than L2 holds
    Case(100, 8, 8, 3, 1),
    Case(30, 8, 8, 3, 2),
    Case(300, 72, 136, 64, 2, routing="one"),
    Case(3000, 136, 72, 4, 2, routing="one"),
    Case(900, 64, 32, 1, 1),
    Case(500, 64, 32, 1024, 4, routing="holes"),
    Case(4000, 64, 32, 1024, 10),
    Case(40000, 64, 64, 3, 2, routing="holes"),
    Case(9000, 1160, 648, 6, 2),
    Case(8000, 4104, 264, 1, 1),  # enough deep tiles for several bands, in both kinds of product
    Case(2100, 4232, 136, 3, 2),
    Case(1500, 136, 2184, 3, 2, transposed=True),
    Case(1, 512, 192, 16, 8, transposed=True),
    Case(1500, 136, 328, 3, 2, "gelu"),  # its last tile of columns is narrow
]
# So few tiles that each expert's rows are summed in shares.
IN_SHARES = [
    Case(2300, 136, 264, 2, 1, dtype=dtype, transposed=transposed, biased=True, routing=routing)
    for dtype, transposed, routing in zip(HALF_TYPES, EITHER, ("one", "skewed"), strict=True)
]
# So many that dx is combined beside a weight gradient.
COMBINED_BESIDE = [
    Case(2500, 136, 136, 280, 3, routing="holes"),
    Case(30, 520, 200, 100, 10, dtype=torch.float16, transposed=True),
    Case(3001, 1032, 520, 33, 32, routing="holes"),
]
# So few and so deep that Hopper cuts their sums into parts.
IN_DEPTH_PARTS = [Case(300, 264, 6216, 3, 2, biased=True, routing="holes"), Case(200, 72, 3080, 4, 3, transposed=True)]
EDGES += IN_SHARES + COMBINED_BESIDE + IN_DEPTH_PARTS


def random_case(seed):
    chance = random.Random(seed)
    experts = chance.choice([1, 2, 5, 33])
    activation = chance.choice(["swiglu", "swiglu", "geglu", "gelu", CLAMPED])
    return Case(
        tokens=chance.choice([chance.randint(8, 40), chance.randint(100, 6000)]),
        hidden=8 * chance.randint(4, 300),
        intermediate=8 * chance.randint(4, 150),
        experts=experts,
        top_k=chance.randint(1, min(experts, 9)),
        activation=activation,
        dtype=chance.choice(HALF_TYPES),
        transposed=chance.random() < 0.5,
        interleaved=activation != "gelu" and chance.random() < 0.3,
        biased=chance.random() < 0.5,
        routing=chance.choice(["skewed", "holes"]),
    )


RANDOM = [random_case(seed) for seed in range(40)]
