"""Files as people have them give what a viewer shows, or a BadImage that says why not."""

from __future__ import annotations

import io
import mmap
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from support.images import (
    DEEP,
    GREY,
    LOSSLESS,
    RGB,
    chunk,
    decoded,
    gap,
    npy,
    opened,
    picture,
    pillow,
    reader,
    saved,
    tiff,
)

from ipumae.util.data.codecs.decoding import decode, read_header
from ipumae.util.data.codecs.picture import BadImage

BANDS = np.random.default_rng(0).integers(0, 10_000, (40, 56, 13), np.uint16)
JPEG = saved(RGB, "JPEG", quality=90)


@pytest.mark.parametrize("form", LOSSLESS)
def test_every_lossless_form_gives_the_same_pixels(form):
    data = LOSSLESS[form]
    assert gap(decoded(memoryview(data)), decoded(data)).max() == 0
    assert gap(reader((40, 56), 3, "float32").evaluation(data) * 255, RGB).max() < 1e-3
    resized = reader(pixel_type="float32", crop_pct=0.875).evaluation(data)
    assert gap(resized * 255, reader(crop_pct=0.875).evaluation(RGB)).max() < 1.2


@pytest.mark.parametrize(
    ("mode", "format"),
    [(mode, format) for mode in ("1", "L", "P") for format in ("PNG", "BMP", "TIFF", "GIF")]
    + [("L", "JPEG"), ("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGB", "WEBP"), ("1", "PPM")],
)
def test_modes_look_as_pillow_shows_them(mode, format):
    data = saved(pillow(RGB).convert(mode), format)
    assert gap(reader((40, 56)).evaluation(data), opened(data).convert("RGB")).max() <= 1
    assert decoded(data).dtype == np.uint8


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGBA", f) for f in ("PNG", "WEBP", "TIFF")]
    + [("LA", "PNG"), ("LA", "TIFF"), ("P", "PNG"), ("P", "GIF"), ("L", "PNG")],
)
def test_alpha_is_composited_over_white(mode, format):
    image = pillow(picture(bands=4)).convert(mode) if "A" in mode else pillow(RGB).convert(mode)
    options = {} if "A" in mode else {"transparency": image.getpixel((3, 3))}
    data = saved(image, format, **options)
    shown = Image.alpha_composite(
        Image.new("RGBA", image.size, "white"), opened(data).convert("RGBA")
    )
    assert read_header(data).alpha
    assert gap(decoded(data), shown.convert("L" if mode[0] == "L" else "RGB")).max() <= 1


