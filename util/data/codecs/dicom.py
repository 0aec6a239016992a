"""DICOM through pydicom: the first frame, in real units, with bright meaning dense."""

from __future__ import annotations

import importlib
import io
from typing import Any

import numpy as np

from ..images.pixels import stretch
from .formats import format_of
from .jpeg import open_jpeg
from .other_codecs import open_jpeg_2000, open_jpeg_xl
from .picture import UINT8, UINT16, BadImage, Encoded, Header, Picture, mode_of

_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
# pydicom needs further packages for most of these, and would not hold them to the pixel limit.
_CODECS = {"JPEG": open_jpeg, "JPEG 2000": open_jpeg_2000, "JPEG XL": open_jpeg_xl}
_RLE = "1.2.840.10008.1.2.5"


def open_dicom(data: Encoded) -> Picture:
    import pydicom

    file = pydicom.dcmread(io.BytesIO(data), force=True)  # Old files have no preamble.
    if "Rows" not in file or not any(name in file for name in _PIXELS):
        raise BadImage("the DICOM file holds no image: it is a report or an index, or is cut short")
    if not file.file_meta.get("TransferSyntaxUID"):
        little = file.read_little_endian
        file.file_meta.TransferSyntaxUID = (
            pydicom.uid.ImplicitVRLittleEndian if little else pydicom.uid.ExplicitVRBigEndian
        )
    kind, frames = file.PhotometricInterpretation, int(file.get("NumberOfFrames") or 1)
    grey, palette = kind.startswith("MONOCHROME"), kind == "PALETTE COLOR"
    dtype: np.dtype
    if grey:
        plain = file.BitsAllocated <= 8 and not file.PixelRepresentation and not _has_units(file)
        dtype = UINT8 if plain else np.dtype(np.float32)
    elif palette:
        dtype = UINT8 if file.RedPaletteColorLookupTableDescriptor[2] == 8 else UINT16
    else:
        dtype = np.dtype(f"u{file.BitsAllocated // 8}")
    stored: list[np.ndarray] = []

    def load(shrink: int, rows: int) -> np.ndarray:
        if not stored:  # Taking the first frame changes `file`, so it is done once.
            stored.append(_first_frame(file, frames))
        if palette:
            return _pixel_tools().apply_color_lut(stored[0][:, :, 0], file)[:, :, :3]
        return _grey(file, stored[0], dtype) if grey else stored[0]

    bands = 3 if palette else file.SamplesPerPixel
    mode = mode_of(bands, stored_as="palette" if palette else "")
    white = None
    if grey and "PixelData" in file and not _has_units(file):
        bits = (file.get("BitsStored") or file.BitsAllocated) - file.PixelRepresentation
        white = 1.0 if dtype == UINT8 else 2.0**bits - 1
    size = (file.Rows, file.Columns, bands)
    return Picture(Header(*size, dtype, "DICOM", mode, frames=frames, white_level=white), load)


def _is_pydicom_3() -> bool:
    import pydicom

    return not pydicom.__version__.startswith("2.")


def _pixel_tools() -> Any:
    return importlib.import_module(
        "pydicom.pixels" if _is_pydicom_3() else "pydicom.pixel_data_handlers.util"
    )


