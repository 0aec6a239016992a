"""`ipumae predict`: each image's class, in a CSV file."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Iterable, Iterator, List, Union

from ...util.config.flags import parse
from ...util.config.inference import Predicting
from ...util.errors import UserError
from .inference_files import Job, finish, start

if TYPE_CHECKING:
    from ..inference.predictions import Predictions

Row = List[Union[str, float]]
log = logging.getLogger("ipumae")


@dataclass(frozen=True)
class PredictSettings(Predicting, Job):
    """All of them."""


def main(argv: list[str]) -> int:
    description = "Write each image's path, label and probability to a .csv or .tsv file."
    s = parse(PredictSettings, argv, "predict", description)
    model, samples, output = start(s, (".csv", ".tsv"))

    from ...util.io.outputs import write_table

    header = ["path", "label", "probability"]
    with contextlib.closing(model.predict_batches(samples)) as batches:
        if model.spec.multi_label:
            if s.top_k != 1:
                raise UserError(
                    "--top_k is refused: multi-label weights list every class's probability, and "
                    "--threshold chooses the labels."
                )
            header += [f"probability_{name}" for name in model.classes]
            rows = _label_sets(batches, s.threshold or 0.5)
        else:
            if s.threshold is not None:
                raise UserError("--threshold is refused: these weights give one label an image.")
            k = min(s.top_k, len(model.classes))
            if k < s.top_k:
                log.warning(f"--top_k {s.top_k} lists all the {k} classes that there are.")
            header += [f"{name}_{rank}" for rank in range(2, k + 1) for name in header[1:]]
            rows = _rankings(batches, k)
        written = write_table(output, header, rows, s.bom)
    return finish(output, "predictions", written, len(samples) - written)


def _rankings(batches: Iterable[Predictions], k: int) -> Iterator[Row]:
    for batch in batches:
        for path, best in zip(batch.paths, batch.top(k)):
            row: Row = [path]
            for pair in best:
                row += pair
            yield row


def _label_sets(batches: Iterable[Predictions], threshold: float) -> Iterator[Row]:
    """As with one label, `probability` is the model's for the cell beside it: that very set."""
    for batch in batches:
        for path, labels, shares in zip(batch.paths, batch.above(threshold), batch.probabilities):
            exact = shares[shares >= threshold].prod() * (1 - shares[shares < threshold]).prod()
            yield [path, ";".join(labels), exact, *shares]
