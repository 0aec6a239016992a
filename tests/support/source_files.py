"""Small data sets on disk, for the tests of sources, packs and the audit."""

from __future__ import annotations

import io
import os
import tarfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image


def pixels_of(name: str, shape=(6, 8, 3)) -> np.ndarray:
    """A picture that depends only on its name."""
    return np.random.default_rng(zlib.crc32(os.fsencode(name))).integers(0, 256, shape, np.uint8)


def png_of(name: str, shape=(6, 8, 3)) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels_of(name, shape)).save(buffer, "PNG")
    return buffer.getvalue()


def make_tree(root: Path, *names: str, shape=(6, 8, 3)) -> str:
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(png_of(name, shape))
    return str(root)


def make_table(root: Path, text: str) -> str:
    """Write a comma-separated table, and an image for each row's first cell."""
    make_tree(root, *(line.split(",")[0] for line in text.splitlines()[1:]))
    (root / "table.csv").write_text(text, encoding="utf-8")
    return str(root / "table.csv")


def make_tar(path: Path, files: dict[str, bytes], mode="w", **options) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, **options) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return str(path)


def contents(dataset) -> dict:
    """{split: {relative name: its class, a set of classes, or None if it is ignored}}."""

    def label(value):
        if value.max() < 0:
            return None
        if value.ndim == 0:
            return dataset.classes[value]
        return {name for name, on in zip(dataset.classes, value) if on > 0}

    return {
        split: dict(zip(part.names, map(label, part.labels)))
        for split, part in dataset.splits.items()
    }
