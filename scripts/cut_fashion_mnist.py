"""Cut the demo's sample out of Fashion-MNIST, or write the whole data set as a pack.

The source is the four idx files, which Debian's `dataset-fashion-mnist` package installs.
"""

from __future__ import annotations

import argparse
import gzip
import logging
import sys
import zipfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from ipumae.util.data.dataset import dataset_from_arrays  # noqa: E402
from ipumae.util.data.pack.writer import write_pack  # noqa: E402
from ipumae.util.errors import UserError  # noqa: E402
from ipumae.util.io.files import atomic  # noqa: E402
from ipumae.util.process.exits import exit_code_of  # noqa: E402

CLASSES = (
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle_boot",
)
PER_CLASS = {"train": 800, "test": 200}


def read_idx(path: Path) -> np.ndarray:
    """An idx file of bytes: a four-byte tag that ends in the rank, the shape, then the values."""
    if not path.is_file():
        raise UserError(f"{path} does not exist. Install dataset-fashion-mnist or pass --source.")
    data = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def read_splits(source: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    return {
        split: (
            read_idx(source / f"{stem}-images-idx3-ubyte.gz"),
            read_idx(source / f"{stem}-labels-idx1-ubyte.gz"),
        )
        for split, stem in (("train", "train"), ("test", "t10k"))
    }


def write_sample(splits: dict[str, tuple[np.ndarray, np.ndarray]], path: Path) -> None:
    """Write the first images of each class, in their original order."""
    arrays = {"classes": np.array(CLASSES)}
    for split, (images, labels) in splits.items():
        firsts = [np.flatnonzero(labels == c)[: PER_CLASS[split]] for c in range(len(CLASSES))]
        rows = np.sort(np.concatenate(firsts))
        arrays.update({f"{split}_images": images[rows], f"{split}_labels": labels[rows]})
    with atomic(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, array in arrays.items():
            entry = zipfile.ZipInfo(f"{name}.npy")  # Its date is fixed, so the bytes repeat.
            entry.compress_type = zipfile.ZIP_DEFLATED
            with archive.open(entry, "w") as file:
                np.save(file, array, allow_pickle=False)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--output", type=Path, default=ROOT / "assets" / "fashion-mnist.npz")
    target.add_argument("--full", type=Path, metavar="DIR", help="write all images as a pack")
    args = parser.parse_args(argv)
    splits = read_splits(args.source)
    if args.full:
        write_pack(args.full, dataset_from_arrays(splits, CLASSES), decoded=True)
    else:
        write_sample(splits, args.output)
    return 0


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    sys.exit(exit_code_of(lambda: main(sys.argv[1:])))
