"""`count`'s intervals beside ppi-python's and those of the labels alone, from 100 random labels.

The sites are the camera's three periods, and for the other sets three made-up ones whose mixes of
classes differ widely. It needs `pip install ppi-python`. Finished cells are kept in --output.
"""

from __future__ import annotations

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub.constants import HF_HOME
from PIL import Image
from scipy.special import softmax
from scipy.stats import binomtest

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.claims import run, store_features
from benchmarks.few_labels_data import DESIGN_SETS, Split, draw, load, write_table
from ipumae import api
from ipumae.core.features.extraction import Extractor
from ipumae.core.features.frozen_model import FrozenModel, in_fastest_precision
from ipumae.core.weights import load_weights
from ipumae.util.config.request import request_from
from ipumae.util.data.digests import file_digest
from ipumae.util.io.files import write_json
from ipumae.util.io.run_folder import read_document
from ipumae.util.process.ranks import Ranks
from ipumae.util.tracking.log import quietly

ROOT = Path(__file__).resolve().parents[1]
_LABELS, _SITES, _PERIODS = 100, 3, (7105, 7701)
_FIT = ("--weights", "facebook/dinov2-small", "--time_limit", "6s")
METHODS = ("count", "ppi-python", "the labels alone")
#: A child prints its own peak, since the one that its parent is told includes the parent's memory.
_MEASURED = (
    "import sys; from ipumae.__main__ import main; from benchmarks.contest import peak_memory_mb; "
    "assert not main(sys.argv[1:]); print(peak_memory_mb())"
)


def sites_of(name: str, pile: Split, seed: int) -> np.ndarray:
    if name == "camera":
        return np.digitize([int(x.stem.rpartition("_")[2]) for x in pile.files], _PERIODS)
    rng, codes = np.random.default_rng(seed), np.unique(pile.labels, return_inverse=True)[1]
    mixes = rng.dirichlet(np.ones(_SITES), codes.max() + 1)
    return np.array([rng.choice(_SITES, p=mixes[code]) for code in codes])


def peers(is_member: np.ndarray, checked: np.ndarray, others: np.ndarray) -> list[list[float]]:
    """Intervals of a share, from the checks' labels and probabilities and the others'."""
    from ppi_py import ppi_mean_ci

    if len(is_member) < 2:
        return [[0.0, 1.0]] * 2
    powered = np.nan_to_num(np.ravel(ppi_mean_ci(is_member * 1.0, checked, others, alpha=0.05)))
    alone = binomtest(int(is_member.sum()), len(is_member)).proportion_ci()
    return [powered.clip(0, 1).tolist(), [alone.low, alone.high]]


def cell(args: argparse.Namespace, name: str, seed: int) -> dict[str, Any]:
    """For the pile and for its sites: each true share, and each method's interval."""
    path = Path(args.output, name, f"counts-{seed}.json")
    if found := read_document(path):
        return found
    pile = load(name, args.root, seed)[0]
    rows, sites = draw(pile.labels, _LABELS, seed, False)[0], sites_of(name, pile, seed)
    with tempfile.TemporaryDirectory() as scratch, quietly():
        folder, table = Path(scratch), Path(scratch, "pile.csv")
        with table.open("w", newline="") as file:
            body = ((x, "train", site) for x, site in zip(pile.files, sites))
            csv.writer(file).writerows([("path", "split", "site"), *body])
        labels = write_table(folder / "labels.csv", pile[rows], picked=["random"] * _LABELS)
        run("fit", "--data_path", labels, "--unlabelled", table, "--output", folder / "fit", *_FIT)
        counts = api.count(folder / "fit", table, labels=labels, by="site", output=folder / "count")
        said: Any = api.load(folder / "fit", precision=args.precision).predict(table)
        with np.load(folder / "fit/held_out.npz") as stored:  # The peers get these too.
            held_out = dict(zip(stored["keys"][:, 0].tolist(), softmax(stored["outputs"], 1)))
    assert counts
    chances, is_checked = said.probabilities.astype(float), np.isin(np.arange(len(sites)), rows)
    for row in rows:
        chances[row] = held_out.get(file_digest(str(pile.files[row])), chances[row])
    for part, entries in (("pile", counts.totals), ("site", counts.rows)):
        found[part] = []
        for entry in entries:
            inside = sites == int(entry["site"]) if part == "site" else sites >= 0
            is_member, own = (
                pile.labels == entry["class"],
                chances[:, said.classes.index(entry["class"])],
            )
            ours = (
                [0.0, 1.0]
                if entry["low"] is None
                else [entry[x] / inside.sum() for x in ("low", "high")]
            )
            checks = inside & is_checked
            theirs = peers(is_member[checks], own[checks], own[inside & ~is_checked])
            found[part].append([is_member[inside].sum() / inside.sum(), ours, *theirs])
    write_json(path, found)
    return found


