"""The data sets of `accuracy.py`. ELPV's images and labels are Buerhop-Lutz, Deitsch et al.'s."""

from __future__ import annotations

import importlib.util
from functools import partial
from pathlib import Path
from typing import Callable

import numpy as np
from PIL import Image

import ipumae
from ipumae.util.data.dataset import DataSet, dataset_from_arrays
from ipumae.util.data.opening import open_data
from ipumae.util.data.splitting import hold_out

#: The largest class of the uneven cut has this many times the images of the smallest.
IMBALANCE = 10
_ELPV_TEST_IMAGES = 500
_HELD_OUT = 0.2
REGRESSIONS = ("severity",)


def load(name: str, tuning: bool) -> DataSet:
    """A train and a test split. For tuning, training images stand in for the test split."""
    data = _BUILT_IN[name]() if name in _BUILT_IN else open_data(name, labelled=True)
    train, test = data.train, data.test or data.val
    for seed in range((test is None) + tuning):
        kept, held = hold_out(train, _HELD_OUT, seed)
        train, test = train.subset(kept), train.subset(held)
    if name == "uneven":
        labels = np.asarray(train.labels)
        shares = IMBALANCE ** -np.linspace(0, 1, len(data.classes))
        train = train.subset(np.random.default_rng(0).random(len(train)) < shares[labels])
    return DataSet(train, None, test, data.classes)


def _fashion() -> DataSet:
    with np.load(Path(ipumae.__path__[0]) / "assets" / "fashion-mnist.npz") as sample:
        splits = {n: (sample[f"{n}_images"], sample[f"{n}_labels"]) for n in ("train", "test")}
        return dataset_from_arrays(splits, sample["classes"].tolist())


def _elpv(as_number: bool) -> DataSet:
    """The probability of a defect; or as classes, whether it is over one half."""
    package = importlib.util.find_spec("elpv_dataset")
    if package is None or package.origin is None:
        raise SystemExit("The solar cells come with a package: pip install elpv-dataset")
    table = next(Path(package.origin).parent.rglob("labels.csv"))
    rows = [line.split() for line in table.read_text().splitlines()]
    images = np.stack([np.asarray(Image.open(table.parent / row[0])) for row in rows])
    labels = np.array([float(row[1]) for row in rows])
    labels = labels if as_number else (labels > 0.5).astype(np.int32)
    test, train = np.split(np.random.default_rng(0).permutation(len(rows)), [_ELPV_TEST_IMAGES])
    splits = {"train": (images[train], labels[train]), "test": (images[test], labels[test])}
    return dataset_from_arrays(
        splits, ["defect probability"] if as_number else ["no defect", "defect"]
    )


_BUILT_IN: dict[str, Callable[[], DataSet]] = {
    "fashion": _fashion,
    "uneven": _fashion,
    "elpv": partial(_elpv, False),
    "severity": partial(_elpv, True),
}
