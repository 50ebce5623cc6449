"""Small transformers models with random weights."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

COMMON = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MODELS = {
    "mixtral": {"num_local_experts": 8},
    "olmoe": {"num_experts": 8},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 40, "norm_topk_prob": True},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 40,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "q_lora_rank": 32,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16},
    "granitemoe": {"num_local_experts": 8},
}
WIDE_MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 12, "moe_intermediate_size": 192},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32, "intermediate_size": 128},
    "granitemoe": {"num_local_experts": 4, "tie_word_embeddings": True},
    "deepseek_v4": {
        **{"n_routed_experts": 4, "moe_intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 32},
        **{"q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32, "qk_rope_head_dim": 8},
        **{"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]},
    },
}


def tiny_config(name, layers=2):
    return transformers.AutoConfig.for_model(name, num_hidden_layers=layers, **COMMON, **MODELS.get(name, {}))


def tiny_model(name, implementation, layers=2, dtype=torch.float32):
    return _randomized(tiny_config(name, layers), implementation, 0.125, attn_implementation="eager", dtype=dtype)


def wide_model(name, implementation="eager"):
    """One layer that is wide enough for the blocks of every quantised format."""
    sizes = COMMON | {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 192} | WIDE_MODELS[name]
    return _randomized(transformers.AutoConfig.for_model(name, **sizes), implementation, 0.1).eval()


def _randomized(config, implementation, deviation, **options):
    """Its experts and biases are large enough to decide the logits, which they are not when freshly initialised."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation, **options)
    for key, parameter in model.named_parameters():
        if "norm" not in key:
            torch.nn.init.normal_(parameter, std=deviation)
    return model


def tokens(device="cpu", length=40):
    return torch.randint(2, 96, (3, length), generator=torch.Generator().manual_seed(1)).to(device)
