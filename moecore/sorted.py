"""``moecore.experts`` for frameworks that dispatch for themselves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moecore.functional import experts


def sorted_experts(
    rows: Tensor,
    counts: Tensor | Sequence[int],
    w_in: Any,
    w_out: Any,
    *arguments: Any,
    weights: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Send each of ``rows``, which are in the order of their experts, through its expert. Returns [S, H].

    Args:
        rows: [S, H]: the first expert's ``counts[0]`` rows, then the second's, and so on. Any after those are padding,
            whose output and gradient are zero.
        counts: [E] integers. On ``rows``' device they are never read back, and so are not checked.
        w_in: this and all the other arguments are those of :func:`moecore.experts`.
        weights: [S] or [S, 1], a factor for each row's output.
    """
    if not isinstance(rows, Tensor) or rows.dim() != 2:
        found = list(rows.shape) if isinstance(rows, Tensor) else type(rows).__name__
        raise ValueError(f"rows must be a tensor [S, H], but is {found}")
    counts, num_rows = torch.as_tensor(counts), rows.shape[0]
    if counts.shape != (w_in.shape[0],) or counts.is_floating_point():
        raise ValueError(
            f"counts must be one integer for each of the {w_in.shape[0]} experts, "
            f"but is {list(counts.shape)} of {counts.dtype}"
        )
    if counts.is_cpu and not torch.compiler.is_compiling() and (counts.min() < 0 or counts.sum() > num_rows):
        raise ValueError(f"counts must not be negative or add up to more than the {num_rows} rows: {counts.tolist()}")
    if weights is None:
        weights = torch.ones(num_rows, dtype=torch.float32, device=rows.device)
    elif weights.shape not in ((num_rows,), (num_rows, 1)):
        raise ValueError(f"weights must be [S] with S={num_rows} as in rows, but is {list(weights.shape)}")
    elif weights.dtype != rows.dtype:
        weights = weights.float()
    ends = counts.cumsum(0).to(rows.device, non_blocking=True)
    expert_ids = torch.searchsorted(ends, torch.arange(num_rows, device=rows.device), right=True)
    return experts(rows, expert_ids.unsqueeze(1), weights.reshape(num_rows, 1), w_in, w_out, *arguments, **options)
