"""A collater for GPU decoding: it passes on JPEG bytes and crop boxes in place of pixels."""

from __future__ import annotations

import numpy as np

from ..codecs.jpeg import open_jpeg
from ..codecs.picture import BadImage, Payload
from .collate import Arrays, TrainingCollater
from .sampler import Key, Stream, generator

#: A batch's field: top, left, height, width, and the flips across and down. Zeros where the
#: image has been decoded here.
CROP = "crop"
#: Its file, and that file's length: 0 for one too large to pass on. Unused room costs no memory.
JPEG, JPEG_BYTES, _MOST_BYTES = "jpeg", "jpeg_bytes", 1 << 21


class CropCollater(TrainingCollater):
    """For settings whose only augmentations are the crop and the flips."""

    def __init__(self, whole: TrainingCollater) -> None:
        vars(self).update(vars(whole))
        self.layout = {**whole.layout, CROP: ((6,), "int32"), JPEG_BYTES: ((), "int32")}
        self.layout[JPEG] = ((_MOST_BYTES,), "uint8")

    def _fill_views(self, keys: list[Key], batch: Arrays, start: int) -> None:
        rows, sample = slice(start, start + len(keys)), keys[0].sample
        try:
            payload = self.samples.read(sample)
            image = self.reader.open(payload)
            is_ordinary = image.header.format == "JPEG" and _is_ordinary(payload)
        except (BadImage, OSError):
            is_ordinary = False
        if not is_ordinary:
            batch[CROP][rows] = 0
            super()._fill_views(keys, batch, start)
            return
        batch["sample"][rows], batch["unread"][rows] = sample, -1
        file = np.frombuffer(payload if len(payload) <= _MOST_BYTES else b"", np.uint8)
        for row, key in enumerate(keys, start):
            rng = generator(self.settings.seed, Stream.VIEW, key.epoch, sample, key.crop)
            self._draw(batch, row, rng)
            box, across, down = self.augmenter.geometry(image, rng)
            batch[CROP][row] = (*box, across, down)
            batch[JPEG][row, : len(file)], batch[JPEG_BYTES][row] = file, len(file)


def _is_ordinary(jpeg: Payload) -> bool:
    """Whether a JPEG is upright, whole and not CMYK. Decoders differ over the others."""
    data = bytes(jpeg)
    picture = open_jpeg(data)
    is_whole = data.rfind(b"\xff\xd9") > data.rfind(b"\xff\xda")  # The end follows the last scan.
    return is_whole and picture.orientation == 1 and picture.header.mode != "CMYK"
