"""Labelling without the page: the batches, the answers, the classes and the score."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from ...util.data.digests import digests
from ...util.data.folders.storage import FileSamples, file_size
from ...util.data.samples import Samples
from ...util.data.splitting import lots_of
from ...util.data.strings import Names
from ...util.data.tables.cells import appearance, composed
from ...util.errors import UserError
from ..evaluation.held_out import LEAST_RANDOM
from .choice import Pick, choose
from .embedding import Embedder, Embedding
from .learner import Learner
from .pool import file_key
from .source import Source
from .table import Change, Label, LabelTable, Row

BATCH = 20
#: The first batch waits for this many images' features, but only until so long after the start.
_ENOUGH_TO_BEGIN, _PATIENCE_S = 400, 11.0
#: Features arrive in parts that take about this long.
_PART_S, _LEAST_PART, _MOST_PART = 3.0, 16, 1024
_LONGEST_NAME, _LIKELY_WRONG = 100, 0.5


class Tile(NamedTuple):
    """An image on the page, with its label in the table and the one that is filled in."""

    id: int
    name: str
    before: Label
    label: Label
    is_random: bool = False


class Session:
    """`compute` runs on one thread, and any others may call the rest."""

    def __init__(
        self, pool: Samples, table: LabelTable, classes: Sequence[str], began: float
    ) -> None:
        self.table, self.began, self.lock = table, began, threading.RLock()
        lots = lots_of(pool.names)
        order = np.argsort(lots, kind="stable").tolist()
        listed = {file_key(pool.name(n)): (lots[n], pool.sizes[n]) for n in order}
        # The labelled images come first, so that a second start soon has its suggestions.
        self.files = list(dict.fromkeys([*table.labelled(), *listed]))
        self.ids = {file: n for n, file in enumerate(self.files)}
        facts = np.array([listed.get(x) or (-1, file_size(x)) for x in self.files], np.int64)
        self.lots, self.samples = facts[:, 0], FileSamples("/", Names.of(self.files), facts[:, 1])
        self.ready_at = min(len(self.files), len(table.labelled()) + _ENOUGH_TO_BEGIN)
        self.embedding: Embedding | None = None
        self.skipped: set[int] = set()
        self.takes_copies = False
        self._classes: list[str] = []
        self._history: list[tuple[dict[str, Change], list[Tile], list[str] | None]] = []
        self._scoring, self._progress = threading.Lock(), (None, None)
        for name in classes:
            self.add_class(name)

    def compute(self, source: Source) -> None:
        """Every image's features, a part at a time."""
        embedder, size = Embedder(len(self.files), source.part_weights), _LEAST_PART
        with source.devices.leading():
            while (done := embedder.count) < len(self.files):
                began, rows = time.monotonic(), np.arange(done, min(done + size, len(self.files)))
                looks = source.look_at(self.samples.subset(rows))
                pace = size / (time.monotonic() - began)
                self.embedding = embedder.add(*looks)
                size = int(np.clip(_PART_S * pace, _LEAST_PART, min(8 * size, _MOST_PART)))

    @property
    def classes(self) -> list[str]:
        """A class keeps its place, and so its key, for as long as the session lasts."""
        used = {name for row in self.table.rows for name in row.label or ()}
        self._classes += sorted(used.difference(self._classes))
        return self._classes

    def state(self) -> dict[str, Any]:
        with self.lock:
            self.table.refresh()
            labelled = self.table.labelled().values()
            counts = Counter(name for row in labelled for name in row.label or ())
            return {
                "version": self.table.version,
                "restored": self.table.restored,
                "several": self.table.multi_label,
                "classes": [{"name": name, "count": counts[name]} for name in self.classes],
                "labels": len(labelled),
                "images": len(self.files),
                "computed": len(self.embedding or ()),
                "can_undo": bool(self._history),
            }

    def next_batch(self) -> tuple[list[Tile], str]:
        """The next images to label; or none and the reason: waiting, copies or done."""
        with self.lock:
            self.table.refresh()
            pool, labelled = self.embedding, self.table.labelled()
            is_free = self.lots >= 0
            is_free[[*self.skipped, *(self.ids[x] for x in labelled if x in self.ids)]] = False
            if len(pool or ()) < self.ready_at and time.monotonic() < self.began + _PATIENCE_S:
                return [], "waiting"
            free = (
                np.flatnonzero(is_free[: len(pool)] & pool.is_readable)
                if pool
                else np.zeros(0, int)
            )
            is_whole = len(pool or ()) == len(self.files)
            if not pool or (len(free) < BATCH and not is_whole):  # Chance needs no features.
                is_free[: len(pool or ())] &= pool.is_readable if pool else True
                rows = np.flatnonzero(is_free)[: 2 * BATCH]
                first = np.unique(digests(self.samples.subset(rows)), return_index=True)[1]
                tiles = [self._tile(n, None, None, True) for n in rows[np.sort(first)][:BATCH]]
                return tiles, "" if tiles else "done"
            learner = self._learner(pool, labelled)[0]
            said, doubt = learner.suggestions() if learner else (None, None)
            known = self._seen(pool, labelled)
            picks = choose(pool, self.lots, BATCH, known, free, doubt, copies=self.takes_copies)

            def suggested(pick: Pick) -> Label:
                # A suggestion would sway a random pick, whose score would then measure agreement.
                if learner is None or said is None or pick.is_random:
                    return None
                return _named(learner, said[pick.row])

            tiles = [self._tile(x.row, None, suggested(x), x.is_random) for x in picks]
            places = {name: n for n, name in enumerate(self.classes)}
            tiles.sort(key=lambda x: ([places[name] for name in x.label or ()], self.lots[x.id]))
            reason = "waiting" if not is_whole else "copies" if len(free) else "done"
            return tiles, "" if tiles else reason

    def accept(self, tiles: Sequence[Tile]) -> int:
        """A tile with no label is skipped. Returns how many had been changed elsewhere since."""
        with self.lock:
            for tile in tiles:
                names = set(tile.label or ())
                is_one = tile.label is None or self.table.multi_label or len(tile.label) == 1
                if not (0 <= tile.id < len(self.files) and is_one and names <= set(self.classes)):
                    raise UserError(
                        "the classes have changed since this was shown. Reload the page."
                    )
            changes = {
                self.files[x.id]: Change(_sorted(x.before), _sorted(x.label), x.is_random)
                for x in tiles
                if x.label is not None
            }
            made, skipped = self.table.apply(changes), {x.id for x in tiles if x.label is None}
            self.skipped |= skipped
            if made or skipped:
                self._history.append((made, list(tiles), None))
            now = {file: row.label for file, row in self.table.labelled().items()}
            return sum(now.get(file) != x.after != x.before for file, x in changes.items())

    def undo(self) -> list[Tile]:
        """Takes back the last batch or renaming. Returns that batch, to be corrected."""
        with self.lock:
            if not self._history:
                return []
            made, tiles, classes = self._history[-1]
            self.table.apply({file: Change(x.after, x.before) for file, x in made.items()})
            self._history.pop()
            self._classes = classes or self._classes
            self.skipped -= {x.id for x in tiles}
            return tiles

    def add_class(self, name: str) -> str:
        """Returns its spelling, which is that of a class that looks the same."""
        with self.lock:
            name = self._spelling(name)
            if name not in self.classes:
                self._classes.append(name)
            return name

    def rename(self, old: str, new: str) -> str:
        """A name that is taken merges the two classes. Returns its spelling."""
        with self.lock:
            self.table.refresh()
            new, classes = self._spelling(new), list(self.classes)
            made = self.table.apply(
                {
                    file: Change(row.label, _sorted([new if x == old else x for x in row.label]))
                    for file, row in self.table.labelled().items()
                    if row.label and old in row.label
                }
            )
            self._history.append((made, [], classes))
            self._classes = list(dict.fromkeys(new if x == old else x for x in classes))
            return new

    def of_class(self, name: str, start: int) -> list[Tile]:
        """A batch of its labelled images, from those at `start` among all the session's."""
        with self.lock:
            self.table.refresh()
            rows = self.table.labelled().values()
            own = [x for x in rows if name in (x.label or ()) and self.ids.get(x.file, -1) >= start]
            own.sort(key=lambda row: self.ids[row.file])
            return [self._tile(self.ids[x.file], x.label, x.label) for x in own[:BATCH]]

    def doubted(self) -> list[tuple[Tile, Label]]:
        """The labels that look most wrong to heads that have not seen them, and what those say."""
        with self.lock:
            self.table.refresh()
            pool, labelled = self.embedding, self.table.labelled()
        learner, rows = self._learner(pool, labelled)
        if not learner:
            return []
        scores, said = learner.doubts()
        found = [
            (self._tile(learner.rows[n], rows[n].label, rows[n].label), _named(learner, said[n]))
            for n in np.argsort(-scores, kind="stable")
            if scores[n] >= _LIKELY_WRONG
        ]
        return [(tile, other) for tile, other in found if other != tile.label][:BATCH]

    def progress(self) -> dict[str, Any]:
        """The score against the number of labels. It is slow, so it runs outside the lock."""
        with self._scoring:
            with self.lock:
                pool, labelled = self.embedding, self.table.labelled()
                key: Any = (self.table.version, len(pool or ()))
            if self._progress[0] != key:
                learner, rows = self._learner(pool, labelled)
                found: Any = learner and learner.progress(np.array([x.is_random for x in rows]))
                self._progress = key, found
            return self._progress[1] or {"needs": LEAST_RANDOM}

    def _tile(self, row: Any, before: Label, label: Label, is_random: bool = False) -> Tile:
        name = self.files[row].rpartition("/")[2]
        return Tile(int(row), name, before, label, is_random)

    def _seen(self, pool: Embedding, labelled: Mapping[str, Row]) -> np.ndarray:
        """The labelled images that have features."""
        rows = np.array([self.ids.get(file, len(pool)) for file in labelled], int)
        return rows[rows < len(pool)][pool.is_readable[rows[rows < len(pool)]]]

    def _learner(
        self, pool: Embedding | None, labelled: Mapping[str, Row]
    ) -> tuple[Learner | None, list[Row]]:
        seen = self._seen(pool, labelled).tolist() if pool else []
        rows = [row for row in (labelled[self.files[n]] for n in seen) if row.is_training]
        if not pool or len({row.label for row in rows}) < 2:
            return None, rows
        classes = sorted({name for row in rows for name in row.label or ()})
        marks = np.array([[name in (row.label or ()) for name in classes] for row in rows], np.int8)
        labels = marks if self.table.multi_label else marks.argmax(1)
        places = np.array([self.ids[x.file] for x in rows])
        groups = np.array([self.table.group_of(x) or x.file for x in rows])
        return Learner(pool, places, labels, classes, groups), rows

    def _spelling(self, name: str) -> str:
        name = composed(" ".join(name.split()))
        if not (appearance(name) and len(name) <= _LONGEST_NAME and appearance(name).isprintable()):
            raise UserError(f"a class's name needs 1 to {_LONGEST_NAME} printable characters.")
        return next((x for x in self.classes if appearance(x) == appearance(name)), name)


def _named(learner: Learner, label: np.ndarray) -> Label:
    if learner.kind.multi_label:
        return tuple(itertools.compress(learner.classes, label))
    return (learner.classes[int(label)],)


def _sorted(names: Sequence[str] | None) -> Label:
    return None if names is None else tuple(sorted(set(names)))
