"""Inference skips the checks that it has passed before, and must notice whatever has changed since."""

import dataclasses
from unittest import mock

import pytest
import torch
from torch import nn

import moecore
from moecore import fused

pytestmark = pytest.mark.gpu
LIKE = {"device": "cuda", "dtype": torch.bfloat16}
H = 64


def build():
    torch.manual_seed(0)
    return moecore.MoE(H, H, 8, 2, activation="relu", shared_experts=1, backend="cuda", **LIKE).eval()


def drawn(*shape):
    return nn.Parameter(torch.randn(shape, **LIKE) / 8)


def widen_the_shared_expert(layer):
    layer.shared.w_in, layer.shared.w_out = drawn(2 * H, H), drawn(H, 2 * H)


def misalign(layer):
    layer.router.weight.data = drawn(8 * H + 1).data[1:].view(8, H)


CHANGES = {
    "new weights": lambda layer: setattr(layer.experts, "w_out", drawn(8, H, H)),
    "tied weights": lambda layer: setattr(layer.experts, "w_out", layer.experts.w_in),
    "transposed in place": lambda layer: setattr(layer.experts.w_in, "data", layer.experts.w_in.data.mT),
    "a bias": lambda layer: setattr(layer.experts, "b_out", drawn(8, H)),
    "a plain tensor for a bias": lambda layer: setattr(layer.experts, "b_in", drawn(8, H).data),
    "a router's bias": lambda layer: setattr(layer.router, "bias", drawn(8)),
    "a shared bias": lambda layer: setattr(layer.shared, "b_in", drawn(H)),
    "a selection bias": lambda layer: setattr(layer.router, "selection_bias", torch.randn(8, device="cuda")),
    "activation": lambda layer: setattr(layer.experts, "activation", "gelu"),
    "shared activation": lambda layer: setattr(layer.shared, "activation", "gelu"),
    "top_k": lambda layer: setattr(layer.router, "top_k", 3),
    "options": lambda layer: setattr(layer.router, "options", dataclasses.replace(layer.router.options, scale=2.0)),
    "a hook": lambda layer: layer.shared.register_forward_hook(lambda module, x, y: 2 * y),
    "quantised": lambda layer: moecore.quantize_experts(layer, "int4"),
    "wider": widen_the_shared_expert,
    "misaligned": misalign,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_calls_is_followed(change):
    layer, x = build(), torch.randn(5, H, **LIKE)
    with torch.no_grad():
        before = layer(x)
        CHANGES[change](layer)
        first, second = layer(x), layer(x)
    expected = layer(x)
    assert not torch.equal(expected, before)
    assert torch.equal(first, expected) and torch.equal(second, expected)


def test_a_layer_with_tied_weights_teaches_no_other():
    tied, other, x = build(), build(), torch.randn(7, H, **LIKE)
    CHANGES["tied weights"](tied)
    with torch.no_grad():
        tied(x)
        found = other(x)
    assert torch.equal(found, other(x))


@pytest.mark.parametrize("format", [None, "fp8"])
@torch.no_grad()
def test_the_second_call_takes_no_checks(format):
    layer, x, mask = build(), torch.randn(3, H, **LIKE), torch.tensor([True, False, True], device="cuda")
    if format:
        moecore.quantize_experts(layer, format)
    expected = layer(x, mask)
    with mock.patch.object(fused, "check_matrices", side_effect=AssertionError):
        assert torch.equal(layer(x, mask), expected)
