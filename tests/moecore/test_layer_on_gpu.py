"""The whole layer on the kernels."""

import contextlib
import copy

import pytest
import torch
import torch._inductor.config
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moecore
from moecore import reference
from moecore.routing import score
from tests.moecore.layers import (  # noqa: F401
    OPTIONS,
    RECORDINGS,
    counting_kernel_passes,
    recorded_layer,
    seed,
)

pytestmark = pytest.mark.gpu
H, DEVICE, BACKEND = 128, "cuda", "cuda"


def build(name, dtype=torch.bfloat16):
    return moecore.MoE(H, 64, 8, 2, backend=BACKEND, device=DEVICE, dtype=dtype, **OPTIONS[name])


def tokens(count, dtype=torch.bfloat16):
    return torch.randn(count, H, device=DEVICE, dtype=dtype, requires_grad=True)


def step(layer, x, run=None):
    """The output, the auxiliary loss and all gradients."""
    y = layer(x) if run is None else run(x)
    loss = moecore.aux_loss(layer)
    leaves = x, *layer.parameters()
    for leaf in leaves:
        leaf.grad = None
    (y.float().square().sum() + 1000 * loss).backward()
    return [y.detach(), loss.detach().view(1), *(leaf.grad for leaf in leaves if leaf.grad is not None)]


def assert_near(actual, expected, tolerance=0.03):
    for place, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert reference.relative_errors(found, wanted)[0] < tolerance, place


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("count", [1, 333])
def test_half_types_score_in_float32(dtype, count):
    x, weight = tokens(count, dtype), tokens(7, dtype)
    assert_close(score.linear(x, weight).double(), x.double() @ weight.double().T, rtol=0, atol=1e-3)
    if count > 1 and dtype is torch.bfloat16:
        torch.library.opcheck(score.wide_product, (x, weight))


@pytest.mark.parametrize("name", OPTIONS)
def test_autocast_on_the_kernels_follows_float32_on_the_portable_path(name):
    layer, x = build(name, torch.float32), tokens(400, torch.float32)
    portable = copy.deepcopy(layer)
    portable.experts.backend = "torch"
    torch.manual_seed(1)
    expected = step(portable, x)
    torch.manual_seed(1)
    with counting_kernel_passes() as passes:
        found = step(layer, x, torch.autocast(DEVICE, torch.bfloat16)(layer))
    assert found[0].dtype == torch.bfloat16 and passes.call_count == (6 if name == "callable" else 2)
    # The inputs' own rounding counts here, and in a scalar's gradient, whose terms cancel, it has no bound.
    assert_near(*([value for value in values if value.numel() > 1] for values in (found, expected)), 0.05)
    assert_close(found[1], expected[1])


@pytest.mark.parametrize("name", OPTIONS)
def test_never_waits_for_the_device(name):
    layer, x, mask = build(name), tokens(300), torch.rand(300, device=DEVICE) < 0.8
    step(layer, x)
    with no_host_sync():
        step(layer, x)
        step(layer, x, lambda x: layer(x, mask))
        if name == "deepseek":
            moecore.update_bias(layer)
            load = moecore.expert_load(layer)[""]
        with torch.no_grad():
            layer.eval()(x[:1])
    assert name != "deepseek" or load.tokens.sum() == 2 * (600 + mask.sum())


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_the_adapters_never_wait_for_the_device(path):
    recording, layer = recorded_layer(path)
    layer, x = layer.to(DEVICE, torch.bfloat16).train(), recording["x"].to(DEVICE, torch.bfloat16)
    layer(x)
    with no_host_sync():
        layer(x).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["default", "callable"])
def test_checkpointing(name, reentrant):
    layer, x = build(name), tokens(300)
    expected = step(layer, x)
    assert_near(step(layer, x, lambda x: checkpoint(layer, x, use_reentrant=reentrant)), expected, 0.005)


@pytest.mark.parametrize("name", ["default", "deepseek", "by-position"])
def test_a_cuda_graph_of_a_training_step_follows_new_tokens(name):
    layer, x = build(name), tokens(300)
    step(layer, x)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(layer, x)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(layer, x)
    x.detach().normal_()
    graph.replay()
    assert_near(captured, step(layer, x), 0.005)
    if name == "deepseek":
        assert moecore.expert_load(layer)[""].tokens.sum() == 4 * 600


def test_a_cuda_graph_of_one_token():
    layer, x = build("default").eval(), tokens(1).detach()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(x)
        with torch.cuda.graph(graph):
            captured = layer(x)
        for _ in range(3):
            x.normal_()
            graph.replay()
            assert torch.equal(captured, layer(x))


@pytest.mark.parametrize(("name", "backend"), [("by-position", "inductor"), ("deepseek", "aot_eager")])
def test_compiles_once_for_any_token_count(name, backend):
    torch._dynamo.reset()
    layer = build(name)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for place, count in enumerate((301, 37, 450)):
        x = tokens(count)
        # One thread, because starting a pool of compilers takes longer than these few kernels do.
        with (
            torch._dynamo.config.patch(error_on_recompile=place > 0),
            torch._inductor.config.patch(compile_threads=1),
            counting_kernel_passes() as passes,
        ):
            found = step(layer, x, compiled)
        assert passes.call_count == 2
        assert_near(found, step(layer, x))


@pytest.mark.parametrize("name", ["default", "callable"])
def test_exports(name):
    layer, shapes = build(name).eval(), ({0: torch.export.Dim("T", max=4096)},)
    exported = torch.export.export(layer, (tokens(50).detach(),), dynamic_shapes=shapes).module()
    x = tokens(333).detach()
    with counting_kernel_passes() as passes:
        y = exported(x)
    assert passes.call_count == (3 if name == "callable" else 1)
    assert_near([y], [layer(x)], 0.005)
