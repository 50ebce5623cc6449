"""The compat layers under tools that hook, wrap, offload, initialise or save modules."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.testing import assert_close

from moecore.compat import fastmoe, tutel
from tests.moecore.layers import seed  # noqa: F401

H = 8


def tutel_layer(gate, kind):
    experts = {"type": kind, "count_per_node": 4, "hidden_size_per_expert": 6, "activation_fn": nn.SiLU()}
    return tutel.moe_layer({"type": gate, "k": 2}, H, experts)


LAYERS = {
    "tutel": lambda: tutel_layer("top", "ffn"),
    "cosine-llama": lambda: tutel_layer("cosine_top", "llama_ffn"),
    "fastmoe": lambda: fastmoe.FMoETransformerMLP(4, H, 6),
    "noisy-prelu": lambda: fastmoe.FMoETransformerMLP(4, H, 6, nn.PReLU(), gate=fastmoe.gates.NoisyGate).eval(),
}
pytestmark = pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)


def test_a_hook_on_any_submodule_takes_effect(build):
    layer, x = build(), 20 * torch.randn(30, H)
    expected = layer(x)
    for name, module in layer.named_modules():
        if not isinstance(module, nn.ModuleList):
            with module.register_forward_hook(lambda *_: None):
                assert_close(layer(x), expected)
            with module.register_forward_hook(lambda _, __, y: -y if torch.is_tensor(y) else (y[0], -y[1])):
                assert not torch.allclose(layer(x), expected), name


def test_offloading_and_an_adapter_on_the_gate(build):
    accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")
    layer, x = build(), 20 * torch.randn(30, H)
    expected, offloaded = layer(x), copy.deepcopy(layer)
    accelerate.cpu_offload(offloaded, "cpu", state_dict=dict(layer.named_parameters()))
    assert all(parameter.is_meta for parameter in offloaded.parameters())
    assert_close(offloaded(x), expected)
    if linears := [name for name, module in layer.named_modules() if isinstance(module, nn.Linear)]:
        adapted = peft.get_peft_model(layer, peft.LoraConfig(target_modules=linears, init_lora_weights=False))
        y = adapted(x)
        assert not torch.allclose(y, expected)
        assert_close(adapted.merge_and_unload()(x), y)


def test_off_the_meta_device_no_tensor_is_left_uninitialised(build, monkeypatch):
    with torch.device("meta"):
        layer = build()
    monkeypatch.setattr(torch, "empty_like", lambda like, device: torch.full(like.shape, 99, dtype=like.dtype))
    state = layer.to_empty(device="cpu").state_dict()
    assert all((value != 99).all() for name, value in state.items() if "activation" not in name)


def test_safetensors_and_get_model_state_dict(build, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    source, x = nn.Sequential(build()), torch.randn(30, H)
    safetensors.save_file(source.state_dict(), tmp_path / "file")
    safetensors.save_model(source, tmp_path / "model")
    for load in (
        lambda model: safetensors.load_model(model, tmp_path / "file"),
        lambda model: safetensors.load_model(model, tmp_path / "model"),
        lambda model: set_model_state_dict(model, get_model_state_dict(source)),
        lambda model: [value.copy_(source.state_dict()[key]) for key, value in model.state_dict().items()],
    ):
        model = nn.Sequential(build())
        load(model)
        assert torch.equal(model(x), source(x))


def test_from_pretrained_loads_one_layer_and_initialises_another(build, tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config, count):
            super().__init__(config)
            self.layers = nn.Sequential(*(build() for _ in range(count)))
            self.post_init()

    source = Model(transformers.PretrainedConfig(), 1)
    source.save_pretrained(tmp_path)
    old, new = Model.from_pretrained(tmp_path, 2).layers
    assert_close(old.state_dict(), source.layers[0].state_dict(), rtol=0, atol=0)
    for (name, found), expected in zip(new.named_parameters(), old.parameters(), strict=True):
        if "activation" not in name:
            assert found.abs().mean().item() == pytest.approx(expected.abs().mean().item(), rel=0.5), name
