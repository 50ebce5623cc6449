"""The ledger where autograd runs on a thread of the device, and under inductor's CUDA graphs."""

import pytest
import torch
from torch.testing import assert_close

import moecore
from tests.moecore.layers import seed  # noqa: F401
from tests.moecore.test_balancing import WRAPPERS, Model, accumulate

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:moecore is using its slower")]
DEVICE = "cuda"


@pytest.mark.parametrize("style", WRAPPERS)
def test_one_backward_pass_over_several_collections(style):
    model, batches = Model(WRAPPERS[style]).to(DEVICE), torch.randn(3, 20, 8, device=DEVICE)
    found = accumulate(model, lambda x: (model(x), moecore.aux_loss(model)), batches, together=True)
    assert_close(found, accumulate(model, model.by_hand, batches), rtol=1e-4, atol=1e-5)


def test_reduce_overhead_replays_the_ledger_too():
    torch._dynamo.reset()
    layer = moecore.MoE(64, 64, 8, 2, balance_loss=1.0, device=DEVICE, dtype=torch.bfloat16)
    run = torch.compile(layer, options={"triton.cudagraphs": True, "compile_threads": 1})
    for scale, x in enumerate(torch.randn(4, 50, 64, device=DEVICE, dtype=torch.bfloat16), start=1):
        expected = torch.autograd.grad(scale * layer(x, return_loss=True)[1], layer.router.weight)[0]
        layer.zero_grad()
        torch.compiler.cudagraph_mark_step_begin()
        (0 * run(x).sum() + scale * moecore.aux_loss(layer)).backward()
        assert (layer.router.weight.grad - expected).norm() < 0.03 * expected.norm()


def test_to_empty_initialises_on_the_device():
    with torch.device("meta"):
        layer = moecore.MoE(8, 8, 4, 2)
    torch.manual_seed(0)
    expected = torch.rand(3, device=DEVICE)
    torch.manual_seed(0)
    assert all(0.1 < each.abs().max() < 1 for each in layer.to_empty(device=DEVICE).parameters())
    assert torch.equal(torch.rand(3, device=DEVICE), expected)
