"""Which of a table's columns are its labels, splits and groups."""

from __future__ import annotations

import logging
import os
import re
import unicodedata
from typing import Mapping, Sequence

import numpy as np

from ...errors import UserError
from ..choices import Choices, either_flag, flag
from ..listing import SPLIT_NAMES, TRAIN, Layout, SourceTable, split_named, splits_named
from ..strings import Column, some
from .cells import is_number, separated
from .class_columns import class_columns, is_marks, multi_hot_to_indices, parse_mark
from .delimited import HEADINGS, NO_VALUE
from .grid import Grid
from .numbers import mostly_numbers

log = logging.getLogger("ipumae")

# These are matched against a heading's words.
_LABEL = re.compile(r"\b(label|class|categor|target|diagnos|dx\b|choice|species|breed|tags?\b|y$)")
_ALSO_LABEL = re.compile(r"\b(grade|type|kind|defect|disease|finding|level|severity|score|value)\b")
_BOOKKEEPING = re.compile(r"\b(annotat|predict|total|updated|created|lead time|project|version)")
_GROUP = re.compile(
    r"\b(patient|subject|lesion|study|case|slide|site|video|sequence|seq|session|person|user|"
    r"participant|scene|specimen|individual|animal|plant|location|hospital|series|exam|eye|group)"
    r" ?(id|uid|no|number|name)$|^(patient|subject|participant|slide|video|study|case|pid)$"
)
_SPLIT = re.compile(r"\b(split|subset|partition|k?fold|usage)\b|^(data ?)?set$")
_METADATA = re.compile(
    r"\b(id|uid|uuid|index|idx|unnamed|width|height|url|notes?|comments?|annotator|date|time|"
    r"timestamp|at|license|[xy] ?(min|max)|bbox)\b"
)
_ID = re.compile(r"\b(id|uid|uuid|index|idx|unnamed)\b")
_FOLDER = re.compile(r"(path|folder|dir|directory)s?( ?name)?$")
_MOST_OFFERED = 40
#: Fewer cannot fill five folds, so any finer group is preferred.
_FEW_GROUPS = 5


