"""`ipumae reconstruct`: masked, rebuilt and original images, side by side."""

from __future__ import annotations

from dataclasses import dataclass

from ...util.config.flags import parse
from ...util.config.inference import Reconstructing
from ...util.errors import UserError
from ...util.process.launch import Launch
from .inference_files import Job, files_of, finish, warn_of_unread_pages


@dataclass(frozen=True)
class ReconstructSettings(Reconstructing, Job):
    """All the settings of this command."""


def main(argv: list[str]) -> int:
    description = "Draw masked, rebuilt and original images side by side, in a .png file."
    s = parse(ReconstructSettings, argv, "reconstruct", description)
    if (ranks := Launch.detect().size) > 1:
        raise UserError(f"reconstruct runs in one process, and the launcher started {ranks}.")
    pile, output = files_of(s, (".png",))
    samples = pile.samples

    from ...util.io.result_files import write_picture
    from ..inference.model import Model

    model = Model(s.weights, s)
    warn_of_unread_pages(s, model.spec, samples)
    result = model.reconstruct(samples, s.count, s.mask_ratio, s.seed)
    write_picture(output, result.picture)
    return finish(output, "reconstructions", len(result), len(result.unreadable))
