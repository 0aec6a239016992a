"""The folder of `predict --heatmaps`: a PNG for each image."""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path
from typing import Sequence

from ...util.data.samples import Samples
from ...util.errors import UserError
from ...util.io.files import writing
from ...util.io.result_files import is_our_picture, marked
from .predictions import Heatmaps

HEAT_MAP_MARK = "ipumae heat map"
_LONGEST_STEM = 60  # Of characters that take up to four of a file name's 255 bytes.


def prepare_folder(flag: str, folder: str, samples: Samples, data_path: str) -> Path:
    """Refuse now a folder that cannot be written, or whose files would mix with the data."""
    path = Path(folder).expanduser()
    ours = Path(os.path.realpath(path))
    data = Path(os.path.realpath(os.path.expanduser(data_path)))
    sources = {os.path.dirname(samples.name(index)) for index in range(len(samples))}
    if data in (ours, *ours.parents) or str(ours) in map(os.path.realpath, sources):
        raise UserError(
            f"{flag} {folder} lies among the images of --data_path, where its pictures would be "
            "taken for data. Choose a folder elsewhere."
        )
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UserError(
            f"{flag} {folder} must name a folder that can be written: {error.strerror}."
        ) from error
    return path


class HeatmapFolder:
    def __init__(self, folder: str, samples: Samples, data_path: str, overwrite: bool) -> None:
        self.path, self.samples = prepare_folder("--heatmaps", folder, samples, data_path), samples
        for file in map(self.file, range(len(samples))):
            if not overwrite and file.is_file() and not is_our_picture(file, HEAT_MAP_MARK):
                raise UserError(
                    f"{file} would be replaced, and it has been edited or is no heat map of ours. "
                    "Choose another --heatmaps, or pass --overwrite."
                )

    def file(self, index: int) -> Path:
        """The image's place in the data makes the name unique, whatever its path loses."""
        stem = re.sub(r"[^\w-]+", "_", os.path.splitext(self.samples.names[index])[0])
        digits = len(str(len(self.samples)))
        return self.path / f"{index + 1:0{digits}d}-{stem[-_LONGEST_STEM:].strip('_')}.png"

    def write(self, indices: Sequence[int], batch: Heatmaps) -> None:
        for row, file in enumerate(map(self.file, indices)):
            with writing(file):
                file.unlink(missing_ok=True)  # A link is replaced, not written through.
                batch.picture(row).save(
                    file, "PNG", compress_level=1, pnginfo=marked(HEAT_MAP_MARK)
                )

    def has(self, indices: Sequence[int]) -> bool:
        return all(self.file(index).is_file() for index in indices)
