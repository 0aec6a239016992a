"""`ipumae reconstruct`: masked, rebuilt and original images, side by side."""

from __future__ import annotations

from dataclasses import dataclass

from ...util.config.flags import parse
from ...util.config.inference import Reconstructing
from .inference_files import Job, finish, start


@dataclass(frozen=True)
class ReconstructSettings(Reconstructing, Job):
    """All of them."""


def main(argv: list[str]) -> int:
    description = "Draw masked, rebuilt and original images side by side, in a .png file."
    s = parse(ReconstructSettings, argv, "reconstruct", description)
    model, samples, output = start(s, (".png",))

    from ...util.io.outputs import write_picture

    result = model.reconstruct(samples, s.count, s.mask_ratio, s.seed)
    write_picture(output, result.picture)
    return finish(output, "reconstructions", len(result), len(result.unreadable))
