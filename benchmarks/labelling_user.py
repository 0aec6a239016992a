"""A user of `label` who knows the true labels, through the session that the page calls."""

from __future__ import annotations

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np

from benchmarks.few_labels_data import Split, write_table
from ipumae.core.labelling.job import open_session
from ipumae.core.labelling.session import BATCH, Session, Tile
from ipumae.core.labelling.source import Source, first_start, on_one_device
from ipumae.util.config.labelling import LabelSettings
from ipumae.util.config.request import request_from
from ipumae.util.tracking.log import quietly


@dataclass(frozen=True)
class Labelled:
    rows: np.ndarray
    labels: np.ndarray
    picked: list[str]
    #: The keys of each batch.
    keys: list[int]
    #: The page's last score, and its model's true accuracy on the images that have no label.
    score: Any
    accuracy: float


def answer(session: Session, tiles: Sequence[Tile], labels: Sequence[str]) -> int:
    """Accepts a batch, and counts the keys: a letter to reach an image, its class, and Enter."""
    keys, selected = 1, 0
    for place, (tile, label) in enumerate(zip(tiles, labels)):
        if tile.label != (label,):
            keys, selected = keys + 1 + (place != selected), place + 1
    session.accept([tile._replace(label=(label,)) for tile, label in zip(tiles, labels)])
    return keys


def linked(train: Split, folder: Path, seed: int) -> dict[str, int]:
    """Each draw gives the images other names, and so other lots. Returns each name's row."""
    folder.mkdir()
    rows = {f"{seed}-{n}{file.suffix}": n for n, file in enumerate(train.files)}
    for name, row in rows.items():
        (folder / name).symlink_to(train.files[row])
    return rows


@contextlib.contextmanager
def session_of(train: Split, seed: int) -> Iterator[tuple[Session, dict[str, int]]]:
    """With all its features, and each image's row by its name."""
    with tempfile.TemporaryDirectory() as name, quietly():
        rows = linked(train, Path(name, "images"), seed)
        links = Split([Path(name, "images", x) for x in rows], train.labels, train.groups)
        pool = write_table(Path(name, "pool.csv"), links, labelled=False)
        own = LabelSettings(str(pool), f"{name}/labels.csv", tuple(np.unique(train.labels)))
        request = on_one_device(request_from("finetune", {"data_path": own.data_path}), "label")
        session, facts = open_session(own, request)
        session.pile.compute(Source(first_start(None, facts), request, facts))
        yield session, rows


def labelled_by(train: Split, count: int, seed: int, corrected: float = 1.0) -> Labelled:
    """The user corrects this share of the wrong suggestions, and is right where there is none."""
    rng, keys = np.random.default_rng(seed), []
    given: dict[int, tuple[str, bool]] = {}
    with session_of(train, seed) as (session, rows):
        for _ in range(count // BATCH):
            tiles = session.next_batch()[0]
            labels = [
                x.label[0] if x.label and rng.random() >= corrected else train.labels[rows[x.name]]
                for x in tiles
            ]
            keys.append(answer(session, tiles, list(map(str, labels))))
            given.update({rows[x.name]: (str(y), x.is_random) for x, y in zip(tiles, labels)})
        opinions = session.thinker.think()
    assert opinions
    said = np.array(opinions.learner.classes)[opinions.assessment.said]
    truths = train.labels[[rows[Path(file).name] for file in session.pile.files]]
    is_right = np.delete(said == truths, opinions.learner.rows)
    labels_given, is_random = zip(*given.values())
    picked = ["random" if x else "model" for x in is_random]
    found = np.array(list(given)), np.array(labels_given), picked, keys
    return Labelled(*found, opinions.assessment.score, 100 * float(is_right.mean()))


def share_found(train: Split, rare: str, count: int, seed: int) -> float:
    """The percentage of a class's other images that so many labels find, from one example."""
    with session_of(train, seed) as (session, rows):
        members = [
            n for n, x in enumerate(session.pile.files) if train.labels[rows[Path(x).name]] == rare
        ]
        answer(session, [session.tile(members[0])], [rare])
        found = 0
        for _ in range(count // BATCH):
            tiles = session.likeliest(rare).tiles
            answer(session, tiles, labels := [str(train.labels[rows[x.name]]) for x in tiles])
            found += labels.count(rare)
    return 100 * found / (len(members) - 1)
