"""What `review` writes: two tables, one more to train from, and a page of pictures."""

from __future__ import annotations

import csv
import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from ..config.keywords import command_line
from ..data.fields import are_known, are_numbers
from ..data.images import BadImage, Reader
from ..data.sources import DataSet, Samples
from ..data.sources.cells import as_list
from ..errors import UserError
from ..io.files import atomic, write_text
from ..io.outputs import write_table
from .page import templates
from .pictures import thumbnail

_NEXT, _ALL = "label_next.csv", "label_next_all.csv"
#: A label is shown as suspect from this probability of being wrong, or this many typical errors.
_LIKELY_WRONG, _LARGE_ERROR = 0.5, 2.0
_MOST_PAIRS = 24

log = logging.getLogger("ipumae")


class Case(NamedTuple):
    samples: Samples
    place: int
    score: float
    #: The model's answer, in the form of a label.
    suggested: Any


def refuse_to_lose_labels(folder: Path) -> None:
    """An earlier review's tables may have been filled in since."""
    listed, whole = folder / _NEXT, folder / _ALL
    if listed.is_file() and not _is_blank(listed):
        filled = listed
    elif whole.is_file() and (
        not listed.is_file() or whole.stat().st_mtime > listed.stat().st_mtime
    ):
        filled = whole
    else:
        return
    raise UserError(f"{filled} has been edited, and would be replaced. Choose another --output.")


def _is_blank(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        rows = list(csv.reader(line.replace("\0", "?") for line in file))
    return rows[:1] == [["path", "label"]] and not any(cell for row in rows[1:] for cell in row[1:])


@dataclass(frozen=True)
class Review:
    data: DataSet
    suspects: Sequence[Case]
    to_label: Sequence[Case]
    duplicates: Sequence[Sequence[tuple[str, Samples, int]]]
    reader: Reader
    notes: Sequence[str]

    def write(self, folder: Path, count: int, bom: bool) -> None:
        rows: list[list[Any]] = [
            [_path(x.samples, x.place), self._label(x), self._text(x.suggested), x.score]
            for x in self.suspects
        ]
        write_table(
            folder / "suspect_labels.csv", ["path", "label", "suggested", "score"], rows, bom
        )
        paths = [_as_file(x, folder / "images", n) for n, x in enumerate(self.to_label, 1)]
        can_join = bool(paths) and os.path.isfile(self.data.train.name(0))
        if can_join:
            blanks = ([path, "", "train", ""] for path in paths)
            write_table(
                folder / _ALL,
                ["path", "label", "split", "group"],
                [*self._labelled(), *blanks],
                bom,
            )
        write_table(folder / _NEXT, ["path", "label"], [[path, ""] for path in paths], bom)

        least = _LARGE_ERROR if self.data.train.has_numbers else _LIKELY_WRONG
        doubted = [
            x
            for x in self.suspects
            if x.score >= least and self._text(x.suggested) != self._label(x)
        ]
        command = can_join and command_line("fit", {"data_path": str(folder / _ALL)})
        page = (
            templates()
            .get_template("review.html")
            .render(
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
                command=command,
                written=time.strftime("%Y-%m-%d %H:%M %Z"),
            )
        )
        write_text(folder / "review.html", page)
        ranking = folder / "suspect_labels.csv"
        log.info(f"The model doubts {len(doubted):,} of {len(rows):,} labels: see {ranking}.")
        if not paths:
            log.info("There are no unlabelled images to choose from: pass --unlabelled.")
        else:
            log.info(f"The {len(paths):,} images to label next are in {folder / _NEXT}.")
        if command:
            log.info(
                f"{_ALL} also has the labels so far. Fill in its last rows, and run: {command}"
            )
        log.info(f"The pictures are in {folder / 'review.html'}.")

    def _labelled(self) -> Iterator[list[str]]:
        for split, part in self.data.splits.items():
            labels = np.asarray(part.labels)
            for index in np.flatnonzero(are_known(labels)).tolist():
                group = "" if part.groups is None else str(part.groups[index])
                yield [_path(part, index), self._text(labels[index]), split, group]

    def _label(self, case: Case, brief: bool = False) -> str:
        return self._text(np.asarray(case.samples.labels)[case.place], brief)

    def _text(self, label: Any, brief: bool = False) -> str:
        """As a table's cell."""
        if np.ndim(label):
            names = [name for name, present in zip(self.data.classes, label) if present > 0]
            return (", ".join(names) or "no label") if brief else as_list(names)
        if are_numbers(np.asarray(self.data.train.labels)):
            return f"{label:.4g}" if brief else repr(float(label))
        return self.data.classes[label]

    def _shown(self, case: Case) -> dict[str, Any]:
        suggested = self._text(case.suggested, brief=True)
        return {
            **self._image(case.samples, case.place),
            "suggested": suggested,
            "score": case.score,
        }

    def _image(self, samples: Samples, index: int) -> dict[str, Any]:
        try:
            picture = thumbnail(self.reader.evaluation(samples.read(index)))
        except (BadImage, OSError):
            picture = None
        path = samples.name(index)
        return {"picture": picture, "path": path, "file": os.path.basename(path)}


def _path(samples: Samples, index: int) -> str:
    """A table's relative paths start from the table, so these are absolute."""
    return os.path.abspath(samples.name(index))


def _as_file(case: Case, folder: Path, number: int) -> str:
    """An image from inside a pack or an archive is written out, so that it can be opened."""
    name = _path(case.samples, case.place)
    if os.path.isfile(name):
        return name
    content: Any = case.samples.read(case.place)
    suffix = os.path.splitext(name)[1] or ".png"
    if isinstance(content, np.ndarray):
        import imagecodecs

        is_plain = content.dtype == np.uint8 and content.shape[2] in (1, 3)
        suffix = ".png" if is_plain else ".tif"
        content = (imagecodecs.png_encode if is_plain else _as_tiff)(np.ascontiguousarray(content))
    path = folder / f"{number:04d}{suffix}"
    with atomic(path) as scratch:
        scratch.write_bytes(content)
    return os.path.abspath(path)


def _as_tiff(pixels: np.ndarray) -> bytes:
    import io

    import tifffile

    file = io.BytesIO()
    planes = {"planarconfig": "contig"} if pixels.shape[2] > 1 else {}
    tifffile.imwrite(file, pixels if planes else pixels[..., 0], photometric="minisblack", **planes)
    return file.getvalue()
