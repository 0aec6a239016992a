"""Runs the model in this folder. It needs only onnxruntime, NumPy and Pillow.

    python example.py IMAGE...

Each line has a path, its label or value, the label's probability, and a fit's status, between tabs.
A fit's value ends with the two ends of its range. A model of normal images alone ends with the
anomaly score, and the x and y of the oddest spot in the upright image's own pixels.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps, UnidentifiedImageError

STATUSES = ("ok", "unsure", "unfamiliar")
FILTERS = {"bicubic": Image.Resampling.BICUBIC, "bilinear": Image.Resampling.BILINEAR}
_UPRIGHT_TAG, _LEAST_SIDEWAYS = 0x0112, 5
#: An image is refused if this share of its values lies so many deviations from the usual.
_MUCH, _IMPLAUSIBLE = 0.05, 300
_CONVERT = " If other programs open it, save it again as a JPEG or PNG, or use `ipumae predict`."
Image.MAX_IMAGE_PIXELS = None  # A large photo is decoded at a reduced scale.


def size_before_crop(width: int, height: int, spec: dict[str, Any]) -> tuple[int, int]:
    rows, columns = (int(side / spec["crop_pct"]) for side in spec["input_size"])
    if spec["crop_pct"] >= 1:
        return columns, rows
    if rows == columns:
        return rows * width // min(width, height), rows * height // min(width, height)
    ratio = min(height / rows, width / columns)
    return round(width / ratio), round(height / ratio)


def opaque(image: Image.Image) -> Image.Image:
    """Puts a transparent image over white; or over black, if all that shows is white."""
    pixels = np.asarray(image := image.convert("RGBA"))
    shown = pixels[pixels[..., 3] > 31, :3]
    is_white = np.ptp(pixels[..., 3]) > 31 and shown.min() >= 0.98 * 255
    ground = Image.new("RGBA", image.size, "black" if is_white else "white")
    return Image.alpha_composite(ground, image).convert("RGB")


def upright_size(image: Image.Image) -> tuple[int, int]:
    is_sideways = image.getexif().get(_UPRIGHT_TAG, 1) >= _LEAST_SIDEWAYS
    return (image.height, image.width) if is_sideways else image.size


def pixel_values(path: str, spec: dict[str, Any]) -> np.ndarray:
    """float32 [1, channels, height, width], as the model was trained to see the image."""
    image: Any = Image.open(path)
    size = size_before_crop(*upright_size(image), spec)
    turn = 1 if upright_size(image) == image.size else -1
    image.draft(None, size[::turn])  # A large JPEG is decoded at a reduced scale.
    image = ImageOps.exif_transpose(image)
    if image.mode in ("I;16", "I;16B", "I", "F"):
        image, white = (
            Image.fromarray(np.asarray(image, np.float32)),
            65535 if image.mode != "F" else 1,
        )
    else:
        has_alpha = "A" in image.mode or "transparency" in image.info
        image = opaque(image) if has_alpha else image
        image, white = image.convert("RGB" if spec["in_chans"] == 3 else "L"), 255
    pixels = np.atleast_3d(image.resize(size, FILTERS[spec["interpolation"]])) / white
    is_beyond = np.abs(pixels - spec["mean"]) > _IMPLAUSIBLE * np.array(spec["std"])
    if (is_beyond & (np.abs(pixels) > 2)).mean() > _MUCH:
        raise ValueError(
            "its values are on another scale than the model's. Scale them as in training"
        )
    (rows, columns), (width, height) = spec["input_size"], size
    top, left = round((height - rows) / 2), round((width - columns) / 2)
    pixels = (pixels[top : top + rows, left : left + columns] - spec["mean"]) / spec["std"]
    return pixels.transpose(2, 0, 1)[None].astype(np.float32)


def answer(outputs: dict[str, np.ndarray], spec: dict[str, Any]) -> list[str]:
    if "logits" not in outputs:
        cells = [" ".join(f"{x:.6g}" for x in outputs["features"])]
    elif "label" not in outputs:
        cells = [str(outputs["logits"][0])]
    elif outputs["label"].ndim:  # A 0 or a 1 for each of several labels.
        given, chances = outputs["label"] > 0, outputs["probabilities"]
        names = ";".join(spec["classes"][n] for n in np.flatnonzero(given))
        cells = [names, f"{np.where(given, chances, 1 - chances).prod():.4f}"]
    else:
        label = int(outputs["label"])
        cells = [spec["classes"][label], f"{outputs['probabilities'][label]:.4f}"]
    cells += [STATUSES[outputs["status"]]] if "status" in outputs else []
    return cells + [str(outputs[x][0]) for x in ("value_low", "value_high") if x in outputs]


def place(outputs: dict[str, np.ndarray], path: str, spec: dict[str, Any]) -> list[str]:
    """The model gives it in the pixels of its input."""
    if "anomaly_score" not in outputs:
        return []
    (width, height), (rows, columns) = upright_size(Image.open(path)), spec["input_size"]
    x, y = outputs["anomaly_x"] * width / columns, outputs["anomaly_y"] * height / rows
    return [f"{outputs['anomaly_score']:.4f}", str(int(x)), str(int(y))]


def main(paths: list[str]) -> int | str:
    folder = Path(__file__).parent
    spec = json.loads((folder / "model.json").read_text(encoding="utf-8"))["model"]
    special = ("bands", "nodata", "white_level")
    if (
        spec["in_chans"] not in (1, 3)
        or spec.get("pages_as_bands")
        or any(spec.get(x) is not None for x in special)
    ):
        return "Pillow cannot read this model's kind of image. Adapt pixel_values to model.json."
    if not paths:
        return __doc__
    session, failed = onnxruntime.InferenceSession(str(folder / "model.onnx")), False
    names = [output.name for output in session.get_outputs()]
    for path in paths:
        try:
            outputs = session.run(None, {"pixel_values": pixel_values(path, spec)})
        except (OSError, ValueError) as error:
            is_unknown = isinstance(error, UnidentifiedImageError)
            remedy = _CONVERT if is_unknown or "truncated" in str(error) else ""
            print(f"cannot read {path}: {error}.{remedy}", file=sys.stderr)
            failed = True
        else:
            found = {name: x[0] for name, x in zip(names, outputs)}
            print(path, *answer(found, spec), *place(found, path, spec), sep="\t")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
