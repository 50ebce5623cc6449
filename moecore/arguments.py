"""What ``experts`` accepts. These run on every call, so a message is only put together on the way to an error."""

from __future__ import annotations

import torch
from torch import Tensor

from moecore.activations import Activation, RowFunction
from moecore.precision import autocast_dtype
from moecore.torch_private import constant_when_compiled
from moecore.weights import LoRA, Projection, QuantizedWeights
from moecore.weights.quantized import layout_of

_NAMES = ("x", "expert_ids", "weights", "w_in", "w_out", "b_in", "b_out")
_BACKENDS = ("auto", "cuda", "torch")
_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_ID_TYPES = (torch.int64, torch.int32)


def check_backend(backend: str) -> None:
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(_BACKENDS)}, not {backend!r}")


def check_tensors(*arguments: Tensor | QuantizedWeights | None) -> None:
    """The seven tensor arguments of ``experts``, in order, are tensors on one device. Only a bias may be None."""
    device = None
    for index, argument in enumerate(arguments):
        if isinstance(argument, Tensor) or (isinstance(argument, QuantizedWeights) and _NAMES[index].startswith("w_")):
            if device is None:
                device = argument.device
            elif argument.device != device:
                raise ValueError(f"{_NAMES[index]} is on {argument.device}, but x is on {device}")
        elif argument is not None or not _NAMES[index].startswith("b_"):
            raise TypeError(f"{_NAMES[index]} must be a torch.Tensor, not {type(argument).__name__}")


def check_shapes(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w_in: Tensor | QuantizedWeights,
    w_out: Tensor | QuantizedWeights,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: Activation | RowFunction,
    interleaved: bool,
) -> None:
    x_shape, slots_shape = x.shape, expert_ids.shape
    if len(x_shape) != 2:
        raise ValueError(f"x must be [T, H], but is {list(x_shape)}; flatten its leading dimensions")
    tokens, hidden = x_shape
    if len(slots_shape) != 2 or slots_shape[0] != tokens:
        raise ValueError(f"expert_ids must be [T, K] with T={tokens} as in x, but is {list(slots_shape)}")
    if weights.shape != slots_shape:
        raise ValueError(f"weights must be {list(slots_shape)} like expert_ids, but is {list(weights.shape)}")
    check_matrices(hidden, w_in, w_out, b_in, b_out, activation, interleaved)


def check_matrices(
    hidden: int,
    w_in: Tensor | QuantizedWeights,
    w_out: Tensor | QuantizedWeights,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: Activation | RowFunction,
    interleaved: bool,
) -> None:
    w_out_shape = w_out.shape
    if len(w_out_shape) != 3 or w_out_shape[1] != hidden:
        raise ValueError(f"w_out must be [E, H, I] with H={hidden} as in x, but is {list(w_out_shape)}")
    num_experts, _, intermediate = w_out_shape
    if num_experts == 0 or hidden == 0 or intermediate == 0:
        raise ValueError(f"E, H and I must be at least 1, but w_out [E, H, I] is {list(w_out_shape)}")
    if isinstance(activation, Activation):
        width = 2 * intermediate if activation.gated else intermediate
        layout = "[E, 2I, H] for a gated activation" if activation.gated else "[E, I, H] for an ungated activation"
    else:
        width = max(w_in.shape[1], 1) if len(w_in.shape) == 3 else intermediate
        layout = "[E, N, H]"
    if w_in.shape != (num_experts, width, hidden):
        raise ValueError(
            f"w_in must be {layout}, which is {[num_experts, width, hidden]} "
            f"beside w_out {list(w_out_shape)}, but is {list(w_in.shape)}"
        )
    if b_in is not None and b_in.shape != (num_experts, width):
        raise ValueError(f"b_in must be {[num_experts, width]}, one for each row of w_in, but is {list(b_in.shape)}")
    if b_out is not None and b_out.shape != (num_experts, hidden):
        raise ValueError(f"b_out must be [E, H], which is {[num_experts, hidden]}, but is {list(b_out.shape)}")
    if interleaved and not isinstance(activation, Activation):
        raise ValueError("interleaved=True does not apply to a callable activation, which sees w_in's own row order")
    if interleaved and isinstance(activation, Activation) and not activation.gated:
        raise ValueError(f"interleaved=True needs a gated activation, but {activation.function} has no gate")


def check_dtypes(x: Tensor, expert_ids: Tensor, weights: Tensor, *parameters: Tensor | QuantizedWeights | None) -> None:
    dtype = x.dtype
    if dtype not in _FLOAT_TYPES:
        raise TypeError(f"x must be bfloat16, float16, float32 or float64, but is {dtype}")
    if expert_ids.dtype not in _ID_TYPES:
        raise TypeError(f"expert_ids must be int32 or int64, but is {expert_ids.dtype}")
    if weights.dtype not in (torch.float32, dtype):
        raise TypeError(f"weights must be float32 or have x's dtype, {dtype}, but is {weights.dtype}")
    for index, parameter in enumerate(parameters, start=3):
        if isinstance(parameter, Tensor) and parameter.dtype != dtype and not _autocast_agrees(x, parameter):
            raise TypeError(f"{_NAMES[index]} is {parameter.dtype}, but x is {dtype}; cast one, or use torch.autocast")


def _autocast_agrees(x: Tensor, parameter: Tensor) -> bool:
    return autocast_dtype(x) == x.dtype and parameter.dtype in _FLOAT_TYPES[:3]


def check_lora(name: str, lora: LoRA, matrix: Tensor | QuantizedWeights) -> None:
    if not isinstance(lora, LoRA) or not isinstance(lora.a, Tensor) or not isinstance(lora.b, Tensor):
        raise TypeError(f"{name} must be a moecore.LoRA of two tensors and a scale, not {type(lora).__name__}")
    if isinstance(lora.scale, Tensor):
        raise TypeError(f"{name}.scale must be a number, not a tensor; multiply b by a scale that is learned")
    num_experts, rows, columns = matrix.shape
    rank = lora.a.shape[1] if lora.a.dim() == 3 else 0
    if lora.a.shape != (num_experts, rank, columns) or lora.b.shape != (num_experts, rows, rank):
        raise ValueError(
            f"{name} needs a of [{num_experts}, r, {columns}] and b of [{num_experts}, {rows}, r] beside matrices of "
            f"{list(matrix.shape)}, but they are {list(lora.a.shape)} and {list(lora.b.shape)}"
        )
    if rank == 0:
        raise ValueError(f"{name} must have a rank of at least 1")
    for factor in lora.a, lora.b:
        if factor.dtype not in _FLOAT_TYPES or factor.device != matrix.device:
            raise ValueError(f"{name} must be floats on {matrix.device}, but has {factor.dtype} on {factor.device}")


def check_fp8_activations(first: Projection, second: Projection) -> None:
    formats = [
        _format_of(w.layout) if isinstance(w, QuantizedWeights) else w.dtype for w in (first.matrix, second.matrix)
    ]
    if formats != ["fp8", "fp8"]:
        raise ValueError(f"fp8_activations=True needs fp8 weights, but w_in is {formats[0]} and w_out {formats[1]}")


@constant_when_compiled
def _format_of(layout: str) -> str:
    return layout_of(layout).format.name
