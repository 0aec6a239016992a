"""`ipumae predict`: each image's class or value, in a CSV file."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generator, Iterator

from ...util.config.flags import parse
from ...util.config.inference import Predicting
from ...util.config.keywords import command_line
from ...util.config.operating_point import Asked, read_thresholds
from ...util.errors import UserError
from ...util.io.provenance import remember
from .inference_files import LongJob, finish, known_labels, started

if TYPE_CHECKING:
    from ...util.data.pile import Pile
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
    with started(s, (".csv", ".tsv")) as (engine, pile, output):
        return _predict(s, threshold, engine, pile, output)


def _predict(s: PredictSettings, threshold: Asked, engine: Engine, pile: Pile, output: Path) -> int:
    from ...util.io.journal import Journal, Part, Row
    from ...util.io.result_files import write_table
    from ..inference.cascade import Cascade, quicker_way
    from ..inference.combining import groups_of, per_group, with_known
    from ..inference.heatmap_folder import HeatmapFolder
    from ..inference.prediction_table import PredictionTable
    from ..inference.predictions import Heatmaps
    from ..inference.resumable import Resumable
    from ..inference.sorted_folder import SortedFolder
    from ..inference.stored_answers import as_part, from_parts
    from ..inference.tally import Tally

    samples, is_combined = pile.samples, bool(s.labels or s.per)
    if is_combined:
        engine.check_combinable("--per" if s.per else "--labels")
    if s.cascade and s.heatmaps is not None:
        raise UserError("--heatmaps is refused with --cascade. Draw them with either model alone.")
    cascade = Cascade(engine, threshold) if s.cascade else None
    own = engine.predicting if s.heatmaps is None else engine.mapping
    task: Any = cascade or own(threshold)
    table = PredictionTable(spec := engine.deciding_spec(threshold), s, engine.limits, pile.columns)
    known = known_labels(s.labels, s, engine, pile, output)
    groups = groups_of(pile, s.per) if s.per else None
    has_classes = table.kind.has_probabilities
    tally = Tally(spec.classes if has_classes else ())
    if s.sort_into and not has_classes:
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
            if is_combined:
                yield as_part(predicted, start)
            else:
                yield Part(indices, table.rows(predicted), batch.unreadable)

    def rows_of(journal: Journal) -> Iterator[tuple[int, Row]]:
        """Each after its image's place, or its group's."""
        if not is_combined:
            return (pair for part in journal.parts() for pair in zip(part.indices, part.rows))
        said: Any = from_parts(journal.parts(), samples, spec)
        said = with_known(said, known) if s.labels else said
        said = per_group(said, *groups) if groups else said
        return zip(said.indices.tolist(), table.rows(said))

    def write(journal: Journal) -> None:
        rows = (table.with_given(row, index) for index, row in rows_of(journal))
        write_table(output, table.whole_header, rows, s.bom, exact=not has_classes)
        for _, row in rows_of(journal):
            tally.add(*table.answer_in(row))
        if links:
            remember(output)  # It is ours, even if the links then fail.
            answers = ((index, table.answer_in(row)) for index, row in rows_of(journal))
            if groups:  # Each image goes where its group does.
                by_group = dict(answers)
                answers = ((n, by_group[x]) for n, x in enumerate(groups[1]) if x in by_group)
            if spec.classifier.normal_only:  # Every anomaly is unfamiliar, and has its own folder.
                answers = ((index, (names, "ok")) for index, (names, _) in answers)
            links.write((index, *answer) for index, answer in answers)
            log.info(f"Linked each image into {links.path}.")

    flags = {f"--{x}": getattr(s, x) for x in ("top_k", "all_classes", "heatmaps")}
    flags["--threshold"] = threshold
    flags.update({"--labels or --per": True} if is_combined else {})
    flags.update(cascade.identity() if cascade else {})
    job = Resumable(engine, samples, output, s.max_bad_fraction, quicker_way(engine))
    job.run(flags, work, write, lambda part: not folder or folder.has(part.indices))
    if folder:
        log.info(f"Wrote a heat map for each image to {folder.path}.")
    code = finish(output, "predictions", job.written, len(job.unreadable))
    if engine.ranks.is_first:
        log.info(tally.table(bool(engine.limits), "groups" if groups else "images"))
        # Answers that a flag has moved can no longer be compared with the fit's.
        is_plain = threshold is None and not (is_combined or cascade)
        if engine.limits and (signs := tally.drift(engine.limits, is_plain)):
            _warn_of_drift(signs, s)
    return code


def _warn_of_drift(signs: list[str], s: PredictSettings) -> None:
    table = os.path.join(os.path.dirname(s.output), "checks.csv")
    flags = {"check": True, "weights": s.weights, "data_path": s.data_path, "output": table}
    log.warning(
        f"These images differ from the fit's: {'; '.join(signs)}. So its score, and what ok is "
        "worth, may not hold. To find out, label some and score the model:"
    )
    log.warning(command_line("label", flags))
    log.warning(command_line("evaluate", {"weights": s.weights, "data_path": table}))
