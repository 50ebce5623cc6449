import copy
from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import moecore
from moecore import parallel
from tests.moecore.parallel.cases import mesh_of, shard, size_of, whole

pytestmark = pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
MODELS = {"olmoe": {"num_experts": 5}, "gpt_oss": {"num_local_experts": 4, "head_dim": 8}}


def build(kind, implementation="moecore"):
    from transformers import AutoConfig, AutoModelForCausalLM

    moecore.hf.register()
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = AutoConfig.for_model(kind, num_hidden_layers=2, num_experts_per_tok=2, **SIZES, **tokens, **MODELS[kind])
    model = AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def texts():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(32, (1, length), generator=generator) for length in (9, 1, 14, 3)[: dist.get_world_size()]]


def assert_close(found, expected):
    torch.testing.assert_close(whole(found), expected, rtol=1e-4, atol=1e-4)


def trains_and_counts(kind, mesh):
    plain = build(kind)
    model = parallel.ddp(shard(copy.deepcopy(plain), mesh))
    with pytest.raises(ValueError, match=r"expert_load\(model, reset=True\) once"):
        moecore.expert_load(plain)
    moecore.expert_load(plain, reset=True)
    expected, logits = [plain(text).logits for text in texts()], model(texts()[dist.get_rank()]).logits
    assert_close(logits, expected[dist.get_rank()])
    (torch.cat(expected, dim=1).sin().sum() / len(expected)).backward()
    logits.sin().sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)
    loads = [
        {name: load.tokens.tolist() for name, load in moecore.expert_load(m).items()} for m in (model.module, plain)
    ]
    assert loads[0] == loads[1] and sum(loads[0]["model.layers.1.mlp.experts"]) == 2 * sum(map(torch.numel, texts()))

    with pytest.raises(ValueError, match='experts_implementation="moecore"'):
        shard(build(kind, "eager"), mesh)
    with pytest.raises(NotImplementedError, match="sharded whole"):
        shard(plain, f"width={dist.get_world_size()}")
    with pytest.raises(ValueError, match="are sharded"):
        model.module.set_experts_implementation("eager")


@pytest.mark.parametrize("kind", MODELS)
def test_a_transformers_model_trains_and_counts_as_in_one_process(on_ranks, kind, mesh="expert=2"):
    on_ranks(size_of(mesh), trains_and_counts, kind, mesh)


def loads_and_saves(kind, folder):
    from transformers import AutoModelForCausalLM, core_model_loading

    plain, text = build(kind), texts()[dist.get_rank()]
    plain.save_pretrained(folder / "whole")
    dist.barrier()
    sizes, put = [], core_model_loading.set_param_for_module

    def noting(model, name, value, *rest, **options):
        sizes.extend([len(value)] * ("experts" in name))
        return put(model, name, value, *rest, **options)

    with pytest.MonkeyPatch.context() as patch, moecore.hf.loading_sharded(mesh_of("expert=2")):
        patch.setattr(core_model_loading, "set_param_for_module", noting)
        model = AutoModelForCausalLM.from_pretrained(folder / "whole", experts_implementation="moecore")
    assert_close(model(text).logits, plain(text).logits)

    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    model.save_pretrained(folder / "exported", state_dict=state)
    with pytest.raises(ValueError, match="full_state_dict=True"):
        model.save_pretrained(folder / "parts")
    dist.barrier()
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(folder / "exported").state_dict(), plain.state_dict()
    )
    return set(sizes)


@pytest.mark.parametrize(("kind", "held"), [("olmoe", [{3}, {2}]), ("gpt_oss", [{2}, {2}])])
def test_each_rank_loads_only_its_own_experts_and_the_model_exports_whole(on_ranks, kind, held, tmp_path):
    if kind == "gpt_oss" and torch.__version__ < "2.8" and version("transformers").startswith("5.17."):
        pytest.skip("this transformers cannot slice a stack on this torch")
    assert on_ranks(2, loads_and_saves, kind, tmp_path) == held


def loads_quantised(folder):
    from transformers import AutoModelForCausalLM

    plain, text = moecore.quantize_experts(build("olmoe"), "fp8"), texts()[dist.get_rank()]
    plain.save_pretrained(folder)
    dist.barrier()
    with moecore.hf.loading_sharded(mesh_of("expert=2")):
        model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="moecore")
    assert_close(model(text).logits, plain(text).logits)
    return len(model.model.layers[0].mlp.experts.down_proj.to_local())


def test_a_quantised_checkpoint_is_sharded_too(on_ranks, tmp_path):
    assert on_ranks(2, loads_quantised, tmp_path) == [3, 2]
