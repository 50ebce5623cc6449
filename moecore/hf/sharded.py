"""``from_pretrained`` for experts that are spread over ranks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def loading_sharded(mesh: Any, **options: Any) -> Iterator[None]:
    """A context in which ``from_pretrained`` also does ``shard_experts(model, mesh, **options)``.

    The experts are sharded while the model has no memory, so each rank reads only its own from the checkpoint.
    Quantised experts are packed as they load, and so are read whole and sharded afterwards.
    With torch 2.6 or 2.7, experts that are stored stacked, like gpt-oss's, need a later transformers than 5.17.
    """
    from transformers import PreTrainedModel

    from moecore.parallel import shard_experts

    original, models = vars(PreTrainedModel)["_load_pretrained_model"], []

    def load(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
        models.append(model)
        if load_config.hf_quantizer is None:
            shard_experts(model, mesh, **options)
        return original.__func__(model, state_dict, checkpoint_files, load_config, *args, **kwargs)

    PreTrainedModel._load_pretrained_model = staticmethod(load)
    try:
        yield
    finally:
        PreTrainedModel._load_pretrained_model = original
    if not models:
        raise RuntimeError("no checkpoint was loaded here. Pass any other model to moecore.parallel.shard_experts")
    for model in models:
        if not any("sharding" in vars(module) for module in model.modules()):
            shard_experts(model, mesh, **options)
