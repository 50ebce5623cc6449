"""Single experts modules: every class that transformers has, and what users do to them."""

import functools
import importlib
import re
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import moecore
from moecore.backends.cuda.call import Call
from moecore.hf import gates

transformers = pytest.importorskip("transformers")
interface = pytest.importorskip("transformers.integrations.moe")

EXPERTS, HIDDEN, WIDTH, TOKENS, TOP_K = 6, 32, 24, 50, 3
SETTINGS = {
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], EXPERTS),
    **dict.fromkeys(["hidden_size", "moe_hidden_size"], HIDDEN),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size"], WIDTH),
    **dict.fromkeys(["hidden_act", "hidden_activation", "mlp_hidden_act"], "silu"),
    **dict.fromkeys(["rms_norm_eps", "post_norm_eps"], 1e-5),
    **dict.fromkeys(["swiglu_limit", "mlp_gate_softcap", "mlp_up_softcap"], 1.5),
    "swiglu_limits": [1.5],
    "swiglu_alpha": 1.702,
    "limit_after_act": True,
    "moe_latent_size": None,
}
# Of the models with a gate of their own, those that the kernels fuse.
FUSED_GATES = {"deepseek_v4", "glm5_next", "gpt_oss", "hy_v4", "minimax_m3_vl", "openai_privacy_filter"}
ON_A_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@functools.cache
def classes_in(model):
    path = Path(transformers.__file__).parent / "models" / model / f"modeling_{model}.py"
    source = path.read_text(encoding="utf-8") if path.exists() else ""
    return re.findall(r"^@use_experts_implementation.*?^class (\w+)", source, re.MULTILINE | re.DOTALL)


EVERY_CLASS = [
    (folder.name, name)
    for folder in sorted((Path(transformers.__file__).parent / "models").glob("*/"))
    for name in classes_in(folder.name)
]


@pytest.fixture(autouse=True)
def _registered():
    moecore.hf.register()
    torch.manual_seed(0)


def build(model="mixtral", name=None, **settings):
    if not classes_in(model):
        pytest.skip(f"transformers {transformers.__version__} has no {model}")
    source = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    cls = getattr(source, name or classes_in(model)[0])
    config = types.SimpleNamespace(**SETTINGS | settings)
    takes_layer = "layer_idx" in cls.__init__.__wrapped__.__code__.co_varnames
    return randomised(cls(config, 0) if takes_layer else cls(config))


def randomised(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.25)
    return module


def inputs(device="cpu", dtype=torch.float32):
    weights, ids = torch.rand(TOKENS, EXPERTS).topk(TOP_K)
    return torch.randn(TOKENS, HIDDEN).to(device, dtype), ids.to(device), weights.to(device)


def results(module, implementation, x, ids, weights):
    """The output, then the gradients of x, the routing weights and each parameter."""
    module.config._experts_implementation = implementation
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    y = module(x, ids, weights)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [y, *torch.autograd.grad(y, [x, weights, *module.parameters()], dy)]


def assert_near(actual, expected, tolerance=1e-5):
    for index, (one, other) in enumerate(zip(actual, expected, strict=True)):
        assert (one.dtype, one.shape) == (other.dtype, other.shape), index
        assert (one.float() - other.float()).norm() <= tolerance * other.float().norm(), index


def assert_matches(module, reference="eager"):
    arguments = inputs()
    assert_near(results(module, "moecore", *arguments), results(module, reference, *arguments))


def is_fused(module):
    return isinstance(gates.activation_of(module)[0], moecore.Activation)


def test_the_search_finds_the_classes():
    assert len(EVERY_CLASS) >= 54


@pytest.mark.parametrize(("model", "name"), EVERY_CLASS)
def test_every_class_matches_eager(model, name):
    try:
        module = build(model, name)
    except AttributeError as error:
        pytest.skip(f"{name} needs a setting that SETTINGS lacks: {error}")
    assert_matches(module)
    if model in FUSED_GATES or type(module)._apply_gate is interface._default_apply_gate:
        assert is_fused(module)


@pytest.mark.parametrize("model", ["mixtral", "nemotron_h", "deepseek_v4"])
def test_every_activation_matches_eager(model):
    module = build(model)
    for name in transformers.activations.ACT2FN:
        module.act_fn = transformers.activations.ACT2FN[name].float()
        assert_matches(module)
        assert is_fused(module) == (name in {"silu", "swish", "gelu", "relu", "relu2"}), name


