"""DICOM gives real units, with bright meaning dense, however its pixels are stored."""

from __future__ import annotations

import io

import imagecodecs
import numpy as np
import pytest
from support import ipumae
from support.images import GREY, RGB, decoded, gap, opened, pillow, saved, tiff
from support.results import weights_file

from ipumae import api
from ipumae.util.data.codecs.decoding import decode, read_header
from ipumae.util.data.codecs.formats import format_of
from ipumae.util.data.codecs.picture import BadImage

pydicom = pytest.importorskip("pydicom")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

STORED = np.random.default_rng(0).integers(0, 4096, (40, 56), np.uint16)
PLAIN, IMPLICIT, DEFLATED = "1.2.840.10008.1.2.1", "1.2.840.10008.1.2", "1.2.840.10008.1.2.1.99"
RLE, JPEG, VIDEO = "1.2.840.10008.1.2.5", "1.2.840.10008.1.2.4.50", "1.2.840.10008.1.2.4.102"
LOSSLESS = {
    "1.2.840.10008.1.2.4.70": imagecodecs.ljpeg_encode,
    "1.2.840.10008.1.2.4.80": imagecodecs.jpegls_encode,
    "1.2.840.10008.1.2.4.90": lambda it: imagecodecs.jpeg2k_encode(it, 0, codecformat="j2k"),
}


def item(**elements):
    result = pydicom.Dataset()
    for name, value in elements.items():
        setattr(result, name, value)
    return result


def dicom(pixels, kind="MONOCHROME2", syntax=PLAIN, frames=None, **elements):
    """`frames` are the compressed pixels."""
    bits = elements.pop("BitsStored", 8 * pixels.itemsize)
    defaults = {
        "SOPClassUID": "1.2.840.10008.5.1.4.1.1.7",
        "SOPInstanceUID": "1.2.3",
        "Rows": pixels.shape[0],
        "Columns": pixels.shape[1],
        "SamplesPerPixel": 3 if pixels.ndim == 3 else 1,
        "PlanarConfiguration": 0,
        "PhotometricInterpretation": kind,
        "BitsAllocated": 8 * pixels.itemsize,
        "BitsStored": bits,
        "HighBit": bits - 1,
        "PixelRepresentation": int(pixels.dtype.kind == "i"),
        "PixelData": pydicom.encaps.encapsulate(frames) if frames else pixels.tobytes(),
    }
    file = item(**{**defaults, **elements})
    file.file_meta = pydicom.dataset.FileMetaDataset()
    file.file_meta.TransferSyntaxUID = PLAIN if syntax == RLE else syntax
    file.is_little_endian, file.is_implicit_VR = True, syntax == IMPLICIT
    if syntax == RLE:
        file.compress(RLE)
    data = io.BytesIO()
    file.save_as(data, write_like_original=False)
    return data.getvalue()


@pytest.mark.parametrize("syntax", [PLAIN, IMPLICIT, DEFLATED, RLE, *LOSSLESS])
def test_real_units_of_the_first_frame_in_every_syntax(syntax):
    both = np.stack([STORED, 4095 - STORED])
    pixels = {"PixelData": both.tobytes()}
    if syntax in LOSSLESS:
        pixels = {"frames": [bytes(LOSSLESS[syntax](frame)) for frame in both]}
    units = {"RescaleSlope": 0.5, "RescaleIntercept": -1024}
    data = dicom(STORED, syntax=syntax, NumberOfFrames=2, **units, **pixels)
    assert np.array_equal(decoded(memoryview(data))[:, :, 0], STORED * 0.5 - 1024)
    assert read_header(data).frames == 2
    with pytest.raises(BadImage, match="--max_pixels"):
        decode(data, max_pixels=1000)


@pytest.mark.parametrize("command", ["check", "pack --decoded --output {}/pack"])
def test_frames_that_are_left_out_are_reported(command, tmp_path, capsys):
    (tmp_path / "still.dcm").write_bytes(dicom(STORED))
    cine = dicom(STORED[:20], NumberOfFrames=2, PixelData=STORED.tobytes())
    (tmp_path / "cine.dcm").write_bytes(cine)
    assert ipumae(*command.format(tmp_path).split(), "--data_path", tmp_path) == 0
    said = "".join(capsys.readouterr())
    assert "several frames, and only the first is read" in said and "cine.dcm has 2" in said


