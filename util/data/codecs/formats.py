"""Which files are images, by name or by their first bytes, and what reading them takes."""

from __future__ import annotations

import importlib.util
import re
import sys

#: How many of a file's first bytes tell its format.
START_BYTES = 132

# A DICOM file with no preamble starts with one of its first few elements.
_BARE_DICOM = rb"\x02\0\0\0UL|\x08\0(?:\0\0(?:UL|\x04\0{3})|[\x05\x08\x16]\0(?:CS|UI|.\0{3}[ -Z]))"
# Each format's signature, and its suffixes. The commonest come first.
_FORMATS = {
    "JPEG": (rb"\xff\xd8\xff", ".jpg .jpeg .jpe .jfif .jfi .jif .mpo .ljp .ljpg .ljpeg .jls"),
    "PNG": (rb"\x89PNG\r\n\x1a\n", ".png .apng"),
    # DICOM's first 128 bytes are free, and often hold a TIFF header.
    "DICOM": (rb".{128}DICM|" + _BARE_DICOM, ".dcm .dicom .ima"),
    "TIFF": (rb"II[*+]\0|MM\0[*+]", ".tif .tiff .btf .tf2 .tf8 .ptif .ptiff .gtiff .geotiff"),
    "NPY": (rb"\x93NUMPY", ".npy"),
    "WEBP": (rb"RIFF....WEBP", ".webp"),
    "GIF": (rb"GIF8[79]a", ".gif"),
    "BMP": (rb"BM.{12}[\x0c-\x7c]\0\0\0", ".bmp"),
    "PPM": (rb"P[1-6]\s+[#\d]", ".pbm .pgm .ppm .pnm"),
    "PFM": (rb"Pf\s+\d", ".pfm"),
    "AVIF": (rb"....ftyp(?:avi[fs]|m[is]f1(?:....){1,6}?avi[fs])", ".avif .avifs"),
    "HEIF": (rb"....ftyp(?:he[iv][cxms]|m[is]f1)", ".heic .heif .heics .heifs .hif"),
    "JPEG 2000": (
        rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51",
        ".jp2 .j2k .j2c .jpc .jpf .jpx .jpg2 .jph .jhc .htj2k",
    ),
    "JPEG XL": (rb"\xff\x0a|\0\0\0\x0cJXL \r\n\x87\n", ".jxl"),
    "JPEG XR": (rb"II\xbc[\0\x01]", ".jxr .wdp .hdp"),
    "HDR": (rb"#\?(?:RADIANCE|RGBE)", ".hdr .rgbe"),
    "QOI": (rb"qoif", ".qoi"),
    "PSD": (rb"8BPS\0\x01", ".psd"),
    "SGI": (rb"\x01\xda[\0\x01][\x01\x02]", ".sgi .rgb .rgba .bw"),
    "SUN": (rb"\x59\xa6\x6a\x95", ".ras"),
    "DDS": (rb"DDS \x7c\0\0\0", ".dds"),
    "FITS": (rb"SIMPLE  = ", ".fits .fit .fts"),
}
# Pillow reads these too. They are rare, or have no signature that is safe to go by.
_OTHER_SUFFIXES = (
    ".tga .icb .vda .vst .pcx .dcx .dib .ico .icns .cur .blp .im .msp .pxr .spi .xbm .xpm"
)
_NAMES = list(_FORMATS)
_SIGNATURE = re.compile(b"|".join(b"(%s)" % start for start, _ in _FORMATS.values()), re.DOTALL)
_FORMAT_OF = {suffix: name for name, (_, ends) in _FORMATS.items() for suffix in ends.split()}
_PACKAGES = {"HEIF": "pillow-heif", "DICOM": "pydicom"}
_NO_DECODER = {
    suffix: remedy
    for suffixes, remedy in {
        ".cr2 .cr3 .crw .nef .nrw .arw .dng .orf .raf .rw2 .pef .srw": (
            "develop camera raw files to TIFF or JPEG first, with rawpy or darktable"
        ),
        ".svs .ndpi .mrxs .scn .vsi": "cut whole slides into tiles first, with OpenSlide",
        ".czi .nd2 .lif .oib .oir": "export them as OME-TIFF first, with Bio-Formats",
        ".nii .nii.gz .nrrd .mha .mhd": "save the volumes' slices as TIFF or .npy first",
        ".exr": "save them as float TIFF first, with OpenImageIO",
        ".svg .eps .wmf .emf": "render drawings to PNG first",
        ".xcf .pam .bpg .jxs": "save them as PNG or TIFF first",
    }.items()
    for suffix in suffixes.split()
}


def image_suffixes() -> frozenset[str]:
    """The suffixes, in lower case and with the dot, of the still images that can be read here."""
    lacking = {name for name in _NAMES if missing_library(name)}
    readable = [suffix for suffix, name in _FORMAT_OF.items() if name not in lacking]
    return frozenset(readable + _OTHER_SUFFIXES.split())


def missing_decoder(suffix: str) -> str | None:
    """The remedy, as a clause, if this is the suffix of an image format that cannot be read."""
    suffix = suffix.lower()
    return missing_library(_FORMAT_OF[suffix]) if suffix in _FORMAT_OF else _NO_DECODER.get(suffix)


def format_of(start: bytes | memoryview) -> str | None:
    """The image format of a file that begins with these `START_BYTES`, readable here or not."""
    found = _SIGNATURE.match(start)
    return _NAMES[found.lastindex - 1] if found and found.lastindex else None


def missing_library(format: str) -> str | None:
    """The command that installs what this format needs, or None if it is there."""
    if format == "AVIF" and not pillow_reads_avif():
        return None if _heif_reads_avif() else _avif_remedy()
    package = _PACKAGES.get(format)
    return f"pip install {package}" if package and not _installed(package) else None


def pillow_reads_avif() -> bool:
    return _installed("PIL._avif")


def _installed(package: str) -> bool:
    return importlib.util.find_spec(package.replace("-", "_")) is not None


def _heif_reads_avif() -> bool:
    if not _installed("pillow-heif"):
        return False
    import pillow_heif

    return bool(pillow_heif.libheif_info()["AVIF"])


def _avif_remedy() -> str:
    # Pillow learned AVIF after it left Python 3.8, and pillow-heif then gave it up.
    return "pip install " + ("pillow-heif" if sys.version_info < (3, 9) else "'Pillow>=11.3'")