@pytest.mark.parametrize("device", ["cpu", ON_A_GPU])
@pytest.mark.parametrize(
    ("model", "activation", "passes"),
    [("mixtral", "gelu_pytorch_tanh", 4), ("nemotron_h", "relu2", 2), ("gpt_oss", None, 2), ("deepseek_v4", "silu", 2)],
)
def test_layouts_in_bfloat16(model, activation, passes, device, monkeypatch):
    calls, run = [], Call.run
    monkeypatch.setattr(Call, "run", lambda *args, **kwargs: (calls.append(None), run(*args, **kwargs))[1])
    module = build(model, hidden_act=activation, mlp_hidden_act=activation).to(device, torch.bfloat16)
    arguments = inputs(device, torch.bfloat16)
    actual, expected = (results(module, each, *arguments) for each in ("moecore", "eager"))
    assert len(calls) == (passes if device == "cuda" else 0)
    assert_near(actual[:1], expected[:1], 0.02)
    # Rounding puts a few values on the other side of a clamp, where the gradient jumps.
    assert_near(actual, expected, 0.15 if hasattr(module, "limit") else 0.02)


@pytest.mark.parametrize("model", ["mixtral", "gpt_oss", "nemotron_h", "step3p7", "ergo", "muse_spark"])
def test_sentinel_slots_give_nothing(model):
    module = build(model, rms_norm_eps=0.0, post_norm_eps=0.0)
    x, ids, weights = inputs()
    empty = torch.rand(ids.shape) < 0.4
    empty[0] = True
    actual = results(module, "moecore", x, ids.masked_fill(empty, EXPERTS), weights.masked_fill(empty, torch.nan))
    expected = results(module, "eager", x, ids, weights.masked_fill(empty, 0))
    expected[2] = expected[2].masked_fill(empty, 0)
    assert_near(actual, expected)


@pytest.mark.parametrize("model", ["mixtral", "gpt_oss", "step3p7", "ergo"])
def test_no_tokens_give_zero_gradients(model):
    y, _, _, *gradients = results(build(model), "moecore", *(each[:0] for each in inputs()))
    assert y.shape == (0, HIDDEN) and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("device", ["cpu", ON_A_GPU])
def test_a_post_expert_norm_comes_before_the_weights(device):
    module = build("gpt_oss").to(device, torch.bfloat16)
    x, ids, weights = inputs(device, torch.bfloat16)
    scales = torch.arange(1, EXPERTS + 1, device=device)

    def norm(rows, expert_ids):
        return F.rms_norm(rows.float(), [HIDDEN]) * scales[expert_ids, None]

    module.config._experts_implementation = "eager"
    slots = [norm(module(x, ids[:, [k]], torch.ones_like(weights[:, :1])), ids[:, k]) for k in range(TOP_K)]
    expected = (torch.stack(slots, 1) * weights[..., None]).sum(1).bfloat16()
    module.has_post_expert_norm, module._apply_post_expert_norm = True, norm
    assert_near(results(module, "moecore", x, ids, weights)[:1], [expected], 0.02)


def doubled(function):
    @functools.wraps(function)
    def replacement(*args):
        return 2 * function(*args)

    return replacement


def with_subclass(module, method):
    module.__class__ = type(type(module).__name__, (type(module),), {method: doubled(getattr(type(module), method))})


GATE_CHANGES = {
    "on the instance": lambda module, patch: patch.setattr(module, "_apply_gate", doubled(module._apply_gate)),
    "on the class": lambda module, patch: patch.setattr(type(module), "_apply_gate", doubled(type(module)._apply_gate)),
    "in a subclass": lambda module, patch: with_subclass(module, "_apply_gate"),
    "limit": lambda module, patch: patch.setattr(module, "limit", 0.5),
    "zero limit": lambda module, patch: patch.setattr(module, "limit", 0),
    "alpha": lambda module, patch: patch.setattr(module, "alpha", 0.3),
    "learned alpha": lambda module, patch: setattr(module, "alpha", nn.Parameter(torch.tensor(0.7))),
}
ACT_FN_CHANGES = {
    "replaced": lambda module, patch: setattr(module, "act_fn", nn.ReLU()),
    "approximate": lambda module, patch: setattr(module, "act_fn", nn.GELU("tanh")),
    "a function": lambda module, patch: vars(module).update(act_fn=torch.tanh),
    "inner function": lambda module, patch: setattr(module.act_fn, "act", torch.tanh),
    "on the instance": lambda module, patch: setattr(module.act_fn, "forward", torch.tanh),
    "on the class": lambda module, patch: patch.setattr(
        type(module.act_fn), "forward", doubled(type(module.act_fn).forward)
    ),
    "borrowed": lambda module, patch: patch.setattr(
        type(module.act_fn), "forward", transformers.activations.SiLUActivation.forward
    ),
    "in a subclass": lambda module, patch: with_subclass(module.act_fn, "__call__"),
    "hook": lambda module, patch: module.act_fn.register_forward_hook(lambda _, args, output: output + 1),
    "pre-hook": lambda module, patch: module.act_fn.register_forward_pre_hook(lambda _, args: -args[0]),
    "backward hook": lambda module, patch: module.act_fn.register_full_backward_hook(lambda _, dx, dy: (-dx[0],)),
}


