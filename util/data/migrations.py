"""How earlier releases read data. Every difference from today's rules is listed here.

A stored run recognises its data by a fingerprint of the file names and labels. A newer rule may
find other files or labels in the same data, so resuming tries each edition, newest first, until
the fingerprint matches. To change what an existing data set is read as: add a switch to `Rules`,
raise `EDITION`, and turn the switch off for the edition before.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

EDITION = 4


@dataclass(frozen=True)
class Rules:
    """The defaults are the current edition."""

    # New in edition 4.
    #: A file server's own folders are no data, and those of `predict --sort_into` are no classes.
    knows_housekeeping_folders: bool = True
    #: A column of folders is part of the path, and one of the names of splits is no label.
    knows_folder_and_split_columns: bool = True

    # New in edition 3.
    #: Leave out images that are the segmentation masks of others.
    skips_masks: bool = True
    #: A labelling tool's folder of unlabelled images is not a class.
    knows_no_label_folders: bool = True
    #: Cells such as a;b make a table multi-label, if a and b also occur elsewhere.
    detects_combined_labels: bool = True
    #: Use columns such as is_valid and patient_id as the split and the group.
    guesses_split_and_group: bool = True
    #: Do not take a column as the label only because no other column is left.
    doubts_leftover_column: bool = True
    #: Search for a table's missing files even when most of its paths are right.
    searches_for_few_files: bool = True
    #: Keep copies of one image on the same side of a held-out split.
    groups_copies: bool = True

    # New in edition 2.
    #: The only suffixes that count as images. None is those of every format that can be read.
    image_suffixes: tuple[str, ...] | None = None
    #: Read the Parquet, .npz, zip and compressed tar files in a folder, and not only its .tar.
    opens_any_archive: bool = True
    #: Skip a folder inside an archive that only wraps the class folders.
    unwraps_archives: bool = True
    #: Take labels from a table inside a folder of images.
    reads_folder_tables: bool = True
    #: Read tables of any format and headings, and not only CSV with the standard headings.
    reads_any_table: bool = True
    #: Search the folder for the files that a table's paths miss.
    searches_for_files: bool = True
    #: Join the rows that give one image different labels.
    merges_repeated_rows: bool = True
    #: Read a cell as a list of labels: JSON, a one-hot vector, or words between spaces.
    parses_label_lists: bool = True
    #: Labels that look the same, such as with a no-break space, are one class.
    merges_lookalike_labels: bool = True
    #: Classes that are whole numbers sort as numbers, and not as text.
    sorts_classes_as_numbers: bool = True
    #: Refuse a validation split that shares no class with the training split.
    checks_val_classes: bool = True


CURRENT = Rules()
_THIRD = Rules(knows_housekeeping_folders=False, knows_folder_and_split_columns=False)
_SECOND = replace(
    _THIRD,
    skips_masks=False,
    knows_no_label_folders=False,
    detects_combined_labels=False,
    guesses_split_and_group=False,
    doubts_leftover_column=False,
    searches_for_few_files=False,
    groups_copies=False,
)
_FIRST_SUFFIXES = ".jpg .jpeg .jfif .png .webp .bmp .gif .tif .tiff .npy"
#: The starts of edition 1's images. Later editions accept these too, even with a damaged header.
FIRST_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II[*+]\0|MM\0[*+]|RIFF....WEBP|BM....\0{4}|\x93NUMPY", re.S
)
_FIRST = replace(
    _SECOND,
    image_suffixes=tuple(_FIRST_SUFFIXES.split()),
    opens_any_archive=False,
    unwraps_archives=False,
    reads_folder_tables=False,
    reads_any_table=False,
    searches_for_files=False,
    merges_repeated_rows=False,
    parses_label_lists=False,
    merges_lookalike_labels=False,
    sorts_classes_as_numbers=False,
    checks_val_classes=False,
)
#: By edition.
RULES = {1: _FIRST, 2: _SECOND, 3: _THIRD, EDITION: CURRENT}
