"""Result files. Each is written as its rows arrive, and appears whole or not at all."""

from __future__ import annotations

import contextlib
import csv
import itertools
import logging
import os
import re
import tempfile
import zipfile
from pathlib import Path
from typing import IO, Callable, Iterable, Iterator, Sequence

import numpy as np
from PIL import Image, PngImagePlugin

from ..errors import UserError
from .files import atomic, writing
from .text import spreadsheet_safe

# Spreadsheets also split at these, which would let the rest of a name start a cell.
_SPLITS_A_CELL = re.compile(r"[;\t\r]")
_FEATURES_MARK = b"ipumae features, format version 1"
_PICTURE_MARK = "ipumae reconstruct"
log = logging.getLogger("ipumae")


def check_writable(path: Path, suffixes: Sequence[str]) -> None:
    """Check the output path now, and not after hours of work."""
    with writing(path):
        if path.suffix.lower() not in suffixes or (path.exists() and not path.is_file()):
            raise UserError(f"--output {path} must name a {' or '.join(suffixes)} file.")
        if path.exists() and not os.access(path, os.W_OK):
            raise UserError(f"--output {path} is read-only. Choose another file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


def write_table(
    path: Path,
    header: Sequence[str],
    rows: Iterable[Sequence[str | float]],
    bom: bool = False,
    exact: bool = False,
) -> int:
    """CSV or, by the suffix, TSV, in UTF-8. No text becomes a formula. Returns the row count.

    Numbers have six decimals, or if `exact` all their digits.
    """
    digits = "" if exact else ".6f"
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    encoding, count, is_ascii = "utf-8-sig" if bom else "utf-8", -1, True
    with atomic(path) as scratch:  # noqa: SIM117
        with open(scratch, "w", encoding=encoding, errors="backslashreplace", newline="") as file:
            plain, quoted = (
                csv.writer(file, delimiter=delimiter, lineterminator="\n", quoting=quoting)
                for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
            )
            for row in itertools.chain([header], rows):
                cells = [
                    spreadsheet_safe(x) if isinstance(x, str) else format(x, digits) for x in row
                ]
                text = "".join(cells)
                (quoted if _SPLITS_A_CELL.search(text) else plain).writerow(cells)
                count, is_ascii = count + 1, is_ascii and text.isascii()
    if not (is_ascii or bom):
        log.info("Some names go beyond ASCII. For Excel to show them, pass --bom.")
    return count


def write_features(
    path: Path, batches: Callable[[], Iterable[tuple[Sequence[str], np.ndarray]]]
) -> int:
    """An .npz of `paths` [N] and float32 `features` [N, width]. Returns N.

    An array starts with its shape, so the batches are read once for that and once for each array.
    """
    count, width, longest = 0, 0, 1
    for paths, features in batches():
        count, width = count + len(paths), features.shape[1]
        longest = max([longest, *map(len, paths)])
    with atomic(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        archive.comment = _FEATURES_MARK
        with _array(archive, "paths", f"<U{longest}", (count,)) as member:
            for paths, _ in batches():
                member.write(np.array(paths, f"<U{longest}").tobytes())
        with _array(archive, "features", "<f4", (count, width)) as member:
            for _, features in batches():
                member.write(features.astype("<f4").tobytes())
    return count


@contextlib.contextmanager
def _array(
    archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...]
) -> Iterator[IO[bytes]]:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        header = {"descr": dtype, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
        yield member


def marked(mark: str) -> PngImagePlugin.PngInfo:
    """PNG metadata that marks a picture as ours. An editor replaces it when it saves."""
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", mark)
    return notes


def write_picture(path: Path, picture: Image.Image) -> None:
    with atomic(path) as scratch:
        picture.save(scratch, "PNG", pnginfo=marked(_PICTURE_MARK))


def is_our_picture(path: Path, mark: str = _PICTURE_MARK) -> bool:
    with open(path, "rb") as file:
        return f"tEXtSoftware\0{mark}".encode() in file.read(256)
