import copy
import pickle
import zlib

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import moecore
from moecore import packed
from tests.moecore.layers import seed, with_gradients  # noqa: F401

FORMATS = ["fp8", "mxfp4", "nvfp4", "int4", "nf4"]


def build():
    return moecore.MoE(64, 64, 4, 2, bias=True, shared_experts=1)


@pytest.mark.parametrize("format", FORMATS)
def test_a_quantised_layer_computes_saves_loads_and_moves(format):
    plain, x = build(), torch.randn(9, 64, requires_grad=True)
    layer = moecore.quantize_experts(copy.deepcopy(plain), format)
    for weight in plain.experts.w_in, plain.experts.w_out:
        weight.detach().copy_(moecore.quantize(weight, format).dequantize())
    assert_close(*(with_gradients(each(x), x, each.router.weight, each.experts.b_in) for each in (layer, plain)))
    assert format in repr(layer) and "intermediate_size=64" in repr(layer)

    with torch.device("meta"):
        assigned, emptied = (moecore.quantize_experts(build(), format) for _ in range(2))
    assigned.load_state_dict(layer.state_dict(), assign=True)
    emptied.to_empty(device="cpu").load_state_dict(layer.state_dict())
    for twin in assigned, emptied, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert torch.equal(twin(x), layer(x)) and twin.state_dict().keys() == layer.state_dict().keys()
    assert layer.bfloat16()(x.bfloat16()).dtype == torch.bfloat16
    assert all(
        torch.equal(layer.state_dict()[key], each) for key, each in assigned.state_dict().items() if "experts.w" in key
    )
    assert all(each.is_meta for each in layer.to("meta").parameters())


def test_a_quantised_layer_compiles():
    torch._dynamo.reset()
    layer, x = moecore.quantize_experts(build(), "int4").eval(), torch.randn(9, 64)
    with torch.no_grad():
        assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_another_format_or_floats_are_not_loaded_as_codes():
    layers = {format: moecore.quantize_experts(build(), format) for format in ("fp8", "mxfp4", "int4")} | {
        None: build()
    }
    for ours, theirs, words in ("fp8", None, "is not"), (None, "fp8", r"\(model, 'fp8'\)"), ("int4", "mxfp4", "mxfp4"):
        with pytest.raises(RuntimeError, match=words):
            layers[ours].load_state_dict(layers[theirs].state_dict(), strict=False)


def test_a_refusal_changes_nothing_and_ties_hold():
    model = nn.Sequential(build(), build())
    model[1].experts.w_in = model[0].experts.w_in
    model[1].experts.w_out.detach()[3, 0, 0] = torch.nan
    for format, words in ("int3", "not 'int3'"), ("int4", r"1\.experts\.w_out has weights"):
        with pytest.raises(ValueError, match=words):
            moecore.quantize_experts(model, format)
    assert all(parameter.is_floating_point() for parameter in model.parameters())
    model[1].experts.w_out.detach().nan_to_num_()
    moecore.quantize_experts(model, "int4")
    assert model[1].experts.w_in is model[0].experts.w_in
    for each, words in (model, "already, as int4"), (nn.Linear(2, 2), "holds no experts"):
        with pytest.raises(ValueError, match=words):
            moecore.quantize_experts(each, "fp8")


def stored_checksum(format):
    """Of the state dict for codes and scales that depend on no rounding and no generator."""
    parts = moecore.quantize(torch.ones(2, 160, 192), format).parts()
    parts["codes"] = (torch.arange(parts["codes"].numel()) * 37 % 113).byte().view_as(parts["codes"])
    parts["scales"] = (
        (torch.arange(parts["scales"].numel()) % 7 + 1).view(parts["scales"].shape).to(parts["scales"].dtype)
    )
    if format == "fp8":
        parts["scales"] = parts["scales"].float()
    if format == "nvfp4":
        parts["tensor_scales"] = torch.tensor([[0.5], [2.0]])
    module = nn.Module()
    packed.hold(module, "w", moecore.QuantizedWeights.from_parts(**parts))
    return zlib.crc32(b"".join(key.encode() + each.numpy().tobytes() for key, each in module.state_dict().items()))


def test_state_dicts_keep_their_order():
    """Users have stored it. A new order needs a new packed.ORDER, and a way to read the old one."""
    assert {format: stored_checksum(format) for format in FORMATS} == {
        "fp8": 867972172,
        "mxfp4": 4231712773,
        "nvfp4": 4135662702,
        "int4": 63163246,
        "nf4": 4158575676,
    }
