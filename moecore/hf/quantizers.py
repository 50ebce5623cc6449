"""moecore as a quantiser of transformers, for models whose ``experts_implementation`` is moecore and for no others."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from functools import wraps
from typing import Any

from transformers import modeling_utils
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from moecore import packed
from moecore.expert_bank import has_experts_interface
from moecore.hf.checkpoint import Reader, SourceTensors, state_to_save
from moecore.hf.forward import NAME, matrix_names
from moecore.weights.format import Block

_READ_METHODS = ("fp8", "mxfp4", "compressed-tensors", "modelopt", NAME)
_REFUSED_METHODS = ("gptq", "awq")
_SCALE_SHARE = 1.125  # Scales add at most an eighth to the codes.


class StoredConfig(QuantizationConfigMixin):
    """A checkpoint's ``quantization_config``, kept word for word."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.__dict__.update({"quant_method": "modelopt", **copy.deepcopy(values)})


class _PacksExperts:
    """What both quantisers do: plan memory for packed experts, and save them."""

    expert_bits = 4

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sources = SourceTensors()
        self._conversions: list[Any] = []

    def param_element_size(self, model: Any, param_name: str, param: Any) -> float:
        path, _, name = param_name.rpartition(".")
        module = model.get_submodule(path)
        if has_experts_interface(module) and name in matrix_names(module) and param.element_size() > 1:
            return self.expert_bits / 8 * _SCALE_SHARE
        return super().param_element_size(model, param_name, param)  # type: ignore[misc]

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        if getattr(model, "_weight_conversions", None) != []:
            self._conversions = getattr(model, "_weight_conversions", None)  # type: ignore[assignment]
        model._weight_conversions = self._conversions
        try:
            return state_to_save(model, self.sources), {}
        finally:
            model._weight_conversions = []  # The names are final, and save_pretrained must not convert them again.


class Quantizer(_PacksExperts, HfQuantizer):
    """For the checkpoints that moecore reads by itself, and for ``quantize_experts``."""

    is_trainable = is_compileable = True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(StoredConfig(settings), pre_quantized=True)
        self.sources.blocks = list(_blocks(settings))
        four_bits = any(word in repr(settings).lower() for word in ("fp4", "int4", "nf4", "'num_bits': 4"))
        self.expert_bits = 4 if four_bits else 8

    @property
    def is_qat_trainable(self) -> bool:
        """Trainer may train the rest of a model in which only the experts are quantised."""
        return not self.sources.dense

    def is_serializable(self) -> bool:
        return True


class FourBitQuantizer(_PacksExperts, Bnb4BitHfQuantizer):
    """bitsandbytes has the linear layers, and moecore makes the experts NF4."""

    def matrices(self, model: Any) -> list[str]:
        modules = [(path, module) for path, module in model.named_modules() if has_experts_interface(module)]
        wanted = [
            (path, module) for path, module in modules if should_convert_module(path, self.modules_to_not_convert)
        ]
        return [f"{path}.{name}" for path, module in wanted for name in matrix_names(module)]


def _blocks(settings: Any) -> Iterator[Block]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _blocks(value)
        elif key in ("weight_block_size", "block_structure") and isinstance(value, (list, tuple)):
            yield value[0], value[1]
        elif key == "group_size" and isinstance(value, int) and value > 0:
            yield 1, value


def _uses_moecore(config: Any) -> bool:
    return NAME in (config._experts_implementation, config.get_text_config(decoder=True)._experts_implementation)


def _stored_settings(config: Any) -> dict[str, Any]:
    places = config, config.get_text_config(decoder=True)
    settings: Any = next((each for place in places if (each := getattr(place, "quantization_config", None))), {})
    return settings if isinstance(settings, dict) else settings.to_dict()


