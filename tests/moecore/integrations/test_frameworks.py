"""The adapters against each framework's own experts. Each case is skipped where its framework is not installed."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from moecore import reference
from tests.moecore.integrations import frameworks
from tests.moecore.layers import seed, with_gradients  # noqa: F401

CASES = [
    ("torchtitan", "torchtitan", {}),
    ("torchtitan", "torchtitan", {"postprocess": True}),
    ("megatron.core", "megatron", {}),
    ("megatron.core", "megatron", {"gated_linear_unit": False, "activation_func": F.gelu, "add_bias_linear": True}),
    ("megatron.core", "megatron", {"activation_func": F.elu, "glu_linear_offset": 1.0}),
    ("deepspeed", "autoep", {}),
    ("deepspeed", "autoep", {"activation": "swiglu_oai", "weighted": True}),
    ("deepspeed", "autoep", {"activation": "geglu_tanh"}),
    ("deepspeed", "deepspeed", {}),
]


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("package", "kind", "options"), CASES)
def test_outputs_and_gradients_are_the_frameworks_own(one_rank, device, package, kind, options):
    pytest.importorskip(package)
    half = device == "cuda" or package == "torchtitan"  # torchtitan always computes in bfloat16.
    like = {"device": device, "dtype": torch.bfloat16 if half else torch.float32}
    theirs, ours, arguments, keywords = getattr(frameworks, kind)(96, 64, 32, 6, 2, like, **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    results = []
    for module in ours, theirs:
        with torch.set_grad_enabled("add_bias_linear" not in options):  # Megatron's own cannot differentiate its bias.
            y = frameworks.output(module, arguments, keywords)
        leaves = [each for each in (*arguments, *keywords.values(), *module.parameters()) if each.requires_grad]
        results.append(with_gradients(y, *leaves) if y.requires_grad else [y])
    for found, expected in zip(*results, strict=True):
        assert reference.relative_errors(found, expected)[0] < (0.05 if half else 1e-5)
