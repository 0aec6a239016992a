"""Every format that the libraries decode: its values, its way up, its limits and its name."""

from __future__ import annotations

import io
import struct
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps
from support.images import GREY, RGB, chunk, decoded, gap, opened, picture, pillow, saved, tiff

from ipumae.util.data.codecs import formats, other_codecs
from ipumae.util.data.codecs.decoding import decode, read_header
from ipumae.util.data.codecs.formats import format_of, image_suffixes, missing_decoder
from ipumae.util.data.codecs.picture import BadImage

DEEP = np.random.default_rng(0).integers(0, 65536, RGB.shape, np.uint16)
FOUR = picture(bands=4).astype(np.uint16)
RGBA = picture(bands=4)
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def fits(stored, **cards):
    bits = stored.itemsize * (-8 if stored.dtype.kind == "f" else 8)
    sides = {f"NAXIS{axis}": side for axis, side in enumerate(stored.shape[::-1], 1)}
    cards = {"SIMPLE": "T", "BITPIX": bits, "NAXIS": stored.ndim, **sides, **cards}
    text = "".join(f"{key:8}= {value:>20}".ljust(80) for key, value in cards.items())
    return (text + "END").ljust(2880).encode() + stored[..., ::-1, :].tobytes()


def jxl(pixels, **options):
    return bytes(imagecodecs.jpegxl_encode(pixels, lossless=True, effort=1, **options))


def exif(orientation):
    block = Image.Exif()
    block[274] = orientation
    return block.tobytes()


def heic(pixels, mode, **options):
    heif, file = pytest.importorskip("pillow_heif"), io.BytesIO()
    image = heif.from_bytes(mode, pixels.shape[1::-1], pixels.tobytes())
    image.save(file, quality=-1, chroma=444, enc_params={"preset": "ultrafast"}, **options)
    return file.getvalue()


EXACT = {
    "jp2": lambda: (saved(RGB, "JPEG2000"), RGB),
    "j2k": lambda: (saved(GREY, "JPEG2000", no_jp2=True), GREY),
    "jp2 16": lambda: (imagecodecs.jpeg2k_encode(DEEP, level=0), DEEP),
    "jp2 signed": lambda: (imagecodecs.jpeg2k_encode(DEEP.view("i2"), level=0), DEEP.view("i2")),
    "jp2 4 bands": lambda: (imagecodecs.jpeg2k_encode(FOUR, level=0), FOUR),
    "jxl": lambda: (jxl(RGB), RGB),
    "jxl 16": lambda: (jxl(DEEP), DEEP),
    "jxl grey": lambda: (jxl(GREY[:, :, 0].copy()), GREY),
    "jxl float": lambda: (jxl(RGB / np.float32(256)), RGB / np.float32(256)),
    "jxl animation": lambda: (jxl(np.stack([RGB, 255 - RGB])), RGB),
    "jxr": lambda: (imagecodecs.jpegxr_encode(DEEP, level=1.0), DEEP),
    "jpeg-ls": lambda: (imagecodecs.jpegls_encode(DEEP), DEEP),
    "lossless jpeg": lambda: (imagecodecs.ljpeg_encode(DEEP[:, :, 0].copy()), DEEP[:, :, :1]),
    "hdr": lambda: (imagecodecs.rgbe_encode(np.float32(RGB | 128)), np.float32(RGB | 128)),
    "qoi": lambda: (imagecodecs.qoi_encode(RGB), RGB),
    "ppm 16": lambda: (b"P6 56 40 65535\n" + DEEP.astype(">u2").tobytes(), DEEP),
    "pfm": lambda: (b"Pf 56 40 -1\n" + GREY[::-1].astype("<f4").tobytes(), np.float32(GREY)),
    "fits": lambda: (fits(GREY[:, :, 0]), GREY),
    "fits 16": lambda: (
        fits((DEEP.transpose(2, 0, 1).astype(int) - 32768).astype(">i2"), BZERO=32768),
        np.float32(DEEP),
    ),
    "ico": lambda: (saved(RGB[:32, :32], "ICO", sizes=[(16, 16), (32, 32)]), RGB[:32, :32]),
    **{
        format: lambda format=format: (saved(RGB, format), RGB)
        for format in ("TGA", "PCX", "SGI", "DIB")
    },
}


