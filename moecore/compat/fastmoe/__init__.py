"""In place of ``fmoe``."""

from moecore.compat.fastmoe import gates
from moecore.compat.fastmoe.distributed import DistributedGroupedDataParallel
from moecore.compat.fastmoe.layers import FMoE
from moecore.compat.fastmoe.linear import FMoELinear
from moecore.compat.fastmoe.transformer import FMoETransformerMLP

__all__ = ["DistributedGroupedDataParallel", "FMoE", "FMoELinear", "FMoETransformerMLP", "gates"]
