"""A frozen classifier that sees the student's pixels through its own preprocessing."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .backbone import Backbone


class Teacher(nn.Module):
    """[rows, height, width, channels], uint8 or 0 to 1, to float32 logits of the student's classes.

    It sees the whole augmented view, with no centre crop. Resizing and channel conversion are
    matmuls with fixed matrices, which every device has.
    """

    down: Tensor | None
    across: Tensor | None
    channels: Tensor | None
    columns: Tensor

    def __init__(
        self,
        network: nn.Module,
        given_size: tuple[int, int],
        input_size: tuple[int, int],
        interpolation: str,
        channels: Tensor | None,
        columns: Sequence[int],
    ) -> None:
        """`channels` is [the student's, the network's]; `columns` picks the student's classes."""
        super().__init__()
        self.network = network.requires_grad_(False)
        for name, old, new in zip(("down", "across"), given_size, input_size):
            self.register_buffer(name, _resizer(old, new, interpolation), persistent=False)
        self.register_buffer("channels", channels, persistent=False)
        self.register_buffer("columns", torch.tensor(list(columns)), persistent=False)
        self.eval()

    def train(self, mode: bool = True) -> Teacher:
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            x = images.float() if images.is_floating_point() else images.float() / 255
            if self.channels is not None:
                x = x @ self.channels.float()
            x = x.permute(0, 3, 1, 2)
            if self.down is not None:
                x = self.down.float() @ x
            if self.across is not None:
                x = x @ self.across.float().T
            return self.network(x).float().index_select(1, self.columns)


class OurNetwork(nn.Module):
    """One of our classifiers, taking [rows, channels, height, width] on a scale of 0 to 1."""

    def __init__(self, classifier: Backbone) -> None:
        super().__init__()
        self.program = classifier.logits()

    def forward(self, x: Tensor) -> Tensor:
        return self.program({"images": x.permute(0, 2, 3, 1)})


def _resizer(old: int, new: int, interpolation: str) -> Tensor | None:
    """The matrix [new, old] of an antialiased resize along one axis."""
    if old == new:
        return None
    unit = torch.eye(old)[None, None]
    return F.interpolate(unit, (new, old), mode=interpolation, antialias=True)[0, 0]