def accuracy(args: argparse.Namespace) -> None:
    for name in args.sets:
        if not Path(args.output, name).exists():
            store_features(args, name)
    cells = {name: [cell(args, name, seed) for seed in args.draws] for name in args.sets}
    print("| | Method | Intervals that hold | The worst set | Width | Beside the labels alone |")
    for part in ("pile", "site"):
        sets = [[row for x in draws for row in x[part]] for draws in cells.values()]
        widths = [
            np.mean([np.mean([np.ptp(x[n]) for x in rows]) for rows in sets]) for n in (1, 2, 3)
        ]
        for n, method in enumerate(METHODS, 1):
            held = [100 * np.mean([x[n][0] <= x[0] <= x[n][1] for x in rows]) for rows in sets]
            width = f"{100 * widths[n - 1]:.1f} | {widths[n - 1] / widths[2]:.2f}"
            print(f"| {part} | {method} | {np.mean(held):.1f} | {min(held):.1f} | {width} |")


def speed(images: int, folder: Path) -> None:
    """Small made-up files, whose made-up features as wide as DINOv2's lie in the real store."""
    os.environ.update(HF_HOME=HF_HOME, XDG_CACHE_HOME=str(folder))
    rng, files = np.random.default_rng(0), [folder / f"{n % 20}/{n}.png" for n in range(images)]
    for n, file in enumerate(files):
        file.parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(0, 60, (8, 8, 3), np.uint8) + np.uint8(n % 8 * 25)).save(file)
    labelled = Split(files[:_LABELS], np.array([f"class {n % 8}" for n in range(_LABELS)]))
    labels = write_table(folder / "labels.csv", labelled, picked=["random"] * _LABELS)
    run("fit", "--data_path", labels, "--output", folder / ".fit", *_FIT[:3], "60s", "--epochs", 1)
    request = in_fastest_precision(request_from("finetune", {"device": "cpu"}))
    extractor: Extractor = FrozenModel(
        request, Ranks(), load_weights(str(folder / ".fit"))
    ).extractor
    keys = np.array([file_digest(str(file)) for file in files], np.uint64)
    known = extractor.store.read(keys[:_LABELS]).values
    for rows in np.array_split(np.arange(_LABELS, images), images // 4000):
        extractor.store.write(keys[rows], known[rng.integers(_LABELS, size=len(rows))], 0.05)
    flags = ["--weights", folder / ".fit", "--data_path", folder / "[0-9]*/*.png", "--by", "folder"]
    flags += ["--labels", labels, "--output", folder / ".count"]
    began = time.monotonic()
    command = [sys.executable, "-c", _MEASURED, "count", *map(str, flags)]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    seconds, peak = time.monotonic() - began, float(printed.split()[-1]) / 1000
    print(f"{images:,} images in 20 folders: {seconds:.0f} s and {peak:.1f} GB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=Path(), help="holds the sets' repositories")
    parser.add_argument("--sets", nargs="+", default=list(DESIGN_SETS))
    parser.add_argument("--draws", type=int, nargs="+", default=list(range(5)))
    parser.add_argument("--precision", default="auto", help="of the peers' predictions")
    parser.add_argument("--only", choices=("accuracy", "speed"))
    parser.add_argument("--output", default="runs/claims")
    args = parser.parse_args()
    if args.only != "speed":
        accuracy(args)
    if args.only != "accuracy":
        with tempfile.TemporaryDirectory() as folder:
            speed(100_000, Path(folder))


if __name__ == "__main__":
    main()