def take_over_loading() -> None:
    """Wrap the two functions with which ``from_pretrained`` chooses a quantiser and reads the tensors."""
    if hasattr(modeling_utils.get_hf_quantizer, "_for_moecore"):
        return
    choose, load = modeling_utils.get_hf_quantizer, modeling_utils.convert_and_load_state_dict_in_model

    @wraps(choose)
    def get_hf_quantizer(config: Any, asked: Any, device_map: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        settings = _stored_settings(config)
        method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else None)
        if method == NAME and not _uses_moecore(config):
            if config._experts_implementation is not None:
                raise ValueError(f'moecore quantised these experts, so they need experts_implementation="{NAME}"')
            config._experts_implementation = NAME
        expands = asked.get("dequantize") if isinstance(asked, dict) else getattr(asked, "dequantize", False)
        if not _uses_moecore(config) or (expands and method != NAME):
            return choose(config, asked, device_map, *args, **kwargs)
        if method in _REFUSED_METHODS:
            raise ValueError(
                f"moecore does not read {method.upper()} checkpoints, whose layers need another library. "
                "Load a compressed-tensors version, or the unquantised model and then call moecore.quantize_experts"
            )
        if method in _READ_METHODS:
            for key in "transform_config", "sparsity_config":
                if settings.get(key) and settings[key].get("format") != "dense":
                    raise ValueError(f"moecore cannot run a checkpoint whose quantization_config has a {key}")
            return Quantizer(settings), config, device_map
        quantizer, config, device_map = choose(config, asked, device_map, *args, **kwargs)
        if type(quantizer) is Bnb4BitHfQuantizer:
            quantizer = FourBitQuantizer(quantizer.quantization_config, pre_quantized=quantizer.pre_quantized)
        return quantizer, config, device_map

    @wraps(load)
    def convert_and_load(model: Any, state_dict: dict[str, Any], load_config: Any, **kwargs: Any) -> tuple[Any, Any]:
        quantizer = load_config.hf_quantizer
        ours = quantizer is None or isinstance(quantizer, _PacksExperts)
        if not (ours and _uses_moecore(model.config)) or getattr(model, "_hf_peft_config_loaded", False):
            return load(model=model, state_dict=state_dict, load_config=load_config, **kwargs)
        # ModelOpt's older checkpoints say nothing in config.json.
        packer = quantizer or Quantizer({"quant_method": "modelopt"})
        packer.sources.dtype = load_config.dtype
        to_nf4 = packer.matrices(model) if isinstance(packer, FourBitQuantizer) else []
        reader = Reader(model, state_dict, load_config, packer.sources, to_nf4)
        report, index = load(model=model, state_dict=reader.rest, load_config=load_config, **kwargs)
        report.missing_keys -= reader.load_experts(report.missing_keys)
        if quantizer is None and reader.found_any:
            model.hf_quantizer, model.is_quantized = packer, True
        return report, index

    get_hf_quantizer._for_moecore = True  # type: ignore[attr-defined]
    modeling_utils.get_hf_quantizer = get_hf_quantizer
    modeling_utils.convert_and_load_state_dict_in_model = convert_and_load


def attach_quantizers(model: Any, format: str) -> None:
    """Switch the experts in ``model`` to moecore, and give each outermost transformers model a quantiser."""
    outermost: dict[str, Any] = {}
    for path, module in model.named_modules():
        if isinstance(module, modeling_utils.PreTrainedModel) and not any(path.startswith(each) for each in outermost):
            outermost[path and f"{path}."] = module
    for each in outermost.values():
        if not isinstance(getattr(each, "hf_quantizer", None), (_PacksExperts, type(None))):
            raise ValueError(f'this model has another quantiser; load it with experts_implementation="{NAME}"')
    for module in model.modules():
        if has_experts_interface(module) and not packed.layouts(module):
            module.config._experts_implementation = NAME
    for each in outermost.values():
        each.config._experts_implementation = NAME
        if getattr(each, "hf_quantizer", None) is None:
            each.hf_quantizer = Quantizer({"quant_method": NAME, "format": format})
            each.config.quantization_config = each.hf_quantizer.quantization_config
