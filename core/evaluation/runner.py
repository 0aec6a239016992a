"""Running a program over every image exactly once, on any number of ranks."""

from __future__ import annotations

import contextlib
import logging
from collections import deque
from dataclasses import dataclass
from typing import Callable, Generator, Iterable, Iterator, Sequence, TypeVar

import numpy as np

from ...util.data.batches.collate import EvaluationCollater, blank_batch, layout_of
from ...util.data.images.reader import Reader
from ...util.data.samples import Samples
from ...util.errors import UserError
from ..backends.protocol import Backend, Tensors
from ..models.program import Batch, Program

T = TypeVar("T")
log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class Rows:
    """The outputs of the images that could be read."""

    indices: np.ndarray
    outputs: np.ndarray
    #: The others, each with its name and the reason.
    unreadable: list[str]

    @classmethod
    def joined(cls, parts: Sequence[Rows]) -> Rows:
        return cls(
            np.concatenate([part.indices for part in parts]),
            np.concatenate([part.outputs for part in parts]),
            [complaint for part in parts for complaint in part.unreadable],
        )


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

    def expect(self, images: int) -> None:
        """Say how large the whole job is, which may make faster kernels worth building."""
        if self.backend.plan.settings.kernels != "torch":
            self.evaluator.expect(images)

    def stream(self, samples: Samples, weights: Tensors) -> Iterator[Rows]:
        """This rank's batches, in order. Padding gives every rank the same number of them."""
        with self.holding(weights), contextlib.closing(self.run(samples, len)) as batches:
            yield from (rows for rows, _ in batches)

    @contextlib.contextmanager
    def holding(self, weights: Tensors) -> Iterator[None]:
        """The device, with these weights on it, for any number of calls to `run`."""
        self.compile()
        with self.evaluator.using(weights):
            yield

    def run(
        self, samples: Samples, look: Callable[[Batch], T]
    ) -> Generator[tuple[Rows, T], None, None]:
        """As `stream`, with what `look` makes of each padded batch before the loader reuses it."""
        ranks, rows, count = self.backend.ranks, self.evaluator.rows, len(samples)
        starts = (start + ranks.rank * rows for start in range(0, count, rows * ranks.size))
        batches = ([n if n < count else -1 for n in range(start, start + rows)] for start in starts)
        collater = EvaluationCollater(
            samples, self.reader, self.program.fields, self.seed, self.hflip
        )

        def begin(batch: Batch) -> Callable[[], tuple[Rows, T]]:
            self.check_in()
            indices, unread = batch["sample"].numpy().copy(), batch["unread"].tolist()
            wait, seen = self.evaluator.start(batch), look(batch)
            complaints = [collater.complaint(index) for index in unread if index >= 0]
            used = indices >= 0
            return lambda: (Rows(indices[used], wait().numpy()[used], complaints), seen)

        # A GPU works on the next batch while the caller has this one.
        ahead = self.backend.plan.settings.device == "cuda"
        with self.backend.evaluation_loader(collater, batches, rows) as loaded:
            yield from _finished(map(begin, loaded), int(ahead))

    def collect(self, samples: Samples, weights: Tensors) -> Rows:
        """`gather`, but it is an error if no image could be read."""
        rows = self.gather(samples, weights)
        refuse_if_none_read(len(samples), rows.unreadable)
        return rows

    def gather(self, samples: Samples, weights: Tensors) -> Rows:
        """All ranks' rows, in the order of `samples`, on every rank."""
        shares = self.backend.ranks.gathered(list(self.stream(samples, weights)))
        rows = Rows.joined([part for turn in zip(*shares) for part in turn])
        self.report(rows.unreadable)
        return rows

    def report(self, unreadable: list[str]) -> None:
        for complaint in unreadable:
            if complaint not in self.reported:
                self.reported.add(complaint)
                log.warning(f"Left out: {complaint}")


def _finished(begun: Iterable[Callable[[], T]], ahead: int) -> Iterator[T]:
    """Wait for each piece of work only once `ahead` more have begun."""
    waiting: deque[Callable[[], T]] = deque()
    for finish in begun:
        waiting.append(finish)
        if len(waiting) > ahead:
            yield waiting.popleft()()
    yield from (finish() for finish in waiting)


def refuse_if_none_read(count: int, unreadable: list[str]) -> None:
    if len(unreadable) == count:
        raise none_read(count, unreadable[0])


def none_read(count: int, first: str) -> UserError:
    if count == 1:
        return UserError(f"cannot use {first}")
    return UserError(f"none of the {count:,} images could be used. The first: {first}")
