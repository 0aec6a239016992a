"""Pictures and files for the image tests."""

from __future__ import annotations

import io
import struct
import zlib

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from ipumae.util.config.spec import Preprocessing
from ipumae.util.data.codecs.decoding import decode, read_header
from ipumae.util.data.images.reader import Reader


def picture(height=40, width=56, bands=3, seed=0):
    """Smooth shapes with some grain, reaching both black and white."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width][..., None] / max(height, width)
    fy, fx, phase = rng.uniform(2, 12, (3, bands))
    waves = 128 + 140 * np.sin(fy * y + phase) * np.cos(fx * x)
    return (waves + rng.normal(0, 4, waves.shape)).clip(0, 255).astype(np.uint8)


def pillow(pixels):
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def saved(image, format, **options):
    file = io.BytesIO()
    (pillow(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def decoded(data, **options):
    """The pixels, once the header is seen to have promised them."""
    pixels, header = decode(data, **options), read_header(data, **options)
    assert pixels.shape == (header.height, header.width, header.bands)
    assert pixels.dtype == header.dtype
    return pixels


class Files(list):
    """Payloads in memory, as a source of samples."""

    def name(self, index):
        return f"file {index}"

    def read(self, index):
        return self[index]


def reader(size=(32, 32), channels=3, pixel_type="uint8", fast_decode=True, **fields):
    fields = {"mean": (0.5,) * channels, "std": (0.2,) * channels, "crop_pct": 1.0, **fields}
    spec = Preprocessing(size, in_chans=channels, **fields)
    return Reader(spec, pixel_type, fast_decode=fast_decode)


def gap(ours, theirs):
    """The absolute differences between two pictures of one shape."""
    ours, theirs = (np.atleast_3d(np.asarray(each, np.float64)) for each in (ours, theirs))
    assert ours.shape == theirs.shape
    return np.abs(ours - theirs)


RGB = picture()
GREY = RGB[:, :, :1]
DEEP = RGB.astype(np.uint16) * 257
OPAQUE = np.dstack([RGB, np.full_like(GREY, 255)])

LOSSLESS = {
    "png": saved(RGB, "PNG"),
    "png alpha": saved(OPAQUE, "PNG"),
    "png 16": imagecodecs.png_encode(DEEP),
    "png 16 alpha": imagecodecs.png_encode(OPAQUE.astype(np.uint16) * 257),
    "webp": saved(RGB, "WEBP", lossless=True),
    "bmp": saved(RGB, "BMP"),
    "ppm": saved(RGB, "PPM"),
    "tiff lzw": saved(RGB, "TIFF", compression="tiff_lzw"),
    "tiff alpha": saved(OPAQUE, "TIFF"),
    "tiff cmyk": saved(pillow(RGB).convert("CMYK"), "TIFF"),
    "tiff pages": saved(RGB, "TIFF", save_all=True, append_images=[pillow(255 - RGB)]),
    "tiff planar": tiff(RGB.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
    "tiff 16 big-endian": tiff(DEEP, photometric="rgb", byteorder=">"),
    "tiff 16 alpha": tiff(OPAQUE.astype(np.uint16) * 257, photometric="rgb"),
    "tiff tiled": tiff(DEEP, photometric="rgb", tile=(16, 16), compression="zlib", bigtiff=True),
    "tiff float": tiff(RGB / np.float32(255), photometric="rgb"),
    "npy": npy(RGB),
    "npy chw": npy(RGB.transpose(2, 0, 1).copy()),
    "npy fortran big-endian": npy(np.asfortranarray(DEEP.astype(">u2"))),
    "npy float64 batch": npy(RGB[None] / 255),
}
