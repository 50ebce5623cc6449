"""Quantised checkpoints through from_pretrained and save_pretrained."""

import json

import pytest
import torch
from torch.testing import assert_close

transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

import moecore  # noqa: E402
from moecore import packed  # noqa: E402
from tests.moecore.hf import checkpoints as made  # noqa: E402
from tests.moecore.hf.checkpoints import E8M0  # noqa: E402
from tests.moecore.hf.models import tokens, wide_model  # noqa: E402

load = transformers.AutoModelForCausalLM.from_pretrained
INT4 = {"num_bits": 4, "type": "int", "strategy": "group"}
FP4 = {"num_bits": 4, "type": "float"}
CASES = {
    "fp8 in partial blocks": ("qwen3_moe", "fp8", lambda: made.fp8(128, torch.float32)),
    "fp8 with bfloat16 scales": ("mixtral", "fp8", lambda: made.fp8(64, torch.bfloat16)),
    "fp8 with bytes for scales": ("mixtral", "fp8", lambda: made.fp8(128, torch.uint8)),
    "fp8 by tensor": ("mixtral", "fp8", lambda: made.fp8(None, torch.float32)),
    "fp8 stacked and transposed": ("gpt_oss", "fp8", lambda: made.fp8(64, torch.float32)),
    "DeepSeek-V4": ("deepseek_v4", "mxfp4", made.deepseek_fp4),
    "gpt-oss": ("gpt_oss", "mxfp4", made.gpt_oss_mxfp4),
    "int4": ("qwen3_moe", "int4", lambda: made.compressed("pack-quantized", **INT4, group_size=32)),
    "int4 with zero points": (
        "mixtral",
        "int4",
        lambda: made.compressed("pack-quantized", **INT4, group_size=64, symmetric=False),
    ),
    "fp8 by channel": (
        "mixtral",
        "fp8",
        lambda: made.compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    ),
    "nvfp4": (
        "mixtral",
        "nvfp4",
        lambda: made.compressed(
            "nvfp4-pack-quantized", **FP4, strategy="tensor_group", group_size=16, scale_dtype="float8_e4m3fn"
        ),
    ),
    "mxfp4": (
        "mixtral",
        "mxfp4",
        lambda: made.compressed("mxfp4-pack-quantized", **FP4, strategy="group", group_size=32, scale_dtype="uint8"),
    ),
    "ModelOpt": ("qwen3_moe", "nvfp4", made.modelopt),
    "ModelOpt with no config": ("mixtral", "nvfp4", lambda: made.modelopt(in_config=False)),
}


@pytest.fixture(autouse=True)
def _registered():
    moecore.hf.register()


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def stored_bytes(tensors):
    return {
        key: (each.dtype, each.shape, each.flatten().view(torch.uint8).numpy().tobytes())
        for key, each in tensors.items()
    }


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_stays_packed_and_is_saved_as_it_came(case, tmp_path):
    name, format, recipe = CASES[case]
    if case == "DeepSeek-V4" and E8M0 is None:
        pytest.skip("needs torch 2.7")
    encode, settings = recipe()
    tensors = made.write(name, encode, settings, tmp_path)
    model, report = load(tmp_path / "packed", experts_implementation="moecore", output_loading_info=True)
    plain = load(tmp_path / "plain", experts_implementation="eager")
    assert not any(report.values())
    # compressed-tensors decodes four-bit floats in bfloat16.
    tolerance = 2**-7 if case in ("nvfp4", "mxfp4") else 1e-6
    for matrix in "gate_up_proj", "down_proj":
        weights, expected = packed.matrix(experts_of(model), matrix), getattr(experts_of(plain), matrix)
        assert weights.format == format and weights.nbytes < 1.2 * expected.numel()
        assert_close(weights.dequantize(), expected.mT if name == "gpt_oss" else expected, rtol=tolerance, atol=0)
    logits, expected = model(tokens()).logits, plain(tokens()).logits
    assert (logits - expected).norm(dim=-1).median() < 10 * tolerance * expected.norm(dim=-1).median()

    for _ in range(2):
        model.save_pretrained(tmp_path / "again")
        assert stored_bytes(load_file(tmp_path / "again/model.safetensors")) == stored_bytes(tensors)
    assert json.loads((tmp_path / "again/config.json").read_text()).get("quantization_config") == settings


def test_a_model_with_stacked_experts_loads_from_llm_compressors_linear_layers(tmp_path):
    encode, settings = made.compressed("pack-quantized", **INT4, group_size=32)
    plain = wide_model("granitemoe")
    tensors = {key: value.clone() for key, value in plain.state_dict().items() if ".experts." not in key}
    path, experts = next(each for each in plain.named_modules() if each[0].endswith(".experts"))
    stacks = *experts.gate_up_proj.detach().chunk(2, 1), experts.down_proj.detach()
    for name, stack in zip(("gate", "up", "down"), stacks, strict=True):
        for number, weight in enumerate(stack):
            encoded, decoded = encode(f"{path}.{number}.{name}_proj.weight", weight)
            tensors |= encoded
            weight.copy_(decoded)
    plain.config.quantization_config = settings
    plain.config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})

    model = load(tmp_path, experts_implementation="moecore")
    assert_close(model(tokens()).logits, plain(tokens()).logits, rtol=1e-4, atol=1e-4)
    model.save_pretrained(tmp_path / "again")
    again = load(tmp_path / "again", experts_implementation="moecore")
    assert torch.equal(again(tokens()).logits, model(tokens()).logits)


