"""Command-line flags, generated from a dataclass of settings."""

from __future__ import annotations

import argparse
import re
from typing import Any, Iterable, Mapping, NoReturn, Sequence, TypeVar

from ..errors import UserError, did_you_mean
from .fields import Field, fields_of

T = TypeVar("T")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # argparse's own pattern takes -3.4e38, a usual no-data value, for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse(cls: type[T], argv: Sequence[str], command: str, description: str) -> T:
    """An instance of a dataclass of `setting` fields, from a command's arguments."""
    fields = fields_of(cls).values()  # type: ignore[arg-type]
    return cls(**typed_flags(fields, argv, command, description))


def typed_flags(
    fields: Iterable[Field],
    argv: Sequence[str],
    command: str,
    description: str,
    shown_defaults: Mapping[str, Any] | None = None,
    foreign: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """The settings that `argv` gives, and only those. `foreign` explains flags that we refuse."""
    by_name = {field.name: field for field in fields}
    usage = " ".join(["%(prog)s", *map(_usage, by_name.values()), "[flags]"])
    parser = _Parser(
        prog=f"ipumae {command}",
        usage=" ".join(usage.split()),
        description=description,
        epilog="Dashes work in place of underscores, and every switch has a --no_ form.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    groups: dict[str, Any] = {}
    for field in by_name.values():
        if field.group not in groups:
            groups[field.group] = parser.add_argument_group(field.group)
        _add(groups[field.group], field, (shown_defaults or {}).get(field.name, field.default))

    namespace, unknown = parser.parse_known_args([_with_underscores(word) for word in argv])
    if unknown:
        name = unknown[0].lstrip("-").partition("=")[0]
        if not unknown[0].startswith("-"):
            hint = "; a switch takes no value, and --no_NAME turns it off"
            is_truth = unknown[0].lower() in ("true", "false")
            parser.error(f"unexpected argument {unknown[0]!r}{hint * is_truth}")
        if foreign and name in foreign:
            raise UserError(f"--{name} {foreign[name]}")
        names = [name for field in by_name.values() for name in _names(field)]
        raise UserError(f"unknown flag --{name}.{did_you_mean(name, names, '--')}")
    return {name: by_name[name].read(value, f"--{name}") for name, value in vars(namespace).items()}


def show(value: Any) -> str:
    """A value as it would be typed."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, (tuple, list)):
        return " ".join(map(show, value)) or "none"
    if value is None:
        return "none"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _usage(field: Field) -> str:
    if field.rule.positional:
        return field.name.upper() + (" ..." if field.is_list else "")
    return f"--{field.name} {field.name.upper()}" if field.rule.required else ""


def _names(field: Field) -> list[str]:
    names = [field.name, *field.rule.aliases]
    return names + [f"no_{field.name}"] if field.element is bool else names


def _with_underscores(word: str) -> str:
    if not word.startswith("--"):
        return word
    name, equals, value = word[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"


def _add(group: Any, field: Field, default: Any) -> None:
    rule = field.rule
    text = rule.help if default is None else f"{rule.help} (default: {show(default)})"
    options: dict[str, Any] = {"help": text.replace("%", "%%")}
    flags = [f"--{name}" for name in (field.name, *rule.aliases)]
    if field.element is bool:
        group.add_argument(*flags, dest=field.name, action="store_true", **options)
        off = [f"--no_{flag[2:]}" for flag in flags]
        group.add_argument(*off, dest=field.name, action="store_false", help=argparse.SUPPRESS)
        return
    options["metavar"] = "|".join(rule.choices) or {int: "N", float: "X"}.get(field.element, "TEXT")
    if field.is_list:
        can_be_empty = field.default == () and not (rule.required or rule.positional)
        options["nargs"] = "*" if can_be_empty else "+"
        options["action"] = "extend" if rule.repeats else "store"
    elif rule.bare is not None:
        options.update(nargs="?", const=rule.bare)
    if rule.positional:
        group.add_argument(field.name, **{**options, "metavar": field.name.upper()})
    else:
        group.add_argument(*flags, dest=field.name, required=rule.required, **options)
