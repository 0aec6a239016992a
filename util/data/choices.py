"""How a source is to be read: the user's flags, and what the reading is for."""

from __future__ import annotations

import dataclasses
import fnmatch
import importlib
import logging
import re
import shlex
from dataclasses import dataclass
from typing import Any, Iterable

import numpy as np

from ..config.fields import fields_of
from ..config.settings import ReadingSettings
from ..errors import UserError
from .migrations import EDITION, RULES, Rules

log = logging.getLogger("ipumae")

COLUMN_FLAGS = ("path_column", "label_column", "group_column", "split_column")
TABLE_FLAGS = (*COLUMN_FLAGS, "image_root")


@dataclass(frozen=True)
class Choices(ReadingSettings):
    #: Whether the labels will be used.
    labelled: bool = True
    #: Whether they are numbers.
    regression: bool = False
    #: The flags serve several sources, so one that does not fit this source is no error.
    shared: bool = False
    #: Whether a listing keeps all the cells of its table.
    keeps_table: bool = False
    #: Which release's rules to read by: see migrations.py.
    edition: int = EDITION

    @property
    def rules(self) -> Rules:
        return RULES[self.edition]

    @classmethod
    def of(cls, settings: ReadingSettings, **more: Any) -> Choices:
        flags: dict[str, Any] = {n: getattr(settings, n) for n in fields_of(ReadingSettings)}
        return cls(**flags, **more)

    def but(self, **changes: Any) -> Choices:
        """A copy with these fields changed."""
        return dataclasses.replace(self, **changes)

    def given(self) -> dict[str, tuple[str, ...]]:
        """The values of each flag that is set, by the flag's name."""
        values = {name: getattr(self, name) for name in fields_of(ReadingSettings)}
        del values["retry_seconds"]  # It changes nothing that is read.
        return {n: (x,) if isinstance(x, str) else tuple(x) for n, x in values.items() if x}

    def typed(self) -> str:
        """The flags that are set, quoted for a shell, each after a space."""
        return "".join(f" {flag(name, *values)}" for name, values in self.given().items())

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Refuse any of these flags that is set."""
        given = self.given()
        for name in (name for name in names if name in given):
            if not self.shared:
                raise UserError(f"{flag(name, *given[name])} is refused: {reason}.")
            log.info("%s is set aside: %s.", flag(name, *given[name]), reason)

    def ignores(self, names: Iterable[str]) -> np.ndarray:
        """bool [N]: which paths --ignore_files matches, in whole or in any run of their parts."""
        forms = ("{}", "*/{}", "{}/*", "*/{}/*")
        patterns = (form.format(x.rstrip("/")) for x in self.ignore_files for form in forms)
        matches = re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)").match
        return np.array([matches(name) is not None for name in names], bool)


def flag_words(name: str, *values: object) -> list[str]:
    words = [str(value) for value in values]
    if len(words) == 1 and words[0].startswith("-"):  # Or it could be taken for another flag.
        return [f"--{name}={words[0]}"]
    return [f"--{name}", *words]


def flag(name: str, *values: object) -> str:
    """A flag to paste into a shell."""
    return shlex.join(flag_words(name, *values))


def either_flag(name: str, values: Iterable[object]) -> str:
    """The flag with each of these values in turn, as in "--path_column a or --path_column b"."""
    return " or ".join(flag(name, value) for value in values)


def pack_command(path: str, choices: Choices) -> str:
    return f"`ipumae pack {flag('data_path', path)}{choices.typed()} --output data.pack`"


def library(module: str, path: str) -> Any:
    """Import an optional dependency that reading `path` needs, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise UserError(f"reading {path} needs {package}: pip install {package}") from None
