"""Parsing numeric labels, with decimal commas, thousands separators and units."""

from __future__ import annotations

import dataclasses
import logging
import math
import re
import unicodedata
from typing import Iterable, Sequence

import numpy as np

from ...errors import UserError
from ..listing import IGNORED, OUTSIDE, Listing
from .cells import ROWS, listed
from .delimited import NO_VALUE

log = logging.getLogger("ipumae")

UNNAMED = "value"
_UNITS = re.compile("[%$\u20ac\xa3\xa5]")
_LONGEST = 400
#: By its decimal mark: a number, whose thousands may be grouped.
_FORMS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other} '\u2019]\d{{3}})+)"
        rf"([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, other in ((".", ","), (",", "."))
}


def readings(cell: str) -> dict[str, float]:
    """The number that a cell is with each decimal mark that fits it: 1,250 has two readings."""
    items = listed(cell)
    text = unicodedata.normalize("NFKC", items[0] if items and len(items) == 1 else cell)
    text = _UNITS.sub("", text.replace("\u2212", "-"), count=1).strip()
    if text.startswith("(") and text.endswith(")"):  # An accountant's minus.
        text = f"-{text[1:-1]}"
    found = {
        mark: float(re.sub(rf"[^\deE+\-{mark}]", "", text).replace(mark, "."))
        for mark, form in _FORMS.items()
        if len(text) <= _LONGEST and form.fullmatch(text)
    }
    return {mark: value for mark, value in found.items() if math.isfinite(value)}


def mostly_numbers(cells: Iterable[str]) -> bool:
    verdicts = [bool(readings(c)) for c in set(cells) if c and not NO_VALUE.fullmatch(c)]
    return 2 * sum(verdicts) > len(verdicts)


def with_numbers(listing: Listing, ignore_labels: Sequence[str]) -> Listing:
    """Rewrite each label as Python prints that number, so that equal numbers are equal cells."""
    layout = listing.layout
    if layout.label_problem or "label" not in layout.columns:
        return listing
    column = layout.columns["label"]
    codes = np.unique(column.codes[layout.splits != OUTSIDE]).tolist()
    texts = {cell: n for n in reversed(codes) for cell in column.values[n].split(ROWS)}
    plain = {cell: "" for cell in texts if not cell or NO_VALUE.fullmatch(cell)}
    plain.update(dict.fromkeys({IGNORED, *ignore_labels}, IGNORED))
    cells = {cell: readings(cell) for cell in reversed(list(texts)) if cell not in plain}

    def refused(cell: str, reason: str) -> UserError:
        image = listing.samples.name(int((column.codes == texts[cell]).argmax()))
        what = layout.label_name or "label"
        return UserError(f"in {listing.path}, the {what} of {image} is {cell[:60]!r}, {reason}")

    if odd := [cell for cell, found in cells.items() if not found]:
        others = f" Nor are {len(odd) - 1:,} other labels." if len(odd) > 1 else ""
        raise refused(
            odd[0],
            f"which is not a number.{others} --regression needs one in every label: correct it, "
            "leave it empty, pass it to --ignore_labels, or choose another --label_column.",
        )
    units = {"".join(_UNITS.findall(cell)): cell for cell in cells}
    if len(units) > 1:
        first, second, *_ = units.values()
        raise refused(first, f"and another is {second!r}. Write every label in the same unit.")
    mark = _decimal_mark(cells)
    unsure = [cell for cell, found in cells.items() if len(set(found.values())) > 1]
    if unsure and mark is None:
        either = " or ".join(f"{value:g}" for value in cells[unsure[0]].values())
        raise refused(
            unsure[0],
            f"which could be {either}. Save the numbers with a decimal point and no thousands "
            "separator.",
        )
    values = {cell: found.get(mark or ".", min(found.values())) for cell, found in cells.items()}
    if unsure and "," in f"{mark}{unsure[0]}":
        log.info("Labels such as %r are read as %g.", unsure[0], values[unsure[0]])
    ignored = {name: readings(name).get(".") for name in ignore_labels}
    for name, value in ignored.items():
        if name not in texts and value not in values.values():
            log.warning("--ignore_labels: no image is labelled %r.", name)
    plain.update({c: IGNORED if x in ignored.values() else repr(x) for c, x in values.items()})
    rows = ((plain.get(cell) for cell in value.split(ROWS)) for value in column.values)
    column = column.with_values([ROWS.join(dict.fromkeys(filter(None, row))) for row in rows])
    return dataclasses.replace(listing, layout=layout.with_column("label", column))


def _decimal_mark(cells: dict[str, dict[str, float]]) -> str | None:
    """The column's decimal mark, from its unambiguous cells. None if they do not settle it."""
    marks = {next(iter(found)) for found in cells.values() if len(found) == 1}
    if len(marks) == 1:
        return marks.pop()
    unsure = [cell for cell, found in cells.items() if len(set(found.values())) > 1]
    if not any("," in cell for cell in unsure):
        return "."
    # Beside 950, or after a currency, 1,250 is a larger whole number.
    is_whole = any(re.fullmatch(r"-?\d{3}|-?[$\xa3\xa5].*", cell) for cell in cells)
    return "." if is_whole and not marks else None