@pytest.mark.parametrize(("name", "format"), [("granitemoe", "fp8"), ("gpt_oss", "mxfp4"), ("mixtral", "nvfp4")])
def test_quantize_experts_saves_and_loads(name, format, tmp_path):
    model, plain = moecore.quantize_experts(wide_model(name), format), wide_model(name)
    for matrix in "gate_up_proj", "down_proj":
        weight = getattr(experts_of(plain), matrix).detach()
        weight = weight.mT if name == "gpt_oss" else weight
        weight.copy_(moecore.quantize(weight, format).dequantize())
    logits = model(tokens()).logits
    assert_close(logits, plain(tokens()).logits, rtol=1e-4, atol=1e-4)
    model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path)(tokens()).logits, logits)
    for refused in (
        lambda: load(tmp_path, experts_implementation="eager"),
        lambda: model.set_experts_implementation("eager"),
    ):
        with pytest.raises(ValueError, match='experts_implementation="moecore"'):
            refused()


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_load_in_4bit_makes_the_experts_nf4(name, tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    plain, config = wide_model(name), transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    plain.save_pretrained(tmp_path / "plain")
    model = load(tmp_path / "plain", quantization_config=config, experts_implementation="moecore", device_map="cpu")
    assert isinstance(model.model.layers[0].self_attn.o_proj, bitsandbytes.nn.Linear4bit)
    weight = experts_of(plain).down_proj.detach()
    weight = (weight.mT if name == "gpt_oss" else weight).contiguous()
    expected = bitsandbytes.functional.dequantize_4bit(*bitsandbytes.functional.quantize_4bit(weight, quant_type="nf4"))
    found = packed.matrix(experts_of(model), "down_proj").dequantize()
    assert torch.isclose(found, expected.view(found.shape)).float().mean() > 0.999  # A near tie may round either way.
    model.save_pretrained(tmp_path / "packed")
    again = load(tmp_path / "packed", experts_implementation="moecore", device_map="cpu")
    assert torch.equal(again(tokens()).logits, model(tokens()).logits)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="transformers' own MXFP4 loader needs a GPU before torch 2.7")
def test_other_implementations_and_dequantize_are_left_to_transformers(tmp_path):
    pytest.importorskip("accelerate")
    made.write("gpt_oss", *made.gpt_oss_mxfp4(), tmp_path)
    expanding = transformers.Mxfp4Config(dequantize=True)
    for implementation in "eager", "moecore":
        model = load(tmp_path / "packed", experts_implementation=implementation, quantization_config=expanding)
        assert experts_of(model).down_proj.is_floating_point()


def test_what_would_be_wrong_is_refused(tmp_path):
    encode, settings = made.fp8(64, torch.float32)
    tensors, folder = made.write("mixtral", encode, settings, tmp_path), tmp_path / "packed"
    model = load(folder, experts_implementation="moecore")
    model.model.layers[0].self_attn.o_proj.weight.detach().add_(1)
    with pytest.raises(ValueError, match=r"o_proj\.weight .* has changed"):
        model.save_pretrained(tmp_path / "changed")

    stem = "model.layers.0.block_sparse_moe.experts.1.w1.weight"
    faults = {
        r"scales of torch.float32 \[5, 7\]": tensors | {f"{stem}_scale_inv": torch.ones(5, 7)},
        "has no scales": {key: each for key, each in tensors.items() if key != f"{stem}_scale_inv"},
        "3 and 4 quantised experts": {key: each for key, each in tensors.items() if not key.startswith(stem)},
        "no tensors": {key.replace(".w2.", ".w4."): each for key, each in tensors.items()},
        "reordered": tensors | {f"{stem}_g_idx": torch.zeros(128, dtype=torch.int32)},
    }
    for words, faulty in faults.items():
        save_file(faulty, folder / "model.safetensors", {"format": "pt"})
        with pytest.raises(ValueError, match=words):
            load(folder, experts_implementation="moecore")
    for method in "gptq", "awq":
        config = transformers.AutoConfig.from_pretrained(folder)
        config.quantization_config = {"quant_method": method, "bits": 4}
        with pytest.raises(ValueError, match=f"does not read {method.upper()}"):
            load(folder, config=config, experts_implementation="moecore")


def test_packed_experts_offload_and_take_an_adapter_through_transformers(tmp_path):
    accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")
    made.write("gpt_oss", *made.gpt_oss_mxfp4(), tmp_path)
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(load(tmp_path / "plain", experts_implementation="eager"), config)
    adapted.save_pretrained(tmp_path / "adapter")
    model = load(tmp_path / "packed", experts_implementation="moecore", device_map="auto", max_memory={"cpu": "1GB"})
    model.load_adapter(tmp_path / "adapter")
    assert_close(model(tokens()).logits.cpu(), adapted(tokens()).logits, rtol=1e-4, atol=1e-4)
    offloaded = accelerate.cpu_offload(load(tmp_path / "packed", experts_implementation="moecore"), "cpu")
    with adapted.disable_adapter():
        assert_close(offloaded(tokens()).logits.cpu(), adapted(tokens()).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["fp8 in partial blocks", "gpt-oss"])
def test_a_checkpoint_runs_on_the_kernels(case, tmp_path):
    name, _, recipe = CASES[case]
    made.write(name, *recipe(), tmp_path)
    moecore.hf.register(backend="cuda")
    experts = experts_of(load(tmp_path / "packed", experts_implementation="moecore", dtype="bfloat16").cuda())
    plain = experts_of(load(tmp_path / "plain", experts_implementation="eager").cuda())
    x = torch.randn(50, 128, device="cuda", dtype=torch.bfloat16)
    weights, ids = torch.rand(50, 4, device="cuda").topk(2)
    expected = plain(x.float(), ids, weights)
    assert (experts(x, ids, weights) - expected).norm() < 0.02 * expected.norm()
