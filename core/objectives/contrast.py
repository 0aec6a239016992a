"""A contrastive term: each view must pick its image's other view out of all replicas' views."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor, nn

_EPS = 1e-12
_SELF = -1e4  # No view may pick itself.


def projector(width: int, embedding: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, embedding))


def contrastive_loss(
    embeddings: Tensor, temperature: float, gather: Callable[[Tensor], Tensor] | None
) -> Tensor:
    """SimCLR's NT-Xent (Chen et al., 2020), from the first views' rows and then the second's."""
    x = embeddings.float()
    x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _EPS)
    pairs = torch.stack(x.chunk(2), dim=1)
    pairs = gather(pairs) if gather else pairs
    views = pairs.flatten(0, 1)
    numbers = torch.arange(views.shape[0], device=views.device)
    itself = (numbers[:, None] == numbers).float()
    logits = (views @ views.T).float() / temperature + _SELF * itself
    # Views 2k and 2k + 1 are partners.
    images = torch.arange(pairs.shape[0], device=views.device)[:, None].expand(-1, 2).reshape(-1)
    partners = (images[:, None] == images).float() - itself
    return -(logits.log_softmax(1) * partners).sum(1).mean()