def table_layout(
    grid: Grid, paths: Sequence[str], path_column: str, splits: np.ndarray, choices: Choices
) -> Layout:
    """Find the label, split and group columns. `splits` apply unless a column gives others."""
    declined = {x for x in ("split", "group") if grid.is_declined(choices, f"{x}_column")}
    roles = {
        role: [] if role == "exclude" else grid.named(choices, f"{role}_column")
        for role in ("label", "split", "group", "exclude")
    }
    asked = {path_column, *(name for names in roles.values() for name in names)}
    picked = [n for n in grid.headed(["picked"])[:1] if n not in asked and _is_picked(grid, n)]
    label_problem = ""
    for role in [role for role, names in roles.items() if not names and role not in declined]:
        roles[role] = [name for name in grid.headed(HEADINGS[role]) if name not in asked]
        # With a column of picks, `label` wrote the table, and its user chose the classes.
        if role == "label" and choices.rules.knows_folder_and_split_columns and not picked:
            roles[role] = [name for name in roles[role] if not _names_splits(grid, name)]
        if len(roles[role]) > 1:
            options = either_flag(f"{role}_column", roles[role])
            remedy = "Keep one" if role == "exclude" else f"Choose with {options}"
            problem = f"{grid.path} has several columns that could be the {role}. {remedy}."
            if role != "label":
                raise UserError(problem)
            roles[role], label_problem = [], problem
    roles["picked"] = picked
    used = {path_column, *(name for names in roles.values() for name in names)}
    if names_folders(grid.folder_column):
        used.add(grid.folder_column)
    for ours in ("suggested", "batch", "labelbatch") if roles["picked"] else ():
        used.update(grid.headed([ours]))  # These are never labels.
    spare = [name for name, cells in grid.columns.items() if name not in used and any(cells)]
    # Among class columns, "train" is a vehicle.
    marked = [name for name in spare if is_marks(set(grid.columns[name]))]
    nouns = [name for name in marked if len(marked) > 2 and _words(name).isalpha()]
    rest = [name for name in spare if name not in nouns or _SPLIT.search(_words(name))]
    has_splits = roles["split"] or "split" in declined or (splits != TRAIN).any()
    if not has_splits and choices.rules.guesses_split_and_group:
        roles["split"] = _likely_split(grid, rest, paths, path_column)
    if not roles["label"] and not label_problem and choices.labelled:
        aside = [n for n in rest if _is_split(grid, n) or _GROUP.search(_words(n))]
        others = [name for name in spare if name not in aside]
        guess = _guess_numbers if choices.regression else _guess_labels
        roles["label"], label_problem = guess(grid, others)
        rivals = [] if choices.regression else others  # A lone column of numbers has none.
        if choices.rules.doubts_leftover_column and _is_only_leftover(grid, roles["label"], rivals):
            offer, roles["label"] = _suggestion(grid, roles["label"][0]), []
            label_problem = f"no heading of {grid.path} names a label. If this is it, add:{offer}"
        elif roles["label"]:
            log.info("The labels are in %s.", some(map(repr, roles["label"]), 20))
        if label_problem and path_column and len(_parents(paths).values) > 1:
            label_problem += (
                f"\n  {flag('label_column', path_column)}  # the folder that holds each image"
            )
    if not roles["group"] and "group" not in declined and choices.rules.guesses_split_and_group:
        roles["group"] = _likely_group(grid, rest, roles["label"])
    unused = [name for name in spare if not any(name in names for names in roles.values())]
    if unused and (choices.labelled or not choices.keeps_table):
        log.info("Unused columns of %s: %s.", grid.path, some(map(repr, unused), 20))

    kept = ("label", "group", "exclude", "picked")
    columns = {role: _column(grid, roles[role][0]) for role in kept if roles[role]}
    if has_model_answers(grid.columns):  # They may be learnt from, but can score nothing.
        picks = grid.columns[picked[0]] if picked else [""] * len(paths)
        pairs = zip(grid.columns["source"], picks)
        columns["picked"] = Column.of([x if x == "model" else pick for x, pick in pairs])
    classes = grid.classes.get(roles["label"][0], ()) if roles["label"] else ()
    if len(roles["label"]) > 1 and choices.regression:
        raise UserError(f"{flag('label_column', *roles['label'])}: --regression takes one column.")
    if len(roles["label"]) > 1:
        marks, classes = class_columns(grid, {n: _column(grid, n) for n in roles["label"]})
        columns.update(marks)
    elif roles["label"] == [path_column]:
        columns["label"] = _parents(paths)
    elif roles["label"] and choices.rules.parses_label_lists and not choices.regression:
        columns["label"] = multi_hot_to_indices(columns["label"])
    split_problem = ""
    for name in (name for name in roles["split"] if any(grid.columns[name])):
        splits = _folder_splits(paths) if name == path_column else _splits(grid, name)
        if (splits < 0).any():
            row = int(splits.argmin())
            cell = grid.columns[name][row]
            found = repr(cell) if cell else "empty"
            split_problem = f"{grid.where(row)}: the split is {found}. Use train, val or test."
    headed = [name for name in roles["label"] if name not in (path_column, *grid.unnamed)]
    name = headed[0] if len(headed) == 1 else ""
    table = SourceTable(grid.columns, path_column, roles, paths, splits)
    return Layout(splits, columns, classes, False, label_problem, split_problem, name, table)


