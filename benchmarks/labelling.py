"""`label` on the sets of `few_labels.py`, with the true labels standing in for its user.

The batches come from the session that the page calls. `fit` then learns from the first 100 labels,
beside 100 random ones and the expert with 300, all on DINOv2-small. Finished cells
are kept in --output.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from huggingface_hub.constants import HF_HOME
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import few_labels, few_labels_expert
from benchmarks.few_labels_data import DESIGN_SETS, Split, draw, load
from benchmarks.labelling_user import answer, labelled_by, linked, share_found
from ipumae.core.fit import policy
from ipumae.core.labelling.browsing import Filters, Overview
from ipumae.core.labelling.job import open_session
from ipumae.core.labelling.source import Source, first_start, on_one_device
from ipumae.util.config.labelling import LabelSettings
from ipumae.util.config.request import request_from
from ipumae.util.data.digests import digests
from ipumae.util.io.files import write_json
from ipumae.util.io.run_folder import read_document

ROOT = Path(__file__).resolve().parents[1]
_LABELS, _EXPERTS_LABELS, _LAST_LABELS = 100, 300, 200
_FIT: dict[str, Any] = {"weights": few_labels_expert.DINOV2, "best_metric": "balanced_acc"}


def thinned(train: Split, seed: int) -> tuple[Split, str]:
    """With one class cut down to 2% of the images, or to ten; and that class."""
    rng, (classes, counts) = (
        np.random.default_rng(seed),
        np.unique(train.labels, return_counts=True),
    )
    rare = "defect" if "defect" in classes else str(rng.choice(classes[counts >= 30]))
    others = np.flatnonzero(train.labels != rare)
    members = rng.permutation(np.flatnonzero(train.labels == rare))
    return train[np.r_[others, members[: max(10, len(others) // 49)]]], rare


def cell(args: argparse.Namespace, name: str, seed: int) -> dict[str, Any]:
    folder = Path(args.output, Path(name).name, f"draw-{seed}")
    if found := read_document(folder / "cell.json"):
        return found
    train, test = load(name, args.root)
    user = labelled_by(train, _LAST_LABELS, seed)
    first, later = np.split(np.array(user.keys), 2)
    found = {"first_keys": first.sum() / _LABELS, "later_keys": later.sum() / _LABELS}
    found["rare"] = share_found(*thinned(train, seed), _LABELS, seed)
    arms = {
        "chosen": (user.rows[:_LABELS], user.picked[:_LABELS]),
        "random": (draw(train.labels, _LABELS, seed, False)[0], None),
    }
    for arm, (rows, picked) in arms.items():
        pool = train[np.setdiff1d(np.arange(len(train.files)), rows)]
        tables = few_labels.write_tables(folder, train[rows], pool, test, picked)
        summary = few_labels.fitted(folder / "fit", **tables, **_FIT)
        found[arm] = summary["test"]["score"]
        shutil.rmtree(folder / "fit")
    others = train[draw(train.labels, _EXPERTS_LABELS, seed, False)[0]]
    found["expert"] = few_labels_expert.score(others, test, Path(args.output))
    write_json(folder / "cell.json", found)
    return found


def accuracy(args: argparse.Namespace) -> None:
    print("| Data | Expert, 300 | Random, 100 | Chosen, 100 | Keys, to 100 | To 200 | Found |")
    cells = {name: [cell(args, name, seed) for seed in args.draws] for name in args.sets}
    cells["Mean"] = [x for draws in cells.values() for x in draws]
    for name, draws in cells.items():
        keys = ("expert", "random", "chosen", "first_keys", "later_keys", "rare")
        values = np.mean([[x[key] for key in keys] for x in draws], 0)
        print("| {} | {:.1f} | {:.1f} | {:.1f} | {:.2f} | {:.2f} | {:.0f} |".format(name, *values))


def first_images(train: Split, folder: Path) -> None:
    """A new process with an empty store, until it has sent the first batch's pictures."""
    linked(train, folder / "images", 0)
    command = [sys.executable, str(ROOT / "ipumae.py"), "label", "--no_browser"]
    command += ["--data_path", str(folder / "images"), "--output", str(folder / "labels.csv")]
    began, env = time.monotonic(), {**os.environ, "XDG_CACHE_HOME": str(folder), "HF_HOME": HF_HOME}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env, text=True) as job:
        try:
            address = next(line.strip() for line in job.stdout or () if line.startswith("http"))

            def get(path: str) -> bytes:
                return urllib.request.urlopen(address.replace("/?", f"/{path}?")).read()

            while not (batch := json.loads(get("batch")))["tiles"]:
                time.sleep(0.3)
            assert all(get(f"image/{tile['id']}") for tile in batch["tiles"])
            seconds = time.monotonic() - began
            print(f"The first images: {seconds:.1f} s, chosen among {batch['server']['computed']}.")
        finally:
            job.terminate()


def next_batches(images: int, folder: Path) -> None:
    """Small made-up files, whose made-up features as wide as DINOv2's lie in the real store."""
    rng, classes = np.random.default_rng(0), tuple("abcdefgh")
    (pool := folder / str(images)).mkdir()
    for n in range(images):
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(pool / f"{n}.png")
    own = LabelSettings(str(pool), str(folder / f"{images}.csv"), classes)
    request = on_one_device(request_from("finetune", {"data_path": own.data_path}), "label")
    session, facts = open_session(own, request)
    source, pile = Source(first_start(None, facts), request, facts), session.pile
    truths = rng.integers(len(classes), size=images)
    with source.devices.leading():
        source.settle(pile.samples)
        source.look_at(pile.samples.subset(np.arange(1)))
        store = source.devices.model.extractor.store
    centres = 0.1 * rng.standard_normal((len(classes), store.width), np.float32)
    for rows in np.array_split(np.arange(images), images // 1000):
        features = centres[truths[rows]] + rng.standard_normal((len(rows), store.width), np.float32)
        store.write(digests(pile.samples.subset(rows)), features.astype(np.float16), 0.05)
    began = time.monotonic()
    pile.compute(Source(first_start(None, facts), request, facts))
    reading, tiles, seconds = time.monotonic() - began, session.next_batch().tiles, []
    for _ in range(25):
        began = time.monotonic()
        answer(session, tiles, [classes[truths[pile.rows_by_id[x.id]]] for x in tiles])
        tiles = session.next_batch().tiles
        seconds.append(time.monotonic() - began)
    session.thinker.think()
    began = time.monotonic()
    Overview(session).page(Filters(name="a"), 0)
    print(
        f"{images:,} images, read from the store in {reading:.0f} s. The next batch, up to 500 "
        f"labels: {np.median(seconds):.2f} s, and at most {max(seconds):.2f} s. A page of the "
        f"grid: {time.monotonic() - began:.2f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=Path(), help="holds the sets' repositories")
    parser.add_argument("--sets", nargs="+", default=list(DESIGN_SETS[:6]))
    parser.add_argument("--draws", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--only", choices=("accuracy", "speed"))
    parser.add_argument("--heads_only", action="store_true", help="let fit train no network")
    parser.add_argument("--output", default="runs/labelling")
    args = parser.parse_args()
    if args.heads_only:
        mock.patch.object(policy, "train", lambda *_: None).start()
    if args.only != "speed":
        accuracy(args)
    if args.only != "accuracy":
        with tempfile.TemporaryDirectory() as folder:
            first_images(load("trashnet", args.root)[0], Path(folder))
            os.environ.update(HF_HOME=HF_HOME, XDG_CACHE_HOME=folder)
            for images in args.images:
                next_batches(images, Path(folder))


if __name__ == "__main__":
    main()
