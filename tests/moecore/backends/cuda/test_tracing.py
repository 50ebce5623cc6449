"""The calls into the kernels compile whole. Tracing runs no kernel, so this holds each torch to it without a GPU."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import moecore
from moecore import fused
from moecore.backends import cuda


@pytest.fixture(autouse=True)
def kernels_serve(monkeypatch):
    for name in "why_not", "why_not_for":
        monkeypatch.setattr(cuda, name, lambda *_: None)


def operators(function, x):
    found = []

    def record(graph, inputs):
        found.extend(str(node.target) for node in graph.graph.nodes)
        raise RuntimeError("traced")

    torch._dynamo.reset()
    torch._dynamo.mark_dynamic(x, 0)
    with pytest.raises(Exception, match="RuntimeError: traced"):
        torch.compile(function, fullgraph=True, backend=aot_autograd(fw_compiler=record))(x)
    return [name for name in found if name.startswith("moecore.")]


@pytest.mark.parametrize("format", [None, "mxfp4"])
@pytest.mark.parametrize("activation", ["relu", torch.tanh])
def test_experts(format, activation):
    matrices = torch.randn(2, 4, 64, 64).bfloat16().unbind()
    w_in, w_out = (moecore.quantize(w, format) if format else w.clone().requires_grad_() for w in matrices)
    lora = moecore.LoRA(torch.randn(4, 3, 64, requires_grad=True), torch.randn(4, 64, 3, requires_grad=True))

    def run(x):
        weights, ids = x[:, :4].topk(2)
        return moecore.experts(x, ids, weights, w_in, w_out, activation=activation, backend="cuda", lora_in=lora)

    passes = 1 if activation == "relu" else 2
    assert operators(run, torch.randn(9, 64).bfloat16().requires_grad_()) == ["moecore.experts.default"] * passes


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("options", [{}, {"shared_experts": 2, "bias_update_rate": 0.1}, {"capacity_factor": 1.25}])
@pytest.mark.parametrize("routes_alone", [False, True])
def test_the_whole_layer(options, training, routes_alone):
    layer = moecore.MoE(64, 32, 4, 2, dtype=torch.bfloat16, **options).train(training)

    def run(x):
        if routes_alone:
            whole, _ = fused.route(layer.router, layer.experts, 32, x, None, True)
        else:
            whole = fused.run(layer.router, layer.experts, layer.shared, x, None, True)
        return whole.weights if routes_alone else whole.y, None if whole.loss is None else whole.loss()

    with torch.set_grad_enabled(training):
        assert operators(run, torch.randn(9, 64).bfloat16()).count("moecore.experts.default") == 1
