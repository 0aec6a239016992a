"""A frozen network that sees the student's pixels through its own preprocessing."""

from __future__ import annotations

from functools import partial
from typing import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .backbone import Backbone
from .program import Batch, Segment, ending_in, run_segments


class Resize(nn.Module):
    """[..., height, width], by matmuls with fixed matrices, which every device has."""

    down: Tensor | None
    across: Tensor | None

    def __init__(self, old: tuple[int, int], new: tuple[int, int], interpolation: str) -> None:
        super().__init__()
        for name, before, after in zip(("down", "across"), old, new):
            self.register_buffer(name, _resizer(before, after, interpolation), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.down is None else self.down @ x
        return x if self.across is None else x @ self.across.T


class Teacher(nn.Module):
    """A frozen network that sees the whole augmented view, with no centre crop."""

    channels: Tensor | None
    columns: Tensor

    def __init__(
        self, network: Backbone, given_size: tuple[int, int], channels: Tensor | None
    ) -> None:
        """`channels` is [the student's, the network's]."""
        super().__init__()
        self.network, fed = network.requires_grad_(False), network.spec.preprocessing
        self.resize = Resize(given_size, fed.input_size, fed.interpolation)
        self.register_buffer("channels", channels, persistent=False)
        self.segments: list[Segment] = []

    def giving_logits(self, columns: Sequence[int]) -> Teacher:
        """Makes it give logits for the student's classes, which are these of its own."""
        self.register_buffer("columns", torch.tensor(list(columns)), persistent=False)
        logits = self.network.logits().chain
        return self._running(ending_in(logits, lambda x, _: x.index_select(1, self.columns)))

    def giving_tokens(self, grid: tuple[int, int]) -> Teacher:
        """Makes it give tokens on the student's grid, each with mean 0 and variance 1."""
        own, width = self.network.token_layout()
        self.regrid, self.width = Resize(own, grid, "bilinear"), width

        def fitted(x: Tensor, _: Batch) -> Tensor:
            planes = self.regrid(x[:, 1:].transpose(1, 2).reshape(-1, width, *own))
            tokens = torch.cat([x[:, :1], planes.flatten(2).transpose(1, 2).float()], dim=1)
            return F.layer_norm(tokens, (width,))

        return self._running(ending_in(self.network.token_segments(), fitted))

    def _running(self, segments: Sequence[Segment]) -> Teacher:
        def first(x: Tensor, batch: Batch) -> Tensor:
            return segments[0](x, {"images": self._converted(batch["images"])})

        self.segments = [Segment("teacher", first, reads=["images"])]
        self.segments += [Segment("teacher", partial(_blind, x)) for x in segments[1:]]
        return self.eval()

    def _converted(self, images: Tensor) -> Tensor:
        x = images.float() if images.is_floating_point() else images.float() / 255
        x = x if self.channels is None else x @ self.channels
        return self.resize(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    def train(self, mode: bool = True) -> Teacher:
        return super().train(False)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        return run_segments(self.segments, images, {"images": images})


def _blind(segment: Segment, x: Tensor, _: Batch) -> Tensor:
    """The batch's drop path is the student's."""
    return segment(x, {})


def _resizer(old: int, new: int, interpolation: str) -> Tensor | None:
    """The matrix [new, old] of an antialiased resize along one axis."""
    if old == new:
        return None
    unit = torch.eye(old)[None, None]
    return F.interpolate(unit, (new, old), mode=interpolation, antialias=True)[0, 0]
