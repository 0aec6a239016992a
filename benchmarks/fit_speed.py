"""How soon `fit` has its models, beside transformers' pass over the same images.

Each command is a new process, timed from its start, and the feature store begins empty.
"""

from __future__ import annotations

import argparse
import csv
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.few_labels import write_tables
from benchmarks.few_labels_data import draw, load
from ipumae.core.features.folds import deal_folds
from ipumae.core.features.sources import part_weights
from ipumae.core.features.workspace import Workspace
from ipumae.core.weights import load_weights

ROOT = Path(__file__).resolve().parents[1]
START = "facebook/dinov2-small"
_LABELS, _MORE = 100, 20
_MANY_LABELS, _MANY_IMAGES, _CLASSES = 5000, 100_000, 10


def models_written(tables: dict[str, Path], folder: Path) -> tuple[list[float], float]:
    """The seconds at which a fit wrote each model, and at which it ended."""
    from huggingface_hub.constants import HF_HOME

    flags = [x for name, path in tables.items() for x in (f"--{name}", str(path))]
    command = [sys.executable, str(ROOT / "ipumae.py"), "fit", *flags, "--weights", START]
    command += ["--output", str(folder / "fit")]
    cache = {"XDG_CACHE_HOME": str(folder), "HF_HOME": HF_HOME, "PYTHONUNBUFFERED": "1"}
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env={**os.environ, **cache}) as job:
        times = [time.monotonic() - began for line in job.stdout or () if b"Wrote " in line]
    assert job.returncode == 0
    return times, time.monotonic() - began


def fits(name: str, root: Path, folder: Path) -> None:
    train, test = load(name, root)
    with (folder / "all.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path",), *((x,) for x in train.files)])
    began = time.monotonic()
    peer = [sys.executable, f"{ROOT}/benchmarks/few_labels_expert.py", f"{folder}/all.csv"]
    print(subprocess.run(peer, check=True, stdout=subprocess.PIPE, text=True).stdout, end="")
    print(f"transformers' whole process: {time.monotonic() - began:.1f} s")

    labelled, pool = draw(train.labels, _LABELS, 0, False)
    for title, more in (("First fit", 0), (f"With {_MORE} more labels", _MORE)):
        parts = train[np.r_[labelled, pool[:more]]], train[pool[more:]], test[pool[:0]]
        times, end = models_written(write_tables(folder, *parts), folder)
        print(f"{title}: first model {times[0]:.1f} s, best {times[-1]:.1f} s, end {end:.1f} s")
    sizes = {x: x.stat().st_size for x in (folder / "fit").rglob("*") if x.is_file()}
    share = sum(sizes.values()) / sizes[folder / "fit/model.safetensors"]
    print(f"The folder is {share:.2f} times its model.")


def heads() -> None:
    """What a fit solves for so many images, on made-up features as wide as the start's."""
    spec = load_weights(START).spec.changed(pool="summary")
    rng, width = np.random.default_rng(0), spec.pooled_width
    labels = rng.integers(_CLASSES, size=_MANY_LABELS + _MANY_IMAGES)
    centres = 0.05 * rng.standard_normal((_CLASSES, width), np.float32)
    features = np.empty((len(labels), width), np.float16)
    for row, label in zip(features, labels):
        row[:] = centres[label] + rng.standard_normal(width, np.float32)
    began, rows = time.monotonic(), np.arange(_MANY_LABELS)
    parts = features[:_MANY_LABELS], features[_MANY_LABELS:]
    space = Workspace.of(*parts, labels[rows], rows, _CLASSES, part_weights(spec))
    del features, parts, row  # As in a fit, which keeps only their components.
    rest = rows[deal_folds(labels[rows], rows, 5, 0) > 0]  # 1,000 labels are enough to score by.
    for solve in (space.alone, space.with_pool):
        solve(rest)
    space.on_features(space.with_pool(rows))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"Heads for {_MANY_LABELS:,} labels and {_MANY_IMAGES:,} unlabelled images of {width:,} "
        f"features: {time.monotonic() - began:.0f} s, and {peak:.1f} GB for the whole process."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=Path(), help="holds the sets' repositories")
    parser.add_argument("--set", default="trashnet", help="one of few_labels.py's")
    parser.add_argument("--only", choices=("fits", "heads"))
    args = parser.parse_args()
    if args.only != "heads":
        with tempfile.TemporaryDirectory() as folder:
            fits(args.set, args.root, Path(folder))
    if args.only != "fits":
        heads()


if __name__ == "__main__":
    main()
