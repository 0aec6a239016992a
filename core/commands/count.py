"""`ipumae count`: how many images of each class there are, with intervals."""

from __future__ import annotations

import dataclasses
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generator, Optional, Tuple

from ...util.config.fields import setting
from ...util.config.flags import parse
from ...util.config.inference import CASCADE_HELP, LABELS_HELP
from ...util.config.keywords import command_line
from ...util.errors import UserError
from ...util.io.provenance import refuse_to_replace
from .inference_files import LongJob, known_labels, started

if TYPE_CHECKING:
    from ..counting.counter import Counts

log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class CountSettings(LongJob):
    """Count."""

    output: str = setting("runs/count", "the folder for counts.csv and report.html")
    labels: Optional[str] = setting(None, f"{LABELS_HELP}. Its random picks correct the rest")
    by: Tuple[str, ...] = setting(
        (), "count for each value of these columns of the table, or for each folder", repeats=True
    )
    cascade: bool = setting(False, CASCADE_HELP)
    bom: bool = setting(False, "start with a byte-order mark, which Excel needs beyond ASCII")


def main(argv: list[str]) -> int:
    description = "Count each class among many images, with a 95% interval, in a table and a chart."
    count(parse(CountSettings, argv, "count", description))
    return 0


def count(s: CountSettings) -> Counts | None:
    """Only the first rank gets them."""
    from ...util.data.samples import Samples
    from ...util.io.journal import Journal, Part
    from ...util.io.run_folder import holds_a_run
    from ...util.report import counts_page

    folder = Path(s.output).expanduser()
    if len(set(s.by)) < len(s.by):
        raise UserError("--by names a column twice.")
    if holds_a_run(folder):
        raise UserError(f"{folder} holds a run or a fit, and its report. Choose another --output.")
    if not s.overwrite:
        refuse_to_replace(folder / counts_page.PAGE)
    job = dataclasses.replace(s, output=str(folder / counts_page.TABLE))
    with started(job, (".csv",)) as (engine, pile, output):
        from ..counting.counter import Counter
        from ..inference.cascade import Cascade, quicker_way
        from ..inference.resumable import Resumable
        from ..inference.stored_answers import as_part, from_parts

        cascade, found = Cascade(engine) if s.cascade else None, []
        task, teacher = cascade or engine.predicting(), cascade.teacher.stored if cascade else None
        pile.cells(s.by, "--by")  # This refuses a column that is not there.
        known = known_labels(s.labels, s, engine, pile, output)

        def work(rest: Samples, start: int) -> Generator[Part, None, None]:
            yield from (as_part(batch, start) for batch in task(rest))

        def write(journal: Journal) -> None:
            said = from_parts(journal.parts(), pile.samples, engine.spec)
            found.append(counts := Counter(engine, pile, said, known, s.by, teacher).counts())
            advice = counts_page.advice(counts)
            command = _checking(s, counts.is_number) if advice else None
            counts_page.write_counts(folder, counts, command, s.bom)
            for note in counts.notes:
                log.warning(note)
            lines = (counts_page.summary(counts), counts_page.basis(counts), advice, command)
            log.info("\n".join(filter(None, lines)))
            log.info(f"Wrote {output}. The charts are in {folder / counts_page.PAGE}.")

        flags = {"for": "count", **(cascade.identity() if cascade else {})}
        long_job = Resumable(engine, pile.samples, output, s.max_bad_fraction, quicker_way(engine))
        long_job.run(flags, work, write)
    return found[0] if found else None


def _checking(s: CountSettings, is_number: bool) -> str:
    """The command that offers random picks of these images."""
    from ..fit.next_commands import absolute

    pile, folder = (os.path.abspath(os.path.expanduser(x)) for x in (s.data_path, s.output))
    is_table = s.labels and s.labels.endswith((".csv", ".tsv"))
    table = os.path.abspath(os.path.expanduser(s.labels)) if s.labels and is_table else None
    flags = {"check": True, "weights": absolute(s.weights)}
    flags.update((x, getattr(s, x)) for x in ("path_column", "image_root") if getattr(s, x))
    if is_number:
        labels = {"data_path": table, "regression": True} if table else {}
        return command_line("review", {**flags, **labels, "unlabelled": pile, "count": 100})
    output = table or os.path.join(folder, "checks.csv")
    return command_line("label", {**flags, "data_path": pile, "output": output})
