"""The data sets of the few-label benchmarks, and their draws. docs/benchmarks.md credits them."""

from __future__ import annotations

import csv
import importlib.util
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Callable, Dict, Sequence

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold, train_test_split

IMAGES, TEST_IMAGES = 1200, 400
#: In an uneven pool, the largest class has this many times the images of the smallest.
IMBALANCE = 10
REGRESSIONS = ("severity",)
#: The sets that the methods were designed on, and those that shaped nothing.
DESIGN_SETS = ("blood", "coffee", "elpv", "rsscn7", "trashnet", "cracks", "camera")
FRESH_SETS = ("steel", "ultrasound")
_CAMERA_CLASSES, _FRAMES_A_BURST = 10, 5

Listing = Dict[Path, object]


@dataclass(frozen=True)
class Split:
    files: list[Path]
    labels: np.ndarray
    #: The burst of each camera-trap frame. Other sets have no groups.
    groups: np.ndarray | None = None

    def __getitem__(self, rows: np.ndarray) -> Split:
        groups = None if self.groups is None else self.groups[rows]
        return Split([self.files[row] for row in rows], self.labels[rows], groups)


def load(name: str, root: Path, split_seed: int = 1) -> tuple[Split, Split]:
    """The training and the test images of one of `SETS`, or of a folder of class folders."""
    listing = SETS[name](root) if name in SETS else _class_folders(name, Path())
    if not listing:
        raise SystemExit(f"There are no images of {name} under {root}: see docs/benchmarks.md.")
    files = sorted(listing)
    bursts = np.array([_burst(file) for file in files]) if name == "camera" else None
    whole = Split(files, np.array([listing[file] for file in files]), bursts)
    whole = whole[np.random.default_rng(0).permutation(len(files))[:IMAGES]]
    rows = np.arange(len(whole.files))
    if whole.groups is not None:
        thirds = StratifiedGroupKFold(IMAGES // TEST_IMAGES, shuffle=True, random_state=split_seed)
        train, test = next(thirds.split(rows, whole.labels, whole.groups))
        return whole[train], whole[test]
    strata = whole.labels > 0.5 if name in REGRESSIONS else whole.labels
    train, test = train_test_split(
        rows, test_size=len(rows) * TEST_IMAGES // IMAGES, stratify=strata, random_state=split_seed
    )
    return whole[train], whole[test]


def draw(labels: np.ndarray, count: int, seed: int, uneven: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows that are labelled, with two of each class at least, and those of the pool.

    With `uneven` the labels' classes are even, and the pool's are thinned in a random order.
    """
    rng = np.random.default_rng(seed)
    order, classes = rng.permutation(len(labels)), np.unique(labels)
    members = [order[labels[order] == each] for each in classes]
    first = np.concatenate([rows[: count // len(classes) if uneven else 2] for rows in members])
    labelled, pool = np.split(np.r_[first, order[~np.isin(order, first)]], [count])
    if uneven:
        members = [pool[labels[pool] == each] for each in classes]
        shares = rng.permutation(float(IMBALANCE) ** -np.linspace(0, 1, len(classes)))
        scale = min(len(rows) / share for rows, share in zip(members, shares))
        pool = np.concatenate([x[: round(scale * share)] for x, share in zip(members, shares)])
    return labelled, pool


def write_table(
    path: Path, split: Split, labelled: bool = True, picked: Sequence[str] | None = None
) -> Path:
    """Every row is a training row, whatever its folders are called."""
    columns: dict[str, Any] = {"path": split.files, "split": ["train"] * len(split.files)}
    columns.update(label=split.labels if labelled else None, group=split.groups, picked=picked)
    columns = {name: cells for name, cells in columns.items() if cells is not None}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values())])
    return path


def _class_folders(inner: str, root: Path) -> Listing:
    return {x.resolve(): x.parent.name for x in (root / inner).glob("*/[!.]*.*")}


def _coffee(root: Path) -> Listing:
    folder = root.resolve() / "lara2018/classification/dataset"
    if not folder.is_dir():
        return {}
    rows = csv.DictReader((folder / "dataset.csv").read_text().splitlines())
    return {folder / "leaf" / f"{x['id']}.jpg": f"stress {x['predominant_stress']}" for x in rows}


def _cracks(root: Path) -> Listing:
    """A part is cracked if its label file marks anything."""
    folder = root.resolve() / "KolektorSDD_Yolov8_Datasets/Datasets"
    marks = [x for x in folder.glob("labels/*/*.txt") if x.stat().st_size]
    cracked = {(x.parent.name, x.stem) for x in marks}
    images = folder.glob("images/*/*.jpg")
    return {x: "defect" if (x.parent.name, x.stem) in cracked else "good" for x in images}


def _camera(root: Path) -> Listing:
    """The frames of its largest classes."""
    folder = root.resolve() / "MLWIC_examples"
    if not folder.is_dir():
        return {}
    rows = list(csv.reader((folder / "image_labels.csv").read_text().splitlines()))
    largest = dict(Counter(number for _, number in rows).most_common(_CAMERA_CLASSES))
    return {folder / "images" / name: f"class {n}" for name, n in rows if n in largest}


def _burst(frame: Path) -> int:
    return int(frame.stem.rpartition("_")[2]) // _FRAMES_A_BURST


def _steel(root: Path) -> Listing:
    images = root.resolve().glob("NEU-DET-Steel-Surface-Defect-Detection/IMAGES/*.jpg")
    return {x: x.stem.rpartition("_")[0] for x in images}


def _tiles(root: Path) -> Listing:
    images = root.resolve().glob("Magnetic-tile-defect-datasets*/MT_*/Imgs/*.jpg")
    return {x: x.parts[-3][len("MT_") :] for x in images}


def solar_cells() -> dict[Path, float]:
    """Each image's probability of a defect."""
    package = importlib.util.find_spec("elpv_dataset")
    if package is None or package.origin is None:
        raise SystemExit("The solar cells come with a package: pip install elpv-dataset")
    table = next(Path(package.origin).parent.rglob("labels.csv"))
    rows = map(str.split, table.read_text().splitlines())
    return {table.parent / row[0]: float(row[1]) for row in rows}


#: Each takes the folder that holds the clones of the sets' repositories.
SETS: dict[str, Callable[[Path], Listing]] = {
    "blood": partial(_class_folders, "Blood-Cell-Classification/PBC_dataset_normal_DIB"),
    "coffee": _coffee,
    "elpv": lambda _: {x: "defect" if p > 0.5 else "clear" for x, p in solar_cells().items()},
    "rsscn7": partial(_class_folders, "RSSCN7"),
    "trashnet": partial(_class_folders, "Trash-Classification-/dataset-resized"),
    "cracks": _cracks,
    "camera": _camera,
    "tiles": _tiles,
    "steel": _steel,
    "ultrasound": partial(_class_folders, "BMI702_project/Dataset_BUSI_with_GT"),
    "severity": lambda _: dict(solar_cells()),
}
