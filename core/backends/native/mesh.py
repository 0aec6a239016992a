"""How ranks share the work: neighbours form a pipeline, and pipelines are replicas."""

from __future__ import annotations

import os
from typing import Any, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ....util.errors import UserError
from ....util.process.ranks import Ranks, group_of
from .runtime import torch_is_at_least


class Mesh:
    def __init__(self, ranks: Ranks, depth: int, device: torch.device, timeout_s: float) -> None:
        self.ranks, self.depth, self.device = ranks, depth, device
        self.replica, self.place = divmod(ranks.rank, depth)
        self.replicas = ranks.size // depth
        self._options = ("nccl" if device.type == "cuda" else "gloo", timeout_s)
        if not torch_is_at_least("2.2"):  # Else NCCL ignores the time-out.
            os.environ.setdefault("NCCL_ASYNC_ERROR_HANDLING", "1")
        if device.type == "cuda":
            _refuse_shared_gpus(ranks, device)
        everyone = range(ranks.size)
        self.everyone = self._own_group([everyone])
        self.data_parallel, self.pipeline = self.everyone, None
        if depth > 1:
            self.data_parallel = self._own_group([everyone[place::depth] for place in range(depth)])
            self.pipeline = self._own_group([everyone[n : n + depth] for n in everyone[::depth]])

    def _own_group(self, partition: Sequence[range]) -> Any:
        """Every rank must help to make every group."""
        if len(partition[0]) == 1:
            return None
        groups = [group_of(members, *self._options) for members in partition]
        return next(g for g, members in zip(groups, partition) if self.ranks.rank in members)

    def joined(self, own: dict[str, Any], ranks: Sequence[int], everywhere: bool) -> dict[str, Any]:
        """These ranks' entries in one dictionary. Unless `everywhere`, only the first keeps it."""
        whole: dict[str, Any] = {}
        for rank in ranks:
            part = self.ranks.broadcast(rank, own) if rank or everywhere else own
            whole.update(part if everywhere or self.ranks.is_first else {})
        return whole

    def gather(self, rows: Tensor) -> Tensor:
        """Each replica answers for the gradient of its own rows, and they are then averaged."""
        parts = [torch.empty_like(rows) for _ in range(self.replicas)]
        dist.all_gather(parts, rows.detach().contiguous(), group=self.data_parallel)
        parts[self.replica] = rows.detach() + self.replicas * (rows - rows.detach())
        return torch.cat(parts)


def _refuse_shared_gpus(ranks: Ranks, device: torch.device) -> None:
    """NCCL cannot join two ranks on one GPU. An older torch does not say which GPU it has."""
    own = getattr(torch.cuda.get_device_properties(device), "uuid", ranks.rank)
    cards = ranks.gathered(str(own))
    if len(set(cards)) < ranks.size:
        raise UserError(
            f"the job has {ranks.size} processes and only {len(set(cards))} of them can have a "
            "GPU of their own. Start one process for each GPU."
        ).shared()
