"""Reading a pack: one mapped file of images, an index into it, and a manifest.

docs/data.md describes the format.
"""

from __future__ import annotations

import hashlib
import io
import json
import mmap
import os
import weakref
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UserError
from ...io.files import check_version
from ...io.text import read_text
from ..codecs.picture import Payload
from ..folders.storage import StoredSamples, replaced, stamp
from ..listing import Layout, Listing
from ..samples import Samples
from ..strings import Column, Names

FORMAT = "ipumae-pack"
VERSION = 2
MANIFEST, INDEX, DATA = "pack.json", "index.npz", "data.bin"
MANIFEST_LIMIT_BYTES = 1 << 20


class _Mapping:
    """A pack's data file, mapped. It outlives the pack's replacement, also in a forked worker."""

    def __init__(self, folder: str, checksum: str, size: int) -> None:
        # Both files come through one handle, so that they belong to one pack.
        handle = os.open(folder, os.O_RDONLY)
        try:
            self.file = os.open(DATA, os.O_RDONLY, dir_fd=handle)
            weakref.finalize(self, os.close, self.file)
            with open(os.open(MANIFEST, os.O_RDONLY, dir_fd=handle), "rb") as manifest:
                is_same = checksum.encode() in manifest.read(MANIFEST_LIMIT_BYTES)
        finally:
            os.close(handle)
        if not is_same or stamp(self.file)[0] != size:
            raise replaced(folder)
        self.view = memoryview(mmap.mmap(self.file, 0, access=mmap.ACCESS_READ))


class PackSamples(StoredSamples):
    """Views into a pack's data file."""

    _per_sample = (*Samples._per_sample, "records", "checksums")

    def __init__(self, root: str, manifest: dict[str, Any], index: dict[str, np.ndarray]) -> None:
        super().__init__(root, Names(index["names"].tobytes(), index["bounds"]), index["sizes"])
        self.records = index["records"]  # int64 [N, 5]: offset, height, width, bands, dtype.
        self.checksums = index["checksums"]
        self.decoded = manifest["decoded"]
        self.shrunk: bool = manifest["shrunk"]
        self.nodata: float | None = manifest["nodata"]
        self._dtypes = [np.dtype(name) for name in manifest["dtypes"]]
        self._identity = (self._folder, manifest["checksum"], manifest["data_bytes"])
        self._mapping: _Mapping | None = _Mapping(*self._identity)
        self._stamp = stamp(self._mapping.file)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_mapping": None}

    def __copy__(self) -> PackSamples:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)  # With the mapping, which pickling leaves out.
        return twin

    def file_of(self, index: int) -> str:
        return os.path.join(self._folder, DATA)

    def _read(self, index: int) -> Payload:
        mapping = self._mapping = self._mapping or _Mapping(*self._identity)
        try:
            now = stamp(mapping.file)
        except OSError:
            self._mapping = None  # Touching a stale mapping would kill the process.
            raise
        offset, height, width, bands, dtype = self.records[index].tolist()
        view = mapping.view[offset : offset + int(self.sizes[index])]
        # Writing over the file in place, as cp does, shows through the mapping.
        if now != self._stamp and (now[0] != self._stamp[0] or not self._is_intact(index, view)):
            raise replaced(self._folder)
        if self.decoded:
            return np.ndarray((height, width, bands), self._dtypes[dtype], view)
        return view

    def verify(self, index: int) -> None:
        if not self._is_intact(index, self.read(index)):
            raise OSError("its bytes in the pack are damaged")

    def _is_intact(self, index: int, content: Any) -> bool:
        return bool(zlib.crc32(content) == self.checksums[index])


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


def pack_checksum(manifest: dict[str, Any], index: bytes) -> str:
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
    if pack_checksum(manifest, stored) != manifest.get("checksum"):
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
