"""The networks and their losses, in plain torch. They know no backend."""

from __future__ import annotations

from typing import Mapping

import torch

from ...util.config.spec import ModelSpec
from .backbone import Backbone
from .vit.classifier import Classifier
from .vit.mae import MaskedAutoencoder


def build(
    spec: ModelSpec, tensors: Mapping[str, torch.Tensor] | None = None, seed: int = 0
) -> Backbone:
    """A network holding `tensors`, or else the random start that `seed` gives."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = _untrained(spec)
        if tensors is None:
            network.initialise()
        else:
            network.load_state_dict(tensors)
    return network


def outline(spec: ModelSpec) -> Backbone:
    """The network on the meta device: its names, shapes and types, at no cost."""
    with torch.device("meta"):
        return _untrained(spec)


def _untrained(spec: ModelSpec) -> Backbone:
    return MaskedAutoencoder(spec) if spec.has_decoder else Classifier(spec)
