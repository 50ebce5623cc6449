"""Tutel's ``moe_layer``: its arguments and its rules for capacity and losses, from moecore's routing steps."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moecore.compat.collectives import group_size
from moecore.compat.common import Layer, check_shapes
from moecore.compat.tutel import net, routing
from moecore.compat.tutel.experts import EXPERTS, BuiltInExperts
from moecore.compat.tutel.gates import GATES
from moecore.initialization import SelfInitializing
from moecore.precision import autocast_dtype, autocast_to, parameter_dtype, without_autocast
from moecore.routing import limit, score

# Tutel lets these change the layer's results. Ignoring one would change them silently.
_VARIABLES = {
    "CAP_FACTOR": (1.0, "put 'capacity_factor' in gate_type"),
    "BATCH_PRIO": (0.0, "pass batch_prioritized_routing=True"),
    "SKIP_MOE": (0.0, "replace the layer with nn.Identity()"),
    "SKIP_EXPERT": (0.0, "give custom experts that return their input"),
}
_REMOVED_EXPERT_KEYS = {
    "fused_custom_fn": "custom experts, {'type': 'custom', 'module': ...}",
    "implicit_dropout_p": "nn.Dropout in activation_fn and after the layer",
}
_ADVICE = (
    "Check model_dim, hidden_size_per_expert and num_experts_per_device. "
    "One rank's file of a run with several holds only that rank's experts; "
    "`python -m moecore.checkpoint` merges and splits such files."
)


class MOELayer(Layer, SelfInitializing):
    """Takes the arguments of ``tutel.moe.moe_layer``, and loads and saves its state dicts. See docs/migrating.md."""

    def __init__(
        self,
        gate_type: str | Mapping[str, Any] | Sequence[Mapping[str, Any]],
        model_dim: int,
        experts: Mapping[str, Any] | None = None,
        scan_expert_func: Callable[[str, nn.Parameter], object] | None = None,
        result_func: Callable[[Tensor], Any] | None = None,
        group: Any = None,
        seeds: Sequence[int | None] | None = None,
        a2a_ffn_overlap_degree: int = 1,
        is_postscore: bool = True,
        batch_prioritized_routing: bool = False,
        normalize_gate: bool = True,
        is_gshard_loss: bool = True,
        parallel_type: str = "adaptive:1",
        use_2dh: bool = False,
        *,
        pad_samples: object = None,
    ) -> None:
        super().__init__()
        _refuse_variables()
        if experts is None:
            raise ValueError("experts is required, as in {'type': 'ffn', 'hidden_size_per_expert': 2048}")
        if not re.fullmatch(r"adaptive:\d+|data|model|auto", parallel_type):
            raise ValueError(f"parallel_type must be adaptive:N, data, model or auto, not {parallel_type!r}")
        self.group, self.world_size = group, group_size(group)
        self.model_dim, self.result_func = model_dim, result_func
        self.is_postscore, self.normalize_gate, self.is_gshard_loss = is_postscore, normalize_gate, is_gshard_loss
        self.batch_prioritized_routing = batch_prioritized_routing
        self.a2a_ffn_overlap_degree, self.use_2dh = a2a_ffn_overlap_degree, use_2dh
        self.megablocks_size = 0  # Custom experts read this from their ``ctx``.
        self.l_aux: Tensor | None = None
        self._chosen_ids: Tensor | None = None

        options = dict(experts)
        count = options.pop("count_per_node", options.pop("num_experts_per_device", 1))
        self.num_global_experts = self.global_expert_count(count, group)
        self.num_local_experts = max(self.num_global_experts // self.world_size, 1)
        self.sharded_count = max(self.world_size // self.num_global_experts, 1)
        self.valid_rs = [r for r in range(self.sharded_count + 1) if r == 0 or self.sharded_count % r == 0]
        named = {"data": 1, "auto": 1, "model": self.sharded_count}
        self.adaptive_degree = self._valid_degree(named.get(parallel_type) or int(parallel_type.partition(":")[2]))
        if self.world_size > 1:
            self._join_expert_group(group, self.num_local_experts, self.sharded_count)
        self.register_buffer("_num_global_experts", torch.tensor(self.num_global_experts))

        gate_seed, expert_seed, last_seed = (*(seeds or ()), None, None, None)[:3]
        _seed(expert_seed)
        self.experts = self._build_experts(options)
        for name, parameter in self.experts.named_parameters():
            if scan_expert_func is not None:
                scan_expert_func(name, parameter)
            parameter._tutel_expert = True  # type: ignore[attr-defined]
        self.gates = nn.ModuleList()
        for index, gate in enumerate(_gate_options(gate_type)):
            _seed(None if gate_seed is None else gate_seed + index)
            self.gates.append(self._build_gate(gate))
        _seed(last_seed)

    def reset_parameters(self) -> None:
        """The layer's own buffer. Its gates and experts each have this method for their parameters."""
        nn.init.constant_(self.get_buffer("_num_global_experts"), self.num_global_experts)

    def _valid_degree(self, degree: int) -> int:
        if (degree := min(degree, self.sharded_count)) not in self.valid_rs:
            raise ValueError(f"the adaptive degree must be one of {self.valid_rs}, not {degree}")
        return degree

    @staticmethod
    def global_expert_count(num_local_experts: float, group: Any = None) -> int:
        """A count of ``-n``, or ``1 / n``, means that ``n`` processes share one expert."""
        world_size = group_size(group)
        if num_local_experts >= 1 and num_local_experts == int(num_local_experts):
            return int(num_local_experts) * world_size
        sharing = round(1 / num_local_experts) if 0 < num_local_experts < 1 else -num_local_experts
        if sharing < 1 or world_size % sharing:
            raise ValueError(
                f"num_experts_per_device must be a positive integer, or -n where n divides the {world_size} "
                f"processes, not {num_local_experts}"
            )
        return int(world_size // sharing)

    def _build_experts(self, options: dict[str, Any]) -> nn.Module:
        for key in options.keys() & _REMOVED_EXPERT_KEYS.keys():
            raise ValueError(f"{key!r} is not supported, as in Tutel; use {_REMOVED_EXPERT_KEYS[key]}")
        build = _pop_type("experts", options, EXPERTS)
        older = "local_experts" in inspect.signature(build).parameters
        options["local_experts" if older else "num_experts_per_device"] = self.num_local_experts
        return build(**options | {"model_dim": self.model_dim, "sharded_count": self.sharded_count})

    def _build_gate(self, options: dict[str, Any]) -> nn.Module:
        build = _pop_type("gate_type", options, GATES)
        gate = build(model_dim=self.model_dim, num_global_experts=self.num_global_experts, **options)
        for name, default in ("gate_noise", 0.0), ("capacity_factor", 1.0):
            if not hasattr(gate, name):
                setattr(gate, name, options.get(name, default))
        return gate

    def get_parameter_iterator(self, param_type: str) -> Iterator[tuple[str, nn.Parameter]]:
        if param_type not in ("gate", "local_experts"):
            raise ValueError(f"param_type must be gate or local_experts, not {param_type!r}")
        return (self.gates if param_type == "gate" else self.experts).named_parameters()

    @property
    def dispatch_count(self) -> Tensor | None:
        """The slots that chose each expert in the last call, dropped ones included."""
        return None if self._chosen_ids is None else limit.count(self._chosen_ids, self.num_global_experts).int()

    def forward(
        self,
        input: Tensor,
        gate_index: int = 0,
        capacity_factor: float | None = None,
        top_k: int | None = None,
        a2a_ffn_overlap_degree: int | None = None,
        reserve_dims: int = 1,
        inequivalent_tokens: bool = False,
        adaptive_r: int | None = None,
        megablocks_size: int = 0,
    ) -> Any:
        built_in = type(self.experts).forward is BuiltInExperts.forward
        if built_in and reserve_dims != 1:
            raise NotImplementedError(f"{reserve_dims=} needs custom experts; or flatten those dimensions into one")
        token_shape = input.shape[-reserve_dims:]
        if input.dim() < 2 or (built_in and token_shape[0] != self.model_dim):
            raise ValueError(f"input must be [samples, ..., {self.model_dim}], but is {list(input.shape)}")
        if a2a_ffn_overlap_degree is not None:
            self.a2a_ffn_overlap_degree = a2a_ffn_overlap_degree
        if adaptive_r is not None:
            self.adaptive_degree = self._valid_degree(adaptive_r)

        x = input.reshape(-1, token_shape.numel())
        dtype = autocast_dtype(x)
        x = x.to(parameter_dtype(self.experts, x.dtype)) if dtype is None else autocast_to(x, dtype)
        gate: Any = self.gates[gate_index]
        top_k = min(top_k or gate.top_k, self.num_global_experts)
        with without_autocast(x):
            self._chosen_ids, weights, scores, l_aux = self._choose(gate, x, top_k)
        expert_ids, factor = self._chosen_ids, gate.capacity_factor if capacity_factor is None else capacity_factor
        if (expert_group := self._expert_group) is not None:
            expert_group.describe(
                self.experts, {"num_global_experts": self.num_global_experts, "model_dim": self.model_dim}
            )
        if factor or not built_in:
            places = routing.queue(expert_ids, scores, self.batch_prioritized_routing)
            tokens = expert_group.largest(x.shape[0], x.device) if expert_group and inequivalent_tokens else x.shape[0]
            # Only padded experts need the longest queue, which is a read from the device.
            longest = None if built_in or factor > 0 else int(limit.count(expert_ids, self.num_global_experts).max())
            alignment = self._alignment(megablocks_size)
            capacity = routing.capacity_for(factor, tokens, top_k, self.num_global_experts, alignment, longest)
            expert_ids = limit.drop(expert_ids, places, capacity)

        if built_in:
            y = self._run_built_in(x, expert_ids, weights)
        else:
            capacity = expert_group.largest(capacity, x.device) if expert_group else capacity  # Every rank pads alike.
            critical = self.num_global_experts, *(each.unbind(1) for each in (expert_ids, places, weights)), capacity
            outputs = self._run_padded(routing.fast_encode(x, critical, self.is_postscore).unflatten(2, token_shape))
            y = routing.fast_decode(outputs.flatten(2), critical, self.is_postscore).unflatten(1, outputs.shape[2:])
        y = y.reshape(*input.shape[:-reserve_dims], *y.shape[1:]).to(input.dtype)
        self.l_aux = y.l_aux = l_aux  # type: ignore[attr-defined]
        return y if self.result_func is None else self.result_func(y)

    def _choose(self, gate: Any, x: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Ids and weights [T, K], scores [T, E] and the loss."""
        num_experts = self.num_global_experts
        noisy = logits = score.checked(gate(x), x, num_experts)
        if self.training and gate.gate_noise > 0:
            noisy = logits + gate.gate_noise * torch.randn_like(logits) / num_experts
        scores = noisy.softmax(1)
        expert_ids, weights = routing.choose(scores, top_k, self.normalize_gate)
        if self.is_gshard_loss:
            loss = routing.gshard_loss(scores, expert_ids)
        else:
            chosen = noisy.gather(1, expert_ids)
            loss = routing.load_importance_loss(logits.softmax(1), chosen, num_experts, gate.gate_noise)
        return expert_ids, weights if weights.dtype == x.dtype else weights.float(), scores, loss

    def _alignment(self, megablocks_size: int) -> int:
        """Tutel rounds the capacity up to what its own kernels need, which decides who is dropped."""
        blocked = (
            megablocks_size > 0 and self.num_local_experts > 1 and self.world_size == 1 and not torch.is_grad_enabled()
        )
        step = routing.round_up(self.sharded_count * self.a2a_ffn_overlap_degree, megablocks_size if blocked else 1)
        return routing.round_up(step, 128) if step > 256 else step

    def _run_built_in(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        compute: Callable[..., Tensor] = self.experts
        if self._expert_group is not None:
            compute = partial(
                self._expert_group.run, compute, chunks=self.a2a_ffn_overlap_degree, two_levels=self.use_2dh
            )
        if self.is_postscore:
            return compute(x, expert_ids, weights)
        scaled, slots = (x.unsqueeze(1) * weights.unsqueeze(2)).flatten(0, 1).to(x.dtype), expert_ids.reshape(-1, 1)
        return compute(scaled, slots, torch.ones_like(slots, dtype=weights.dtype)).unflatten(0, weights.shape).sum(1)

    def _run_padded(self, batch: Tensor) -> Tensor:
        """[E, capacity, ...] through custom experts, which take all the ranks' slots for their own.

        Where ranks share an expert, ``adaptive_degree`` of them get each slot, and their answers are summed. At zero no
        slot travels, and the experts gather each other's parameters.
        """
        degree = 1 if isinstance(self.experts, BuiltInExperts) else self.adaptive_degree
        if self._expert_group is None or degree == 0:
            return self.experts(batch, self)
        num_experts, capacity = batch.shape[:2]
        slots = capacity * degree // self.sharded_count
        batch = torch.cat([batch] * degree, dim=1) if degree > 1 else batch
        batch = batch.reshape(self.world_size * self.num_local_experts, slots, *batch.shape[2:])
        outputs = net.all_to_all(self.experts(net.all_to_all(batch, 1, 0, self.group), self), 0, 1, self.group)
        outputs = outputs.reshape(num_experts, degree, capacity, *outputs.shape[2:])
        return outputs.sum(1) if degree > 1 else outputs.squeeze(1)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        expected = {key: value.shape for key, value in self.state_dict(prefix=prefix).items() if torch.is_tensor(value)}
        for key, shape in expected.items():
            # Older files have extra dimensions of size one, as in biases [E, 1, n].
            found = state_dict.get(key)
            if isinstance(found, Tensor) and found.dim() > len(shape) and _squeezed(found.shape) == _squeezed(shape):
                state_dict[key] = found.reshape(shape)
        check_shapes(state_dict, expected, _ADVICE)
        key = prefix + "_num_global_experts"
        if (found := int(state_dict.setdefault(key, torch.tensor(self.num_global_experts)))) != self.num_global_experts:
            raise RuntimeError(f"{key} is {found} in the checkpoint, but {self.num_global_experts} here. {_ADVICE}")
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return f"model_dim={self.model_dim}, experts={self.num_global_experts}, k={[gate.top_k for gate in self.gates]}"


moe_layer = MOELayer


def _refuse_variables() -> None:
    for name, (neutral, alternative) in _VARIABLES.items():
        if float(os.environ.get(name) or neutral) != neutral:
            raise ValueError(f"{name}={os.environ[name]} is set, and moecore takes no such setting: {alternative}")


def _gate_options(gate_type: str | Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(gate_type, str):
        if not (match := re.fullmatch(r"Top(\d+)Gate", gate_type)):
            raise ValueError(f"gate_type must be like {{'type': 'top', 'k': 2}} or 'Top2Gate', not {gate_type!r}")
        return [{"type": "top", "k": int(match[1])}]
    return [dict(gate) for gate in ([gate_type] if isinstance(gate_type, Mapping) else gate_type)]


def _pop_type(argument: str, options: dict[str, Any], known: Mapping[str, Any]) -> Callable[..., nn.Module]:
    kind = options.pop("type", None)
    if kind == "custom" and "module" in options:
        return options.pop("module")
    if kind not in known:
        raise ValueError(f"{argument}['type'] must be {', '.join(known)}, or custom with a 'module', not {kind!r}")
    return known[kind]


def _seed(seed: int | None) -> None:
    if seed is not None:
        torch.manual_seed(seed)


def _squeezed(shape: torch.Size) -> list[int]:
    return [size for size in shape if size != 1]
