"""Stock PEFT on moecore, against PEFT's own merged weights on transformers' eager experts."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

peft = pytest.importorskip("peft")

import moecore  # noqa: E402
from moecore import packed  # noqa: E402
from moecore.expert_bank import ExpertBank  # noqa: E402
from tests.moecore.hf.models import tokens, wide_model  # noqa: E402
from tests.moecore.layers import seed  # noqa: E402, F401

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def _registered():
    moecore.hf.register()


def settings(targets=("experts.gate_up_proj", "experts.down_proj"), **options):
    options = {"r": 3, "lora_alpha": 5, "init_lora_weights": False, **options}
    return peft.LoraConfig(target_modules=[], target_parameters=list(targets), **options)


def adapted(model, config):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config)


def step(model):
    model.zero_grad()
    output = model(tokens(), labels=tokens(), use_cache=False)
    output.loss.backward()
    return [output.logits, *(parameter.grad for parameter in model.parameters() if parameter.requires_grad)]


class NoStacks(TorchDispatchMode):
    """Fails when an operator makes a float tensor that is shaped like a stack of the model's."""

    def __init__(self, model):
        super().__init__()
        self.shapes = [sorted(each.shape) for each in model.parameters() if each.dim() == 3]

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        assert operator.is_view or not isinstance(result, torch.Tensor) or sorted(result.shape) not in self.shapes, (
            operator
        )
        return result


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_the_factors_stay_apart_and_the_files_are_pefts_own(name, format, tmp_path):
    def bases():
        ours, theirs = wide_model(name, "moecore"), wide_model(name)
        if format:
            experts = moecore.quantize_experts(ours, format).model.layers[0].mlp.experts
            for matrix in "gate_up_proj", "down_proj":
                weight = packed.matrix(experts, matrix).dequantize()
                getattr(theirs.model.layers[0].mlp.experts, matrix).data.copy_(
                    weight.mT if experts.is_transposed else weight
                )
        return ours, theirs

    ours, theirs = (adapted(each, settings(use_rslora=True)) for each in bases())
    expected = step(theirs)
    with NoStacks(theirs):
        assert_close(step(ours), expected, **CLOSE)
    for reentrant in False, True:
        ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        ours.enable_input_require_grads()
        assert_close(step(ours), expected, **CLOSE)
    for saved, base in zip((theirs, ours), bases(), strict=True):
        saved.save_pretrained(tmp_path)
        assert_close(peft.PeftModel.from_pretrained(base, tmp_path)(tokens()).logits, expected[0], **CLOSE)
    if format:
        with pytest.raises(NotImplementedError, match="cannot be merged"):
            ours.merge_and_unload()
        assert_close(step(ours), expected, **CLOSE)


def test_disabling_switching_combining_and_merging():
    results = []
    for implementation in "moecore", "eager":
        model, seen = adapted(wide_model("mixtral", implementation), settings()), []
        model.add_adapter("second", settings(r=2))
        with model.disable_adapter():
            seen.append(model(tokens()).logits)
        for names in "second", ["default", "second"]:
            model.base_model.set_adapter(names)
            seen.append(step(model))
        for change in model.merge_adapter, model.unmerge_adapter:
            change()
            seen.append(model(tokens()).logits)
        results.append([*seen, model.merge_and_unload()(tokens()).logits])
    assert_close(*results, **CLOSE)


@pytest.mark.parametrize("router", ["adapter", "copy"])
def test_moecores_own_layer_with_its_router(router):
    base, x = nn.Sequential(moecore.MoE(16, 8, 4, 2, balance_loss=0.1, bias_update_rate=0.1)), torch.randn(20, 16)
    targets = ["experts.w_in", "experts.w_out"]
    config = (
        settings([*targets, "router.weight"]) if router == "adapter" else settings(targets, modules_to_save=["router"])
    )
    model = adapted(base, config)
    merged = copy.deepcopy(model).merge_and_unload()
    assert_close((model(x), moecore.aux_loss(model)), merged[0](x, return_loss=True))
    if router == "copy":
        torch._dynamo.reset()
        # torch 2.6 cannot trace PEFT's outermost wrapper.
        assert_close(torch.compile(model.get_base_model(), fullgraph=True, backend="aot_eager")(x), merged(x))
    (model(x).sum() + moecore.aux_loss(model)).backward()
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert any("router" in name for name in trained) and all(each.grad.any() for each in trained.values())
    moecore.update_bias(model)
    assert any(buffer.any() for buffer in model.buffers())


def test_experts_that_take_no_factors_get_merged_weights_or_raise():
    class Doubled(ExpertBank):
        def forward(self, x, expert_ids, weights):
            return 2 * super().forward(x, expert_ids, weights)

    base, x = nn.Sequential(moecore.MoE(32, 32, 4, 2)), torch.randn(20, 32)
    options = {"activation": "swiglu", "gated": None, "bias": False, "device": None, "dtype": None}
    base[0].experts = Doubled(32, 32, 4, backend="auto", **options)
    with pytest.raises(NotImplementedError, match="quantised experts: Doubled"):
        adapted(moecore.quantize_experts(copy.deepcopy(base), "fp8"), settings(["w_in"]))(x)
    model = adapted(base, settings(["w_in", "w_out"]))
    with pytest.warns(RuntimeWarning, match="Doubled") as warned:
        y = model(x)
    assert [each.category for each in warned].count(RuntimeWarning) == 1
    assert_close(y, model.merge_and_unload()(x))
