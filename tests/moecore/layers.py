"""What the layer's tests share."""

import contextlib
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from moecore.compat import fastmoe, tutel

# For 8 experts, top 2.
OPTIONS = {
    "default": {},
    "deepseek": {
        "score": "sigmoid",
        "groups": 4,
        "top_groups": 2,
        "scale": 2.5,
        "bias_update_rate": 1e-3,
        "shared_experts": 1,
        "balance_loss": 1e-4,
        "sequence_balance_loss": 1e-3,
        "track_load": True,
    },
    "by-position": {"capacity_factor": 0.75, "eval_capacity_factor": 0.9, "z_loss": 1e-3, "router_bias": True},
    "by-score": {"capacity_factor": 0.75, "drop": "score", "scorer": "cosine", "balance_loss": 0.01},
    "noisy": {"noise": "learned", "load_loss": 0.1, "importance_loss": 0.1, "jitter": 0.01, "random_second": True},
    "expert-choice": {"select": "expert_choice", "z_loss": 1e-3},
    "callable": {"activation": F.mish, "bias": True, "renormalize": False, "score": "sqrtsoftplus"},
}
RECORDINGS = sorted((Path(__file__).parent / "compat/recorded").glob("*.pt"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def with_gradients(y, *leaves):
    return [y.detach(), *torch.autograd.grad(y.float().square().sum(), leaves, materialize_grads=True)]


def recorded_layer(path):
    """A recording from Tutel or FastMoE, and our layer with its arguments and checkpoint."""
    recording = torch.load(path, weights_only=True, map_location="cpu")
    arguments = recording["kwargs"]
    if "gate" in recording:
        gate, activation = getattr(fastmoe.gates, recording["gate"]), getattr(torch.nn, recording["activation"])()
        layer = fastmoe.FMoETransformerMLP(**arguments, gate=gate, activation=activation)
    else:
        experts = arguments["experts"] | {"activation_fn": getattr(F, recording["activation"])}
        layer = tutel.moe_layer(**arguments | {"experts": experts})
    layer.load_state_dict(recording["state_dict"])
    return recording, layer.eval()


@contextlib.contextmanager
def counting_kernel_passes():
    """A mock whose ``call_count`` is the number of calls into the native library."""
    from moecore.backends.cuda.call import Call

    with mock.patch.object(Call, "run", autospec=True, side_effect=Call.run) as run:
        yield run
