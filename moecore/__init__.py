"""A fast Mixture-of-Experts layer for PyTorch."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

import torch as _torch

# Checked before anything else is imported: an older torch would fail there, with an error that names no cause.
if tuple(int(part) for part in _torch.__version__.split(".")[:2]) < (2, 6):
    raise ImportError(
        f"moecore needs torch 2.6 or newer, but {_torch.__file__} is torch {_torch.__version__}. "
        "Upgrade it with: python -m pip install 'torch>=2.6'"
    )

from moecore.activations import Activation
from moecore.backends.cuda import backend_info
from moecore.balancing import attach_aux_loss, aux_loss, expert_load, plot_load, pool_aux_loss, update_bias
from moecore.functional import experts
from moecore.integrations import peft as _peft
from moecore.integrations.quantizing import quantize_experts
from moecore.layer import MoE
from moecore.routing.score import CosineScorer
from moecore.sorted import sorted_experts
from moecore.weights import LoRA, QuantizedWeights, quantize

__all__ = [
    "Activation",
    "CosineScorer",
    "LoRA",
    "MoE",
    "QuantizedWeights",
    "attach_aux_loss",
    "aux_loss",
    "backend_info",
    "expert_load",
    "experts",
    "plot_load",
    "pool_aux_loss",
    "quantize",
    "quantize_experts",
    "sorted_experts",
    "update_bias",
]

_peft.adapt_when_used()

_LAZY_SUBMODULES = ("compat", "hf", "parallel")


def __getattr__(name: str) -> _ModuleType:
    if name in _LAZY_SUBMODULES:
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
