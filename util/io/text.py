"""Text files as people save them, and text that is safe to put in a spreadsheet."""

from __future__ import annotations

import io
import logging
import os
import re
from typing import IO

from bs4.dammit import UnicodeDammit

from ..errors import UserError

log = logging.getLogger("ipumae")
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # It takes an empty file for a damaged one.

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")


def read_text(path: str | os.PathLike[str], limit_bytes: int) -> str:
    """A file's text, from UTF-8, UTF-16 or Windows-1252, with every line ending in \\n."""
    try:
        with open(path, "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > limit_bytes
            data = b"" if too_large else read_up_to(file, limit_bytes + 1)  # A pipe has no size.
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}.") from error
    if too_large or len(data) > limit_bytes:
        raise UserError(
            f"{path} is larger than the limit of {limit_bytes:,} bytes for such a file. "
            "Check that it is the file you meant."
        )
    return decode_text(data, path)


def read_up_to(file: IO[bytes], most: int) -> bytes:
    """Read at most `most` bytes, in pieces: `file.read(most)` would allocate them all first."""
    whole = io.BytesIO()
    while piece := file.read(min(1 << 20, most - whole.tell())):
        whole.write(piece)
    return whole.getvalue()


def decode_text(data: bytes, path: str | os.PathLike[str]) -> str:
    """By its byte-order mark; else as UTF-8 if it is valid, and else as Windows-1252."""
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "cp1252"])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    if "\0" in text:
        raise UserError(f"{path} is not a text file, or is damaged. Save it as UTF-8 text.")
    if not encoding.startswith("utf"):
        log.warning(
            f"{path} is not UTF-8, so it is read as {encoding}. If names look wrong, save it as "
            "UTF-8."
        )
    # Old Windows tools end a file with Ctrl-Z.
    return re.sub(r"\r\r\n|\r\n?", "\n", text.lstrip("\ufeff").rstrip("\x1a"))


def spreadsheet_safe(text: str) -> str:
    """`text` as a cell that no spreadsheet will run: what could be a formula gets a leading '."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def from_spreadsheet(cell: str) -> str:
    """The inverse of `spreadsheet_safe`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell
