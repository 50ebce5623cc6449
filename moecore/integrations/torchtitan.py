"""torchtitan's routed experts on moecore: ``--override moecore.integrations.torchtitan.routed_experts``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch_remat
from torch import Tensor
from torchtitan.config.override import derive, override
from torchtitan.models.common.activation import SwiGLU
from torchtitan.models.common.linear.linear import GroupedLinear
from torchtitan.models.common.moe.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import LocalTokenDispatcher

from moecore.functional import experts
from moecore.sorted import sorted_experts
from moecore.torch_private import is_unaltered


class MoecoreRoutedExperts(RoutedExperts):
    """Has the same parameters and dispatcher. A projection that is adapted, quantised or hooked runs as before."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        pass

    def forward(self, x_TD: Tensor, scores_TK: Tensor, ids_TK: Tensor, counts_E: Tensor, **options: Any) -> Tensor:
        if not all(is_unaltered(each, GroupedLinear) for each in (self.w13, self.w2)):
            return super().forward(x_TD, scores_TK, ids_TK, counts_E, **options)
        matrices = self.w13.weight.flatten(1, 2).bfloat16(), self.w2.weight.bfloat16()
        activation: Any = "swiglu" if type(self.activation_fn) is SwiGLU else self._activate
        if type(self.token_dispatcher) is LocalTokenDispatcher and self.output_postprocess is None:
            torch_remat.recompute_needs_tensor(x_TD)
            return experts(x_TD.bfloat16(), ids_TK, scores_TK.float(), *matrices, activation=activation).type_as(x_TD)
        rows_RD, counts, metadata = self.token_dispatcher.dispatch(x_TD, scores_TK, ids_TK, counts_E)
        torch_remat.recompute_needs_tensor(rows_RD)
        y_RD = sorted_experts(rows_RD.bfloat16(), counts, *matrices, activation=activation).type_as(rows_RD)
        y_RD = y_RD if self.output_postprocess is None else self.output_postprocess(y_RD)
        return self.token_dispatcher.combine(y_RD, metadata, x_TD)

    def _activate(self, z: Tensor) -> Tensor:
        return self.activation_fn(z.unflatten(1, (2, z.shape[1] // 2)))


@override(target=RoutedExperts.Config, exact=True, description="Run the routed experts on moecore's kernels.")
def routed_experts(config: RoutedExperts.Config) -> MoecoreRoutedExperts.Config:
    return derive(config, MoecoreRoutedExperts.Config)
