"""Quantised tensors as checkpoints hold them: random codes and scales that no encoder of ours has made."""

import torch

FORMATS = ("fp8", "mxfp4", "nvfp4", "int4", "nf4")
# The format, its block (0 for a whole side, -2 for half of one), and the scales' type.
CHECKPOINTS = {
    "fp8": ("fp8", (128, 128), torch.float32),
    "fp8-e8m0": ("fp8", (128, 128), torch.uint8),
    "fp8-channel": ("fp8", (1, 0), torch.bfloat16),
    "fp8-tensor": ("fp8", (-2, 0), torch.float16),
    "fp8-odd-blocks": ("fp8", (24, 192), torch.float32),
    "fp8-three-rows": ("fp8", (3, 64), torch.bfloat16),
    "fp8-four-rows": ("fp8", (4, 128), torch.float32),
    "mxfp4": ("mxfp4", (1, 32), torch.uint8),
    "nvfp4": ("nvfp4", (1, 16), torch.float8_e4m3fn),
    "int4": ("int4", (1, 32), torch.bfloat16),
    "int4-half-zeros": ("int4", (1, 32), torch.float16),
    "int4-128": ("int4", (1, 128), torch.float16),
    "int4-wide-zeros": ("int4", (1, 64), torch.float32),
    "int4-channel": ("int4", (1, 0), torch.bfloat16),
    "nf4": ("nf4", (1, 64), torch.float32),
    "nf4-bfloat16": ("nf4", (1, 128), torch.bfloat16),
}
_TYPICAL_CODE = {"fp8": 100, "mxfp4": 3, "nvfp4": 3, "int4": 5, "nf4": 0.5}


def checkpoint(kind, experts, rows, columns, device="cpu"):
    """The keywords of `QuantizedWeights.from_parts`, for weights of about ``columns ** -0.5``."""
    format, block, dtype = CHECKPOINTS[kind]
    block = tuple(
        size // -side if side < 0 else side or size for side, size in zip(block, (rows, columns), strict=True)
    )
    grid = (experts, -(-rows // block[0]), -(-columns // block[1]))
    with torch.device(device):
        if format == "fp8":
            codes = (torch.randn(experts, rows, columns) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
        else:
            codes = torch.randint(256, (experts, rows, columns // 2), dtype=torch.uint8)
        scales = 2 ** (2 * torch.rand(grid) - 1) * columns**-0.5 / _TYPICAL_CODE[format]
        parts = {"format": format, "codes": codes.view(torch.uint8), "block": block}
        if format == "nvfp4":
            parts["tensor_scales"] = (1 + torch.rand(experts, 2)) * scales.mean() / 150
            scales = scales / scales.mean() * 100
        if kind.endswith("zeros"):
            parts["zeros"] = torch.randint(4, 12, grid, dtype=torch.uint8)
    return {**parts, "scales": (scales.log2().round() + 127 if dtype == torch.uint8 else scales).to(dtype)}