def _words(heading: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", heading))).lower()


def _is_picked(grid: Grid, name: str) -> bool:
    """Whether a column could be the one in which `label` records how it chose each image."""
    words = {cell.lower() for cell in grid.columns[name] if cell}
    return not words or not words.isdisjoint(("random", "model"))


def _column(grid: Grid, name: str) -> Column:
    raw = Column.of(grid.columns[name])
    for value in raw.values:
        if "\n" in value:
            raise UserError(
                f"{grid.where(grid.columns[name].index(value))}: the {name} cell runs over "
                "several lines. Remove the line break, or close the quote."
            )
    declared = grid.classes.get(name, ())
    markers = [value for value in raw.values if NO_VALUE.fullmatch(value) and value not in declared]
    if markers:
        log.warning("In the %s column of %s, %s is read as empty.", name, grid.path, some(markers))
    # East Asian keyboards type digits at full width.
    texts = [unicodedata.normalize("NFKC", v) if v.isdecimal() else v for v in raw.values]
    return raw.with_values(["" if text in markers else text for text in texts])


def _splits(grid: Grid, name: str) -> np.ndarray:
    """Each row's split, by name or from a yes/no column such as is_valid; -1 if unknown."""
    column, named = Column.of(grid.columns[name]), split_named(_words(name))
    codes = [SPLIT_NAMES.get(value.lower(), -1) for value in column.values]
    truths = [parse_mark(value) for value in column.values]
    if named is not None and set(truths) <= {0, 1}:
        other = SPLIT_NAMES["test"] if named == TRAIN else TRAIN
        codes = [named if truth else other for truth in truths]
    return np.array(codes, np.int8)[column.codes]


def _parents(paths: Sequence[str]) -> Column:
    return Column.of([os.path.basename(os.path.dirname(path)) for path in paths])


def _folder_splits(paths: Sequence[str]) -> np.ndarray:
    return splits_named([os.path.dirname(path) for path in paths])


def has_model_answers(columns: Mapping[str, Sequence[str]]) -> bool:
    """Whether `predict` or the labelling page wrote the table, with labels that no person gave."""
    return set(columns.get("source", ())) - {"", "given"} == {"model"}


def names_folders(heading: str) -> bool:
    return bool(_FOLDER.search(_words(heading)))


def _names_splits(grid: Grid, name: str) -> bool:
    """Whether a column holds only names of splits: train and another, as classes would not be."""
    splits = {SPLIT_NAMES.get(cell.lower()) for cell in set(grid.columns[name]) if cell}
    return None not in splits and splits > {TRAIN}


def _is_split(grid: Grid, name: str) -> bool:
    words = _words(name)
    if _SPLIT.search(words) or re.fullmatch(r"(is |in )?(train|val|test)\w*( set| image)?", words):
        return _SPLIT.search(words) is not None or bool((_splits(grid, name) >= 0).all())
    return {cell.lower() for cell in set(grid.columns[name])} - {""} <= SPLIT_NAMES.keys()


def _likely_split(
    grid: Grid, spare: Sequence[str], paths: Sequence[str], path_column: str
) -> list[str]:
    """A column such as is_valid; else that of the paths, if they lie in split folders."""
    columns = {name: _splits(grid, name) for name in spare if _is_split(grid, name)}
    folders = {path_column: _folder_splits(paths)} if path_column else {}
    for name, codes in {**columns, **folders}.items():
        # Under `valid`, a yes for most rows speaks of their quality.
        least = 0.5 if _words(name).endswith("valid") else 0
        if (codes >= 0).all() and least < (codes == TRAIN).mean() < 1:
            log.info(
                f"The column {name!r} of {grid.path} gives the splits. --split_column names "
                "another, or none."
            )
            return [name]
    for name in (name for name, codes in columns.items() if len(set(grid.columns[name])) > 1):
        log.warning(
            f"The column {name!r} of {grid.path} is not used as the split. For that, write train, "
            f"val or test in every cell of it, and pass {flag('split_column', name)}."
        )
    return []


def _likely_group(grid: Grid, spare: Sequence[str], labels: Sequence[str]) -> list[str]:
    """The coarsest column such as patient_id, unless each label has just one value of it."""
    label = list(zip(*(grid.columns[name] for name in labels if name in grid.columns)))
    found = []
    for name in (name for name in spare if name not in labels and _GROUP.search(_words(name))):
        cells = grid.columns[name]
        is_a_class = label and len(set(zip(label, cells))) == len(set(label)) < len(cells)
        if 1 < len(set(cells)) < len(cells) and not is_a_class:
            found.append((len(set(cells)) < _FEW_GROUPS, len(set(cells)), name))
    if not found:
        return []
    _, count, name = min(found)
    log.info(
        f"The column {name!r} of {grid.path} gives {count:,} groups, and each stays in one "
        "split or fold. --group_column names another, or none."
    )
    return [name]


def _is_only_leftover(grid: Grid, guessed: Sequence[str], spare: Sequence[str]) -> bool:
    """Whether the guessed label column was chosen only by elimination."""
    if len(guessed) != 1 or guessed[0] in (*grid.classes, *grid.unnamed):
        return False
    words = _words(guessed[0])
    if _LABEL.search(words):
        return False
    others = [x for x in spare if not (x in guessed or _ID.search(_words(x)) or _is_index(grid, x))]
    if "annotation_id" in grid.columns:  # Label Studio heads the choices as its user named them.
        others = [x for x in others if not _BOOKKEEPING.search(_words(x))]
    return bool(_BOOKKEEPING.search(words) or (others and not _ALSO_LABEL.search(words)))


def _warn_if_nearly_marks(grid: Grid, name: str) -> None:
    column = Column.of(grid.columns[name])
    odd = np.array([parse_mark(value) is None for value in column.values])[column.codes]
    if 0 < 2 * odd.sum() < column.filled().sum():
        row = int(odd.argmax())
        log.warning(
            "%s: %s is %r, so that column is not read as a class. If it is one, correct the cell.",
            *(grid.where(row), name, grid.columns[name][row]),
        )


def _is_index(grid: Grid, name: str) -> bool:
    cells = grid.columns[name]
    counts_rows = sum(map(bool, cells)) > 2 and all(x == str(n) for n, x in enumerate(cells))
    return name == next(iter(grid.columns)) and (counts_rows or grid.unnamed == {name})


def _suggestion(grid: Grid, name: str) -> str:
    values = set(grid.columns[name]) - {""}
    return f"\n  {flag('label_column', name)}  # {len(values):,} values: " + some(
        sorted(value[:30] for value in values), 4
    )


def _guess_numbers(grid: Grid, spare: list[str]) -> tuple[list[str], str]:
    """The only plausible column of numbers; or none, and a message that lists the options."""
    numeric = [n for n in spare if not _is_index(grid, n) and mostly_numbers(grid.columns[n])]
    numeric = [name for name in numeric if not _ID.search(_words(name))]
    named = [name for name in numeric if _words(name) in ("target", "value", "y")]
    likely = named or [name for name in numeric if not _METADATA.search(_words(name))] or numeric
    if len(likely) == 1:
        return likely, ""
    if numeric:
        problem = f"{grid.path} has several columns of numbers that could be the label. Add one of:"
        return [], problem + "".join(_suggestion(grid, name) for name in numeric[:_MOST_OFFERED])
    return [], (
        f"{grid.path} has no column of numbers for --regression, only "
        f"{some(map(repr, grid.columns), 10)}. Add one, or name it with --label_column."
    )


def _guess_labels(grid: Grid, spare: list[str]) -> tuple[list[str], str]:
    """The only plausible label columns; or none, and a message that lists the options."""
    values = {name: set(grid.columns[name]) - {""} for name in spare}
    likely = [name for name in spare if _LABEL.search(_words(name)) or name in grid.classes]
    marks = [name for name in spare if name not in grid.unnamed and is_marks(values[name])]
    if len(marks) < 2:
        marks = []

    def could_be(name: str) -> bool:
        count, rows = len(values[name]), sum(map(bool, grid.columns[name]))
        if _METADATA.search(_words(name)) or _is_index(grid, name):
            return False
        if len(spare) == 1:
            words = {word for cell in values[name] for word in separated(cell)}
            return min(count, len(words)) <= max(20, 0.9 * rows)
        varies = count > 1 or name in grid.unnamed
        return varies and (count < rows or rows < 20 or all(map(is_number, values[name])))

    singles = [n for n in spare if n not in marks and (n in likely or could_be(n))]
    for name in singles if marks else ():
        _warn_if_nearly_marks(grid, name)
    if marks and likely in ([], marks) and (not singles or len(marks) > 2):
        return marks, ""
    if len(singles) == 1 and not marks:
        return singles, ""
    options = [
        _suggestion(grid, name) for name in list(dict.fromkeys(likely + singles))[:_MOST_OFFERED]
    ]
    if marks:
        options.append(f"\n  {flag('label_column', *marks)}  # one column for each class")
    if options:
        problem = f"{grid.path} has several columns that could be the label. Add one of:"
        return [], problem + "".join(options)
    has_numbers = any(not _ID.search(_words(n)) and mostly_numbers(values[n]) for n in spare)
    return [], (
        f"{grid.path} has no label column, only {some(map(repr, grid.columns), 10)}. Add one, or "
        "name it with --label_column."
        + (" To predict a number, pass --regression." if has_numbers else "")
    )
