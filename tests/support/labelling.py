"""A labelling session on made-up images, whose names give their classes."""

import csv

import numpy as np

from ipumae.core.labelling.job import open_session
from ipumae.core.labelling.source import Source, first_start, on_one_device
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


def opened(pool, output, classes=CLASSES, **flags):
    """With all its features."""
    own = LabelSettings(str(pool), str(output), tuple(classes))
    request = request_from("finetune", {"data_path": str(pool), "precision": "fp32", **flags})
    request = on_one_device(request, "label")
    session, facts = open_session(own, request)
    session.compute(source := Source(first_start("none", facts), request, facts))
    return session, source.reader


def answer(session, batches=1):
    for _ in range(batches):
        tiles = [x._replace(label=(truth(x.name),)) for x in session.next_batch()[0]]
        assert session.accept(tiles) == 0
    return tiles


def rows_of(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
