"""A small network that tells true patches from rebuilt ones."""

from __future__ import annotations

import dataclasses
from typing import Any, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...util.config.schedule import Schedule
from ...util.config.settings import Settings
from ..backends.optimizers import OptimizerSpec

_WIDTH, _SLOPE = 128, 0.2


class Discriminator(nn.Module):
    def __init__(self, values: int) -> None:
        super().__init__()
        sizes = (values, _WIDTH, _WIDTH, 1)
        self.layers: Any = nn.ModuleList(nn.Linear(*pair) for pair in zip(sizes, sizes[1:]))

    def verdict(self, patches: Tensor, learns: bool) -> Tensor:
        x = patches.to(self.layers[0].weight.dtype)
        for index, layer in enumerate(self.layers):
            x = F.leaky_relu(x, _SLOPE) if index else x
            x = layer(x) if learns else F.linear(x, layer.weight.detach(), layer.bias.detach())
        return x.float()

    def forward(self, true: Tensor, rebuilt: Tensor) -> tuple[Tensor, Tensor]:
        """The least-squares losses (Mao et al., 2017) of the autoencoder and of the discriminator.

        Each has a gradient for its own side alone, so one backward pass serves both.
        """
        fooled = (self.verdict(rebuilt, learns=False) - 1).square().mean()
        real, fake = self.verdict(torch.cat([true, rebuilt.detach()]), learns=True).chunk(2)
        return fooled, ((real - 1).square().mean() + fake.square().mean()) / 2


def discriminator_optimizer(names: Sequence[str], s: Settings, run: Schedule) -> OptimizerSpec:
    """Adam with little momentum, at a rate that stays level after the run's warm-up."""
    own = dataclasses.replace(s, opt="adamw", betas=(0.5, 0.99), momentum=None, nesterov=False)
    own = dataclasses.replace(
        own, lr=s.discriminator_lr, sched="constant", warmup_lr=0, weight_decay=0
    )
    return OptimizerSpec(own, names, schedule=dataclasses.replace(run, settings=own).rate)
