"""What is learnt: one file for each objective, and a line in the table below."""

from __future__ import annotations

from ...util.config.request import Request
from .classification import Classification
from .feature_distillation import FeatureDistillation
from .linear_probing import LinearProbing
from .masked_autoencoding import MaskedAutoencoding
from .objective import Objective
from .regression import Regression, RegressionProbing
from .self_training import SelfTraining

#: A run has the first that applies.
OBJECTIVES: list[type[Objective]] = [
    RegressionProbing,
    Regression,
    LinearProbing,
    SelfTraining,
    Classification,
    FeatureDistillation,
    MaskedAutoencoding,
]


def objective_for(request: Request) -> type[Objective]:
    return next(objective for objective in OBJECTIVES if objective.applies(request))
