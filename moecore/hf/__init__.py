"""moecore as an experts implementation of Hugging Face transformers."""

from __future__ import annotations

from functools import partial

from torch import nn

from moecore.arguments import check_backend
from moecore.functional import Backend
from moecore.hf.blocks import offer_fused_routing
from moecore.hf.forward import NAME, experts_forward
from moecore.hf.loading import refuse_unreachable_models
from moecore.hf.sharded import loading_sharded

__all__ = ["loading_sharded", "register"]

_OLDEST_TRANSFORMERS = "5.17"


def register(*, backend: Backend = "auto", fp8_activations: bool = False) -> None:
    """Make ``experts_implementation="moecore"`` valid in transformers. Call it before the model is built.

    Args:
        backend: as in :func:`moecore.experts`. The latest call holds for every model in the process.
        fp8_activations: as in :func:`moecore.experts`, for every model whose experts are FP8.
    """
    check_backend(backend)
    _require_transformers()
    from transformers import PreTrainedModel
    from transformers.integrations.moe import ExpertsInterface

    from moecore.hf.quantizers import take_over_loading

    ExpertsInterface.register(NAME, partial(experts_forward, backend=backend, fp8_activations=fp8_activations))
    take_over_loading()
    refuse_unreachable_models(PreTrainedModel)


def prepare_for_packing(model: nn.Module, format: str) -> None:
    """Make the transformers models in ``model`` run on moecore, and able to save experts that are packed next."""
    _require_transformers()
    from transformers.integrations.moe import ExpertsInterface

    from moecore.hf.quantizers import attach_quantizers

    if NAME not in ExpertsInterface():
        register()
    attach_quantizers(model, format)
    offer_fused_routing(model, NAME)


def _require_transformers() -> None:
    from packaging.version import Version

    cure = f"python -m pip install 'transformers>={_OLDEST_TRANSFORMERS}'"
    try:
        import transformers
    except ModuleNotFoundError as error:
        if error.name != "transformers":
            raise
        raise ImportError(f"moecore.hf needs transformers. Install it with: {cure}") from error
    if Version(transformers.__version__).release < Version(_OLDEST_TRANSFORMERS).release:
        raise ImportError(
            f"moecore.hf needs transformers {_OLDEST_TRANSFORMERS} or newer, but {transformers.__file__} is "
            f"transformers {transformers.__version__}. Upgrade it with: {cure}"
        )
