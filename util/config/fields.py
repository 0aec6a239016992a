"""Declaring a setting, and reading its value from a flag or a YAML file."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import typing
from dataclasses import dataclass
from typing import Any, Sequence

from ..errors import UserError, did_you_mean
from ..io.addresses import concealed

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH.update({"false": False, "no": False, "off": False, "0": False})
# Beyond these, arithmetic on a count or on a rate overflows.
_TOO_LARGE = {int: 2**64, float: 1e150}
# But for those that stand for the bytes of a file name which is not UTF-8.
_LONE_SURROGATE = re.compile("[\ud800-\udc7f\udd00-\udfff]")


@dataclass(frozen=True)
class Rule:
    """What a setting accepts and where it applies."""

    help: str
    choices: Sequence[str] = ()
    within: str = ""  # An interval, such as "[0, 1)".
    count: Sequence[int] = ()  # For a list: the lengths that it may have.
    only: str = ""  # "pretrain" or "finetune", if it belongs to one of them.
    movable: bool = False  # Whether a resume may change it.
    tags: str = ""  # Words of `settings.TAGS`.
    aliases: Sequence[str] = ()
    required: bool = False
    positional: bool = False
    repeats: bool = False  # Whether a second use of the flag adds to its list.
    bare: str | None = None  # The value of the flag when none follows it.
    none_is_word: bool = False  # Whether `none` is a value of its own, and not the lack of one.


def setting(default: Any, help: str, **rule: Any) -> Any:
    """A dataclass field that is also a flag. `rule` takes the fields of `Rule`."""
    return dataclasses.field(default=default, metadata={"rule": Rule(help, **rule)})


@dataclass(frozen=True)
class Field:
    name: str
    default: Any
    rule: Rule
    element: type
    is_list: bool
    optional: bool
    group: str

    def read(self, value: Any, where: str) -> Any:
        """`value` as this setting's type, or an error that starts with `where`."""
        if self.rule.repeats and isinstance(value, dict):
            value = [f"{name}={x}" for name, x in value.items()]
        items = list(value) if isinstance(value, (list, tuple)) else [value]
        if any(isinstance(item, (list, tuple, dict, set, bytes)) for item in items):
            raise UserError(f"{where} takes plain values, with nothing nested in them.")
        if self.rule.bare is not None and str(value).lower() in ("true", "false"):
            return self.rule.bare if _TRUTH[str(value).lower()] else None
        if len(items) == 1 and self._says_none(items[0]):
            if self.optional or self.default == ():
                return None if self.optional else ()
            raise UserError(f"{where} needs a value.")
        if None in items:
            raise UserError(f"{where} has an empty value. To mean the word null, put it in quotes.")
        if not self.is_list:
            if isinstance(value, (list, tuple)):
                raise UserError(f"{where} takes one value, not a list.")
            return self._read_one(value, where)
        if self.element is not str:  # "3,2,1" and "3 2 1" are lists too.
            items = [part for item in items for part in str(item).replace(",", " ").split()]
        if not items and self.optional:
            return None
        if not items and self.default != ():
            raise UserError(f"{where} needs a value.")
        if self.rule.count and len(items) not in self.rule.count:
            counts = " or ".join(map(str, self.rule.count))
            raise UserError(f"{where} takes {counts} values, not {len(items)}.")
        return tuple(self._read_one(item, where) for item in items)

    def _says_none(self, value: Any) -> bool:
        """`none` is also a policy, a weighting and a likely label, so there it stays a word."""
        is_word = self.is_list or not self.optional or self.rule.required or self.rule.none_is_word
        is_word = is_word and self.element is str
        return value is None or (not is_word and str(value).lower() in ("none", "null"))

    def _read_one(self, value: Any, where: str) -> Any:
        text = str(value)
        if self.element is bool:
            if text.lower() not in _TRUTH:
                raise UserError(f"{where} must be true or false, not {text!r}.")
            return _TRUTH[text.lower()]
        if self.element is str:
            choices = self.rule.choices
            if choices and text.lower() in choices:
                return text.lower()
            if choices and text not in choices:
                raise UserError(
                    f"{where} must be one of {', '.join(choices)}, not {text!r}."
                    + did_you_mean(text, choices)
                )
            if "\0" in text or _LONE_SURROGATE.search(text):
                raise UserError(f"{where} has a character that no name or path can hold: {text!a}.")
            return concealed(value if isinstance(value, str) else text)
        number = _number(text, self.element)
        if number is None:
            kind = "a whole number" if self.element is int else "a number"
            hint = " Use a decimal point, and no thousands mark." if "," in text else ""
            raise UserError(f"{where} must be {kind}, not {text!r}.{hint}")
        if self.rule.within and not _inside(number, self.rule.within):
            raise UserError(f"{where} must be in {self.rule.within}, not {text}.")
        if (self.element is int or self.rule.within) and abs(number) >= _TOO_LARGE[self.element]:
            raise UserError(f"{where} {text[:40]} is too large. Check its zeros.")
        return number


def _number(text: str, kind: type) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    if not math.isfinite(number):
        return None
    if kind is float:
        return number
    if text.isdigit() and len(text) < 100:  # A float would round a long seed.
        return int(text)
    return int(number) if number.is_integer() else None


def _inside(number: float, interval: str) -> bool:
    low, high = (float(end) for end in interval[1:-1].split(","))
    above = number >= low if interval[0] == "[" else number > low
    return above and (number <= high if interval[-1] == "]" else number < high)


@functools.lru_cache(maxsize=None)
def fields_of(cls: type) -> dict[str, Field]:
    """The settings of a dataclass, each under the title of the class that declares it."""
    hints = typing.get_type_hints(cls)
    declared = {field.name: field for field in dataclasses.fields(cls)}
    found = {}
    for owner in cls.__mro__:
        for name in vars(owner):
            if name in found or name not in declared:
                continue
            hint = hints[name]
            optional = typing.get_origin(hint) is typing.Union
            hint = typing.get_args(hint)[0] if optional else hint
            is_list = typing.get_origin(hint) is tuple
            element = typing.get_args(hint)[0] if is_list else hint
            title = (owner.__doc__ or "").splitlines()[0].rstrip(".")
            field = declared[name]
            found[name] = Field(
                name, field.default, field.metadata["rule"], element, is_list, optional, title
            )
    return found
