"""What `review` writes: two tables, one more to train from, and a page of pictures."""

from __future__ import annotations

import base64
import hashlib
import io
import itertools
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from ..config.keywords import command_line
from ..data.codecs.picture import BadImage
from ..data.dataset import DataSet
from ..data.images.reader import Reader
from ..data.listing import SourceTable
from ..data.samples import Samples
from ..data.tables.cells import path_cell
from ..io.files import atomic
from ..io.provenance import refuse_to_replace, remember
from ..io.result_files import write_table
from .next_table import extended, label_cell, made_from, path_of, with_cells
from .page import write_page
from .pictures import preview

_FILES = ("label_next_all.csv", "label_next.csv", "suspect_labels.csv", "pool.csv", "review.html")
_ALL, _NEXT, _SUSPECTS, _POOL, _PAGE = _FILES
#: A label is shown as suspect from this probability of being wrong, or this many typical errors.
_LIKELY_WRONG, _LARGE_ERROR = 0.5, 2.0
_MOST_PAIRS, _SIDE = 24, 224

log = logging.getLogger("ipumae")


class Case(NamedTuple):
    samples: Samples
    place: int
    score: float
    #: The model's answer, in the form of a label, if there is a model.
    suggested: Any
    is_random: bool = False


def refuse_to_lose_labels(folder: Path) -> None:
    """An earlier review's tables may have been filled in since."""
    for name in _FILES:
        refuse_to_replace(folder / name, "Choose another --output")


@dataclass(frozen=True)
class Review:
    data: DataSet
    suspects: Sequence[Case]
    to_label: Sequence[Case]
    duplicates: Sequence[Sequence[tuple[str, Samples, int]]]
    reader: Reader
    notes: Sequence[str]
    table: SourceTable | None
    #: Those of the `fit` that reads the filled-in table.
    flags: Mapping[str, Any]
    #: By heading, a cell for each of `to_label`.
    more_columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: The files of that fit's pool, if no one source has them all.
    pool: Sequence[str] = ()

    def write(self, folder: Path, count: int, bom: bool, sought: bool) -> None:
        refuse_to_lose_labels(folder)  # They may have been edited while the review ran.
        rows: list[list[Any]] = [
            [
                path_cell(path_of(x.samples, x.place)),
                self._label(x),
                self._text(x.suggested),
                x.score,
            ]
            for x in self.suspects
        ]
        tables = {_SUSPECTS: [["path", "label", "suggested", "score"], *rows]}
        paths = [_as_file(x, folder / "images") for x in self.to_label]
        more = {
            "picked": ["random" if x.is_random else "model" for x in self.to_label],
            "suggested": [self._text(x.suggested) for x in self.to_label],
            **self.more_columns,
        }
        blank = [["path", "label"], *([path_cell(path), ""] for path in paths)]
        tables[_NEXT] = with_cells(blank, more)
        train = self.data.train
        can_join = bool(paths) and (not len(train) or os.path.isfile(train.name(0)))
        if can_join:
            own = self.table and extended(self.table, self.data, paths)
            tables[_ALL] = with_cells(own or made_from(self.data, paths), more)
        flags = {"data_path": os.path.abspath(folder / _ALL), **self.flags}
        if can_join and self.pool:
            tables[_POOL] = [["path", "split"], *([path_cell(x), "train"] for x in self.pool)]
            flags["unlabelled"] = os.path.abspath(folder / _POOL)
        for name, (header, *body) in tables.items():
            write_table(folder / name, header, body, bom)
            remember(folder / name)

        least = _LARGE_ERROR if self.data.train.has_numbers else _LIKELY_WRONG
        doubted = [
            x
            for x in self.suspects
            if x.score >= least and self._text(x.suggested) != self._label(x)
        ]
        command = can_join and command_line("fit", flags)
        write_page(
            folder / _PAGE,
            "review.html",
            reviewed=len(self.suspects),
            doubted=len(doubted),
            is_number=self.data.train.has_numbers,
            suspects=[
                {**self._shown(x), "label": self._label(x, brief=True)} for x in doubted[:count]
            ],
            to_label=[self._shown(x) for x in self.to_label],
            duplicates=[
                [{"split": split, **self._image(part, index)} for split, part, index in pair]
                for pair in self.duplicates[:_MOST_PAIRS]
            ],
            notes=self.notes,
            sought=sought,
            command=command,
        )
        remember(folder / _PAGE)
        ranking = folder / _SUSPECTS
        if rows:
            log.info(f"The model doubts {len(doubted):,} of {len(rows):,} labels: see {ranking}.")
        if not paths:
            log.info("There are no new images to choose from: pass --unlabelled.")
        else:
            log.info(f"The {len(paths):,} images to label next are in {folder / _NEXT}.")
        if command:
            log.info(
                f"{_ALL} also has the labels so far. Fill in its last rows, and run: {command}"
            )
        log.info(f"The pictures are in {folder / _PAGE}.")

    def _label(self, case: Case, brief: bool = False) -> str:
        return self._text(np.asarray(case.samples.labels)[case.place], brief)

    def _text(self, label: Any, brief: bool = False) -> str:
        """As a table's cell."""
        if label is None:
            return ""
        if not brief:
            return label_cell(self.data, label)
        if np.ndim(label):
            return ", ".join(itertools.compress(self.data.classes, label > 0)) or "no label"
        return f"{label:.4g}" if self.data.train.has_numbers else self.data.classes[label]

    def _shown(self, case: Case) -> dict[str, Any]:
        suggested = self._text(case.suggested, brief=True)
        return {
            **self._image(case.samples, case.place),
            "suggested": suggested,
            "score": case.score,
            "is_random": case.is_random,
        }

    def _image(self, samples: Samples, index: int) -> dict[str, Any]:
        try:
            picture = base64.b64encode(preview(self.reader, samples.read(index), _SIDE)).decode()
        except (BadImage, OSError):
            picture = None
        path = samples.name(index)
        return {"picture": picture, "path": path, "file": os.path.basename(path)}


def _as_file(case: Case, folder: Path) -> str:
    """An image from inside a pack or an archive is written out, and named by its content."""
    name = path_of(case.samples, case.place)
    if os.path.isfile(name):
        return name
    content: Any = case.samples.read(case.place)
    suffix = os.path.splitext(name)[1] or ".png"
    if isinstance(content, np.ndarray):
        import imagecodecs

        is_plain = content.dtype == np.uint8 and content.shape[2] in (1, 3)
        suffix = ".png" if is_plain else ".tif"
        content = (imagecodecs.png_encode if is_plain else _as_tiff)(np.ascontiguousarray(content))
    path = folder / f"{hashlib.sha256(content).hexdigest()[:16]}{suffix}"
    with atomic(path) as scratch:
        scratch.write_bytes(content)
    return os.path.abspath(path)


def _as_tiff(pixels: np.ndarray) -> bytes:
    import tifffile

    file = io.BytesIO()
    planes = {"planarconfig": "contig"} if pixels.shape[2] > 1 else {}
    tifffile.imwrite(file, pixels if planes else pixels[..., 0], photometric="minisblack", **planes)
    return file.getvalue()