def test_premultiplied_alpha():
    half = np.dstack([RGB // 2, np.full_like(GREY, 128)])
    data = tiff(half, photometric="rgb", extrasamples=["assocalpha"])
    assert gap(decoded(data), RGB // 2 + 127).max() <= 1


def test_a_four_band_satellite_tile_is_not_rgba():
    eight, sixteen = picture(bands=4), BANDS[:, :, :4]
    scale = [(33550, "d", 3, (10.0, 10.0, 0.0), True)]
    for pixels, options in [
        (sixteen, {"photometric": "rgb"}),
        (eight, {"photometric": "rgb", "extratags": scale}),
        (eight, {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (eight, {"photometric": "minisblack", "planarconfig": "contig"}),
    ]:
        assert np.array_equal(decoded(tiff(pixels, **options)), pixels)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(format, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    plain = opened(saved(RGB, format)).convert("RGB")
    plain.getexif()[274] = orientation
    data = saved(RGB, format, exif=exif)
    assert gap(decoded(data), ImageOps.exif_transpose(plain)).max() <= 1


def test_many_bands_in_every_layout():
    planes = BANDS.transpose(2, 0, 1)
    for data in [
        tiff(BANDS),
        tiff(planes),
        tiff(BANDS, photometric="minisblack", planarconfig="contig", compression="lzw"),
        tiff(planes, photometric="minisblack", planarconfig="separate", metadata=None),
        tiff(planes, imagej=True, metadata={"axes": "CYX"}),
        tiff(planes, ome=True, metadata={"axes": "CYX"}),
        npy(BANDS),
        npy(planes),
    ]:
        assert np.array_equal(decoded(data), BANDS)
    cube = np.zeros((16, 16, 200), np.float32)
    assert decoded(npy(cube)).shape == decoded(npy(cube.T)).shape == cube.shape


def test_slices_and_frames_give_the_first():
    planes = BANDS.transpose(2, 0, 1)
    for data in tiff(planes, metadata=None), tiff(planes, imagej=True, metadata={"axes": "ZYX"}):
        assert np.array_equal(decoded(data), BANDS[:, :, :1])
    movie = saved(GREY, "GIF", save_all=True, append_images=[pillow(255 - GREY)])
    assert np.array_equal(decoded(movie)[:, :, :1], GREY)


def test_other_kinds_of_grey_and_tiff():
    flat, deep, mask = GREY[:, :, 0], DEEP[:, :, 0], GREY[:, :, 0] > 128
    for data, expected in [
        (tiff(255 - flat, photometric="miniswhite"), flat),
        (tiff(65535 - deep, photometric="miniswhite"), deep),
        (tiff(~mask, photometric="miniswhite"), mask * 255),
        (saved(Image.fromarray(mask), "TIFF", compression="group4"), mask * 255),
        (npy(mask), mask * 255),
        (b"P5 56 40 65535\n" + deep.astype(">u2").tobytes(), deep),
    ]:
        assert gap(decoded(data), expected).max() == 0
    for data in [
        tiff(RGB, photometric="rgb", compression="jpeg"),
        saved(pillow(RGB).convert("YCbCr"), "TIFF"),
    ]:
        assert gap(decoded(data), RGB).mean() < 6


def test_an_interlaced_png_with_a_bad_profile_loads_in_silence(capfd, caplog):
    passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
    rows = [row for y, x, dy, dx in [*passes, (1, 0, 2, 1)] for row in RGB[y::dy, x::dx]]
    data = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", 56, 40, 8, 2, 0, 0, 1))
    data += chunk(b"iCCP", b"sRGB\0\0" + zlib.compress(bytes(2_000_000)))
    data += chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    assert np.array_equal(decoded(data + chunk(b"IEND", b"")), RGB)
    assert not capfd.readouterr().err and not caplog.records


def test_jpegs_that_viewers_show_load():
    tables = JPEG.index(b"\xff\xdb")
    for data in [
        JPEG + b"a trailer",
        JPEG[:-2],
        JPEG[:-2] + bytes(range(1, 40)) + JPEG[-2:],
        JPEG[:tables] + b"junk" + JPEG[tables:],
        JPEG.replace(b"JFIF\0\x01", b"JFIF\0\x07"),
        JPEG[:2] + b"\xff\xe1\x00\x0cExif\0\0II*\0" + JPEG[2:],
    ]:
        assert np.array_equal(decoded(data), opened(JPEG))


def test_a_cut_jpeg_is_bad_whatever_its_kind():
    thumbnail = b"\xff\xe1" + struct.pack(">H", len(JPEG) + 2) + JPEG
    for data in [
        JPEG[:-200],
        JPEG[:-200] + JPEG[-2:],
        JPEG[:2] + thumbnail + JPEG[2:-200],
        saved(RGB, "JPEG", progressive=True)[:-100],
        saved(pillow(RGB).convert("CMYK"), "JPEG")[:-100],
    ]:
        with pytest.raises(BadImage, match=r"cut short|truncated"):
            decode(data)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "unknown kind"),
        (npy(np.array([[{}]])), "object"),
        (npy(np.zeros((4, 4), complex)), "complex"),
        (npy(np.zeros((2, 3, 4, 5))), "not one image"),
        (npy(np.zeros((0, 4))), "no pixels"),
        (saved(RGB, "SGI", bpc=2), "16-bit SGI"),
    ],
    ids=range(7),
)
def test_what_is_not_an_image_says_why(data, reason):
    with pytest.raises(BadImage, match=reason):
        read_header(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", [*LOSSLESS, "jpeg", "gif"])
def test_damage_gives_pixels_or_a_bad_image_and_nothing_else(form):
    data = {**LOSSLESS, "jpeg": JPEG, "gif": saved(RGB, "GIF")}[form]
    for length in (1, 5, 13, 30, len(data) // 3):
        with pytest.raises(BadImage):
            decode(data[:length])
    rng = np.random.default_rng(0)
    for _ in range(25):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(0, 250, 2)] = rng.integers(0, 256, 2)
        try:
            header = read_header(damaged.tobytes(), 10_000)
            pixels = decode(damaged.tobytes(), 10_000)
        except BadImage as error:
            assert str(error)
        else:
            assert pixels.shape == (header.height, header.width, header.bands)


def claiming(side):
    """Small files whose headers say that they are `side` pixels square."""
    frame = JPEG.index(b"\xff\xc0") + 5
    png, bmp, gif = LOSSLESS["png"], LOSSLESS["bmp"], saved(RGB, "GIF")
    array, scene = io.BytesIO(), io.BytesIO(saved(RGB, "TIFF"))
    fields = {"descr": "|u1", "fortran_order": False, "shape": (side, side)}
    np.lib.format.write_array_header_1_0(array, fields)
    with tifffile.TiffFile(scene) as file:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages[0].tags[name].overwrite(side)
    return [
        JPEG[:frame] + struct.pack(">HH", side, side) + JPEG[frame + 4 :],
        png[:8] + chunk(b"IHDR", struct.pack(">II", side, side) + png[24:29]) + png[33:],
        bmp[:18] + struct.pack("<II", side, side) + bmp[26:],
        gif[:6] + struct.pack("<HH", side, side) + gif[10:],
        array.getvalue(),
        scene.getvalue(),
    ]


def test_the_pixel_limit_is_ours_and_is_applied_to_the_header():
    for data in claiming(20_000):  # Above Pillow's own limit.
        assert read_header(data).height == 20_000
    files = claiming(60_000)
    tracemalloc.start()
    for data in files:
        with pytest.raises(BadImage, match=r"60000x60000.*--max_pixels"):
            decode(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000
    assert decode(JPEG, max_pixels=40 * 56).shape == RGB.shape
    with pytest.raises(BadImage, match="over the limit"):
        decode(JPEG, max_pixels=40 * 56 - 1)
    with pytest.raises(BadImage, match="GB"):
        read_header(np.broadcast_to(np.uint8(0), (30_000, 30_000, 500)))


def test_mapped_files(tmp_path):
    for number, data in enumerate([JPEG, *LOSSLESS.values()]):
        path = tmp_path / str(number)
        path.write_bytes(data)
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        assert np.array_equal(decoded(mapped), decode(data))
