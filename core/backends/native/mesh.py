"""How ranks share the work: neighbours form a pipeline, and pipelines are replicas."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import Any, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ....util.process.ranks import Ranks
from .runtime import torch_is_at_least

_ALIGNMENT = 16  # Elements. Vector kernels are slow on tensors that start elsewhere.


class Mesh:
    def __init__(self, ranks: Ranks, depth: int, device: torch.device, timeout_s: float) -> None:
        self.ranks, self.depth = ranks, depth
        self.replica, self.place = divmod(ranks.rank, depth)
        self.replicas = ranks.size // depth
        self._options: dict[str, Any] = {"timeout": timedelta(seconds=timeout_s)}
        self._options["backend"] = "nccl" if device.type == "cuda" else "gloo"
        if not torch_is_at_least("2.2"):  # Else NCCL ignores the time-out.
            os.environ.setdefault("NCCL_ASYNC_ERROR_HANDLING", "1")
        everyone = range(ranks.size)
        self.everyone = self._own_group([everyone])
        self.twins, self.pipeline = self.everyone, None
        if depth > 1:
            self.twins = self._own_group([everyone[place::depth] for place in range(depth)])
            self.pipeline = self._own_group([everyone[n : n + depth] for n in everyone[::depth]])

    def _own_group(self, partition: Sequence[range]) -> Any:
        """Every rank must help to make every group."""
        if len(partition[0]) == 1:
            return None
        groups = [dist.new_group(list(members), **self._options) for members in partition]
        return next(g for g, members in zip(groups, partition) if self.ranks.rank in members)

    def owners(self, parameters: Mapping[str, Tensor]) -> dict[str, int]:
        """The replica that keeps each parameter's optimizer state, the largest dealt first."""
        loads, owners = [0] * self.replicas, {}
        for name in sorted(parameters, key=lambda name: -parameters[name].numel()):
            owners[name] = loads.index(min(loads))
            loads[owners[name]] += parameters[name].numel()
        return owners

    def broadcast(self, flat: Tensor, replica: int) -> None:
        dist.broadcast(flat, replica * self.depth + self.place, group=self.twins)


def flat_views(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """One zeroed buffer, and a view of it shaped like each tensor, so that one message does."""
    sizes = [-(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    flat = tensors[0].new_zeros(sum(sizes))
    return flat, [part[: t.numel()].view_as(t) for part, t in zip(flat.split(sizes), tensors)]
