"""A run's reconstructions, few enough and small enough to embed."""

from __future__ import annotations

import base64
import functools
import io
import re
from pathlib import Path
from typing import Any

from PIL import Image

from .pictures import provenance
from .runs import RunRecord

_MOST_PNG_BYTES = 300_000
_LARGEST = (1400, 1400)


def gallery(run: RunRecord, most: int) -> dict[str, Any]:
    """The latest picture and, as far as `most` allows, the first and an even spread between."""
    found = sorted(
        (int(match[1]), path)
        for path in (run.folder / "pictures").glob("step-*.png")
        if (match := re.fullmatch(r"step-([0-9]+)", path.stem))
    )
    back = {round(place * (len(found) - 1) / max(1, most - 1)) for place in range(most)}
    pictures = []
    for step, path in [found[-1 - places] for places in sorted(back, reverse=True) if found]:
        try:
            status = path.stat()
            pictures.append({"step": step, **_embedded(path, status.st_size, status.st_mtime_ns)})
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            continue  # Pillow says SyntaxError of a broken PNG.
    normalised = run.config.get("norm_pix_loss")
    return {
        "pictures": pictures,
        "total": len(found),
        "caption": provenance(normalised) if isinstance(normalised, bool) else "",
    }


@functools.lru_cache(maxsize=16)
def _embedded(path: Path, size: int, _modified: int) -> dict[str, Any]:
    with Image.open(path, formats=["PNG"]) as file:
        picture = file.convert("RGB")
    if size <= _MOST_PNG_BYTES:
        kind, data = "png", path.read_bytes()
    else:
        buffer = io.BytesIO()
        picture.thumbnail(_LARGEST)
        picture.save(buffer, "JPEG", quality=85, subsampling=0)
        kind, data = "jpeg", buffer.getvalue()
    source = f"data:image/{kind};base64,{base64.b64encode(data).decode('ascii')}"
    return {"source": source, "width": picture.width, "height": picture.height}
