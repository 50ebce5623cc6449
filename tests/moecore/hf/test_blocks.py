"""transformers' blocks with their routing left to the kernels."""

import copy

import pytest
import torch
from torch.testing import assert_close

import moecore
from moecore.hf import blocks, routers
from tests.moecore.hf.models import MODELS, tiny_model, tokens


@pytest.fixture
def deferrals(monkeypatch):
    """Whether the kernels took each deferred routing. A CPU defers too, and then leaves it to the router."""
    moecore.hf.register()
    taken, run = [], blocks.Deferred.run
    monkeypatch.setattr(blocks, "_is_on_a_gpu", lambda x: True)
    monkeypatch.setattr(blocks.Deferred, "run", lambda *all: (y := run(*all), taken.append(y is not None))[0])
    return taken


def parts_of(model):
    block = next(module for module in model.modules() if "experts" in module._modules)
    return block, block._modules.get("gate", block._modules.get("router"))


@pytest.mark.parametrize("name", MODELS)
def test_known_blocks_defer_and_record_their_logits(name, deferrals):
    ours, theirs = (
        tiny_model(name, each, layers=1)(tokens(), output_router_logits=True) for each in ("moecore", "eager")
    )
    assert deferrals == ([] if name == "gpt_oss" else [False])
    assert_close(
        (ours.logits, ours.get("router_logits")), (theirs.logits, theirs.get("router_logits")), rtol=1e-4, atol=1e-4
    )


def test_hooks_and_other_routers_are_called(deferrals):
    model = tiny_model("qwen3_moe", "moecore", layers=1)
    block, router = parts_of(model)
    for module in router, block.experts:
        with module.register_forward_hook(lambda *_: None):
            model(tokens())
    router.forward = router.forward
    model(tokens())
    assert not deferrals
    from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Moe
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssTopKRouter

    assert routers.form_of(GptOssTopKRouter.forward) is routers.form_of(DeepseekV2Moe.forward) is None


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["bfloat16", "autocast", "int4"])
@pytest.mark.parametrize("name", [name for name in MODELS if name != "gpt_oss"])
def test_the_kernels_route_as_the_model_does(name, way, deferrals):
    if (way == "int4" and name != "mixtral") or (way == "autocast" and name == "deepseek_v3"):
        pytest.skip("one format is enough, and DeepSeek's sigmoid rounds its choices under autocast")
    dtype = torch.float32 if way == "autocast" else torch.bfloat16
    model = tiny_model(name, "moecore", layers=1, dtype=dtype).cuda()
    block, router = parts_of(moecore.quantize_experts(model, way) if way == "int4" else model)
    if hasattr(router, "e_score_correction_bias"):
        router.e_score_correction_bias.normal_(std=0.1)
    unfused = copy.deepcopy(block)
    unfused.experts.register_forward_hook(lambda *_: None)
    x = torch.randn(1, 300, 64, device="cuda", dtype=dtype)
    best = torch.nn.functional.linear(x[0].bfloat16(), router.weight.bfloat16()).topk(3).values
    x, results = x[:, best[:, 1] != best[:, 2]].requires_grad_(), []  # Ties may fall either way.
    for each in block, unfused:
        with torch.autocast("cuda", torch.bfloat16, enabled=way == "autocast"):
            y = each(x)
        trained = [parameter for parameter in each.parameters() if parameter.requires_grad]
        results.append([y, *torch.autograd.grad(y.float().square().sum(), [x, *trained])])
    assert deferrals == [True]
    for found, expected in zip(*results, strict=True):
        assert (found.float() - expected.float()).norm() < 0.03 * expected.float().norm()
