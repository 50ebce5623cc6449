"""Score: tokens [T, H] to logits [T, E], in float32 or wider. Call these with autocast off.

Half types round close scores to a tie, and the choice of expert would then follow the rounding.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moecore.initialization import SelfInitializing
from moecore.precision import accumulation_dtype

_HALF_TYPES = (torch.bfloat16, torch.float16)
_LARGEST_LOG_SCALE = math.log(100)
_SOFTPLUS_IS_EXP = -40.0  # Below this they agree even in float64.
SMALLEST_NOISE = 0.01


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.dtype is not weight.dtype or x.dtype not in _HALF_TYPES:
        wide = accumulation_dtype(x.dtype)
        return F.linear(x.to(wide), weight.to(wide), None if bias is None else bias.to(wide))
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or type(x) is not Tensor:
        logits = wide_product(x, weight)
    else:
        logits = _wide_product(x, weight)  # The dispatcher would cost a one-token call more than the product does.
    return logits if bias is None else logits + bias


class WideLinear(nn.Linear, SelfInitializing):
    """An ``nn.Linear`` whose result is in float32 or wider."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def squash(logits: Tensor, kind: str) -> Tensor:
    """The scores [T, E] of a ``kind``: softmax, sigmoid or sqrtsoftplus."""
    if kind == "sqrtsoftplus":
        return log_scores(logits, kind).exp()  # The root's own gradient is NaN where softplus underflows.
    return logits.softmax(-1) if kind == "softmax" else logits.sigmoid()


def log_scores(logits: Tensor, kind: str) -> Tensor:
    """The scores' logarithms, up to a constant for each token. Their softmax sums to one however small they are."""
    if kind == "sqrtsoftplus":
        tail = logits < _SOFTPLUS_IS_EXP
        return 0.5 * torch.where(tail, logits, F.softplus(logits.clamp(min=_SOFTPLUS_IS_EXP)).log())
    return logits if kind == "softmax" else F.logsigmoid(logits)


def cosine(x: Tensor, projection: nn.Module, embeddings: Tensor, log_scale: Tensor) -> Tensor:
    """The cosine between each projected token and each row of ``embeddings`` [E, P], times at most 100."""
    projected = projection(x)
    projected = F.normalize(projected.to(accumulation_dtype(projected.dtype)), dim=1)
    cosines = F.linear(projected, F.normalize(embeddings.to(projected.dtype), dim=1))
    return cosines * log_scale.to(cosines.dtype).clamp(max=_LARGEST_LOG_SCALE).exp()


def learned_noise(x: Tensor, weight: Tensor, floor: float = SMALLEST_NOISE) -> Tensor:
    """The standard deviation of each logit's noise in noisy top-k gating (Shazeer et al., 2017)."""
    return F.softplus(linear(x, weight)) + floor


def jitter(x: Tensor, amount: float) -> Tensor:
    wide = x.to(accumulation_dtype(x.dtype))  # bfloat16 has only a few values within 1% of one.
    return wide * (1 + amount * (2 * torch.rand_like(wide) - 1))


def checked(logits: Tensor, x: Tensor, num_experts: int) -> Tensor:
    """What a user's module returned as logits, widened."""
    if not isinstance(logits, Tensor) or logits.shape != (x.shape[0], num_experts):
        found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise ValueError(f"the scorer must return logits [T, E], which is {[x.shape[0], num_experts]}, not {found}")
    return logits.to(accumulation_dtype(logits.dtype))


class CosineScorer(SelfInitializing):
    """Logits from the angle between a token's projection and each expert's embedding (Chi et al., 2022)."""

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        projection_size: int = 256,
        temperature: float = 0.5,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not temperature > 0:
            raise ValueError(f"temperature must be positive, not {temperature}")
        self.initial_temperature = temperature
        self.projection = WideLinear(hidden_size, projection_size, device=device, dtype=dtype)
        self.embeddings = nn.Parameter(torch.empty(num_experts, projection_size, device=device, dtype=dtype))
        self.log_scale = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.embeddings, std=0.01)
        nn.init.constant_(self.log_scale, -math.log(self.initial_temperature))

    def forward(self, x: Tensor) -> Tensor:
        return cosine(x, self.projection, self.embeddings, self.log_scale)


@functools.cache
def _cublas_widens(device: int) -> bool:
    has_out_dtype = "dtype" in torch.ops.aten.mm.overloads()
    return has_out_dtype and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def _wide_product(x: Tensor, weight: Tensor) -> Tensor:
    """``x @ weight.T`` in float32 from half types: where torch can, one tensor-core kernel and no copy of ``x``."""
    if x.is_cuda and x.shape[0] and _cublas_widens(x.get_device()):
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return torch.mm(x.float(), weight.float().T)


def _save_operands(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, d_logits: Tensor) -> tuple[Tensor | None, Tensor | None]:
    x, weight = ctx.saved_tensors
    d_logits = d_logits.to(x.dtype)
    return d_logits @ weight if ctx.needs_input_grad[0] else None, d_logits.T @ x if ctx.needs_input_grad[1] else None


# An operator of our own, because torch.mm's out_dtype has no derivative or no compiler support in some releases.
_library = torch.library.Library("moecore", "FRAGMENT")
_library.define("wide_product(Tensor x, Tensor weight) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
_library.impl("wide_product", _wide_product, "CompositeExplicitAutograd")
wide_product = torch.ops.moecore.wide_product.default
torch.library.register_fake(
    wide_product, lambda x, weight: x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32), lib=_library
)
torch.library.register_autograd(wide_product, _differentiate, setup_context=_save_operands, lib=_library)
