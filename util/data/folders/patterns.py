"""Paths with braces and wildcards."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path
from typing import Sequence

from ...errors import UserError, did_you_mean
from ...io.provenance import is_ours
from ..tables.table_files import KINDS

MOST_SHARDS = 1_000_000


def expand(pattern: str) -> list[str]:
    """The files of a pattern with braces or wildcards. Each that braces spell out must exist."""
    if re.match(r"(\w+://|pipe:)", pattern):
        raise UserError(f"{pattern} is not a local path. Download or mount the data first.")
    files: list[str] = []
    for path in expand_braces(pattern):
        matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
        if not matches:
            folder, name = os.path.split(path.rstrip("/"))
            near = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
            verb = "matches no file" if re.search(r"[*?]", path) else "does not exist"
            raise UserError(
                f"{path or repr(path)} {verb}. Give {KINDS}."
                + did_you_mean(name, near[:1000], os.path.join(folder, ""))
            )
        files += matches
    return list(dict.fromkeys(files))


def expand_braces(pattern: str) -> list[str]:
    """The paths that `{a,b}` and `{000..127}` stand for, in the shell's order."""
    pieces = re.split(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*(?:,[^{},]*)+)\}", pattern)
    paths = pieces[:1]
    for inside, after in zip(pieces[1::2], pieces[2::2]):
        choices: Sequence[object] = inside.split(",")
        width = 0
        if len(choices) == 1:
            ends = inside.split("..")
            first, last = map(int, ends)
            choices = range(first, last + 1) if first <= last else range(first, last - 1, -1)
            if any(len(end) > 1 and end.startswith("0") for end in ends):
                width = max(map(len, ends))
        if len(paths) * len(choices) > MOST_SHARDS:
            raise UserError(f"{pattern} stands for over {MOST_SHARDS:,} files. Check its range.")
        paths = [path + str(choice).zfill(width) + after for path in paths for choice in choices]
    return paths


def is_read(file: Path, source: str) -> bool:
    """Whether `file` is an input: `source` names it, or it is a user's file inside `source`."""
    source = os.path.expanduser(source)
    for path in [source] if os.path.exists(source) else expand(source):
        is_inside = Path(path).resolve() in file.resolve().parents
        if file.samefile(path) or (is_inside and not is_ours(file)):
            return True
    return False
