"""The networks and their losses, in plain torch. They know no backend."""

from __future__ import annotations

from typing import Mapping

import torch

from ...util.config.spec import ModelSpec
from .vit.classifier import Classifier
from .vit.encoder import Encoder
from .vit.mae import MaskedAutoencoder


def build(
    spec: ModelSpec, tensors: Mapping[str, torch.Tensor] | None = None, seed: int = 0
) -> Encoder:
    """A network holding `tensors`, or else the random start that `seed` gives."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = MaskedAutoencoder(spec) if spec.kind == "mae" else Classifier(spec)
        if tensors is None:
            network.initialise()
        else:
            network.load_state_dict(tensors)
    return network
