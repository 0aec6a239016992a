"""`ipumae embed`: each image's features, in an .npz file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Generator

from ...util.config.flags import parse
from ...util.config.inference import Embedding
from .inference_files import LongJob, finish, started

if TYPE_CHECKING:
    from ...util.data.samples import Samples


@dataclass(frozen=True)
class EmbedSettings(Embedding, LongJob):
    """All the settings of this command."""


def main(argv: list[str]) -> int:
    description = "Write the arrays `paths` and `features` to an .npz file."
    s = parse(EmbedSettings, argv, "embed", description)
    with started(s, (".npz",)) as (engine, pile, output):
        from ...util.io.journal import Journal, Part
        from ...util.io.result_files import write_features
        from ..inference.resumable import Resumable

        samples = pile.samples

        task = engine.embedding(s.pool)

        def work(rest: Samples, start: int) -> Generator[Part, None, None]:
            for batch in task(rest):
                indices, values = (batch.indices + start).tolist(), batch.features.astype("<f4")
                yield Part(indices, [[x] for x in batch.paths], batch.unreadable, values.tobytes())

        def write(journal: Journal) -> None:
            write_features(
                output,
                lambda: (
                    ([str(row[0]) for row in x.rows], x.features) for x in journal.parts() if x.rows
                ),
            )

        job = Resumable(engine, samples, output, s.max_bad_fraction)
        job.run({"--pool": s.pool}, work, write)
        return finish(output, "features", job.written, len(job.unreadable))
