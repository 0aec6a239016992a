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

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import few_labels, few_labels_expert
from benchmarks.few_labels_data import DESIGN_SETS, Split, draw, load
from benchmarks.labelling_user import answer, labelled_by, linked
from ipumae.core.features.sources import part_weights
from ipumae.core.fit import policy
from ipumae.core.labelling.embedding import Embedder
from ipumae.core.labelling.pool import Pool
from ipumae.core.labelling.session import Session
from ipumae.core.labelling.table import LabelTable
from ipumae.core.weights import load_weights
from ipumae.util.data.choices import Choices
from ipumae.util.data.samples import ArraySamples
from ipumae.util.io.files import write_json
from ipumae.util.io.run_folder import read_document

ROOT = Path(__file__).resolve().parents[1]
_LABELS, _EXPERTS_LABELS, _LAST_LABELS = 100, 300, 200
_FIT: dict[str, Any] = {"weights": few_labels_expert.DINOV2, "best_metric": "balanced_acc"}


def cell(args: argparse.Namespace, name: str, seed: int) -> dict[str, Any]:
    folder = Path(args.output, Path(name).name, f"draw-{seed}")
    if found := read_document(folder / "cell.json"):
        return found
    train, test = load(name, args.root)
    user = labelled_by(train, _LAST_LABELS, seed)
    first, later = np.split(np.array(user.keys), 2)
    found = {"first_keys": first.sum() / _LABELS, "later_keys": later.sum() / _LABELS}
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
    print("| Data | Expert, 300 | Random, 100 | Chosen, 100 | Keys, to 100 | Keys, 101 to 200 |")
    cells = {name: [cell(args, name, seed) for seed in args.draws] for name in args.sets}
    cells["Mean"] = [x for draws in cells.values() for x in draws]
    for name, draws in cells.items():
        keys = ("expert", "random", "chosen", "first_keys", "later_keys")
        values = np.mean([[x[key] for key in keys] for x in draws], 0)
        print("| {} | {:.1f} | {:.1f} | {:.1f} | {:.2f} | {:.2f} |".format(name, *values))


def first_images(train: Split, folder: Path) -> None:
    """A new process with an empty store, until it has sent the first batch's pictures."""
    from huggingface_hub.constants import HF_HOME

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
            print(f"The first images: {seconds:.1f} s, chosen among {batch['computed']}.")
        finally:
            job.terminate()


def next_batches(images: int, folder: Path) -> None:
    """On made-up features as wide as DINOv2's, with a real table."""
    spec = load_weights("facebook/dinov2-small").spec.changed(pool="summary")
    rng, width, classes = np.random.default_rng(0), spec.pooled_width, tuple("abcdefgh")
    truths = rng.integers(8, size=images)
    centres = 0.1 * rng.standard_normal((8, width), np.float32)
    pool = Pool(ArraySamples(np.zeros((images, 1, 1))), np.zeros(images, bool))
    table = LabelTable(folder / f"{images}.csv", pool, Choices(), None, False)
    session = Session(pool.samples, table, classes, 0.0)
    embedder = Embedder(images, part_weights(spec))
    for part in np.array_split(truths, images // 1000):
        features = centres[part] + rng.standard_normal((len(part), width), np.float32)
        small = rng.standard_normal((len(part), 3072), np.float32)
        session.embedding = embedder.add(features, small, np.ones(len(part), bool))
    tiles, seconds = session.next_batch()[0], []
    for _ in range(25):
        began = time.monotonic()
        answer(session, tiles, [classes[truths[x.id]] for x in tiles])
        tiles = session.next_batch()[0]
        seconds.append(time.monotonic() - began)
    print(
        f"The next batch of {images:,} images, up to 500 labels: {np.median(seconds):.2f} s, and "
        f"at most {max(seconds):.2f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=Path(), help="holds the sets' repositories")
    parser.add_argument("--sets", nargs="+", default=list(DESIGN_SETS[:5]))
    parser.add_argument("--draws", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", choices=("accuracy", "speed"))
    parser.add_argument("--heads_only", action="store_true", help="let fit train no network")
    parser.add_argument("--output", default="runs/labelling")
    args = parser.parse_args()
    if args.heads_only:
        mock.patch.object(policy, "train").start()
    if args.only != "speed":
        accuracy(args)
    if args.only != "accuracy":
        with tempfile.TemporaryDirectory() as folder:
            first_images(load(args.sets[-1], args.root)[0], Path(folder))
            for images in (10_000, 100_000):
                next_batches(images, Path(folder))


if __name__ == "__main__":
    main()