@pytest.mark.parametrize("form", EXACT)
def test_values_are_exact_and_a_cut_or_large_file_is_refused(form):
    data, expected = EXACT[form]()
    pixels = decoded(memoryview(data))
    assert pixels.dtype == expected.dtype and np.array_equal(pixels, expected)
    with pytest.raises(BadImage, match="--max_pixels"):
        decode(data, max_pixels=1000)
    with pytest.raises(BadImage):
        decode(data[: len(data) // 3])


def test_twelve_bit_jpeg():
    levels = GREY.astype(np.uint16) * 16
    data = imagecodecs.jpeg8_encode(levels[:, :, 0], level=100, bitspersample=12)
    assert gap(decoded(data), levels).max() <= 2


def test_an_image_with_no_readable_header_cannot_outgrow_the_size_limit(monkeypatch):
    data = jxl(np.zeros((1000, 1000), np.uint8))
    assert read_header(data).height == 1000
    monkeypatch.setattr(other_codecs, "most_image_bytes", lambda: 999_999)
    with pytest.raises(BadImage, match="smaller than requested"):
        read_header(data)


def test_alpha_is_over_white():
    expected = 255 - (255.0 - RGBA[:, :, :3]) * RGBA[:, :, 3:] / 255
    for data in saved(RGBA, "JPEG2000"), saved(RGBA, "TGA"), imagecodecs.qoi_encode(RGBA):
        assert gap(decoded(data), expected).max() <= 0.5
    assert gap(decoded(jxl(RGBA / np.float32(255))) * 255, expected).max() < 0.01


def test_heic_is_upright_and_keeps_its_depth():
    data = heic(RGB, "RGB", exif=exif(6))
    assert format_of(data[:132])
    assert gap(decoded(data), np.rot90(RGB, -1)).max() <= 2
    with pytest.raises(BadImage, match="--max_pixels"):
        decode(data, max_pixels=1000)
    assert gap(decoded(heic(GREY.copy(), "L"))[:, :, :1], GREY).max() <= 1
    ramp = np.linspace(0, 65535, 40 * 56).astype(np.uint16).reshape(40, 56, 1)
    for pixels, mode in (np.tile(ramp, 3), "RGB;16"), (ramp, "I;16"):
        deep = decoded(heic(pixels, mode))
        assert gap(deep, pixels).max() < 130 and len(np.unique(deep)) > 1000


@pytest.mark.skipif(bool(missing_decoder(".avif")), reason="nothing reads AVIF here")
@pytest.mark.parametrize("bits", [8, 10, 12])
def test_avif_fills_the_range_of_its_type(bits):
    stored = RGB if bits == 8 else DEEP >> (16 - bits)
    data = imagecodecs.avif_encode(stored, level=100, speed=10, bitspersample=bits)
    pixels = decoded(data)
    assert pixels.dtype == stored.dtype
    white = 2**bits - 1
    expected = imagecodecs.avif_decode(data) / white
    assert gap(pixels / np.iinfo(pixels.dtype).max, expected).max() <= 1.01 / white


@pytest.mark.skipif(not formats.pillow_reads_avif(), reason="this Pillow writes no AVIF")
@pytest.mark.parametrize("orientation", [2, 6, 7])
def test_avif_is_upright(orientation):
    data = saved(RGB, "AVIF", exif=exif(orientation), speed=10)
    assert np.array_equal(decoded(data), ImageOps.exif_transpose(opened(data)))


HEX = b"\nexif\n%8d\n%s\n" % (len(exif(6)), exif(6).hex().encode())
NOTES = {
    "exif": chunk(b"eXIf", exif(6)[6:]),
    "text": chunk(b"tEXt", b"Raw profile type exif\0" + HEX),
    "compressed text": chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(HEX)),
    "xmp": chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP),
    "compressed xmp": chunk(
        b"iTXt",
        b"XML:com.adobe.xmp\0\1\0en\0\0" + zlib.compress(b"<tiff:Orientation>6</tiff:Orientation>"),
    ),
}


@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize("note", NOTES)
def test_png_orientation_in_any_chunk(note, place):
    png = saved(RGB, "PNG")
    data = png[:place] + NOTES[note] + png[place:]
    assert np.array_equal(decoded(data), np.rot90(RGB, -1))
    assert np.array_equal(decoded(data), ImageOps.exif_transpose(opened(data)))


def test_exif_overrules_xmp_and_a_damaged_note_is_passed_over():
    png = saved(RGB, "PNG")
    for notes in [
        NOTES["xmp"] + chunk(b"eXIf", exif(1)[6:]),
        chunk(b"zTXt", b"Raw profile type exif\0\0junk"),
        chunk(b"iTXt", b"XML:com.adobe.xmp"),
    ]:
        assert np.array_equal(decoded(png[:33] + notes + png[33:]), RGB)


def test_xmp_turns_other_formats_too():
    jpeg, note = saved(RGB, "JPEG"), b"http://ns.adobe.com/xap/1.0/\0" + XMP
    marked = jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(note) + 2) + note + jpeg[2:]
    assert np.array_equal(decoded(marked), np.rot90(decode(jpeg), -1))
    for data in [
        saved(pillow(RGB), "WEBP", lossless=True, xmp=XMP),
        tiff(RGB, extratags=[(700, "B", len(XMP), XMP, True)]),
    ]:
        assert np.array_equal(decoded(data), np.rot90(RGB, -1))


def test_suffixes_and_signatures():
    assert {".jpg", ".jfif", ".npy", ".jp2", ".jxl", ".tga", ".pgm"} <= image_suffixes()
    assert not {".pdf", ".h5", ".bin", ".mpg", ".txt", ".nef"} & image_suffixes()
    assert not any(map(missing_decoder, [*image_suffixes(), ".txt", ""]))
    assert "rawpy" in missing_decoder(".NEF")
    for form in "jp2", "j2k", "jxl", "jxl 16", "qoi":
        assert format_of(EXACT[form]()[0][:132])
    for start in b"", b"BMI,age,weight,height\n", b"\0\0\0\x18ftypmp42", bytes(132), b"P1 is ill":
        assert not format_of(start)
        with pytest.raises(BadImage, match=r"unknown kind|empty"):
            decode(start)


@pytest.mark.parametrize(
    ("suffix", "start", "package"),
    [(".heic", b"\0\0\0\x18ftypheic", "pillow-heif"), (".dcm", bytes(128) + b"DICM", "pydicom")],
    ids=["heic", "dicom"],
)
def test_a_missing_library_is_named(monkeypatch, suffix, start, package):
    monkeypatch.setitem(sys.modules, package.replace("-", "_"), None)
    assert suffix not in image_suffixes() and format_of(start)
    assert missing_decoder(suffix) == f"pip install {package}"
    with pytest.raises(BadImage, match=f"pip install {package}"):
        decode(start)
