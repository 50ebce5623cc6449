"""The modules whose experts `shard_experts` can spread, and what it has to know of each."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moecore import packed
from moecore.activations import Activation, resolve
from moecore.expert_bank import ExpertBank, has_experts_interface
from moecore.layer import MoE
from moecore.parallel.layout import Layout


class ShardableLayer(NamedTuple):
    """A ``moecore.MoE``, or a transformers block, and the module in it whose parameters have the experts first."""

    name: str
    block: nn.Module
    bank: Any

    @property
    def is_moe(self) -> bool:
        return isinstance(self.block, MoE)

    def second_matrix(self) -> Any:
        """[E, H, I]"""
        name = "w_out" if self.is_moe else "down_proj"
        matrix: Any = packed.matrix(self.bank, name)
        return (
            matrix.mT
            if getattr(self.bank, "is_transposed", False) and name not in packed.layouts(self.bank)
            else matrix
        )

    def parameters(self) -> dict[str, nn.Parameter]:
        own = self.bank.named_parameters(recurse=False)
        return {name: each for name, each in own if self.is_moe or "_proj" in name}

    def settings(self) -> dict[str, str]:
        """What all the ranks must agree on."""
        layer, bank, settings = self.block, self.bank, dict[str, object]()
        if isinstance(layer, MoE):
            settings |= {
                key: getattr(layer, key) for key in ("num_experts", "hidden_size", "intermediate_size", "top_k")
            }
            activation = getattr(bank, "activation", None)
            settings["activation"] = resolve(activation) if isinstance(activation, (str, Activation)) else "a callable"
            settings["track_load"] = layer.tallies is not None
            settings["routing"] = getattr(layer.router, "options", type(layer.router).__name__)
        else:
            settings["experts_implementation"] = bank.config._experts_implementation
        settings |= {"experts": type(bank).__name__, "quantisation": packed.layouts(bank)}
        for name, parameter in self.parameters().items():
            frozen = "" if parameter.requires_grad else ", frozen"
            settings[name] = f"{list(parameter.shape)} ({parameter.dtype}, {parameter.device.type}{frozen})"
        return {f"{key} of {self.name}": str(value) for key, value in settings.items()}

    def check_kind(self, mesh: DeviceMesh) -> None:
        name, bank = self.name, self.bank
        if self.is_moe and not isinstance(bank, ExpertBank):
            raise NotImplementedError(
                f"{name} has your own expert modules, which cannot be sharded. Pass shard_experts the other layers"
            )
        if any(isinstance(parameter, DTensor) for parameter in self.parameters().values()):
            raise ValueError(f"the experts of {name} are sharded already. Call shard_experts once, before fully_shard")
        if self.is_moe and type(bank) is not ExpertBank:
            raise NotImplementedError(f"the experts of {name} are a {type(bank).__name__}, which cannot be sharded")
        if not self.is_moe and bank.config._experts_implementation != "moecore":
            raise ValueError(
                f"{name} does not run on moecore. Call moecore.hf.register(), and give from_pretrained or from_config "
                'experts_implementation="moecore"'
            )
        if (device := self.second_matrix().device.type) not in ("meta", "cpu", mesh.device_type):
            raise ValueError(f"{name} is on {device}, but the mesh is for {mesh.device_type}")

    def check_sizes(self, layout: Layout) -> None:
        name, (num_experts, hidden, intermediate) = self.name, self.second_matrix().shape
        nodes, ranks, parts = (layout.size(role) for role in ("node", "expert", "width"))
        of_nodes = (layout.block(range(num_experts), "node", node) for node in range(nodes))
        if not all(layout.block(experts, "expert", ranks - 1) for experts in of_nodes):
            raise ValueError(
                f"{name} has {num_experts} experts, which leaves some of {nodes * ranks} ranks with none. Use a mesh "
                "with another dimension, and give that as width_dim or replica_dim"
            )
        if "width" in layout.dims and (packed.layouts(self.bank) or not self.is_moe):
            kind = "quantised" if self.is_moe else "a transformers model's"
            raise NotImplementedError(f"width_dim cannot split {name}: {kind} experts are sharded whole")
        if parts == 1:
            return
        if not isinstance(resolve(self.bank.activation), Activation):
            raise NotImplementedError(
                f"width_dim cannot split {name}: its callable activation may need all the columns"
            )
        if intermediate % parts or (self.bank.b_out is not None and hidden % parts):
            raise ValueError(
                f"width_dim has {parts} ranks, which must divide the intermediate_size of {name}, "
                f"{intermediate}, and with biases its hidden_size, {hidden}"
            )


def find_shardable_layers(model: nn.Module) -> list[ShardableLayer]:
    layers = []
    for name, module in model.named_modules():
        if isinstance(module, MoE):
            layers.append(ShardableLayer(name or "the layer", module, module.bank))
        elif has_experts_interface(module):
            layers.append(ShardableLayer(name or "the experts", model.get_submodule(name.rpartition(".")[0]), module))
    return layers
