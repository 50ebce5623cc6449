"""Whole models against transformers' eager implementation, and the ways to ask for moecore."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import moecore
from moecore.backends.cuda.call import Call
from tests.moecore.hf.models import MODELS, tiny_config, tiny_model, tokens, transformers

AutoModel = transformers.AutoModelForCausalLM

ROOT = Path(__file__).parents[3]
ON_A_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def _registered():
    moecore.hf.register()


@pytest.fixture
def launches(monkeypatch):
    """The calls into the CUDA library: one for each pass of a fused layer."""
    calls, run = [], Call.run
    monkeypatch.setattr(Call, "run", lambda *args, **kwargs: (calls.append(None), run(*args, **kwargs))[1])
    return calls


def logits_and_gradients(model, input_ids):
    model.zero_grad()
    output = model(input_ids, labels=input_ids, use_cache=False)
    output.loss.backward()
    return {"logits": output.logits.detach()} | {key: p.grad for key, p in model.named_parameters() if p.requires_grad}


def assert_near(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert actual[key].dtype == value.dtype, key
        assert (actual[key].float() - value.float()).norm() <= tolerance * value.float().norm(), key


@pytest.mark.parametrize("name", MODELS)
def test_float32_logits_and_gradients_match_eager(name):
    model = tiny_model(name, "moecore")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, torch.no_grad():
        model(tokens(length=2))
    assert any(event.name.startswith("moecore::") for event in profile.events())
    expected = logits_and_gradients(tiny_model(name, "eager"), tokens())
    assert_near(logits_and_gradients(model, tokens()), expected, 1e-5)


@pytest.mark.parametrize("device", ["cpu", ON_A_GPU])
@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_training_and_decoding_match_eager(name, device, launches):
    # One layer: in a second, rounding would send some tokens to other experts.
    eager, model = (tiny_model(name, each, 1, torch.bfloat16).to(device) for each in ("eager", "moecore"))
    assert_near(logits_and_gradients(model, tokens(device)), logits_and_gradients(eager, tokens(device)), 0.04)
    assert len(launches) == (2 if device == "cuda" else 0)
    with torch.inference_mode():
        actual, expected = ({"logits": each(tokens(device, length=1)).logits} for each in (model, eager))
    assert_near(actual, expected, 0.02)
    assert len(launches) == (3 if device == "cuda" else 0)


@pytest.mark.parametrize("device", ["cpu", ON_A_GPU])
def test_autocast_with_float32_weights(device, launches):
    eager, model = (tiny_model("olmoe", each, layers=1).to(device) for each in ("eager", "moecore"))
    for each in eager, model:
        each.forward = torch.autocast(device, torch.bfloat16)(each.forward)
    assert_near(logits_and_gradients(model, tokens(device)), logits_and_gradients(eager, tokens(device)), 0.04)
    assert len(launches) == (2 if device == "cuda" else 0)


@pytest.mark.gpu
def test_generate_stays_on_the_kernels(launches):
    model = tiny_model("gpt_oss", "moecore", dtype=torch.bfloat16).cuda().eval()
    model.generate(tokens("cuda", length=5), max_new_tokens=4, do_sample=False)
    assert len(launches) == 2 * 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = tiny_model("gpt_oss", "moecore")
    expected = logits_and_gradients(model, tokens())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_near(logits_and_gradients(model, tokens()), expected, 1e-6)


def test_a_saved_model_loads_generates_and_stays_portable(tmp_path):
    eager = tiny_model("granitemoe", "eager").eval()
    eager.save_pretrained(tmp_path / "first")
    model, _ = AutoModel.from_pretrained(tmp_path / "first", experts_implementation="moecore", output_loading_info=True)
    assert model.get_experts_implementation() == {"": "moecore"}
    expected = eager.generate(tokens(length=5), max_new_tokens=8, do_sample=False)
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(each.generate(tokens(length=5), max_new_tokens=8, do_sample=False), expected)
    model.save_pretrained(tmp_path / "second")
    assert "moecore" not in (tmp_path / "second/config.json").read_text()


def test_switching_a_built_model_and_demanding_the_kernels():
    model = tiny_model("mixtral", "eager")
    moecore.hf.register(backend="cuda")
    model(tokens())
    model.set_experts_implementation("moecore")
    with pytest.raises(RuntimeError, match="backend='cuda' cannot run"):
        model(tokens())
    with pytest.raises(ValueError, match="backend must be"):
        moecore.hf.register(backend="triton")


def test_a_model_that_would_never_call_moecore_is_refused(tmp_path):
    refusal = pytest.raises(ValueError, match=r"LlamaForCausalLM cannot use .* experts interface")
    with refusal:
        tiny_model("llama", "moecore")
    dense = tiny_model("llama", None)
    with refusal:
        dense.set_experts_implementation("moecore")
    assert dense.get_experts_implementation() == {"": "eager"}
    dense.save_pretrained(tmp_path)
    with refusal:
        AutoModel.from_pretrained(tmp_path, experts_implementation="moecore")
    AutoModel.from_pretrained(tmp_path)


def test_a_vision_tower_needs_no_experts(tmp_path):
    vision = transformers.CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny_config("mixtral", layers=1))
    auto = transformers.AutoModelForImageTextToText
    auto.from_config(config, experts_implementation="moecore").save_pretrained(tmp_path)
    model = auto.from_pretrained(tmp_path, experts_implementation="moecore")
    assert model.get_experts_implementation()["text_config"] == "moecore"
    for choice in "moecore", {"text_config": "moecore"}:
        model.set_experts_implementation("eager")
        model.set_experts_implementation(choice)
        assert model.get_experts_implementation()["text_config"] == "moecore"


def test_fp8_experts_are_refused_and_the_model_keeps_its_implementation():
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    model = replace_with_fp8_linear(tiny_model("mixtral", "eager"), None, transformers.FineGrainedFP8Config())
    with pytest.raises(ValueError, match="quantised"):
        model.set_experts_implementation("moecore")
    assert model.get_experts_implementation() == {"": "eager"}


def test_a_missing_or_old_transformers_is_named(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    with pytest.raises(ImportError, match=r"5\.17 or newer, but .* is transformers 4\.57\.1"):
        moecore.hf.register()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="pip install 'transformers>="):
        moecore.hf.register()


def test_only_register_imports_transformers():
    code = "import sys, moecore.hf; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
