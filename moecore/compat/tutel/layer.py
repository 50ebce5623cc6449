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

from moecore.compat.common import Layer, check_shapes, group_size
from moecore.compat.tutel.experts import EXPERTS, FeedForwardExperts, LlamaExperts, run_padded
from moecore.compat.tutel.gates import GATES
from moecore.precision import autocast_dtype, autocast_to, parameter_dtype, without_autocast
from moecore.routing import limit, losses, score, select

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


class MOELayer(Layer):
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
        self.adaptive_degree, self.megablocks_size = 1, 0  # Custom experts read these from their ``ctx``.
        self.l_aux: Tensor | None = None
        self._chosen_ids: Tensor | None = None

        options = dict(experts)
        count = options.pop("count_per_node", options.pop("num_experts_per_device", 1))
        self.num_global_experts = self.global_expert_count(count, group)
        self.num_local_experts = max(self.num_global_experts // self.world_size, 1)
        self.sharded_count = max(self.world_size // self.num_global_experts, 1)
        if self.world_size > 1:
            self._spread_over(group, self.num_local_experts, self.sharded_count)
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
        built_in = isinstance(self.experts, (FeedForwardExperts, LlamaExperts))
        if built_in and reserve_dims != 1:
            raise NotImplementedError(f"{reserve_dims=} needs custom experts; or flatten those dimensions into one")
        token_shape = input.shape[-reserve_dims:]
        if input.dim() < 2 or (built_in and token_shape[0] != self.model_dim):
            raise ValueError(f"input must be [samples, ..., {self.model_dim}], but is {list(input.shape)}")
        if a2a_ffn_overlap_degree is not None:
            self.a2a_ffn_overlap_degree = a2a_ffn_overlap_degree

        x = input.reshape(-1, token_shape.numel())
        dtype = autocast_dtype(x)
        x = x.to(parameter_dtype(self.experts, x.dtype)) if dtype is None else autocast_to(x, dtype)
        gate: Any = self.gates[gate_index]
        top_k = min(top_k or gate.top_k, self.num_global_experts)
        with without_autocast(x):
            self._chosen_ids, weights, scores, l_aux = self._choose(gate, x, top_k)
        expert_ids = self._chosen_ids
        compute: Callable[..., Tensor] = self.experts
        if (spread := self._spread) is not None:
            spread.describe(self.experts, {"num_global_experts": self.num_global_experts, "model_dim": self.model_dim})
            compute = partial(spread.run, self.experts, chunks=self.a2a_ffn_overlap_degree, two_levels=self.use_2dh)
        # Tutel reads capacity_factor=0 here as "not given", and on the gate as "drop nothing".
        factor = capacity_factor or gate.capacity_factor
        if factor or not built_in:
            priority = scores.amax(1) if self.batch_prioritized_routing else None
            places = limit.places_by_choice(expert_ids, self.num_global_experts, priority)
            tokens = spread.largest(x.shape[0], x.device) if spread and inequivalent_tokens else x.shape[0]
            capacity = self._capacity(factor, tokens, top_k, None if built_in else places, megablocks_size)
            expert_ids = limit.drop(expert_ids, places, capacity)
            if not built_in:
                capacity = spread.largest(capacity, x.device) if spread else capacity  # Every rank pads alike.
                compute = partial(run_padded, self, places, (self.num_global_experts, capacity, *token_shape))

        if self.is_postscore:
            y = compute(x, expert_ids, weights)
        else:
            scaled = (x.unsqueeze(1) * weights.unsqueeze(2)).flatten(0, 1).to(x.dtype)
            slots = expert_ids.reshape(-1, 1)
            y = compute(scaled, slots, torch.ones_like(slots, dtype=weights.dtype)).unflatten(0, weights.shape).sum(1)
        y = y.reshape(*input.shape[:-reserve_dims], *y.shape[1:]).to(input.dtype)
        self.l_aux = y.l_aux = l_aux  # type: ignore[attr-defined]
        return y if self.result_func is None else self.result_func(y)

    def _choose(self, gate: Any, x: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Ids and weights [T, K], scores [T, E] and the loss."""
        num_experts = self.num_global_experts
        noisy = logits = score.checked(gate(x), x, num_experts)
        deviation = gate.gate_noise / num_experts
        if self.training and deviation > 0:
            noisy = logits + deviation * torch.randn_like(logits)
        scores = noisy.softmax(1)
        weights, expert_ids = scores.topk(top_k, dim=1)
        if self.normalize_gate and top_k > 1:
            weights = select.sum_to_one(weights)
        if self.is_gshard_loss:
            loss = losses.balance(limit.count(expert_ids[:, 0], num_experts), losses.token_mean(scores))
        elif deviation > 0:
            # Tutel sets probabilities against a logit here. Models were tuned with that, so it stays.
            clean = logits.softmax(1)
            load = torch.special.ndtr((clean - noisy.gather(1, expert_ids[:, -1:])) / deviation)
            loss = (losses.variation(clean.sum(0)) + losses.variation(load.sum(0))) / 2
        else:
            raise ValueError(f"is_gshard_loss=False needs a positive 'gate_noise' in gate_type, not {gate.gate_noise}")
        return expert_ids, weights if weights.dtype == x.dtype else weights.float(), scores, loss

    def _capacity(self, factor: float, num_tokens: int, top_k: int, places: Tensor | None, megablocks_size: int) -> int:
        """A factor of zero or less also stops at the longest queue. Only padded experts (``places``) need that read."""
        capacity = top_k * int(abs(factor) * ((num_tokens + self.num_global_experts - 1) // self.num_global_experts))
        if factor <= 0 and places is not None:
            longest = int(places.max()) + 1 if places.numel() else 0
            capacity = min(capacity, longest) if factor else longest
        # Tutel rounds up to what its own kernels need, which decides who is dropped.
        blocked = (
            megablocks_size > 0 and self.num_local_experts > 1 and self.world_size == 1 and not torch.is_grad_enabled()
        )
        step = _round_up(self.sharded_count * self.a2a_ffn_overlap_degree, megablocks_size if blocked else 1)
        return _round_up(capacity, _round_up(step, 128) if step > 256 else step)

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


def _round_up(value: int, step: int) -> int:
    return (value + step - 1) // step * step


def _squeezed(shape: torch.Size) -> list[int]:
    return [size for size in shape if size != 1]
