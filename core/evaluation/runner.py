"""Running a program over every image exactly once, on any number of ranks."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Callable, Iterator

import numpy as np

from ...util.data.collate import EvaluationCollater, blank_batch, layout_of
from ...util.data.images import Reader
from ...util.data.sources import Samples
from ...util.errors import UserError
from ..backends.protocol import Backend, Tensors
from ..models.program import Batch, Program

log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class Rows:
    """The outputs of the images that could be read."""

    indices: np.ndarray
    outputs: np.ndarray
    #: The others, each with its name and the reason.
    unreadable: list[str]


class Runner:
    """`check_in` is called on every rank before each batch, and may raise to end the pass."""

    def __init__(
        self,
        backend: Backend,
        program: Program,
        reader: Reader,
        seed: int = 0,
        check_in: Callable[[], object] = lambda: None,
    ) -> None:
        self.backend, self.program, self.reader, self.seed = backend, program, reader, seed
        self.evaluator, self.check_in = backend.evaluator(program), check_in
        #: The chance that an image is mirrored.
        self.hflip = 0.0
        self.reported: set[str] = set()

    def compile(self) -> None:
        layout = layout_of(self.reader, self.program.fields)
        self.evaluator.compile(blank_batch(layout, self.evaluator.rows))

    def stream(self, samples: Samples, weights: Tensors) -> Iterator[Rows]:
        """This rank's batches, in order. Padding gives every rank the same number of them."""
        return (rows for rows, _ in self.with_inputs(samples, weights))

    def with_inputs(self, samples: Samples, weights: Tensors) -> Iterator[tuple[Rows, Batch]]:
        """`stream`, and each padded batch itself, which is valid until the next is asked for."""
        ranks, rows, count = self.backend.ranks, self.evaluator.rows, len(samples)
        starts = (start + ranks.rank * rows for start in range(0, count, rows * ranks.size))
        batches = ([n if n < count else -1 for n in range(start, start + rows)] for start in starts)
        collater = EvaluationCollater(
            samples, self.reader, self.program.fields, self.seed, self.hflip
        )
        self.compile()
        loader = self.backend.evaluation_loader(collater, batches, rows)
        with loader as loaded, self.evaluator.using(weights):
            for batch in loaded:
                self.check_in()
                indices, unread = batch["sample"].numpy(), batch["unread"].tolist()
                outputs = self.evaluator(batch).numpy()
                complaints = [collater.complaint(index) for index in unread if index >= 0]
                yield Rows(indices[indices >= 0], outputs[indices >= 0], complaints), batch

    def collect(self, samples: Samples, weights: Tensors) -> Rows:
        """`gather`, but it is an error if no image could be read."""
        rows = self.gather(samples, weights)
        refuse_if_none_read(len(samples), rows.unreadable)
        return rows

    def gather(self, samples: Samples, weights: Tensors) -> Rows:
        """All ranks' rows, in the order of `samples`, on every rank."""
        shares = self.backend.ranks.gathered(list(self.stream(samples, weights)))
        parts = [part for turn in zip(*shares) for part in turn]
        unreadable = [complaint for part in parts for complaint in part.unreadable]
        self.report(unreadable)
        indices = np.concatenate([part.indices for part in parts])
        return Rows(indices, np.concatenate([part.outputs for part in parts]), unreadable)

    def report(self, unreadable: list[str]) -> None:
        for complaint in unreadable:
            if complaint not in self.reported:
                self.reported.add(complaint)
                log.warning(f"Left out: {complaint}")


def refuse_if_none_read(count: int, unreadable: list[str]) -> None:
    if len(unreadable) == count:
        if count == 1:
            raise UserError(f"cannot use {unreadable[0]}")
        raise UserError(f"none of the {count:,} images could be used. The first: {unreadable[0]}")
