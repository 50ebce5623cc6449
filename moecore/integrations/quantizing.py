"""Quantise the experts of a whole model, in place."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from moecore import packed
from moecore.expert_bank import ExpertBank, has_experts_interface
from moecore.hf import prepare_for_packing
from moecore.hf.forward import matrix_names
from moecore.weights import QuantizedWeights, quantize
from moecore.weights.format import Block

Model = TypeVar("Model", bound=nn.Module)


def quantize_experts(model: Model, format: str, *, block: Block | None = None, fp8_activations: bool = False) -> Model:
    """Replace the routed experts' matrices in ``model`` with frozen, quantised ones. Returns the model.

    It takes ``moecore.MoE`` layers and transformers models, which then run on moecore. Routers, biases, shared experts
    and all other layers stay as they are. It works on the meta device, and on sharded experts.

    Args:
        format: ``fp8``, ``mxfp4``, ``nvfp4``, ``int4`` or ``nf4``.
        block: the rows and columns that share a scale, as in :func:`moecore.quantize`.
        fp8_activations: as in :func:`moecore.experts`.
    """
    quantize(torch.empty(1, 2, 2, device="meta"), format, block=block)  # Checks the format and the block.
    if fp8_activations and format != "fp8":
        raise ValueError(f"fp8_activations=True needs the format fp8, not {format}")
    banks = {path: each for path, each in model.named_modules() if isinstance(each, ExpertBank)}
    foreign = {path: each for path, each in model.named_modules() if has_experts_interface(each)}
    if not (banks or foreign):
        raise ValueError(f"this {type(model).__name__} holds no experts of moecore.MoE or of transformers' interface")
    places = [(path, bank, name) for path, bank in banks.items() for name in ("w_in", "w_out")]
    places += [(path, module, name) for path, module in foreign.items() for name in matrix_names(module)]
    # All is checked first: a model that was half done would have lost its weights.
    for path, module, name in places:
        _check(f"{path}.{name}".lstrip("."), module, name)
    if foreign:
        prepare_for_packing(model, format)

    done: dict[int, tuple[nn.Module, str]] = {}  # Tied matrices stay tied.
    origins = [id(getattr(module, name)) for _, module, name in places]
    for origin, (_, module, name) in zip(origins, places, strict=True):
        if origin in done:
            packed.hold(module, name, packed.matrix(*done[origin]))
            for suffix in packed.SUFFIXES:
                if (twin := getattr(done[origin][0], done[origin][1] + suffix, None)) is not None:
                    setattr(module, name + suffix, twin)
        else:
            packed.hold(module, name, _quantized(module, name, format, block))
            done[origin] = module, name
        module.fp8_activations = fp8_activations  # type: ignore[assignment]
    return model


def _check(label: str, module: Any, name: str) -> None:
    if name in packed.layouts(module):
        raise ValueError(f"{label} is quantised already, as {packed.matrix(module, name).format}")
    weight, sharding = module._parameters.get(name), getattr(module, "sharding", None)
    if weight is None or not weight.is_floating_point() or weight.element_size() < 2:
        raise TypeError(f"{label} must be a parameter of 16-bit or wider floats, with no parametrization")
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        raise ValueError(f"{label} is offloaded. Quantise the model before you dispatch it")
    if hasattr(weight, "device_mesh"):
        if sharding is None or weight.device_mesh != sharding.layout.mesh or sharding.layout.size("width") > 1:
            raise NotImplementedError(f"{label} is sharded, and not by whole experts. Quantise it before sharding")
        weight = weight.to_local()
    if not weight.is_meta and not all(each.isfinite().all() for each in weight.detach()):
        raise ValueError(f"{label} has weights that are infinite or NaN, which no format can hold")


def _quantized(module: Any, name: str, format: str, block: Block | None) -> QuantizedWeights:
    weight = getattr(module, name).detach()
    local = weight.to_local() if hasattr(weight, "device_mesh") else weight
    weights = quantize(local.mT if getattr(module, "is_transposed", False) else local, format, block=block)
    if local is weight:
        return weights

    def spread(part: Tensor) -> Tensor:
        shape = torch.Size((weight.shape[0], *part.shape[1:]))
        return weight.from_local(part, weight.device_mesh, weight.placements, shape=shape, stride=part.stride())

    return weights.map(spread)
