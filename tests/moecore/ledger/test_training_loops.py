"""Random training loops, against a plain loop that takes each call's loss by hand."""

import copy
import functools
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moecore

DISTRACTIONS = ("evaluation", "evaluation with gradients", "teacher", "dropped", "kept", "NaN", "collected NaN")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        options = {"balance_loss": 0.5, "z_loss": 0.1}, {}, {"score": "sigmoid", "sequence_balance_loss": 0.3}
        self.stem = nn.Linear(8, 8)
        self.layers = nn.ModuleList(moecore.MoE(8, 4, 4, 2, dtype=torch.float64, **each) for each in options)
        self.double()

    def forward(self, x, path, wrap):
        x = self.stem(x)
        for index in path:
            x = wrap(lambda x, layer=self.layers[index]: (x + layer(x)).tanh(), x)
        return x.square().mean()

    def by_hand(self, x, path):
        x, aux = self.stem(x), 0
        for index in path:
            y, loss = self.layers[index](x, return_loss=True)
            x, aux = (x + y).tanh(), aux + loss
        return x.square().mean(), aux


def run_a_loop(model, wrap, seed, attached):
    draw, plain, kept = random.Random(seed), copy.deepcopy(model), []

    def batch():
        return torch.randn(2, 5, 8, dtype=torch.float64), draw.choices(range(3), k=draw.randint(1, 4))

    def distract(kinds):
        for kind in draw.choices(kinds, k=draw.randint(0, 2)):
            x, path = batch()
            model.train("evaluation" not in kind)
            with torch.set_grad_enabled(kind not in ("evaluation", "teacher")):
                output = model(x * torch.nan if "NaN" in kind else x, path, wrap)
                if kind == "collected NaN":
                    output = output + moecore.aux_loss(model)
            model.train()
            if kind != "dropped":
                kept.append(output)
            yield kind

    def backward(pending):
        totals, sums, expected = zip(*pending, strict=True)
        sum(totals).backward()
        assert_close((moecore.aux_loss(model),) if attached else sums, expected)
        pending.clear()

    for _ in range(2):
        pending = []
        for _ in range(draw.randint(1, 3)):
            scale, batches = draw.choice([0.25, 1.0, 8.0]), [batch() for _ in range(draw.randint(1, 2))]
            seen = list(distract(DISTRACTIONS))
            loss = sum(model(x, path, wrap) for x, path in batches)
            seen += distract(DISTRACTIONS[:-1])
            expected, expected_aux = map(sum, zip(*(plain.by_hand(x, path) for x, path in batches), strict=True))
            (scale * (expected + expected_aux)).backward()
            aux = moecore.aux_loss(model)
            assert aux.isfinite()
            if not {"kept", "dropped", "NaN"} & set(seen):
                assert_close(aux, expected_aux)
            if attached:
                moecore.attach_aux_loss(model, scale)
            pending.append((scale * (loss + aux), aux, expected_aux))
            if attached or draw.random() < 0.6:
                backward(pending)
        if pending:
            backward(pending)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert_close(ours.grad, theirs.grad)
        for each in model, plain:
            torch.optim.SGD(each.parameters(), 0.01).step()
            each.zero_grad()


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_random_loops(compiles):
    torch._dynamo.reset()
    for seed in range(12 if compiles else 36):
        torch.manual_seed(seed)
        model, reentrant, attached = Model(), (None, False, True)[seed % 3], seed % 4 == 3
        wrap = (lambda f, x: f(x)) if reentrant is None else functools.partial(checkpoint, use_reentrant=reentrant)
        if attached:
            moecore.attach_aux_loss(model)
        if compiles:
            model.layers[1].compile(fullgraph=True, backend="aot_eager")
        run_a_loop(model, wrap, seed, attached)