@pytest.mark.parametrize(
    ("model", "change"),
    [pytest.param("gpt_oss", change, id=f"gate: {name}") for name, change in GATE_CHANGES.items()]
    + [pytest.param("mixtral", change, id=f"act_fn: {name}") for name, change in ACT_FN_CHANGES.items()],
)
def test_a_change_after_the_first_call_is_honoured(model, change, monkeypatch):
    module, arguments = build(model, hidden_act="gelu"), inputs()
    before = results(module, "moecore", *arguments)
    assert is_fused(module)
    change(module, monkeypatch)
    after = results(module, "moecore", *arguments)
    assert not torch.equal(before[1], after[1])
    assert_near(after, results(module, "eager", *arguments))


def test_a_gate_that_the_eager_loop_ignores_is_followed_as_grouped_mm_does():
    module = build()
    module._apply_gate = doubled(module._apply_gate)
    assert_matches(module, "grouped_mm")


@pytest.mark.parametrize(
    ("formula", "form"),
    [
        ("self.act_fn(gate) * up", "default"),
        ("self.act_fn(up) * gate", None),
        ("self.act_fn(gate.clamp(max=500)) * up", None),
        ("self.act_fn(gate) * up.detach()", None),
        ("self.act_fn(gate) * up * getattr(self, 'scale', 1)", None),
        ("self.act_fn(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)", None),
    ],
)
def test_a_gate_of_a_later_release_is_judged_by_what_it_does(formula, form):
    namespace = {"__name__": "transformers.models.later.modeling_later"}
    exec(f"def _apply_gate(self, z):\n gate, up = z.chunk(2, -1)\n return {formula}", namespace)
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert gates._formula_of(namespace["_apply_gate"]) == form


@pytest.mark.parametrize("model", ["mixtral", "gpt_oss", "nemotron_h"])
def test_the_weights_are_not_copied(model, monkeypatch):
    module, seen = build(model), []
    monkeypatch.setattr("moecore.hf.forward.experts", lambda *args, **kwargs: seen.extend(args[3:7]) or args[0])
    module.config._experts_implementation = "moecore"
    module(*inputs())
    assert {each.data_ptr() for each in seen if each is not None} == {each.data_ptr() for each in module.parameters()}


def test_a_parametrization_such_as_lora_trains():
    module = build()
    nn.utils.parametrize.register_parametrization(module, "down_proj", nn.Linear(WIDTH, WIDTH))
    assert_matches(module)


def test_float32_activations_with_bfloat16_weights():
    module, arguments = build().bfloat16(), inputs()
    assert_near(results(module, "moecore", *arguments), results(module, "grouped_mm", *arguments), 0.02)


def test_what_cannot_be_honoured_raises():
    module = build()
    module.is_concatenated = False
    with pytest.raises(ValueError, match="interleaved"):
        results(module, "moecore", *inputs())
    with pytest.raises(TypeError, match=r"MixtralExperts holds a Parameter of torch\.float8_e4m3fn"):
        results(build().to(torch.float8_e4m3fn), "moecore", *inputs())


def test_compiles_to_one_graph_and_follows_later_changes():
    layers = nn.ModuleList([build("mixtral"), build("gpt_oss"), build("nemotron_h"), build("step3p7")])
    for layer in layers:
        layer.config._experts_implementation = "moecore"

    def run(x, ids, weights):
        return [layer(x, ids, weights) for layer in layers]

    compiled, arguments = torch.compile(run, fullgraph=True, dynamic=True, backend="eager"), inputs()
    assert_near(compiled(*arguments), run(*arguments))
    layers[0].act_fn, layers[1].limit = nn.Tanh(), 0.5
    assert_near(compiled(*arguments), run(*arguments))
    layers[1]._apply_gate = lambda z: z[:, ::2]
    assert_near(compiled(*arguments), run(*arguments))
    layers[2].act_fn.forward = torch.sin
    assert_near(compiled(*arguments), run(*arguments))
