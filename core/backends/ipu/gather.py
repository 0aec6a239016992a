"""Rows from every replica, through PopART's own collective."""

from __future__ import annotations

import torch
from torch import Tensor

from .sdk import poptorch_module


def gather(rows: Tensor, replicas: int) -> Tensor:
    """Its gradient is the replica's own slice, which PopTorch then averages over the replicas."""
    scaled = rows.detach() + replicas * (rows - rows.detach())
    flat = scaled.reshape(-1)  # The operator and its gradient both give flat tensors.
    like = torch.zeros(replicas * flat.shape[0], dtype=flat.dtype, device=flat.device)
    like.requires_grad_(flat.requires_grad)
    (whole,) = poptorch_module().custom_op([flat], "ReplicatedAllGather", "ai.graphcore", 1, [like])
    return whole.reshape(-1, *rows.shape[1:])
