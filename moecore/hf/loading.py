"""transformers accepts a registered name for any model, even one that will never call it. This makes that an error."""

from __future__ import annotations

from functools import wraps
from typing import Any

from moecore import packed
from moecore.expert_bank import has_experts_interface
from moecore.hf.blocks import offer_fused_routing
from moecore.hf.forward import FLOAT_TYPES, NAME


def refuse_unreachable_models(base: Any) -> None:
    """Wrap the three methods of ``PreTrainedModel`` that take ``experts_implementation``, and the one that saves.

    The check needs the finished model: a quantiser replaces modules late, and a vision tower rightly has no experts.
    """
    if getattr(base, "_checks_for_moecore", False):
        return
    base._checks_for_moecore = True
    load, build, switch = base.from_pretrained.__func__, base._from_config.__func__, base.set_experts_implementation

    @wraps(load)
    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        loaded = load(cls, *args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if _names_moecore(model.get_experts_implementation()):  # The Auto classes move the keyword into the config.
            _check_reachable(model)
        return loaded

    @wraps(build)
    def from_config(cls: type, *args: Any, **kwargs: Any) -> Any:
        model = build(cls, *args, **kwargs)
        if _names_moecore(kwargs.get("experts_implementation")):  # A model's parts are built without the keyword.
            _check_reachable(model)
        return model

    @wraps(switch)
    def set_experts_implementation(model: Any, experts_implementation: Any, *args: Any, **kwargs: Any) -> None:
        if not _names_moecore(experts_implementation):
            if any(packed.layouts(module) for module in model.modules()):
                raise ValueError(f'moecore has packed these experts, so they need experts_implementation="{NAME}"')
            if _is_sharded(model):
                raise ValueError(f'these experts are sharded, so they need experts_implementation="{NAME}"')
            return switch(model, experts_implementation, *args, **kwargs)
        previous = model.get_experts_implementation()
        switch(model, experts_implementation, *args, **kwargs)
        try:
            _check_reachable(model)
        except ValueError:
            switch(model, previous)
            raise

    @wraps(save := base.save_pretrained)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is None and _is_sharded(model):
            raise ValueError(
                "after moecore.parallel.shard_experts each rank holds only its own experts. Call get_model_state_dict("
                "model, options=StateDictOptions(full_state_dict=True, cpu_offload=True)) on every rank, and pass "
                "the result as state_dict="
            )
        return save(model, *args, **kwargs)

    base.save_pretrained = save_pretrained
    base.from_pretrained = classmethod(from_pretrained)
    base._from_config = classmethod(from_config)
    base.set_experts_implementation = set_experts_implementation


def _is_sharded(model: Any) -> bool:
    return any(has_experts_interface(module) and "sharding" in vars(module) for module in model.modules())


def _names_moecore(choice: object) -> bool:
    return NAME in choice.values() if isinstance(choice, dict) else choice == NAME


def _check_reachable(model: Any) -> None:
    reason = _why_unreachable(model)
    if reason is not None:
        raise ValueError(f'{type(model).__name__} cannot use experts_implementation="{NAME}": {reason}')
    offer_fused_routing(model, NAME)


def _why_unreachable(model: Any) -> str | None:
    offered = {name: module for name, module in model.named_modules() if has_experts_interface(module)}
    chosen = {name: module for name, module in offered.items() if module.config._experts_implementation == NAME}
    blocks = (model.get_submodule(name.rpartition(".")[0]) for name in chosen)
    if getattr(model, "use_kernels", False) and any(hasattr(block, "kernel_layer_name") for block in blocks):
        return "a kernel from the Hub may replace its whole MoE block. Pass use_kernels=False."
    if chosen and all(packed.layouts(each) or _is_plain(each) for each in chosen.values()):
        return None
    if chosen or (getattr(model, "is_quantized", False) and not offered and not _reads_it_itself(model)):
        return (
            "another library has quantised its experts. Give the keyword to from_pretrained with a quantised "
            "checkpoint, or load the model unquantised and call moecore.quantize_experts."
        )
    if offered:
        return (
            "transformers did not pass the choice on to its experts, which happens to a class defined outside it. "
            "Give the keyword to from_pretrained or from_config instead."
        )
    return "none of its modules has transformers' experts interface (@use_experts_implementation)."


def _is_plain(experts: Any) -> bool:
    return getattr(experts.down_proj, "dtype", None) in FLOAT_TYPES


def _reads_it_itself(model: Any) -> bool:
    return type(getattr(model, "hf_quantizer", None)).__module__.startswith("moecore.")
