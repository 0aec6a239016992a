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
from ...util.config.settings import PROBABILITY, SOURCES, WEIGHTS
from ...util.config.spec import Preprocessing
from ...util.errors import UserError
from ...util.io.provenance import refuse_to_replace, remember
from ...util.process.launch import Launch

if TYPE_CHECKING:
    from ...util.data.samples import Samples
    from ..inference.engine import Engine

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


def files_of(job: Job, suffixes: Sequence[str]) -> tuple[Samples, Path]:
    """The images, and the file to write, which has one of `suffixes`."""
    from ...util.data.choices import Choices
    from ...util.data.opening import open_images
    from ...util.io.result_files import check_writable

    output = Path(job.output).expanduser()
    check_writable(output, suffixes)
    samples = open_images(job.data_path, choices=Choices.of(job))
    if output.exists():
        samples = _apart_from(output, samples, Path(job.data_path).expanduser())
        if not job.overwrite:
            refuse_to_replace(output)
    return samples, output


@contextlib.contextmanager
def started(job: Job, suffixes: Sequence[str]) -> Iterator[tuple[Engine, Samples, Path]]:
    """The weights and `files_of`, together with the launcher's other ranks."""
    samples, output = files_of(job, suffixes)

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
        yield engine, samples, output


def warn_of_unread_pages(job: Job, fed: Preprocessing, samples: Samples) -> None:
    from ...util.data.omissions import warn_of_pages

    if job.pages_as_bands is None and not fed.pages_as_bands:
        warn_of_pages(samples, job.max_pixels)


def _apart_from(output: Path, samples: Samples, data_path: Path) -> Samples:
    """Refuse to replace any of the data. An earlier picture of ours among it is not data."""
    import numpy as np

    from ...util.data.folders.patterns import is_read
    from ...util.io.result_files import is_our_picture

    def is_output(path: str | Path) -> bool:
        return os.path.exists(path) and output.samefile(path)

    alike = np.flatnonzero(samples.sizes == output.stat().st_size).tolist()
    listed = [index for index in alike if is_output(samples.name(index))]
    spare = not listed or (len(listed) < len(samples) and is_our_picture(output))
    if not spare or is_read(output, str(data_path)):
        raise UserError(
            f"--output {output} would replace a file that --data_path reads. Choose another name."
        )
    return samples.subset(np.delete(np.arange(len(samples)), listed)) if listed else samples


def finish(output: Path, what: str, written: int, left_out: int) -> int:
    remember(output)
    log.info(f"Wrote the {what} of {written:,} image{'s' * (written != 1)} to {output}.")
    if left_out:
        log.warning(f"{left_out:,} of {written + left_out:,} images were left out; see above.")
    return 0
