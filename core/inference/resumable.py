"""A job that writes a result for every image, on any number of ranks, and survives a kill."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import logging
import os
import zlib
from pathlib import Path
from typing import Callable, Generator, Mapping

import numpy as np

from ...util.config.durations import in_words
from ...util.data.codecs.picture import BadImage
from ...util.data.samples import Samples
from ...util.errors import UserError
from ...util.io.journal import Journal, Part, journal_of
from ...util.process import clock
from ...util.tracking.counter import counting
from ..evaluation.runner import none_read
from .engine import NOT_FINITE, Engine

#: So many bad files are left out whatever their share, as in a small folder.
FEW_BAD_FILES = 8
#: After so long the pace is known; and a job with so long to go says so.
_TIMED_S, _LONG_S = 20.0, 3600.0
log = logging.getLogger("ipumae")


class Resumable:
    """Every rank computes batches, and rank 0 appends them to the output's journal in order."""

    def __init__(
        self,
        engine: Engine,
        samples: Samples,
        output: Path,
        max_bad_fraction: float,
        quicker: str = "",
    ) -> None:
        """`quicker` names a quicker way, for a job that will take hours."""
        self.quicker, self.has_forecast = quicker, False
        self.engine, self.samples, self.output = engine, samples, output
        self.max_bad_fraction, self.ranks = max_bad_fraction, engine.ranks
        self.replaces = self.ranks.broadcast(0, output.exists())
        self.written, engine.job_size = 0, len(samples)
        self.unreadable: list[str] = []
        self.stamps = _stamps(samples) if self.ranks.is_first else np.zeros(0)

    @property
    def done(self) -> int:
        return self.written + len(self.unreadable)

    def run(
        self,
        flags: Mapping[str, object],
        work: Callable[[Samples, int], Generator[Part, None, None]],
        write: Callable[[Journal], object],
        stands: Callable[[Part], bool] = lambda part: True,
    ) -> None:
        """Run or resume. `work(samples, start)` yields this rank's parts of the remaining images.

        `flags` are those that change a part. `stands` says whether an earlier part is still good.
        """
        ranks, total = self.ranks, len(self.samples)
        with contextlib.ExitStack() as stack:
            journals: list[Journal] = []

            def begin() -> tuple[int, list[str]]:
                journals.append(stack.enter_context(journal_of(self.output)))
                job = {**self.engine.identity(), **{k: repr(v) for k, v in flags.items()}}
                journals[0].resume(job, lambda part: stands(part) and self._reuse(part))
                return self.written, self.unreadable

            self.written, earlier = ranks.on_rank_0(begin)
            self.unreadable, start = [], self.written + len(earlier)
            if start:
                log.info(f"Resuming after {start:,} of {total:,} images.")
            try:
                self._leave_out(earlier)
                began = clock.now()
                rest = work(self.samples.subset(np.arange(start, total)), start)
                with contextlib.closing(rest), counting(total - start) as advance:
                    for mine in rest if start < total else ():
                        part = Part.joined(ranks.gathered(mine))
                        ranks.on_rank_0(lambda: journals[0].add(self._stamped(part)))  # noqa: B023
                        self.written += len(part.rows)
                        self._leave_out(part.unreadable)
                        advance(part.count)
                        self._forecast(clock.now() - began, self.done - start)
                if not self.written:
                    raise none_read(total, self.unreadable[0]).shared()
                self._check_before_replacing()
                ranks.on_rank_0(lambda: write(journals[0]))
            except BaseException:
                if journals and not journals[0].is_spent:
                    log.info(
                        f"The results of {self.written:,} images are kept in {journals[0].path}. "
                        "The same command resumes from there."
                    )
                raise

    def _forecast(self, seconds: float, done: int) -> None:
        left = seconds * (len(self.samples) - self.done) / max(1, done)
        if seconds >= _TIMED_S and left >= _LONG_S and not self.has_forecast:
            self.has_forecast = True
            log.info(
                f"This will take about {in_words(left)} more. If it is stopped, the same command "
                f"goes on. {self.quicker}".rstrip()
            )

    def _stamped(self, part: Part) -> Part:
        stamps = self.stamps[self.done : self.done + part.count]
        return dataclasses.replace(part, stamp=hashlib.sha256(stamps.data).hexdigest()[:32])

    def _reuse(self, part: Part) -> bool:
        """Count an earlier part as done, unless one of its files has changed or has come back."""
        if self._stamped(part).stamp != part.stamp:
            log.info(f"The files differ from the stopped job's, after the first {self.done:,}.")
            return False
        samples, reader = self.samples.without_retry(), self.engine.reader()
        for index in sorted(set(range(self.done, self.done + part.count)).difference(part.indices)):
            if not any(
                x.startswith(f"{samples.name(index)}: {NOT_FINITE}") for x in part.unreadable
            ):
                with contextlib.suppress(BadImage, OSError):
                    reader.evaluation(samples.read(index))
                    return False
        self.written += len(part.rows)
        self.unreadable += part.unreadable
        return True

    def _leave_out(self, messages: list[str]) -> None:
        for message in messages:
            log.warning(f"Left out: {message}")
        self.unreadable += messages
        if self.max_bad_fraction == 0 or len(self.unreadable) > FEW_BAD_FILES:
            self._check_bad_fraction()

    def _check_before_replacing(self) -> None:
        """Even a few bad files are too many to replace a result, if they are most of the data."""
        if self.replaces and len(self.unreadable) > self.written:
            self._check_bad_fraction()

    def _check_bad_fraction(self) -> None:
        bad, total = len(self.unreadable), len(self.samples)
        if bad == total:
            raise none_read(total, self.unreadable[0]).shared()
        if bad > self.max_bad_fraction * total:
            fate = "is left as it was" if self.replaces else "is not written"
            raise UserError(
                f"{bad:,} of the {total:,} images could not be used so far, and --max_bad_fraction "
                f"{self.max_bad_fraction:g} allows {int(self.max_bad_fraction * total):,}, so "
                f"{self.output} {fate}. Mend the files, or raise the limit to go on without them. "
                f"One is {self.unreadable[-1]}"
            ).shared()


def _stamps(samples: Samples) -> np.ndarray:
    """[N, 3]: each image's name as a checksum, its size, and when its file was last written."""
    stamps = np.zeros((len(samples), 3), "<i8")
    stamps[:, 1], last, written = samples.sizes, None, 0
    for index in range(len(samples)):
        file = samples.file_of(index)
        if file != last:
            last, written = file, 0
            with contextlib.suppress(OSError, ValueError):
                written = os.stat(file or "").st_mtime_ns
        stamps[index, ::2] = zlib.crc32(ascii(samples.name(index)).encode()), written
    return stamps
