"""The table that --class_parents names."""

from __future__ import annotations

from ...errors import UserError
from .cells import composed
from .headers import read_columns

_HEADINGS = {
    "class": ("class", "label", "classname", "child"),
    "parent": ("parent", "parentclass", "superclass"),
}


def read_parents(path: str) -> dict[str, str]:
    """Each class's parent, from a table with the columns `class` and `parent`."""
    grid = read_columns(str(path), _HEADINGS)
    if "parent" not in grid.columns:
        raise UserError(f"{path} has no parent column. Add one.")
    parents: dict[str, str] = {}
    for row, cells in enumerate(zip(grid.columns["class"], grid.columns["parent"])):
        name, parent = map(composed, cells)
        if not name or not parent:
            raise UserError(f"{grid.where(row)}: fill in both the class and its parent.")
        if "\n" in name + parent:
            raise UserError(f"{grid.where(row)}: a cell runs over several lines. Close its quote.")
        if parents.setdefault(name, parent) != parent:
            raise UserError(
                f"{grid.where(row)}: {name!r} has the parents {parents[name]!r} and {parent!r}. "
                "Keep one."
            )
    return parents
