import pytest
import torch

import moecore
from moecore import QuantizedWeights
from tests.moecore.weights.cases import CHECKPOINTS, FORMATS, checkpoint

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
ROUNDING = {"fp8": 0.03, "mxfp4": 0.12, "nvfp4": 0.1, "int4": 0.1, "nf4": 0.1}


def by_the_formula(format, codes, scales, block, zeros=None, tensor_scales=None):
    def spread(values):
        return values.repeat_interleave(block[0], 1).repeat_interleave(block[1], 2)[:, : codes.shape[1], :columns]

    if format == "fp8":
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        nibbles = torch.stack([codes % 16, codes // 16], -1).flatten(2).long()
        table = {"int4": torch.arange(16.0), "nf4": torch.tensor(moecore.weights.nf4.QUANTILES)}.get(format, E2M1)
        values = table[nibbles]
    columns = values.shape[2]
    if format == "int4":
        values = values - (8 if zeros is None else spread(zeros))
    values = values * spread(2.0 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float())
    if tensor_scales is not None:
        values = values * tensor_scales.repeat_interleave(codes.shape[1] // tensor_scales.shape[1], 1).unsqueeze(2)
    return values


@pytest.mark.parametrize("shape", [(3, 200, 328), (1, 8, 8)])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_gives_its_weights_and_then_its_bytes_back(kind, shape):
    parts = checkpoint(kind, *shape)
    weights = QuantizedWeights.from_parts(**parts)
    assert weights.shape == shape
    assert torch.equal(weights.dequantize(), by_the_formula(**parts))
    assert torch.equal(weights[-1:].dequantize(), by_the_formula(**parts)[-1:])
    returned = weights.parts()
    for name, part in parts.items():
        if isinstance(part, torch.Tensor):
            assert returned[name].dtype == part.dtype and returned[name].shape == part.shape
            assert torch.equal(returned[name].flatten().view(torch.uint8), part.flatten().view(torch.uint8)), name


@pytest.mark.skipif(not hasattr(torch, "float8_e8m0fnu"), reason="needs torch's e8m0 type")
def test_every_e8m0_scale_comes_back():
    scales = torch.arange(256, dtype=torch.uint8).view(1, 256, 1).view(torch.float8_e8m0fnu)
    ones = torch.ones(1, 256, 8).to(torch.float8_e4m3fn)
    weights = QuantizedWeights.from_parts("fp8", ones, scales, block=(1, 8))
    torch.testing.assert_close(weights.dequantize()[..., :1], scales.float(), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(weights.parts()["scales"].view(torch.uint8), scales.view(torch.uint8))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [1e-6, 1, 1e4])
def test_quantize_is_as_close_as_the_format_allows(format, size):
    torch.manual_seed(0)
    w = (torch.randn(3, 203, 130) * size).mT
    w[1] = 0
    found = moecore.quantize(w, format).dequantize()
    assert (found - w).norm() <= ROUNDING[format] * w.norm() and not found[1].any()


@pytest.mark.parametrize(("format", "bits"), [*zip(FORMATS, (8.002, 4.25, 4.5, 4.5, 4.5), strict=True)])
def test_holds_no_more_than_its_bits(format, bits):
    weights = moecore.quantize(torch.empty(2, 256, 512, device="meta"), format)
    assert 8 * weights.nbytes / weights.shape.numel() == pytest.approx(bits, abs=0.001)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("fp8", {"format": "fp6"}, "one of fp8, mxfp4, nvfp4, int4, nf4, not 'fp6'"),
        ("fp8", {"block": (64, 128)}, r"need scales of \[2, 4, 2\], but they are \[2, 2, 2\]"),
        ("fp8", {"block": 128}, "two positive integers"),
        ("fp8", {"zeros": torch.zeros(2, 2, 2, dtype=torch.uint8)}, "fp8 has no zeros"),
        ("fp8", {"codes": torch.zeros(2, 256, 256).to(torch.float8_e5m2)}, "e5m2"),
        ("mxfp4", {"scales": torch.ones(2, 256, 8)}, "must be torch.uint8, not float32"),
        ("nvfp4", {"tensor_scales": None}, "needs float32 tensor_scales"),
        ("int4", {"codes": torch.zeros(2, 256, 32, dtype=torch.int32)}, r"\[2, 256, 32\] of torch.int32"),
    ],
)
def test_wrong_parts_are_named(kind, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        QuantizedWeights.from_parts(**{**checkpoint(kind, 2, 256, 256), **change})


def test_weights_that_are_not_finite_are_refused():
    w = torch.ones(3, 8, 8)
    w[2, 1, 1] = torch.inf
    with pytest.raises(ValueError, match="expert 2"):
        moecore.quantize(w, "int4")
