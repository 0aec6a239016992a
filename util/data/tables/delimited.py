"""The rows, standard headings and empty cells of CSV and TSV files."""

from __future__ import annotations

import csv
import io
import itertools
import re
from typing import Iterator, Mapping, Sequence

from ...errors import UserError

TABLE_LIMIT_BYTES = 2 << 30
BLANK = " \t\n\xa0\u2007\u202f\u3000\u200b\ufeff"

HEADINGS = {
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image"),
    "label": ("label", "labels", "class", "classname", "category"),
    "split": ("split",),
    "group": ("group",),
    "exclude": ("exclude",),
}
#: What pandas, R and spreadsheets write for a cell with no value. "None" is too often a real class.
NO_VALUE = re.compile(r"N/?A|n/a|NaN|nan|NULL|<NA>|#N/A|#(DIV/0|VALUE|REF|NUM|NULL)!|#NAME\?")

#: For each column, the headings that may stand for it. The first wins over the rest.
Headings = Mapping[str, Sequence[str]]


def plain(heading: str) -> str:
    """A heading in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]+", "", heading).casefold()


def csv_rows(path: str, text: str, delimiter: str, above: int) -> Iterator[tuple[int, list[str]]]:
    """The line number and trimmed cells of each row, after skipping `above` lines."""
    # The added row goes missing when a quote that is never closed swallows the rest of the file.
    lines = itertools.chain(itertools.islice(io.StringIO(text), above, None), ["\n"])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line, start, row = above + 1, 0, []
    try:
        for row in reader:
            start, line = line, above + reader.line_num + 1
            yield start, [cell.strip(BLANK) for cell in row]
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Is a quote left open?") from None
    if row:
        raise UserError(f"{path}, line {start}: a quote is never closed. Close or remove it.")