def test_signs_inversion_and_other_ways_to_state_units():
    signed, grey = STORED.astype(np.int16) - 2048, GREY[:, :, 0]
    units = {"RescaleSlope": 2, "RescaleIntercept": -10}
    enhanced = [item(PixelValueTransformationSequence=[item(**units)])]
    table = item(ModalityLUTType="US")
    table.add_new("LUTDescriptor", "US", [256, 0, 16])
    table.add_new("LUTData", "US", [level**2 for level in range(256)])
    for data, expected in [
        (dicom(signed), signed),
        (dicom(signed & 4095, BitsStored=12), signed),
        (dicom(STORED | 0x8000, BitsStored=12), STORED),
        (dicom(STORED, RescaleSlope=None, RescaleIntercept=None), STORED),
        (dicom(STORED, "MONOCHROME1", BitsStored=12), 4095 - STORED),
        (dicom(STORED, "MONOCHROME1", BitsStored=12, **units), (4095.0 - STORED) * 2 - 10),
        (dicom(signed, "MONOCHROME1", BitsStored=12), -1 - signed),
        (dicom(grey, "MONOCHROME1"), 255 - grey),
        (dicom(grey, **units), grey * 2.0 - 10),
        (dicom(STORED, SharedFunctionalGroupsSequence=enhanced), STORED * 2.0 - 10),
        (dicom(grey, ModalityLUTSequence=[table]), grey.astype(int) ** 2),
    ]:
        assert np.array_equal(decoded(data)[:, :, 0], expected)
    assert decode(dicom(grey)).dtype == np.uint8 and decode(dicom(STORED)).dtype == np.float32


def test_colour():
    planes = RGB.transpose(2, 0, 1).tobytes()
    assert np.array_equal(decoded(dicom(RGB, "RGB", PlanarConfiguration=1, PixelData=planes)), RGB)
    assert gap(decoded(dicom(np.asarray(pillow(RGB).convert("YCbCr")), "YBR_FULL")), RGB).max() <= 3
    jpeg = saved(RGB, "JPEG")
    assert gap(decoded(dicom(RGB, "YBR_FULL_422", JPEG, [jpeg])), opened(jpeg)).max() <= 1


def test_any_preamble_or_none():
    data = dicom(STORED)
    for file in tiff(GREY)[:128] + data[128:], data[132:], data[data.index(b"\x08\0\x16\0UI") :]:
        assert format_of(file[:132])
        assert np.array_equal(decoded(file)[:, :, 0], STORED)


def test_what_cannot_be_read_says_why():
    larger = saved(np.zeros((80, 80, 1), np.uint8), "JPEG")
    for data, reason in [
        (dicom(RGB, "YBR_PARTIAL_420", VIDEO, [bytes(40)]), "MPEG-4.*gdcmconv"),
        (dicom(GREY[:, :, 0], syntax=JPEG, frames=[larger]), r"shape \(80, 80, 1\)"),
        (dicom(STORED)[: -STORED.nbytes - 12], "holds no image"),
        (dicom(STORED)[:-100], "cannot be decoded"),
    ]:
        with pytest.raises(BadImage, match=reason):
            decode(data)


@pytest.mark.parametrize("packed", [False, True])
def test_files_of_different_depths_are_fed_alike(packed, tmp_path):
    data = tmp_path / "data"
    for n, bits in enumerate((12, 12, 10, 16, 8, 12)):
        pixels = (STORED / 4095 * (2**bits - 1)).round().astype("u1" if bits == 8 else "u2")
        (data / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        (data / "ab"[n % 2] / f"{n}.dcm").write_bytes(dicom(pixels, BitsStored=bits))
    if packed:
        files, data = data, tmp_path / "p"
        assert ipumae("pack", "--data_path", files, "--output", data, "--size", 40) == 0
    flags = ("--finetune", weights_file(tmp_path), "--val_split", 0, "--max_steps", 1)
    assert ipumae("finetune", "--data_path", data, *flags, "--output", tmp_path / "run") == 0
    model = api.load(tmp_path / "run")
    fed = (model.preprocess(data).numpy() - model.spec.mean) / model.spec.std
    assert abs(fed.mean()) < 0.1 and 0.1 < fed.std() < 1.1 and np.ptp(fed, axis=0).max() < 0.02
