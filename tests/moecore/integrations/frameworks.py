"""Each framework's own experts, and the same on moecore, with inputs for both. benchmarks/frameworks.py times them."""

import copy
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


def routing(tokens, hidden, num_experts, top_k, like):
    weights, ids = torch.randn(tokens, num_experts, device=like["device"]).softmax(1).topk(top_k)
    counts = ids.flatten().bincount(minlength=num_experts)
    return torch.randn(tokens, hidden, **like).requires_grad_(), weights.requires_grad_(), ids, counts


def sorted_rows(tokens, hidden, num_experts, top_k, like):
    _, weights, _, counts = routing(tokens, hidden, num_experts, top_k, like)
    rows = torch.randn(tokens * top_k, hidden, **like)
    return rows.requires_grad_(), counts, weights.detach().flatten().requires_grad_()


def drawn(module, like):
    for parameter in module.to(**like).parameters():
        nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    return module


def torchtitan(tokens, hidden, width, num_experts, top_k, like, postprocess=False):
    from torchtitan.models.common.linear.linear import GroupedLinear
    from torchtitan.models.common.moe.moe import RoutedExperts
    from torchtitan.models.common.moe.token_dispatcher import LocalTokenDispatcher

    from moecore.integrations.torchtitan import routed_experts

    config = RoutedExperts.Config(
        w13=GroupedLinear.Config(group_size=num_experts, in_features=hidden, out_features=width, num_linears=2),
        w2=GroupedLinear.Config(group_size=num_experts, in_features=width, out_features=hidden),
        token_dispatcher=LocalTokenDispatcher.Config(num_experts=num_experts, top_k=top_k),
    )
    theirs, ours = drawn(config.build(), like), routed_experts(config).build().to(**like)
    ours.load_state_dict(theirs.state_dict())
    if postprocess:  # It makes the adapter take the dispatcher's sorted rows, as expert parallelism does.
        theirs.output_postprocess = ours.output_postprocess = nn.Identity()
    return theirs, ours, routing(tokens, hidden, num_experts, top_k, like), {}


def megatron(tokens, hidden, width, num_experts, top_k, like, **options):
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer.mlp import MLPSubmodules
    from megatron.core.transformer.moe.experts import SequentialMLP
    from megatron.core.transformer.transformer_config import TransformerConfig

    from moecore.integrations.megatron import use_moecore

    config = TransformerConfig(
        **{"num_layers": 1, "num_attention_heads": 1, "hidden_size": hidden, "ffn_hidden_size": width},
        **{"num_moe_experts": num_experts, "moe_router_topk": top_k, "use_cpu_initialization": True},
        **{"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False} | options,
        perform_initialization=False,
    )
    groups = SimpleNamespace(**dict.fromkeys(("ep", "tp", "expt_tp", "expt_dp"), dist.group.WORLD))
    linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
    theirs, ours = (drawn(SequentialMLP(num_experts, config, linears, pg_collection=groups), like) for _ in range(2))
    use_moecore(ours).load_state_dict(theirs.state_dict())
    return theirs, ours, sorted_rows(tokens, hidden, num_experts, top_k, like), {}


def autoep(tokens, hidden, width, num_experts, top_k, like, activation="swiglu", weighted=False):
    from deepspeed.moe.ep_experts import GroupedExperts

    from moecore.integrations.deepspeed import use_moecore

    options = {"use_grouped_mm": like["device"] == "cuda", "activation": activation, "activation_limit": 1.0}
    theirs = drawn(GroupedExperts(hidden, width, num_experts, **options), like)
    rows, counts, weights = sorted_rows(tokens, hidden, num_experts, top_k, like)
    return theirs, use_moecore(copy.deepcopy(theirs)), (rows, counts), {"row_weights": weights} if weighted else {}


def deepspeed(tokens, hidden, width, num_experts, top_k, like):
    from deepspeed.moe.experts import Experts

    from moecore.integrations.deepspeed import use_moecore

    expert = nn.Sequential(nn.Linear(hidden, width), nn.GELU(), nn.Linear(width, hidden))
    theirs = drawn(Experts(expert, num_experts), like)
    batch = torch.randn(2, num_experts, tokens * top_k // num_experts // 2, hidden, **like)
    return theirs, use_moecore(copy.deepcopy(theirs)), (batch.requires_grad_(),), {}


def output(module, arguments, keywords):
    y = module(*arguments, **keywords)
    return y[0] if isinstance(y, tuple) else y
