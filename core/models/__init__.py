"""The networks and their losses, in plain torch. They know no backend."""

from __future__ import annotations

from typing import Mapping

import torch

from ...util.config.settings import Settings
from ...util.config.spec import CnnSpec, ModelSpec, TimmSpec
from .backbone import Backbone
from .cnn import SmallCnn
from .timm_network import TimmBackbone
from .vit.classifier import Classifier
from .vit.mae import MaskedAutoencoder


def build(
    spec: ModelSpec,
    tensors: Mapping[str, torch.Tensor] | None = None,
    seed: int = 0,
    s: Settings | None = None,
) -> Backbone:
    """A network holding `tensors`, or else the random start that `seed` gives.

    `s` has the probabilities of dropout and drop path, for a network that draws those itself.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = _untrained(spec, s or Settings())
        if tensors is None:
            network.initialise()
        else:
            network.load_state_dict(tensors)
    return network


def outline(spec: ModelSpec) -> Backbone:
    """The network for its names, shapes and types: on the meta device, if it can be."""
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return _untrained(spec, Settings())


def _untrained(spec: ModelSpec, s: Settings) -> Backbone:
    if isinstance(spec.backbone, TimmSpec):
        return TimmBackbone(spec, s.dropout, s.drop_path)
    if isinstance(spec.backbone, CnnSpec):
        return SmallCnn(spec, s.dropout)
    return MaskedAutoencoder(spec) if spec.has_decoder else Classifier(spec)
