"""A labelling session on made-up images, whose names give their classes."""

import csv

import numpy as np
import pytest

from ipumae.core.labelling.job import open_session
from ipumae.core.labelling.source import Source, classes_of, on_one_device
from ipumae.core.weights import load_weights
from ipumae.util.config.labelling import LabelSettings
from ipumae.util.config.request import request_from
from support.fits import faint, save

CLASSES = ("red", "green", "blue")


def write_pool(folder, count=120):
    rng = np.random.default_rng(0)
    for n in range(count):
        save(folder / f"{CLASSES[n % 3]}_{n:03d}.png", faint(rng, n) + 25 * np.eye(3)[n % 3])
    return folder


def truth(name):
    return name.rpartition("/")[2].partition("_")[0]


def opened(pool, output, classes=CLASSES, weights="none", **flags):
    """With all its features."""
    own = LabelSettings(str(pool), str(output), tuple(classes))
    request = request_from("finetune", {"data_path": str(pool), "precision": "fp32", **flags})
    request = on_one_device(request, "label")
    start = None if weights == "none" else load_weights(weights)
    session, facts = open_session(own, request, classes=classes_of(start))
    session.pile.compute(Source(start, request, facts))
    return session


def answer(session, batches=1):
    for _ in range(batches):
        tiles = [x._replace(label=(truth(x.name),)) for x in session.next_batch().tiles]
        assert session.accept(tiles).refused == 0
    return tiles


def relabel(session, name, *label):
    """As Browse does. With no label, the image is skipped."""
    row = next(n for n, file in enumerate(session.pile.files) if file.endswith(f"/{name}"))
    return session.accept([session.tile(row, label or None)])


def labels_in(table):
    return {x["path"].rpartition("/")[2]: x["label"] for x in rows_of(table) if x["label"]}


@pytest.fixture(autouse=True)
def quick_saves(monkeypatch):
    monkeypatch.setattr("ipumae.core.labelling.table._SETTLING_S", 0.01)


@pytest.fixture
def pool(tmp_path):
    return write_pool(tmp_path / "photos")


@pytest.fixture
def table(tmp_path):
    return tmp_path / "labels.csv"


@pytest.fixture
def session(pool, table):
    return opened(pool, table)


def rows_of(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