def _first_frame(file: Any, frames: int) -> np.ndarray:
    """[H, W, samples] as stored, but with colour as RGB. No other frame is decoded."""
    syntax, kind = file.file_meta.TransferSyntaxUID, file.PhotometricInterpretation
    file.NumberOfFrames = 1
    if not syntax.is_transfer_syntax:
        raise BadImage(_no_decoder(syntax))
    if syntax.is_compressed:
        frame = _first_compressed(file, frames)
        if syntax != _RLE:
            return _decode_frame(file, frame)
        file.PixelData = importlib.import_module("pydicom.encaps").encapsulate([frame])
    elif frames > 1:
        values = next(file[name] for name in _PIXELS if name in file)
        size = -(-file.Rows * file.Columns * file.SamplesPerPixel * file.BitsAllocated // 8)
        size = size // 3 * 2 if kind == "YBR_FULL_422" else size
        values.value = values.value[: size + size % 2]
    pixels = np.atleast_3d(file.pixel_array)
    return pixels if _is_pydicom_3() else _as_rgb(pixels, kind)


def _first_compressed(file: Any, frames: int) -> bytes:
    encaps = importlib.import_module("pydicom.encaps")
    if _is_pydicom_3():
        return next(encaps.generate_frames(file.PixelData, number_of_frames=frames))
    return next(encaps.generate_pixel_data_frame(file.PixelData, frames))


def _decode_frame(file: Any, frame: bytes) -> np.ndarray:
    import imagecodecs

    opener = _CODECS.get(format_of(frame) or "")
    if opener is None:
        raise BadImage(_no_decoder(file.file_meta.TransferSyntaxUID))
    picture = opener(frame)
    header = picture.header
    found = (header.height, header.width, header.bands + header.alpha)
    promised = (file.Rows, file.Columns, file.SamplesPerPixel)
    if found != promised:
        raise BadImage(f"its pixels have the shape {found}, its header {promised}")
    kind = file.PhotometricInterpretation
    if header.format != "JPEG":
        return _as_rgb(picture.load(1, header.height), kind)
    # With no marker to say otherwise, libjpeg would take the colours for YCbCr.
    if kind == "RGB" and frame[6:10] != b"JFIF" and b"\xff\xee\0\x0eAdobe" not in frame:
        return imagecodecs.jpeg8_decode(frame, colorspace="RGB", outcolorspace="RGB")
    return picture.load(1, header.height)


def _no_decoder(syntax: Any) -> str:
    return (
        f"its pixels, stored as {syntax.name}, cannot be decoded; "
        "unpack the file with `gdcmconv --raw`, or export its frames as PNG"
    )


def _as_rgb(pixels: np.ndarray, kind: str) -> np.ndarray:
    """JPEG 2000's own kinds of YBR are converted by its decoder."""
    if kind.startswith("YBR_FULL"):
        return _pixel_tools().convert_color_space(pixels, "YBR_FULL", "RGB")
    return pixels


def _grey(file: Any, stored: np.ndarray, dtype: np.dtype) -> np.ndarray:
    ends = np.zeros(2, np.int64)
    if stored.dtype.kind != "f":
        levels = 2 ** (file.get("BitsStored") or file.BitsAllocated)
        lowest = -levels // 2 if file.PixelRepresentation else 0
        ends += lowest, lowest + levels - 1
        # Unused high bits may hold anything, and most codecs know nothing of signs.
        wide: Any = stored.astype(np.int32 if levels <= 2**16 else np.int64)
        stored = ((wide - lowest) & (levels - 1)) + lowest
    values, ends = _in_units(file, stored), _in_units(file, ends)
    if file.PhotometricInterpretation == "MONOCHROME1":
        values = ends.sum() - values
    return stretch(values, int(ends[1]), UINT8) if dtype == UINT8 else values.astype(dtype)


def _in_units(file: Any, stored: np.ndarray) -> np.ndarray:
    if file.get("ModalityLUTSequence"):
        return _pixel_tools().apply_modality_lut(stored, file).astype(np.float64)
    slope, intercept = _rescale(file)
    return stored * slope + intercept


def _has_units(file: Any) -> bool:
    return bool(file.get("ModalityLUTSequence")) or _rescale(file) != (1, 0)


def _rescale(file: Any) -> tuple[float, float]:
    """The slope and intercept, which an enhanced file keeps with its frames."""
    holder = file
    for name in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        groups = file.get(name)
        if groups and groups[0].get("PixelValueTransformationSequence"):
            holder = groups[0].PixelValueTransformationSequence[0]
    return float(holder.get("RescaleSlope") or 1), float(holder.get("RescaleIntercept") or 0)
