"""A buffer on each rank that the other ranks of its node can read, and the one exchange that is made through it."""

from __future__ import annotations

import socket
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moecore.parallel.agreement import WHICH_LAYER
from moecore.parallel.transports import kernels
from moecore.precision import accumulation_dtype
from moecore.torch_private import assert_on_device, symmetric_memory, timeout_of

_HEADER = 128  # bytes, of which the first eight hold the exchange's tag


class SymmetricBuffer:
    """All the ranks of ``group`` make it together. It holds nothing between two exchanges, so layers share it."""

    def __init__(self, group: dist.ProcessGroup, size: int, device_type: str) -> None:
        self.size, self.ranks, self.rank = size, group.size(), group.rank()
        self._handle, self._memory = _rendezvous(group, _HEADER + size, device_type)
        self._tag = self._memory[:8].view(torch.int64)
        self._timeout_ms = int(1000 * timeout_of(group, self._memory.device).total_seconds())

    def exchange(self, rows: Tensor, wanted: Tensor | None, tag: int, *, sums: bool) -> Tensor:
        """Read the rows that each rank has for this one: [W, N, n], or with ``sums`` their sum in rank order, [N, n].

        Args:
            rows: contiguous. [T, n] for all ranks alike, or [W, M, n] with a block for each.
            wanted: [W, N] float32. A row is read only where this is not zero, and is zero otherwise. None reads all M.
            tag: the ranks' must be equal, or the exchange fails on the device, and so does every later one.
        """
        if rows.nbytes > self.size:
            raise ValueError(f"{list(rows.shape)} of {rows.dtype} outgrow transport='peer': cast before shard_experts")
        staged = self._memory[_HEADER : _HEADER + rows.nbytes].view(rows.dtype).view(rows.shape)
        own, offset = rows, _HEADER
        if rows.dim() == 3:
            own, offset = rows[self.rank], _HEADER + self.rank * rows[0].nbytes
            for others in slice(self.rank), slice(self.rank + 1, None):
                staged[others] = rows[others]
        elif self.ranks > 1:
            staged.copy_(rows)
        self._tag.fill_(tag)
        tokens = len(own) if wanted is None else wanted.shape[1]
        out = rows.new_empty((tokens, rows.shape[-1]) if sums else (self.ranks, tokens, rows.shape[-1]))
        pull = self._pull_on_kernel if kernels.serve(rows) else self._pull_in_torch
        self._handle.barrier(timeout_ms=self._timeout_ms)
        pull(out, own, wanted, offset, tag)
        self._handle.barrier(timeout_ms=self._timeout_ms)  # No rank may stage again while another still reads.
        return out

    def _pull_on_kernel(self, out: Tensor, own: Tensor, wanted: Tensor | None, offset: int, tag: int) -> None:
        pointers = self._handle.buffer_ptrs_dev, own.data_ptr(), None if wanted is None else wanted.data_ptr()
        kernels.launch("moecore_pull", pointers, out, self.ranks, self.rank, offset, out.shape[-2], tag, out.dim() == 2)

    def _pull_in_torch(self, out: Tensor, own: Tensor, wanted: Tensor | None, offset: int, tag: int) -> None:
        """Unlike the kernel, this reads the rows that are not wanted too."""
        shape = out.shape[-2:]
        memories = [self._handle.get_buffer(rank, self._memory.shape, torch.uint8) for rank in range(self.ranks)]
        tags = torch.cat([memory[:8] for memory in memories]).view(torch.int64)
        assert_on_device((tags == tag).all(), f"moecore: the ranks disagree on {WHICH_LAYER}, or on their calls")
        length = shape.numel() * out.element_size()
        blocks = torch.stack([memory[offset : offset + length].view(out.dtype).view(shape) for memory in memories])
        blocks[self.rank, : len(own)] = own[: shape[0]]
        blocks = blocks if wanted is None else blocks.masked_fill(wanted.unsqueeze(2) == 0, 0)
        out.copy_(blocks.sum(0, dtype=accumulation_dtype(out.dtype)) if out.dim() == 2 else blocks)


def _rendezvous(group: dist.ProcessGroup, size: int, device_type: str) -> tuple[Any, Tensor]:
    refusal = "transport='peer' needs torch's symmetric memory, but {}. transport='all_to_all' runs anywhere"
    if device_type != "cuda":
        raise RuntimeError(refusal.format(f"that is for CUDA, and the mesh is for {device_type}"))
    hosts: list[Any] = [None] * group.size()
    dist.all_gather_object(hosts, socket.gethostname(), group)
    if len(set(hosts)) > 1:
        reason = f"that ends at a node, and the ranks are on {sorted(set(hosts))}. Give expert_dim two dimensions"
        raise RuntimeError(refusal.format(reason))
    try:
        device = torch.device("cuda", torch.cuda.current_device())
        with torch.inference_mode(False):
            memory = symmetric_memory().empty(size, dtype=torch.uint8, device=device)
        return symmetric_memory().rendezvous(memory, group), memory
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(refusal.format(f"it cannot be set up here: {error}")) from error
