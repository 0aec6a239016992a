"""`ipumae embed`: each image's features, in an .npz file."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from ...util.config.flags import parse
from ...util.config.inference import Embedding
from .inference_files import Job, finish, start


@dataclass(frozen=True)
class EmbedSettings(Embedding, Job):
    """All of them."""


def main(argv: list[str]) -> int:
    description = "Write the arrays `paths` and `features` to an .npz file."
    s = parse(EmbedSettings, argv, "embed", description)
    model, samples, output = start(s, (".npz",))

    from ...util.io.outputs import write_features

    with contextlib.closing(model.embed_batches(samples, s.pool)) as batches:
        written = write_features(output, ((batch.paths, batch.features) for batch in batches))
    return finish(output, "features", written, len(samples) - written)
