"""Expert parallelism on torch.distributed. See docs/parallel.md."""

from moecore.parallel.sharding import shard_experts
from moecore.parallel.training import GradScaler, clip_grad_norm_, ddp, expert_parameters, param_groups

__all__ = ["GradScaler", "clip_grad_norm_", "ddp", "expert_parameters", "param_groups", "shard_experts"]
