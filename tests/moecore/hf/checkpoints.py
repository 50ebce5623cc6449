"""Tiny quantised checkpoints, each written and decoded by its format's own library."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.moecore.hf.models import wide_model

E8M0 = getattr(torch, "float8_e8m0fnu", None)


def write(name, encode, settings, folder):
    """Makes ``folder / "packed"``, and ``folder / "plain"`` with what the library decodes it to."""
    for part in "packed", "plain":
        wide_model(name).save_pretrained(folder / part)
    plain, packed = load_file(folder / "plain/model.safetensors"), {}
    for key, weight in plain.items():
        chosen = re.search(r"experts\.(\d+\.\w+\.weight|\w+_proj)$|attn\.(o_proj|wo_b)\.weight", key)
        tensors, decoded = (chosen and encode(key, weight)) or ({key: weight}, weight)
        packed |= {each: tensor.contiguous().clone() for each, tensor in tensors.items()}
        plain[key] = decoded.float().contiguous().clone()
    for part, tensors in ("packed", packed), ("plain", plain):
        save_file(tensors, folder / part / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "packed/config.json").read_text())
    (folder / "packed/config.json").write_text(
        json.dumps(config | ({"quantization_config": settings} if settings else {}))
    )
    return packed


def random_scales(shape, dtype):
    if dtype in (torch.uint8, E8M0):
        return torch.randint(120, 124, shape, dtype=torch.uint8).view(dtype)
    return (0.05 + 0.05 * torch.rand(shape)).to(dtype)


def decode_as_transformers(codes, scales):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def fp8(block, dtype, scale_name="weight_scale_inv"):
    def encode(key, weight):
        codes = (10 * weight).to(torch.float8_e4m3fn)
        if block is None:
            scales = random_scales((), dtype)
            decoded = decode_as_transformers(codes, scales.view(1, 1))
        else:  # transformers decodes only whole blocks.
            scales = random_scales((*weight.shape[:-2], *(-(-size // block) for size in weight.shape[-2:])), dtype)
            padded = torch.nn.functional.pad(
                codes.float(), (0, -weight.shape[-1] % block, 0, -weight.shape[-2] % block)
            )
            decoded = decode_as_transformers(padded, scales)[..., : weight.shape[-2], : weight.shape[-1]]
        scale_key = key.removesuffix("weight") + scale_name if key.endswith("weight") else key + "_scale_inv"
        return {key: codes, scale_key: scales}, decoded

    return encode, {"quant_method": "fp8", "weight_block_size": block and [block, block]}


def deepseek_fp4():
    dense, settings = fp8(128, E8M0, "scale")

    def encode(key, weight):
        if ".experts." not in key:
            return dense(key, weight)
        codes = torch.randint(-128, 128, (len(weight), weight.shape[1] // 2), dtype=torch.int8)
        scales = random_scales((len(weight), weight.shape[1] // 32), E8M0)
        return {key: codes, key.removesuffix("weight") + "scale": scales}, decode_as_transformers(codes, scales)

    return encode, settings | {"scale_fmt": "ue8m0", "expert_dtype": "fp4"}


def gpt_oss_mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def encode(key, weight):
        if ".experts." not in key:
            return None
        count, columns, rows = weight.shape
        blocks = torch.randint(256, (count, rows, columns // 32, 16), dtype=torch.uint8)
        scales = random_scales(blocks.shape[:3], torch.uint8)
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}, convert_moe_packed_tensors(blocks, scales)

    return encode, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}


def compressed(format, **arguments):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))
    compressor = BaseCompressor.get_value_from_registry(format)

    def encode(key, weight):
        weight = (weight + 0.02) * (0.5 + torch.rand(()))
        groups, whole = weight.unflatten(1, (-1, arguments.get("group_size") or weight.shape[1])), {}
        if format.startswith("nvfp4"):
            whole = {"weight_global_scale": generate_gparam(weight.min(), weight.max())}
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, *whole.values())
        tensors = compressor.compress(
            {"weight": weight, "weight_scale": scale, "weight_zero_point": zero} | whole, scheme
        )
        decoded = compressor.decompress(tensors, scheme)["weight"]
        return {key.removesuffix("weight") + name: tensor for name, tensor in tensors.items()}, decoded

    groups = {"group_0": {"targets": ["Linear"], "weights": arguments}}
    return encode, {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def modelopt(in_config=True):
    tensors = pytest.importorskip("modelopt.torch.quantization.qtensor")

    def encode(key, weight):
        codes, scale, factor = tensors.NVFP4QTensor.quantize(weight * (0.5 + torch.rand(())), 16)
        stored = {"": codes._quantized_data, "_scale": scale, "_scale_2": factor}
        stored = {key + end: tensor for end, tensor in stored.items()}
        decoded = codes.dequantize(torch.float32, scale=scale, double_scale=factor, block_sizes={-1: 16})
        return stored | {key.removesuffix("weight") + "input_scale": torch.rand(())}, decoded

    return encode, {"quant_method": "modelopt", "quant_algo": "NVFP4"} if in_config else None
