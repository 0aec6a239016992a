"""What `predict`, `embed` and `reconstruct` share. All that needs no torch is checked first."""

from __future__ import annotations

import contextlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Iterator, Sequence

from ...util.config.fields import setting
from ...util.config.inference import Running
from ...util.config.paths import check_exists
from ...util.config.settings import PROBABILITY, SOURCES, WEIGHTS
from ...util.config.spec import Preprocessing
from ...util.errors import UserError
from ...util.io.provenance import refuse_to_replace, remember
from ...util.process.launch import Launch

if TYPE_CHECKING:
    from ...util.data.pile import Pile
    from ...util.data.samples import Samples
    from ..inference.engine import Engine
    from ..inference.known import Known

log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class Job(Running):
    """Files."""

    weights: str = setting(None, WEIGHTS, required=True)
    data_path: str = setting(None, f"an image, {SOURCES}", required=True)
    output: str = setting(None, "the file to write", required=True)
    overwrite: bool = setting(False, "replace it even if you have edited it, or it is not ours")


@dataclass(frozen=True)
class LongJob(Job):
    """Files."""

    max_bad_fraction: float = setting(
        0.1,
        "write nothing if more than this share of the files, and more than a few, are unusable; "
        "0 allows none",
        within=PROBABILITY,
    )


def files_of(job: Job, suffixes: Sequence[str]) -> tuple[Pile, Path]:
    """The images, and the file to write, which has one of `suffixes`."""
    from ...util.data.choices import Choices
    from ...util.data.pile import Pile
    from ...util.io.result_files import check_writable

    output = Path(job.output).expanduser()
    check_writable(output, suffixes)
    pile = Pile.open(job.data_path, Choices.of(job, shared=bool(getattr(job, "labels", None))))
    if output.exists():
        pile = _apart_from(output, pile, Path(job.data_path).expanduser())
        if not job.overwrite:
            refuse_to_replace(output)
    return pile, output


@contextlib.contextmanager
def started(job: Job, suffixes: Sequence[str]) -> Iterator[tuple[Engine, Pile, Path]]:
    """The weights and `files_of`, together with the launcher's other ranks."""
    pile, output = files_of(job, suffixes)
    samples = pile.samples

    from ...util.data.pack.reader import check_nodata
    from ...util.process.ranks import joined
    from ..inference.engine import Engine

    with joined(Launch.detect(), output.parent, job.timeout) as ranks, ranks.together(lambda: True):
        engine = Engine(job.weights, job, ranks)
        check_nodata(samples, engine.fed.nodata)
        if ranks.size > 1:
            seen = ranks.gathered((samples.fingerprint(), *engine.identity().values()))
            if odd := [rank for rank, theirs in enumerate(seen) if theirs != seen[0]]:
                raise UserError(
                    f"rank {odd[0]} sees other images or weights than rank 0. Give every host the "
                    "same --data_path and --weights, on shared storage or as equal copies."
                ).shared()
        warn_of_unread_pages(job, engine.fed, samples)
        yield engine, pile, output


def known_labels(table: str | None, job: Job, engine: Engine, pile: Pile, output: Path) -> Known:
    from ...util.data.choices import Choices
    from ...util.data.folders.patterns import is_read
    from ..inference.known import Known

    if not table:
        return Known.none(len(engine.spec.classes))
    check_exists("labels", table)
    if output.exists() and is_read(output, os.path.expanduser(table)):
        raise UserError(f"--output {output} would replace the table of --labels. Choose another.")
    return Known.read(table, pile.samples, engine, Choices.of(job))


def warn_of_unread_pages(job: Job, fed: Preprocessing, samples: Samples) -> None:
    from ...util.data.omissions import warn_of_pages

    if job.pages_as_bands is None and not fed.pages_as_bands:
        warn_of_pages(samples, job.max_pixels)


def _apart_from(output: Path, pile: Pile, data_path: Path) -> Pile:
    """Refuse to replace any of the data. An earlier picture of ours among it is not data."""
    import numpy as np

    from ...util.data.folders.patterns import is_read
    from ...util.io.result_files import is_our_picture

    def is_output(path: str | Path) -> bool:
        return os.path.exists(path) and output.samefile(path)

    samples = pile.samples
    alike = np.flatnonzero(samples.sizes == output.stat().st_size).tolist()
    listed = [index for index in alike if is_output(samples.name(index))]
    spare = not listed or (len(listed) < len(samples) and is_our_picture(output))
    if not spare or is_read(output, str(data_path)):
        raise UserError(
            f"--output {output} would replace a file that --data_path reads. Choose another name."
        )
    return pile.subset(np.delete(np.arange(len(samples)), listed)) if listed else pile


def finish(output: Path, what: str, written: int, left_out: int) -> int:
    remember(output)
    log.info(f"Wrote the {what} of {written:,} image{'s' * (written != 1)} to {output}.")
    if left_out:
        log.warning(f"{left_out:,} of {written + left_out:,} images were left out; see above.")
    return 0
