"""A large pile: what a full store costs and saves, what 16 bits change, and the cascade."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, cast
from unittest import mock

import numpy as np
from huggingface_hub.constants import HF_HOME
from sklearn.metrics import balanced_accuracy_score

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.few_labels import fitted, write_tables
from benchmarks.few_labels_data import DESIGN_SETS, Split, draw, load
from benchmarks.few_labels_expert import DINOV2
from ipumae import api
from ipumae.core.backends.native.allocator import keep_freed_memory
from ipumae.core.features.store import Store
from ipumae.core.fit import policy
from ipumae.util.tracking.log import quietly

_STORED, _STORE_FILES, _WIDTH, _PART = 200_000, 3300, 9219, 96


def seconds_of(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def quick_fit(args: argparse.Namespace, name: str, seed: int) -> tuple[Path, Split, Split]:
    """Its folder, its pile and its test images. The fit stores the features of all."""
    train, test = load(name, args.root)
    labelled, pool = (train[rows] for rows in draw(train.labels, 100, seed, False))
    folder = args.output / Path(args.weights).name / f"{name}-{seed}"
    tables = write_tables(folder, labelled, pool, test)
    fitted(folder / "fit", **tables, weights=args.weights, student="quick")
    return folder / "fit", pool, test


def accuracy(args: argparse.Namespace) -> None:
    print("| | The teacher | The student | The cascade | Its `ok` answers | Of those, right |")
    for name in args.sets:
        rows = []
        for seed in args.draws:
            folder, _, test = quick_fit(args, name, seed)
            student, teacher = api.load(folder), api.load(folder / "teacher.safetensors")
            said: list[Any] = [teacher.predict(test.files), student.predict(test.files)]
            said.append(both := student.predict(test.files, cascade=True))
            is_ok, is_right = np.array(both.status) == "ok", said[2].labels == test.labels
            scores = [balanced_accuracy_score(test.labels, x.labels) for x in said]
            rows.append([*scores, is_ok.mean(), is_right[is_ok].mean() if is_ok.any() else np.nan])
        print(f"| {name} | {' | '.join(f'{100 * x:.1f}' for x in np.nanmean(rows, 0))} |")


def precision(args: argparse.Namespace) -> None:
    """A fit's limits come from its stored features, which have 16 bits where that is faster."""
    for name in args.sets:
        folder, pool, _ = quick_fit(args, name, 0)
        stored, exact = cast(
            Any,
            (
                api.load(folder / "teacher.safetensors", precision=asked).predict(pool.files[:200])
                for asked in ("auto", "fp32")
            ),
        )
        is_other = np.array(stored.labels) != np.array(exact.labels)
        statuses = np.array([stored.status, exact.status])
        print(
            f"{name}: of {len(is_other)} images, float32 changes {is_other.sum()} labels, "
            f"{(is_other & (statuses == 'ok').any(0)).sum()} of them ok, and "
            f"{(statuses[0] != statuses[1]).sum()} statuses."
        )


def speed(args: argparse.Namespace) -> None:
    folder, pool, _ = quick_fit(args, args.sets[0], 0)
    student, teacher = api.load(folder), api.load(folder / "teacher.safetensors")
    stored = seconds_of(lambda: teacher.predict(pool.files))
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, XDG_CACHE_HOME=empty):
        teacher.predict(pool.files[:200])  # This builds the kernels.
        new = seconds_of(lambda: teacher.predict(pool.files))
        alone = seconds_of(lambda: student.predict(pool.files))
        both = seconds_of(lambda: student.predict(pool.files, cascade=True))
    times = {"new": new, "stored": stored, "by the student": alone, "by the cascade": both}
    for name, seconds in times.items():
        print(f"{len(pool.files) / seconds:.1f} images a second, {name}.")


def full_store(_: argparse.Namespace) -> None:
    """What `label` asks of the store for each part of new images."""
    rng, values = np.random.default_rng(0), np.ones((_PART, _WIDTH), np.float16)

    def parts(store: Store) -> None:
        for _ in range(20):
            keys = rng.integers(1 << 63, size=_PART, dtype=np.uint64)
            store.read(keys)
            store.write(keys, values, 0.05)

    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
        empty, store = seconds_of(lambda: parts(Store("empty", _WIDTH))), Store("full", _WIDTH)
        for keys in np.array_split(np.arange(1, _STORED + 1, dtype=np.uint64), _STORE_FILES):
            store.write(keys, values[: len(keys)], 0.05)
        assert len(store) == _STORED
        added = seconds_of(lambda: parts(Store("full", _WIDTH))) - empty
    print(f"{_STORED:,} stored images add {1000 * added / (20 * _PART):.2f} ms to each new one.")


def main() -> None:
    parts = {x.__name__: x for x in (accuracy, precision, speed, full_store)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=Path(), help="holds the sets' repositories")
    parser.add_argument("--sets", nargs="+", default=list(DESIGN_SETS[:5]))
    parser.add_argument("--draws", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--weights", default=DINOV2, help="the teacher's start")
    parser.add_argument("--output", type=Path, default=Path("runs/large_piles"))
    args = parser.parse_args()
    os.environ["HF_HOME"] = HF_HOME  # The hub's cache would move with ours.
    keep_freed_memory()  # As the commands do.
    with mock.patch.object(policy, "train", lambda *_: None), quietly():
        for name in args.only:
            parts[name](args)


if __name__ == "__main__":
    main()
