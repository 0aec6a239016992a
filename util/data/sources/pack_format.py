"""Reading a pack: one mapped file of images, an index into it, and a manifest.

docs/data.md describes the format.
"""

from __future__ import annotations

import hashlib
import io
import json
import mmap
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UserError
from ...io.files import check_version
from ...io.text import read_text
from ..images import Payload
from .listing import Layout, Listing
from .samples import Samples
from .strings import Column, Names

FORMAT = "ipumae-pack"
VERSION = 2
MANIFEST, INDEX, DATA = "pack.json", "index.npz", "data.bin"
MANIFEST_LIMIT_BYTES = 1 << 20


class PackSamples(Samples):
    """Views into a pack's data file, which each process maps when it first reads."""

    _per_sample = (*Samples._per_sample, "records", "checksums")

    def __init__(self, root: str, manifest: dict[str, Any], index: dict[str, np.ndarray]) -> None:
        super().__init__(root, Names(index["names"].tobytes(), index["bounds"]), index["sizes"])
        self.records = index["records"]  # int64 [N, 5]: offset, height, width, bands, dtype.
        self.checksums = index["checksums"]
        self.decoded = manifest["decoded"]
        self.shrunk: bool = manifest["shrunk"]
        self.nodata: float | None = manifest["nodata"]
        self._dtypes = [np.dtype(name) for name in manifest["dtypes"]]
        self._file = os.path.join(os.getcwd(), root, DATA)
        self._data_bytes = manifest["data_bytes"]
        self._view: memoryview | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_view": None}

    def read(self, index: int) -> Payload:
        view = self._view or self._map()
        offset, height, width, bands, dtype = self.records[index].tolist()
        if self.decoded:
            return np.ndarray((height, width, bands), self._dtypes[dtype], view, offset)
        return view[offset : offset + int(self.sizes[index])]

    def verify(self, index: int) -> None:
        if zlib.crc32(memoryview(self.read(index))) != self.checksums[index]:  # type: ignore[arg-type]
            raise OSError("its bytes in the pack are damaged")

    def _map(self) -> memoryview:
        with open(self._file, "rb") as file:
            if os.fstat(file.fileno()).st_size != self._data_bytes:
                raise OSError(f"{self._file} changed after the pack was opened")
            self._view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return self._view


def is_pack(folder: str | Path) -> bool:
    """Whether two of a pack's three files are there, so that a damaged pack is still known."""
    present = [os.path.isfile(os.path.join(folder, name)) for name in (MANIFEST, INDEX, DATA)]
    return sum(present) >= 2


def check_nodata(samples: Samples, nodata: float | None) -> None:
    """Refuse a pack whose shrinking blended this no-data value into the pixels around it."""
    if isinstance(samples, PackSamples) and samples.shrunk and nodata not in (None, samples.nodata):
        raise UserError(
            f"the pack {samples.root} was shrunk without --nodata {nodata:g}, so that value is "
            "blended into the pixels around it. Pack the original files again with that flag."
        )


def seal(manifest: dict[str, Any], index: bytes) -> str:
    """The checksum of the index and of the manifest's other fields."""
    fields = {key: value for key, value in manifest.items() if key != "checksum"}
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode())
    digest.update(index)
    return digest.hexdigest()


def list_pack(path: str) -> Listing:
    folder = Path(path)

    def damaged(reason: str) -> UserError:
        return UserError(f"the pack {path} is damaged: {reason}. Copy or pack it again.")

    for name in (MANIFEST, INDEX, DATA):
        if not (folder / name).is_file():
            raise damaged(f"{name} is missing")
    try:
        manifest = json.loads(read_text(folder / MANIFEST, MANIFEST_LIMIT_BYTES))
    except (ValueError, RecursionError):
        raise damaged(f"{MANIFEST} is not valid JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise damaged(f"{MANIFEST} is not a pack's manifest")
    check_version(manifest.get("format_version"), VERSION, f"the pack {path}")
    stored = (folder / INDEX).read_bytes()
    if seal(manifest, stored) != manifest.get("checksum"):
        raise damaged(f"{INDEX} and {MANIFEST} do not match their checksum")
    size = (folder / DATA).stat().st_size
    if size != manifest["data_bytes"]:
        raise damaged(f"{DATA} has {size:,} bytes, not {manifest['data_bytes']:,}")

    with np.load(io.BytesIO(stored), allow_pickle=False) as archive:
        index = dict(archive)
    if any(np.dtype(name).kind not in "buif" for name in manifest["dtypes"]):
        raise damaged("its pixels are not numbers")
    texts = json.loads(index["texts"].tobytes())
    layout = Layout(
        index["splits"],
        {name: Column(index[name], tuple(values)) for name, values in texts["columns"].items()},
        tuple(texts["classes"]),
        texts["whole_labels"],
        texts["label_problem"],
        label_name=texts.get("label_name", ""),
    )
    form = "decoded pack" if manifest["decoded"] else "pack"
    return Listing(
        path, form, PackSamples(path, manifest, index), layout, flags=manifest.get("read_with", {})
    )
