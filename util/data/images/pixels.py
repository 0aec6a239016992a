"""Converting a file's bands and values to a model's: selection, scaling and no-data."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from ..codecs.picture import BadImage

_LUMA = (0.299, 0.587, 0.114)
_USUAL_NODATA = (-9999.0, -32767.0, -32768.0, -99999.0, -2147483648.0)


def compact(pixels: np.ndarray) -> np.ndarray:
    """A writable C-contiguous copy of [H, W, C]."""
    channels = pixels.shape[2]
    if not 1 < channels <= 4 or pixels.strides[1:] == (channels * pixels.itemsize, pixels.itemsize):
        return pixels.copy()
    # NumPy would run its inner loop over the few channels, which is several times slower.
    result = np.empty(pixels.shape, pixels.dtype)
    for channel in range(channels):
        result[:, :, channel] = pixels[:, :, channel]
    return result


def keeps_alpha(in_chans: int, bands: Sequence[int] | None) -> bool:
    """Whether alpha is data. Near infrared, depth and masks are often saved in its place."""
    return bands is not None or in_chans in (2, 4)


def match_bands(
    pixels: np.ndarray, in_chans: int, bands: Sequence[int] | None, file_bands: int | None
) -> np.ndarray:
    """Refuse a file whose bands do not suit the model, or return the pixels to select from."""
    found = pixels.shape[2]
    if bands is not None:
        if file_bands not in (None, found):
            raise BadImage(f"expected {_bands(file_bands or 0)}, found {found}")
        if max(bands) >= found:
            raise BadImage(f"expected at least {_bands(max(bands) + 1)} for --bands, found {found}")
    elif found != in_chans and not {found, in_chans} <= {1, 3}:
        # The last band of a deep TIFF or an array is known to be alpha only if it is all opaque.
        may_be_alpha = found in (2, 4) and in_chans in (1, 3) and pixels.dtype.kind == "u"
        if may_be_alpha and pixels[:, :, -1].min() == np.iinfo(pixels.dtype).max:
            return pixels[:, :, :-1]
        raise BadImage(f"expected {_bands(in_chans)}, found {found}")
    return pixels


def _bands(count: int) -> str:
    return "1 band" if count == 1 else f"{count} bands"


def select(pixels: np.ndarray, bands: Sequence[int] | None) -> np.ndarray:
    return pixels if bands is None else pixels[:, :, list(bands)]


def may_lack_data(pixels: np.ndarray, nodata: float | None, declared: float | None = None) -> bool:
    return nodata is not None or declared is not None or pixels.dtype.kind == "f"


def no_data(pixels: np.ndarray, nodata: float | None, declared: float | None = None) -> np.ndarray:
    """True for each value that is the user's `nodata`, the file's `declared`, NaN or infinite."""
    if declared is not None:
        return no_data(pixels, nodata) | no_data(pixels, declared)
    if pixels.dtype.kind != "f":
        return np.zeros(pixels.shape, bool) if nodata is None else pixels == np.float64(nodata)
    with np.errstate(over="ignore"):
        missing = ~np.isfinite(pixels.astype(np.float32, copy=False))
        if nodata is not None:
            marker = pixels.dtype.type(nodata)
            missing |= pixels == marker
            if 1e38 < abs(nodata) < np.inf:  # The end of float32's range, typed to a few digits.
                missing |= pixels * np.sign(marker) >= abs(marker) * (1 - 1e-3)
    return missing


def usual_nodata(pixels: np.ndarray) -> float | None:
    """The smallest value, if it is a common no-data marker such as -9999."""
    if pixels.dtype.kind not in "if":
        return None
    least = float(np.fmin.reduce(pixels, axis=None))
    return least if least in _USUAL_NODATA or -np.inf < least < -1e38 else None


def to_float(pixels: np.ndarray) -> np.ndarray:
    """A float32 copy, with integers divided by their type's maximum."""
    if pixels.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return pixels.astype(np.float32, order="C")
    result = pixels.astype(np.float32, order="C")
    result /= np.float32(np.iinfo(pixels.dtype).max)
    return result


def stretch(pixels: np.ndarray, white: int, dtype: np.dtype) -> np.ndarray:
    """Rescale values of 0 to `white` to the full range of uint8 or uint16."""
    wide = np.minimum(pixels.astype(np.uint32), white) * np.uint32(np.iinfo(dtype).max)
    return ((wide + white // 2) // white).astype(dtype)


def unpremultiply(pixels: np.ndarray) -> np.ndarray:
    """Convert premultiplied alpha to straight alpha."""
    white, opacity = np.iinfo(pixels.dtype).max, pixels[:, :, -1:]
    colour = pixels[:, :, :-1] * (np.float32(white) / np.maximum(opacity, 1))
    return np.concatenate([np.minimum(colour + 0.5, white).astype(pixels.dtype), opacity], axis=2)


def to_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Grey as colour, or colour as its BT.601 luma."""
    if pixels.shape[2] == channels:
        return pixels
    if channels == 3:
        return compact(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
    red, green, blue = (pixels[:, :, [i]] * np.float32(share) for i, share in enumerate(_LUMA))
    luma = red + green + blue
    return (luma + 0.5).astype(np.uint8) if pixels.dtype == np.uint8 else luma


def in_pixel_units(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Values on the scale of a model's mean and deviation, as uint8 or float32 pixels."""
    if dtype == np.uint8:
        return np.clip(values * 255 + 0.5, 0, 255).astype(np.uint8)
    return values.astype(np.float32)


def overshoot_limit(pixels: np.ndarray) -> float | None:
    """Where to clip cubic overshoot, so that a deep copy of a picture is treated as 8 bits are."""
    if pixels.dtype == np.uint8:
        return 255.0
    return 1.0 if pixels.min() >= 0 and pixels.max() <= 1 else None
