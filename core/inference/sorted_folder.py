"""The folder of `predict --sort_into`: a link to each image, under its class or its status."""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from pathlib import Path
from typing import Container, Iterable, Sequence

from ...util.data.folders.storage import FileSamples
from ...util.data.listing import UNSORTED_FOLDERS
from ...util.data.samples import Samples
from ...util.errors import UserError
from ...util.io.files import check_version, write_json, writing
from ...util.io.run_folder import read_document
from .heatmap_folder import prepare_folder

#: Lists our links, which are all that a later job removes.
RECORD, VERSION = ".sorted.json", 1
_NO_CLASS = "_none"
_LONGEST_NAME = 60  # Of characters that take up to four of a file name's 255 bytes.


class SortedFolder:
    def __init__(
        self, folder: str, samples: Samples, data_path: str, classes: Sequence[str]
    ) -> None:
        if not isinstance(samples, FileSamples):
            raise UserError(f"--sort_into is refused: the images of {data_path} are not files.")
        self.path, self.samples = prepare_folder("--sort_into", folder, samples, data_path), samples
        parents = {os.path.dirname(os.path.dirname(samples.name(n))) for n in range(len(samples))}
        stored = read_document(self.path / RECORD)
        check_version(stored.get("format_version", VERSION), VERSION, self.path / RECORD)
        if stored and os.path.realpath(self.path) in map(os.path.realpath, parents):
            raise UserError(f"--data_path reads the links of {folder}. Sort into another folder.")
        self.links: dict[str, str] = stored.get("links", {})
        self.folders: dict[str, str] = {}
        taken = {*UNSORTED_FOLDERS, _NO_CLASS}
        for number, name in enumerate(classes):
            safe = re.sub(r"^\.|[/\x00-\x1f]", "_", name[:_LONGEST_NAME])
            while safe.casefold() in taken:
                safe += f"-{number}"
            self.folders[name] = safe
            taken.add(safe.casefold())

    def write(self, answers: Iterable[tuple[int, Sequence[str], str]]) -> None:
        """Each image's index, classes and status. Its links from an earlier job go."""
        wanted = {
            os.path.abspath(self.samples.name(index)): (
                [self.folders[x] for x in names] or [_NO_CLASS]
                if status == "ok"
                else [f"_{status}"]
            )
            for index, names, status in answers
        }
        with writing(self.path):
            for name, file in list(self.links.items()):
                if file in wanted:
                    if _leads_to(self.path / name, file):
                        (self.path / name).unlink()
                    del self.links[name]
            new: dict[str, str] = {}
            for file, folders in wanted.items():
                for folder in folders:
                    new[self._free_name(file, folder, new)] = file
            # The record comes first, so that a kill leaves no link that a later job would not know.
            self.links.update(new)
            write_json(self.path / RECORD, {"format_version": VERSION, "links": self.links})
            for name, file in new.items():
                (self.path / name).parent.mkdir(exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    (self.path / name).symlink_to(file)

    def _free_name(self, file: str, folder: str, planned: Container[str]) -> str:
        """A name that is taken gets its path's checksum, so nothing is ever replaced."""
        name = f"{folder}/{os.path.basename(file)}"
        stem, suffix = os.path.splitext(os.path.basename(file))
        number = zlib.crc32(os.fsencode(file))
        while name in planned or (
            os.path.lexists(self.path / name) and not _leads_to(self.path / name, file)
        ):
            name, number = f"{folder}/{stem[: _LONGEST_NAME // 2]}-{number:08x}{suffix}", number + 1
        return name


def _leads_to(link: Path, file: str) -> bool:
    return link.is_symlink() and os.readlink(link) == file
