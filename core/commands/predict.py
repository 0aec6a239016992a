"""`ipumae predict`: each image's class or value, in a CSV file."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generator

from ...util.config.flags import parse
from ...util.config.inference import Predicting
from ...util.config.keywords import command_line
from ...util.config.operating_point import Asked, read_thresholds
from ...util.errors import UserError
from ...util.io.provenance import remember
from .inference_files import LongJob, finish, started

if TYPE_CHECKING:
    from ...util.data.samples import Samples
    from ..inference.engine import Engine

log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class PredictSettings(Predicting, LongJob):
    """All the settings of this command."""


def main(argv: list[str]) -> int:
    description = "Write each image's label and probability, or its value, to a .csv or .tsv file."
    s = parse(PredictSettings, argv, "predict", description)
    threshold = read_thresholds(s.threshold)
    with started(s, (".csv", ".tsv")) as (engine, samples, output):
        return _predict(s, threshold, engine, samples, output)


def _predict(
    s: PredictSettings, threshold: Asked, engine: Engine, samples: Samples, output: Path
) -> int:
    from ...util.io.journal import Journal, Part
    from ...util.io.result_files import write_table
    from ..inference.heatmap_folder import HeatmapFolder
    from ..inference.prediction_table import PredictionTable
    from ..inference.predictions import Heatmaps
    from ..inference.resumable import Resumable
    from ..inference.sorted_folder import SortedFolder
    from ..inference.tally import Tally

    task = engine.predicting(threshold) if s.heatmaps is None else engine.mapping(threshold)
    table = PredictionTable(spec := engine.deciding_spec(threshold), s, engine.limits)
    tally = Tally(spec.classes * (not spec.regression))
    if s.sort_into and engine.spec.regression:
        raise UserError("--sort_into is refused: these weights predict a number.")
    links = s.sort_into and SortedFolder(s.sort_into, samples, s.data_path, engine.spec.classes)
    folder = (
        None if s.heatmaps is None else HeatmapFolder(s.heatmaps, samples, s.data_path, s.overwrite)
    )

    def work(rest: Samples, start: int) -> Generator[Part, None, None]:
        for batch in task(rest):
            indices = (batch.indices + start).tolist()
            if folder and isinstance(batch, Heatmaps):
                folder.write(indices, batch)
            predicted = batch.predictions if isinstance(batch, Heatmaps) else batch
            yield Part(indices, table.rows(predicted), batch.unreadable)

    def write(journal: Journal) -> None:
        rows = (row for part in journal.parts() for row in part.rows)
        write_table(output, table.header, rows, s.bom, exact=engine.spec.regression)
        for row in (row for part in journal.parts() for row in part.rows):
            tally.add(*table.answer_in(row))
        if links:
            remember(output)  # It is ours, even if the links then fail.
            rows_of = (pair for part in journal.parts() for pair in zip(part.indices, part.rows))
            links.write((index, *table.answer_in(row)) for index, row in rows_of)
            log.info(f"Linked each image into {links.path}.")

    flags = {f"--{x}": getattr(s, x) for x in ("top_k", "all_classes", "heatmaps")}
    flags["--threshold"] = threshold
    job = Resumable(engine, samples, output, s.max_bad_fraction)
    job.run(flags, work, write, lambda part: not folder or folder.has(part.indices))
    if folder:
        log.info(f"Wrote a heat map for each image to {folder.path}.")
    code = finish(output, "predictions", job.written, len(job.unreadable))
    if engine.ranks.is_first:
        log.info(tally.table(bool(engine.limits)))
        # A threshold moves the answers, so they can no longer be compared with the fit's.
        if engine.limits and (signs := tally.drift(engine.limits, threshold is None)):
            log.warning(_drifted(signs, s))
    return code


def _drifted(signs: list[str], s: PredictSettings) -> str:
    table = os.path.join(os.path.dirname(s.output), "checks.csv")
    label = command_line("label", {"data_path": s.data_path, "output": table})
    evaluate = command_line("evaluate", {"weights": s.weights, "data_path": table})
    return (
        f"These images differ from the fit's: {'; '.join(signs)}. So its score, and what ok is "
        f"worth, may not hold. To find out, label some and score the model:\n{label}\n{evaluate}"
    )
