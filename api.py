"""Training and trained weights from Python. docs/predict.md is the manual.

>>> from ipumae.api import fit, load
>>> model = fit("labels.csv", unlabelled="photos", time_limit="10m", output="runs/shoes")
>>> load("runs/shoes").predict(["a.jpg", "b.jpg"]).labels
['sandal', 'boot']
"""

from __future__ import annotations

import os
from typing import Any, Union

from ipumae.core.commands import python_api
from ipumae.core.counting.counter import Counts
from ipumae.core.evaluation.scores import score
from ipumae.core.inference.model import Model
from ipumae.core.inference.predictions import (
    Embeddings,
    Heatmaps,
    Predictions,
    Reconstructions,
    Values,
)
from ipumae.util.config.inference import Running, check
from ipumae.util.data.dataset import dataset_from_arrays
from ipumae.util.data.opening import open_data
from ipumae.util.data.pack.writer import write_pack
from ipumae.util.errors import Diverged, UserError
from ipumae.util.io.addresses import concealed

__all__ = [
    "Counts",
    "Diverged",
    "Embeddings",
    "Heatmaps",
    "Model",
    "Predictions",
    "Reconstructions",
    "UserError",
    "Values",
    "count",
    "dataset_from_arrays",
    "finetune",
    "fit",
    "load",
    "open_data",
    "pretrain",
    "score",
    "write_pack",
]

_Path = Union[str, "os.PathLike[str]"]


def load(weights: _Path, **settings: Any) -> Model:
    """A model with its classes and preprocessing.

    `weights` is our file or run folder, a Hugging Face name or folder, an https address or a
    `.pth`. `settings` are the flags that the commands share, by the same names: `device`,
    `precision`, `batch_size`, `num_workers`, `crop_pct`, `bands`, `nodata` and the rest. Bad
    settings, weights or images raise `UserError`.
    """
    return Model(concealed(os.fspath(weights)), check(Running, **settings))


def fit(data_path: _Path, **settings: Any) -> Model | None:
    """`ipumae fit`, with its flags as keywords: the best model. None after `compile_only`."""
    return python_api.fit({"data_path": data_path, **settings})


def count(weights: _Path, data_path: _Path, **settings: Any) -> Counts | None:
    """`ipumae count`, with its flags as keywords. Under a launcher, only the first rank gets it."""
    return python_api.count({"weights": weights, "data_path": data_path, **settings})


def pretrain(data_path: _Path | None = None, **settings: Any) -> Model | None:
    """`ipumae pretrain`, with its flags as keywords. None after `dry_run` or `compile_only`."""
    return python_api.train("pretrain", {"data_path": data_path, **settings})


def finetune(data_path: _Path | None = None, **settings: Any) -> Model | None:
    """`ipumae finetune`, with its flags as keywords. None after `dry_run` or `compile_only`."""
    return python_api.train("finetune", {"data_path": data_path, **settings})
